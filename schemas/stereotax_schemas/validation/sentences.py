"""Validates a sentence experiment, and collects the texts to embed."""

from collections.abc import Sequence
from typing import NamedTuple

from stereotax_schemas import limits
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.base import Spec
from stereotax_schemas.specs.measures import Capture
from stereotax_schemas.specs.prompts import Passage
from stereotax_schemas.specs.sentences import (
    Decode,
    SentenceCondition,
    SentenceExperiment,
    Similarity,
)
from stereotax_schemas.specs.vectors import Activation, Random, TokenDirection, Values, Var
from stereotax_schemas.validation.binding import VectorBinder, VectorNode
from stereotax_schemas.validation.prompts import (
    check_prompt_ids,
    check_request_labels,
    check_unique,
)
from stereotax_schemas.validation.workload import (
    CHARACTERS_PER_TOKEN,
    check_cell_count,
    count_cells,
)

_TABLE_COLUMNS = {
    "prompts": ("text", "n_tokens", "n_unknown"),
    "capture": ("artifact", "key", "index"),
    "similarity": ("rank", "candidate", "cosine"),
    "decode": ("text", "finish"),
}
_SUPPORTED_PROMPT_FIELDS = {"text", "id", "labels", "vars"}
_DEFAULT_PASSAGE = Passage(text="text")
_MAX_COMPARISONS = 2_000_000_000


class ValidatedSentenceCondition(NamedTuple):
    prompts: Sequence[int]
    offsets: list[VectorNode]
    """Empty, one node for all prompts, or one for each."""


class Candidates(NamedTuple):
    """The candidate texts of a similarity measure, each with its field path."""

    shared: dict[str, str]
    by_prompt: dict[int, dict[str, str]]
    """By prompt index: those from its vars that are not in `shared`."""


def validate_sentences(request: SentenceExperiment, info: ModelInfo) -> int:
    """Returns its estimated token count."""
    validated = ValidatedSentences(request, info)
    decoded_tokens = sum(
        measure.max_new_tokens * measure.beams
        for measure in request.measures
        if isinstance(measure, Decode)
    )
    encoded_tokens = sum(map(len, validated.texts)) // CHARACTERS_PER_TOKEN
    return encoded_tokens + validated.cell_count * (1 + decoded_tokens)


