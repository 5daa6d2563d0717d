"""Checks of a lens file's tensors, and of the model that it names."""

from pathlib import Path
from typing import Any

import numpy as np

from stereotax.io.arrays import LazyArray
from stereotax.lenses.weights import LensWeights
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.lenses import PERMUTATION_KEY
from stereotax_schemas.records.models import ModelInfo


def require_float_array(value: Any, shape: tuple[int, ...], label: str, field: str) -> LazyArray:
    if isinstance(value, LazyArray) and value.dtype.kind == "f" and value.shape == shape:
        return value
    actual = type(value).__name__
    if isinstance(value, LazyArray):
        actual = f"{value.dtype} of shape {list(value.shape)}"
    raise InvalidSpec(f"{label}: {field} must be floats of shape {list(shape)}, not {actual}")


def validate_weights(weights: LensWeights, model: ModelInfo, label: str) -> None:
    weights.info.check_model(model, label)
    for key, tensor in weights.tensors.items():
        if not np.isfinite(tensor.load()).all():
            raise InvalidSpec(f"{label}: {key} has NaN or infinite values; fit the lens again")
    permutation = weights.tensors.get(PERMUTATION_KEY)
    if permutation and not np.array_equal(np.sort(permutation.load()), np.arange(model.vocab_size)):
        raise InvalidSpec(
            f'{label}: "{PERMUTATION_KEY}" does not permute the {model.vocab_size} token ids of '
            f"{model.name}; create the control again"
        )


def is_directory_model(model: ModelInfo) -> bool:
    return model.revision.startswith("sha256:")


def has_model_name(model: ModelInfo, name: str) -> bool:
    """Ignores the owner, since a repository such as "gpt2" can move to "openai-community/gpt2"."""
    path = Path(model.name if is_directory_model(model) else model.name.partition("@")[0])
    if path.parent.name == "snapshots":  # the hub's cache: models--OWNER--NAME/snapshots/COMMIT
        path = path.parent.parent
    names = {path.name.lower(), path.name.rpartition("--")[2].lower()}
    return Path(name.partition("@")[0]).name.lower() in names or name == model.name
