"""Rejects a large spec that exceeds a limit, before parsing it costs seconds and gigabytes.

The spec's long collections stay raw JSON. Their items are counted, the largest are inspected, and
a copy of the spec with one item in place of each long collection is validated. Every size computed
here is a lower bound, so a valid spec is never rejected.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from string import ascii_letters
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw
from msgspec.json import decode, encode

from stereotax_schemas import limits
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.job_kinds import check_model_kind, validate_request
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.experiment import Experiment, Request
from stereotax_schemas.specs.measures import Generate
from stereotax_schemas.specs.sentences import SentenceExperiment
from stereotax_schemas.validation.sentences import ValidatedSentences
from stereotax_schemas.validation.workload import (
    check_cell_count,
    check_row_count,
    compute_min_result_size,
)

_MIN_CHECKED_BYTES = 2**20
_INSPECTED_ITEM_COUNT = 4096
"""More than the number of items above `LABEL_CHARACTERS` bytes that fit in a request body."""
_DECODE_BATCH_SIZE = 2**14
_PLACEHOLDERS: dict[str, Any] = {
    "prompts": ["placeholder"],
    "texts": ["placeholder"],
    "conditions": [{"name": "placeholder"}],
    "measures": [{"kind": "capture"}],
    "vectors": {},
}
_LETTERS_TO_A = bytes.maketrans(ascii_letters.encode(), b"a" * len(ascii_letters))
_FITTED_LENS = re.compile(rb'"lens"\s*:\s*"[0-9a-f]')


class _Item:
    """Replaces each item of a list, so that the item is freed as soon as it is counted."""


class _Object(msgspec.Struct, gc=False):
    """Any JSON object, in 16 bytes."""


class _Message(msgspec.Struct, gc=False):
    role: str = ""
    content: str | None = None


class _Prompt(msgspec.Struct, gc=False):
    text: str | None = None
    messages: list[_Message] | None = None
    token_ids: Raw = Raw()


class _Condition(msgspec.Struct, gc=False):
    prompts: list[_Item] | None = None


def precheck_spec(
    request_type: type[Request],
    body: bytes,
    get_model_info: Callable[[str], ModelInfo],
    check_capture_size: Callable[[int], None],
) -> None:
    """Raises `InvalidSpec`. Malformed JSON is left to the full parse, which describes it better."""
    if len(body) >= _MIN_CHECKED_BYTES:
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            _RawSpec(request_type, body).check(get_model_info, check_capture_size)


class _RawSpec:
    def __init__(self, request_type: type[Request], body: bytes) -> None:
        self._request_type, self._body = request_type, body
        self._fields = decode(body, type=dict[str, Raw])
        self._short_fields = {
            name: _PLACEHOLDERS.get(name, value) if _is_long(name, value) else value
            for name, value in self._fields.items()
        }
        self._prompts = self._split_list("prompts")
        self._largest_items = {
            name: _select_largest(self._prompts if name == "prompts" else self._split_list(name))
            for name in ("prompts", "texts", "conditions", "measures")
        }

    def check(
        self, get_model_info: Callable[[str], ModelInfo], check_capture_size: Callable[[int], None]
    ) -> None:
        unrestricted_count, cell_count = self._count_cells()
        check_cell_count(cell_count)
        request = self._parse()
        info = get_model_info(request.model)
        check_model_kind(request, info)

        generated_lengths = [
            measure.max_new_tokens
            for measure in getattr(request, "measures", ())
            if isinstance(measure, Generate) and unrestricted_count
        ]
        _check_prompt_lengths(
            self._largest_items["prompts"], info, max(generated_lengths, default=0)
        )
        for name, items in self._largest_items.items():
            self._check_item_sizes(name, items)
        for name, vector in decode(self._fields.get("vectors", b"{}"), type=dict[str, Raw]).items():
            if len(vector) > limits.TEXT_CHARACTERS:
                self._parse(vectors={name: vector})

        if _is_long("measures", self._fields.get("measures", Raw())):
            return  # the sizes below would be those of the placeholder
        self._check_validation_limits(info, cell_count)
        if isinstance(request, Experiment):
            row_count, capture_bytes = compute_min_result_size(
                request.measures,
                info,
                cell_count,
                lambda: unrestricted_count * self._count_min_tokens(info),
                has_fitted_lens=bool(_FITTED_LENS.search(self._body)),
            )
            check_row_count(row_count)
            check_capture_size(capture_bytes)

    def _parse(self, **fields: Any) -> Request:
        return self._request_type.parse_json(encode(self._short_fields | fields))

    def _split_list(self, name: str) -> list[Raw]:
        data = self._fields.get(name, Raw(b"[]"))
        if len(data) > 4 * limits.CELLS:
            _check_long_list(data, name, self._body)
        items = decode(data, type=list[Raw])
        _check_item_count(len(items), name)
        return items

    def _count_cells(self) -> tuple[int, int]:
        """The number of conditions that apply to every prompt, and the number of cells."""
        data = self._fields.get("conditions", Raw(b"[{}]"))
        conditions = _decode_with_item_limit(data, list[_Condition], "conditions", "cells")
        id_lists = [condition.prompts for condition in conditions]
        unrestricted_count = id_lists.count(None)
        restricted_cell_count = sum(map(len, filter(None, id_lists)))
        return unrestricted_count, unrestricted_count * len(self._prompts) + restricted_cell_count

    def _check_item_sizes(self, name: str, items: dict[int, Raw]) -> None:
        """Parse each item of the list `name` that may hold a name, labels or a text too long."""
        for index, item in items.items():
            parsed: Any = item
            if len(item) <= limits.LABEL_CHARACTERS:
                continue
            if len(item) <= limits.TEXT_CHARACTERS:
                if memoryview(item)[0] != ord("{") or name not in ("prompts", "conditions"):
                    continue
                fields = decode(item, type=dict[str, Raw])
                parsed = {"text" if name == "prompts" else "name": "placeholder"}
                parsed |= {key: fields[key] for key in fields.keys() & {"id", "name", "labels"}}
                if len(encode(parsed)) <= limits.LABEL_CHARACTERS:
                    continue
            try:
                self._parse(**{name: [parsed]})
            except InvalidSpec as error:
                raise InvalidSpec(str(error).replace(f"{name}[0]", f"{name}[{index}]")) from None

    def _check_validation_limits(self, info: ModelInfo, cell_count: int) -> None:
        """Validate with the first prompt alone. Other errors may come from omitting the rest."""
        first_prompts = [each for each in self._prompts[:1] if len(each) < _MIN_CHECKED_BYTES]
        try:
            request = self._parse(prompts=first_prompts) if first_prompts else self._parse()
            if isinstance(request, SentenceExperiment):
                text_hashes = {hash(text) for texts, _ in self._iter_prompts() for text in texts}
                ValidatedSentences(request, info, cell_count, len(text_hashes))
            else:
                validate_request(request, info)
        except InvalidSpec as error:
            if error.exceeds_limit:
                raise

    def _iter_prompts(self) -> Iterator[tuple[list[str], int]]:
        for start in range(0, len(self._prompts), _DECODE_BATCH_SIZE):
            yield _decode_prompts(self._prompts[start : start + _DECODE_BATCH_SIZE])

    def _count_min_tokens(self, info: ModelInfo) -> int:
        batches = self._iter_prompts()
        return sum(id_count + _count_min_text_tokens(texts, info) for texts, id_count in batches)


def _is_long(name: str, value: Raw) -> bool:
    return name == "prompts" or len(value) > _MIN_CHECKED_BYTES // 8


def _select_largest(items: Sequence[Raw]) -> dict[int, Raw]:
    """By ascending index."""
    sizes = np.fromiter(map(len, items), np.int64, len(items))
    indices = np.argsort(-sizes, kind="stable")[:_INSPECTED_ITEM_COUNT]
    return {index: items[index] for index in sorted(indices.tolist())}


def _check_prompt_lengths(prompts: dict[int, Raw], info: ModelInfo, generated_length: int) -> None:
    for index, prompt in prompts.items():
        if len(prompt) + generated_length <= info.context:
            continue
        texts, id_count = _decode_prompts([prompt])
        if not texts:
            info.check_length(id_count, f"prompts[{index}].token_ids", "the prompt")
        token_count = max(id_count, _count_min_text_tokens(texts, info))
        if token_count + generated_length > info.context:
            generated = f", and {generated_length} more are generated" if generated_length else ""
            raise InvalidSpec(
                f"prompts[{index}]: the prompt takes at least {token_count} tokens{generated}, "
                f"past the model's context of {info.context}; shorten it"
            )


def _decode_prompts(items: Sequence[Raw]) -> tuple[list[str], int]:
    """The texts that the model reads of these prompts, and the number of their `token_ids`."""
    texts, id_count = [], 0
    for prompt in decode(b"[%b]" % b",".join(items), type=list[str | _Prompt]):
        if isinstance(prompt, str):
            texts.append(prompt)
        elif prompt.text:
            texts.append(prompt.text)
        elif prompt.messages:  # a chat template may drop an assistant's earlier reasoning
            texts += [each.content or "" for each in prompt.messages if each.role != "assistant"]
        else:
            id_count += bytes(prompt.token_ids).count(b",") + 1
    return texts, id_count


def _count_min_text_tokens(texts: Sequence[str], info: ModelInfo) -> int:
    """Each space before a letter marks a token boundary, if `info.splits_at_spaces`."""
    if not info.splits_at_spaces:
        return 0
    return " ".join(texts).encode().translate(_LETTERS_TO_A).count(b" a")


def _check_long_list(data: Raw, path: str, body: bytes) -> None:
    """Count the items in little memory, if there may be too many to hold as `Raw`."""
    object_count = body.count(b"{")
    # A comma before a key separates no items, and only an object's first key has none.
    if body.count(b",") - max(body.count(b'":') - object_count, 0) <= 2 * limits.CELLS:
        return
    if object_count <= 6 * limits.CELLS:
        with suppress(msgspec.ValidationError):  # several times faster, if all are objects
            _check_item_count(len(decode(data, type=list[_Object])), path)
            return
    _decode_with_item_limit(data, list[_Item], path, path)


def _check_item_count(count: int, path: str, unit: str = "") -> None:
    if count > limits.CELLS:
        raise InvalidSpec(
            f"{path}: there are more than the limit of {limits.CELLS:,} {unit or path}; split the "
            "job"
        )


def _decode_with_item_limit(data: Raw, value_type: Any, path: str, unit: str) -> list[Any]:
    """Raises `InvalidSpec` at the first `_Item` past `limits.CELLS`."""
    item, item_count = _Item(), 0

    def count_item(_type: type, _value: object) -> _Item:
        nonlocal item_count
        if (item_count := item_count + 1) > limits.CELLS:
            _check_item_count(item_count, path, unit)
        return item

    items: list[Any] = decode(data, type=value_type, dec_hook=count_item)
    return items
