"""Validates prompts, and the names and labels that become result columns."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

from stereotax_schemas.errors import InvalidSpec, suggest_name
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.experiment import Condition, Experiment, Tokenize
from stereotax_schemas.specs.measures import ContinuedMeasure
from stereotax_schemas.specs.prompts import Passage
from stereotax_schemas.specs.selectors import POSITION_KEYWORDS
from stereotax_schemas.specs.sentences import SentenceCondition, SentenceExperiment
from stereotax_schemas.validation.spans import check_spans_match

TABLE_COLUMNS = {
    "prompts": ("text", "n_tokens", "token_ids", "tokens", "spans", "answers"),
    "answers": (
        *("answer", "token_ids", "token_logprobs", "logprob", "logit", "rank"),
        *("token_is_space", "forced_ids"),
    ),
    "lens": ("layer", "position", "rank", "token", "token_id", "logit", "logprob", "tracked"),
    "probe": ("layer", "position", "vector", "dot", "cosine"),
    "decompose": ("layer", "position", "token", "token_id", "coefficient", "explained"),
    "generate": ("sample", "text", "token_ids", "finish"),
    "loss": ("nll", "n_tokens"),
    "kl": ("position", "kl"),
    "attention": ("layer", "head", "weight"),
    "edit_size": ("edit", "site", "layer", "position", "delta_norm", "state_norm"),
    "capture": ("layer", "position", "n_tokens", "artifact", "key", "index"),
}
"""By measure kind: the possible columns besides `prompt`, `condition` and the labels."""


def validate_passage(prompt: Passage, info: ModelInfo, path: str) -> None:
    if prompt.token_ids:
        info.check_token_ids(prompt.token_ids, f"{path}.token_ids")
        info.check_length(len(prompt.token_ids), f"{path}.token_ids", "the prompt")
    if prompt.messages and not info.chat:
        raise InvalidSpec(f"{path}.messages: {info.name} has no chat template; give text")
    for name, answer in prompt.answers.items():
        if isinstance(answer, list):
            info.check_token_ids(answer, f"{path}.answers.{name}")
    check_spans_match(prompt, f"{path}.spans")


def check_span_exists(name: str, spans: Iterable[str], prompt_name: str, path: str) -> None:
    if name not in spans:
        raise InvalidSpec(
            f'{path}: {prompt_name} has no span "{name}"; add it to the prompt\'s spans, or '
            + suggest_name(name, [*spans, *POSITION_KEYWORDS])
        )


def validate_prompts(request: Tokenize, ids: Sequence[str], info: ModelInfo) -> None:
    """`ids` is `request.get_prompt_ids()`."""
    check_prompt_ids(ids)
    prompts = request.prompts
    answer_types = set(map(type, iter_answers(prompts)))
    is_plain_text = all(iter_field(prompts, "text")) and not any(iter_field(prompts, "spans"))
    if not is_plain_text or list in answer_types:
        for index, prompt in enumerate(prompts):
            validate_passage(prompt, info, f"prompts[{index}]")
    _check_prompt_labels(prompts, {"prompt", *TABLE_COLUMNS["prompts"]})


def iter_field(prompts: Iterable[Passage], name: str) -> Iterator[Any]:
    """One field of each prompt, without a Python call for each."""
    return map(attrgetter(name), prompts)


def iter_answers(prompts: Iterable[Passage]) -> Iterator[str | list[int]]:
    return chain.from_iterable(map(dict.values, iter_field(prompts, "answers")))


def check_prompt_ids(ids: Sequence[str]) -> None:
    check_unique(ids, "prompts", "id")
    if "self" in ids:
        raise InvalidSpec(
            f'prompts[{ids.index("self")}].id: "self" means a cell\'s own prompt; choose another'
        )


def check_unique(names: Sequence[str], path: str, key: str) -> None:
    if len(set(names)) == len(names):
        return
    first_indices: dict[str, int] = {}
    for index, name in enumerate(names):
        if first_indices.setdefault(name, index) != index:
            raise InvalidSpec(
                f'{path}[{index}].{key}: "{name}" is already the {key} of '
                f"{path}[{first_indices[name]}]; give each its own {key}"
            )


def check_labels(experiment: Experiment) -> None:
    reserved_names = {"prompt", "condition"}
    for measure in experiment.measures:
        reserved_names.update(TABLE_COLUMNS[measure.kind])
        if isinstance(measure, ContinuedMeasure) and measure.get_continuation():
            reserved_names.add("sample")
    check_request_labels(experiment, reserved_names)


def check_request_labels(
    request: Experiment | SentenceExperiment, reserved_names: set[str]
) -> None:
    """No label may have a reserved name, nor a condition's label that of a prompt's label."""
    reserved_names = reserved_names | _check_prompt_labels(request.prompts, reserved_names)
    conditions: Sequence[Condition | SentenceCondition] = request.conditions
    for index, condition in enumerate(conditions):
        _check_label_names(condition.labels, reserved_names, f"conditions[{index}]")


def _check_prompt_labels(prompts: Sequence[Passage], reserved_names: set[str]) -> set[str]:
    """Returns the names of all their labels."""
    label_names = set(chain.from_iterable(iter_field(prompts, "labels")))
    if not reserved_names.isdisjoint(label_names):
        for index, prompt in enumerate(prompts):
            _check_label_names(prompt.labels, reserved_names, f"prompts[{index}]")
    return label_names


def _check_label_names(labels: Iterable[str], reserved_names: set[str], path: str) -> None:
    for label in labels:
        if label in reserved_names:
            raise InvalidSpec(
                f'{path}.labels.{label}: a result table already has a column "{label}"; '
                f'rename the label, for example to "{label}_label"'
            )
