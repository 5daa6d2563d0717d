"""The published format of Jacobian lenses, and its resumable checkpoints."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from stereotax.io.arrays import LazyArray
from stereotax.io.torch_files import write_torch_file
from stereotax.lenses.validation import has_model_name, is_directory_model, require_float_array
from stereotax.lenses.weights import LensWeights
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.lenses import LensInfo, get_matrix_key
from stereotax_schemas.records.models import ModelInfo

_FIELD_ALIASES = {
    "jacobians": "J",
    "hf_model_name": "model_id",
    "num_prompts_trained_on": "n_prompts",
    "relative_end_transport_layer": "target_layer",
    "skip_first_n_positions": "skip_first",
    "max_seq_len": "t_max",
}
"""Maps the field names of files with `parameters` and `config` to the published ones."""


def is_published_lens(fields: Any) -> bool:
    return isinstance(fields, dict) and not {"J", "jacobian_sum"}.isdisjoint(
        _flatten_fields(fields)
    )


def parse_published_lens(fields: dict[str, Any], model: ModelInfo, label: str) -> LensWeights:
    """A checkpoint gives the mean over its completed prompts."""
    fields = _flatten_fields(fields)
    _check_provenance(fields, model, label)
    is_checkpoint = "J" not in fields
    key, count_key = ("jacobian_sum", "n_done") if is_checkpoint else ("J", "n_prompts")
    matrices, n_prompts = fields[key], _get_integer(fields, count_key, 1, label)
    if not isinstance(matrices, dict) or {type(layer) for layer in matrices} != {int}:
        raise InvalidSpec(f'{label}: "{key}" must map each layer index to its matrix')
    layers = sorted(matrices)
    source_layers = fields.get("source_layers", layers)
    source_layers = source_layers.load() if isinstance(source_layers, LazyArray) else source_layers
    if np.array(source_layers, dtype=object).tolist() != layers:
        raise InvalidSpec(
            f'{label}: "source_layers" is {source_layers!r:.200}, but "{key}" has {layers}'
        )
    if layers[0] < 0:
        raise InvalidSpec(f"{label}: layer {layers[0]} is negative; number the layers from 0")
    if is_checkpoint:
        first_matrix = matrices[layers[0]]
        width = first_matrix.shape[0] if isinstance(first_matrix, LazyArray) else model.width
    else:
        width = _get_integer(fields, "d_model", 1, label)
    tensors = {}
    for layer in layers:
        matrix = require_float_array(matrices[layer], (width, width), label, f"layer {layer}")
        if is_checkpoint:
            matrix = matrix.map(lambda total: total.astype(np.float32) / n_prompts, np.float32)
        tensors[get_matrix_key(layer)] = matrix
    skip_first, max_tokens = (
        _get_integer(fields, key, 0, label) if key in fields else None
        for key in ("skip_first", "t_max")
    )
    info = LensInfo(
        layers=tuple(layers),
        width=width,
        n_prompts=n_prompts,
        max_tokens=max_tokens,
        skip_first=skip_first,
    )
    return LensWeights(info, tensors)


def _flatten_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Merge the file's nested sections into one dict, with the names of the published format."""
    sections = [*(fields.get(key) for key in ("parameters", "config", "provenance")), fields]
    return {
        _FIELD_ALIASES.get(key, key): value
        for section in sections
        if isinstance(section, dict)
        for key, value in section.items()
        if value is not None
    }


def _check_provenance(fields: dict[str, Any], model: ModelInfo, label: str) -> None:
    model_id = str(fields.get("model_id") or model.name)
    if not has_model_name(model, model_id):
        fix = "use a lens of this model"
        if is_directory_model(model):
            fix += f", or if it is a copy of that one, name its directory {Path(model_id).name:.80}"
        raise InvalidSpec(
            f"{label}: it was fitted for {model_id:.200}, not for {model.name}; {fix}"
        )
    target = fields.get("target_layer", -1)
    if type(target) is not int or target not in (-1, model.n_layers - 1):
        raise InvalidSpec(
            f"{label}: it was fitted towards layer {target!r:.20}, but the last block of "
            f"{model.name} is {model.n_layers - 1}; use a lens of this model and that target"
        )
    for key, expected in (("capture_point", "block_output"), ("stream_reduce", "none")):
        if str(fields.get(key, expected)) != expected:
            raise InvalidSpec(
                f'{label}: its "{key}" is {fields[key]!r:.40}, but a lens reads the residual '
                f'stream after a block; use one whose "{key}" is "{expected}"'
            )


def check_publishable(info: LensInfo, label: str) -> None:
    if info.method == "tuned":
        unsupported = "a tuned lens's biases"
    elif info.control:
        unsupported = f"that it is a {info.control} control, not a fitted lens"
    elif not info.n_prompts:
        unsupported = "a lens without n_prompts"
    else:
        return
    raise InvalidSpec(
        f"{label}: the .pt format cannot store {unsupported}; save it as .safetensors"
    )


def write_published_lens(lens: LensWeights, file: BinaryIO, label: str) -> None:
    info, matrices = lens.info, {}
    for layer in info.layers:
        with np.errstate(over="ignore"):
            matrices[layer] = lens.load_matrix(layer).astype(np.float16)
        if not np.isfinite(matrices[layer]).all():
            raise InvalidSpec(
                f"{label}: layer {layer} reaches {np.abs(lens.load_matrix(layer)).max():.3g}, "
                "above float16's maximum of 65504; save it as .safetensors"
            )
    fields = {"J": matrices, "n_prompts": info.n_prompts, "source_layers": list(info.layers)}
    write_torch_file(fields | {"d_model": info.width}, file)


def _get_integer(fields: dict[str, Any], key: str, minimum: int, label: str) -> int:
    value = fields.get(key)
    if type(value) is not int or value < minimum:
        actual = f"{value!r:.40}" if key in fields else "missing"
        raise InvalidSpec(f'{label}: "{key}" is {actual}; expected an integer of {minimum} or more')
    return value
