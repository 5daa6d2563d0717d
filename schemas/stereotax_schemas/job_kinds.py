"""The registry of job kinds: each one's request type, validator and route."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from stereotax_schemas.errors import InvalidSpec, suggest_name
from stereotax_schemas.gc_pause import pause_gc
from stereotax_schemas.records.models import MODEL_KINDS, ModelInfo, ModelKind
from stereotax_schemas.specs.experiment import Experiment, Request, Tokenize
from stereotax_schemas.specs.lens_fit import LensFit
from stereotax_schemas.specs.sentences import SentenceExperiment
from stereotax_schemas.validation.experiment import validate_prompt_request
from stereotax_schemas.validation.lens_fit import validate_lens_fit
from stereotax_schemas.validation.sentences import validate_sentences


class JobKind(NamedTuple):
    request_type: type[Request]
    validate: Callable[[Any, ModelInfo], int]
    """Raises `InvalidSpec`, or returns the job's estimated token count. Needs no tokenizer."""
    route: str | None
    """The POST route under `/v1` that submits it. None if it has only a synchronous route."""
    model_kinds: tuple[ModelKind, ...] = ("language",)


JOB_KINDS = {
    "experiment": JobKind(Experiment, validate_prompt_request, "/jobs"),
    "tokenize": JobKind(Tokenize, validate_prompt_request, None),
    "lens_fit": JobKind(LensFit, validate_lens_fit, "/lenses"),
    "sentences": JobKind(
        SentenceExperiment, validate_sentences, "/sentences", ("encoder", "autoencoder")
    ),
}
_SENTENCE_HINT = 'a SentenceExperiment ("kind": "sentences"; POST /v1/sentences)'


def get_kind_name(request: Request) -> str:
    """The kind of the most derived registered class, since `Experiment` extends `Tokenize`."""
    names = {kind.request_type: name for name, kind in JOB_KINDS.items()}
    return next(names[base] for base in type(request).__mro__ if base in names)


def check_model_kind(request: Request, info: ModelInfo) -> None:
    kind = JOB_KINDS[get_kind_name(request)]
    if info.kind not in kind.model_kinds:
        expected_kinds = " or ".join(MODEL_KINDS[each] for each in kind.model_kinds)
        suggestion = "an Experiment" if info.kind == "language" else _SENTENCE_HINT
        raise InvalidSpec(
            f"model: {info.name} is {MODEL_KINDS[info.kind]}, and {kind.request_type.__name__} "
            f"needs {expected_kinds}; choose another model, or send {suggestion}"
        )


def validate_request(request: Request, info: ModelInfo) -> int:
    check_model_kind(request, info)
    return JOB_KINDS[get_kind_name(request)].validate(request, info)


def find_served_model(name: str, served: Sequence[ModelInfo]) -> ModelInfo:
    """The served model that a request's `model` names."""
    for info in served:
        if name in (info.name, info.pinned_name):
            return info
    hint = suggest_name(name, (info.name for info in served))
    raise InvalidSpec(f'model: "{name:.200}" is not served here; {hint}')


@pause_gc()
def parse_request(request: Request | Mapping[str, Any]) -> Request:
    """Validate `request` again. A dict is a `SentenceExperiment` if it has `kind`."""
    if not isinstance(request, Request):
        is_sentence_request = isinstance(request, Mapping) and "kind" in request
        return (SentenceExperiment if is_sentence_request else Experiment).parse(request)
    for kind in JOB_KINDS.values():
        if kind.route and isinstance(request, kind.request_type):
            return kind.request_type.parse(request)
    type_names = ", ".join(kind.request_type.__name__ for kind in JOB_KINDS.values() if kind.route)
    raise InvalidSpec(f"request: a {type(request).__name__} is not a job; give one of {type_names}")