class ValidatedSentences:
    """A sentence experiment with its offsets bound and its texts collected."""

    def __init__(
        self, request: SentenceExperiment, info: ModelInfo, cell_count: int = 0, text_count: int = 0
    ) -> None:
        """The counts are those of a larger request, if `request` is an excerpt of one."""
        self._request, self._info = request, info
        self.cell_count = cell_count or count_cells(request)
        check_cell_count(self.cell_count)
        _check_names(request)
        self.texts: dict[str, str] = {}
        """Every text to embed, with its field path."""
        self.prompts = [
            self._add_text(each, f"prompts[{index}]") for index, each in enumerate(request.prompts)
        ]

        self._binder = VectorBinder(request, info)
        self._validated_nodes: set[VectorNode] = set()
        self.donors: set[str] = set()
        for name in request.vectors:
            self._binder.bind_shared(name, "vectors")
        self.conditions = [
            self._validate_condition(each, f"conditions[{index}]")
            for index, each in enumerate(request.conditions)
        ]

        self.candidates: dict[str, Candidates] = {}
        """By table name."""
        for index, measure in enumerate(request.measures):
            path = f"measures[{index}]"
            if isinstance(measure, Similarity):
                self.candidates[measure.table] = self._collect_candidates(measure, path)
            elif isinstance(measure, Decode):
                self._check_decode(measure, path)
            else:
                _check_capture(measure, path)
        text_count = max(text_count, len(self.texts))
        vector_count = self.cell_count + text_count + 2 * len(self._validated_nodes)
        embedding_bytes = 4 * info.width * vector_count
        _check_size("prompts", embedding_bytes, limits.EMBEDDING_BYTES, "bytes of embeddings")

    def _add_text(self, passage: Passage, path: str) -> str:
        for field in sorted(passage.model_fields_set - _SUPPORTED_PROMPT_FIELDS):
            if getattr(passage, field) != getattr(_DEFAULT_PASSAGE, field):
                raise InvalidSpec(
                    f"{path}.{field}: a sentence model reads only text, with an id, labels and "
                    "vars; leave it out"
                )
        assert passage.text
        self.texts.setdefault(passage.text, path)
        return passage.text

    def _validate_condition(
        self, condition: SentenceCondition, path: str
    ) -> ValidatedSentenceCondition:
        binder = self._binder
        prompts: Sequence[int] = range(len(self.prompts))
        if condition.prompts:
            prompts = sorted(
                {binder.get_prompt_index(each, f"{path}.prompts") for each in condition.prompts}
            )
        if condition.offset is None:
            if condition.strength != 1:
                raise InvalidSpec(f"{path}.strength: there is no offset to scale; give one")
            return ValidatedSentenceCondition(prompts, [])
        offset, path = condition.offset, f"{path}.offset"
        shared = binder.bind_shared(offset, path)
        nodes = [shared] if shared else [binder.bind(offset, path, index) for index in prompts]
        for node in nodes:
            self._validate_vector(node)
        return ValidatedSentenceCondition(prompts, nodes)

    def _validate_vector(self, node: VectorNode) -> None:
        if node in self._validated_nodes:
            return
        self._validated_nodes.add(node)
        spec, path = node.spec, node.path
        unsupported_field = _find_unsupported_field(spec)
        if unsupported_field:
            raise InvalidSpec(
                f"{path}.{unsupported_field}: a sentence's embedding is one vector, with no "
                "layers, positions, tokens or edits; use values, stored, activation, random, "
                "project and sum without such fields"
            )
        if isinstance(spec, Values) and len(spec.values) != self._info.width:
            raise InvalidSpec(
                f"{path}.values: the vector has width {len(spec.values)}, but the embeddings of "
                f"{self._info.name} have {self._info.width}"
            )
        self.donors.update(self._add_text(*donor) for donor in node.donors)
        for child in node.inputs + node.basis:
            self._validate_vector(child)

    def _collect_candidates(self, measure: Similarity, path: str) -> Candidates:
        candidates = Candidates({}, {})
        items = [
            (each, f"{path}.candidates[{index}]") for index, each in enumerate(measure.candidates)
        ]
        for text, text_path in items:
            if isinstance(text, str):
                candidates.shared.setdefault(text, text_path)
        variables = [each for each in items if isinstance(each[0], Var)]
        prompt_indices = {index for condition in self.conditions for index in condition.prompts}
        for prompt in sorted(prompt_indices):
            for var, var_path in variables:
                for text, text_path in self._binder.expand_vars([var], var_path, prompt):
                    if not isinstance(text, str):
                        raise InvalidSpec(f"{text_path}: a candidate is a text, not {text!r:.60}")
                    if text not in candidates.shared:
                        candidates.by_prompt.setdefault(prompt, {}).setdefault(text, text_path)
        for texts in (candidates.shared, *candidates.by_prompt.values()):
            for text, text_path in texts.items():
                self.texts.setdefault(text, text_path)
        max_candidates = max(map(len, candidates.by_prompt.values()), default=0)
        max_candidates += len(candidates.shared)
        _check_size(path, self.cell_count * max_candidates, _MAX_COMPARISONS, "comparisons")
        row_count = self.cell_count * min(max_candidates, measure.top_k or max_candidates)
        _check_size(path, row_count, limits.RESULT_ROWS, "rows")
        return candidates

    def _check_decode(self, measure: Decode, path: str) -> None:
        if self._info.kind != "autoencoder":
            raise InvalidSpec(
                f"{path}: {self._info.name} is a sentence encoder with no decoder; measure "
                '"similarity" to candidates, or use a model named ENCODER+DECODER'
            )
        # The decoder starts from two tokens of its own.
        self._info.check_length(measure.max_new_tokens + 2, f"{path}.max_new_tokens", "decoding")


def _find_unsupported_field(spec: Spec) -> str | None:
    """A field of `spec` that applies only to a language model."""
    match spec:
        case TokenDirection():
            return "kind"
        case Values(values=dict()):
            return "values"
        case Random(per="position"):
            return "per"
        case Activation() if spec.position is not None:
            return "position"
        case Activation() if spec.condition is not None:
            return "condition"
        case Activation() if spec.site is not None:
            return "site"
    return None if getattr(spec, "from_layer", None) is None else "from_layer"


def _check_capture(measure: Capture, path: str) -> None:
    pooling_fields = {"reduce": "mean", "over": "prompts"} if measure.over == "prompts" else {}
    for field, value in Capture.parse({"name": measure.name, **pooling_fields}):
        if getattr(measure, field) != value:
            raise InvalidSpec(
                f"{path}.{field}: a sentence model's capture holds each cell's embedding, or with "
                'reduce "mean" over "prompts" their mean; leave it out'
            )


def _check_names(request: SentenceExperiment) -> None:
    tables = [measure.table for measure in request.measures]
    check_prompt_ids(request.get_prompt_ids())
    check_unique([condition.name for condition in request.conditions], "conditions", "name")
    check_unique(tables, "measures", "name")
    if "prompts" in tables:
        raise InvalidSpec(
            f'measures[{tables.index("prompts")}].name: every result has a table "prompts"; '
            "choose another name"
        )
    reserved_names = {"prompt", "condition", *_TABLE_COLUMNS["prompts"]}
    reserved_names.update(*(_TABLE_COLUMNS[measure.kind] for measure in request.measures))
    check_request_labels(request, reserved_names)


def _check_size(path: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InvalidSpec(
            f"{path}: {count:,} {unit} are past the limit of {limit:,}; split the job",
            exceeds_limit=True,
        )
