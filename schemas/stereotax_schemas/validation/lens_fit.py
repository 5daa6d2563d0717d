"""Validates a lens fit, without a tokenizer."""

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.lens_fit import LensFit


def resolve_source_layers(request: LensFit, info: ModelInfo) -> tuple[int, ...]:
    """The source layers, ascending. Raises `InvalidSpec` if this model cannot take the fit."""
    if request.max_tokens > info.context:
        raise InvalidSpec(
            f"max_tokens: {request.max_tokens} is past the model's context of {info.context}; "
            "lower it",
            exceeds_limit=True,
        )
    if request.max_tokens < request.skip_first + 2:
        raise InvalidSpec(
            f"max_tokens: {request.max_tokens} leaves no position to fit on, since the first "
            f"{request.skip_first} and the last are left out; raise it to "
            f"{request.skip_first + 2} or more, or lower skip_first"
        )
    target, layers = info.n_layers - 1, info.resolve_layers(request.layers, "layers")
    if target in layers and (len(layers) == 1 or not isinstance(request.layers, str)):
        hint = f"choose from 0 to {target - 1}" if target else "a fit needs two blocks or more"
        raise InvalidSpec(
            f"layers: layer {target} is the last block, which is the fit's target and cannot be "
            f"a source; {hint}"
        )
    return tuple(layer for layer in layers if layer != target)


def validate_lens_fit(request: LensFit, info: ModelInfo) -> int:
    """Returns its estimated token count: a token has a backward pass per output dimension."""
    resolve_source_layers(request, info)
    return len(request.texts) * request.max_tokens * info.width
