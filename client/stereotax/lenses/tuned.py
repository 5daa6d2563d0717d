"""Checkpoints of the tuned-lens package: a directory with `config.json` and `params.pt`."""

import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from stereotax.lenses.validation import has_model_name, is_directory_model, require_float_array
from stereotax.lenses.weights import LensWeights
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.lenses import LensInfo, get_bias_key, get_matrix_key
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.base import load_json

CONFIG_FILE, PARAMETERS_FILE = "config.json", "params.pt"
_COMMIT_HASH = re.compile("[0-9a-f]{40}")


class _Config(BaseModel):
    base_model_name_or_path: str
    d_model: int
    num_hidden_layers: int
    bias: bool = True
    base_model_revision: str | None = None
    lens_type: str = "linear_tuned_lens"


def is_tuned_lens(fields: Any) -> bool:
    return isinstance(fields, dict) and "0.weight" in fields


def parse_tuned_lens(
    fields: dict[str, Any], config_file: Path, model: ModelInfo, label: str
) -> LensWeights:
    """Translator i maps the *input* of block i to h + Wh + b, so it is the lens of layer i − 1.

    Translator 0 reads the embeddings, which are no layer's output, and is omitted.
    """
    config = _read_config(config_file, label)
    _check_model(config, model, label)
    layer_count, width = config.num_hidden_layers, config.d_model
    parameter_names = ("weight", "bias") if config.bias else ("weight",)
    expected_keys = {f"{index}.{name}" for index in range(layer_count) for name in parameter_names}
    if mismatched_keys := fields.keys() ^ expected_keys:
        raise InvalidSpec(
            f"{label}: {min(map(str, mismatched_keys))!r:.60} is missing or unexpected, for the "
            f"{layer_count} linear translators that its {CONFIG_FILE} describes"
        )
    tensors = {}
    for index in range(1, layer_count):
        key = f"{index}.weight"
        weight = require_float_array(fields[key], (width, width), label, key)
        tensors[get_matrix_key(index - 1)] = weight.map(_add_identity, np.float32)
        if config.bias:
            bias = require_float_array(fields[f"{index}.bias"], (width,), label, f"{index}.bias")
            tensors[get_bias_key(index - 1)] = bias.map(np.asarray, np.float32)
    return LensWeights(
        LensInfo(method="tuned", layers=tuple(range(layer_count - 1)), width=width), tensors
    )


def _add_identity(matrix: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(matrix + np.eye(len(matrix), dtype=np.float32))


def _read_config(file: Path, label: str) -> _Config:
    try:
        config = _Config.model_validate(load_json(file.read_bytes()))
    except OSError as error:
        raise InvalidSpec(
            f"{label}: a tuned lens needs its {CONFIG_FILE} in its directory ({error.strerror})"
        ) from None
    except ValidationError as error:
        detail = error.errors()[0]
        raise InvalidSpec(
            f"{label}: its {CONFIG_FILE} is not a tuned lens's "
            f"({'.'.join(map(str, detail['loc']))}: {detail['msg']})"
        ) from None
    except ValueError as error:
        raise InvalidSpec(f"{label}: its {CONFIG_FILE} is not valid JSON: {error}") from None
    if config.lens_type != "linear_tuned_lens":
        raise InvalidSpec(f"{label}: a {config.lens_type:.60} is not a linear tuned lens")
    return config


def _check_model(config: _Config, model: ModelInfo, label: str) -> None:
    base_model, base_revision = config.base_model_name_or_path, config.base_model_revision or "main"
    if (config.num_hidden_layers, config.d_model) != (model.n_layers, model.width):
        raise InvalidSpec(
            f"{label}: the lens was tuned for {base_model}, of {config.num_hidden_layers} layers "
            f"and width {config.d_model}, but {model.name} has {model.n_layers} and {model.width}; "
            "use a lens of this model"
        )
    revision = model.name.partition("@")[2] or "main"
    has_same_name = has_model_name(model, base_model)
    # A directory has no branch or commit to compare.
    if has_same_name and (is_directory_model(model) or base_revision in (revision, model.revision)):
        return
    mismatch = f"{label}: the lens was tuned for {base_model}@{base_revision}, not for {model.name}"
    if not has_same_name or not (
        _COMMIT_HASH.fullmatch(base_revision) or _COMMIT_HASH.fullmatch(revision)
    ):
        raise InvalidSpec(
            f"{mismatch}; use a lens of this model, or if both names are the same model, load a "
            f"copy whose {CONFIG_FILE} names it"
        )
    # Most commits change only the model card, so a different commit is not an error.
    warnings.warn(
        f"{mismatch} at {model.revision}; check that the weights are the same", stacklevel=1
    )
