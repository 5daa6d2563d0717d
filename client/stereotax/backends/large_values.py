"""Moves a spec's long `values` vectors into an artifact, which needs no JSON parsing."""

from collections.abc import Callable
from typing import Any

import numpy as np
from pydantic import BaseModel

from stereotax.io.arrays import to_safetensors
from stereotax.io.files import FileContent
from stereotax_schemas.gc_pause import pause_gc
from stereotax_schemas.specs.experiment import Request
from stereotax_schemas.specs.vectors import Stored, Values


@pause_gc()
def upload_values(request: Request, upload: Callable[[FileContent], str]) -> Request:
    tensors: dict[str, Any] = {}
    layers: dict[str, list[int]] = {}
    keys: dict[int, str] = {}

    def collect_values(vector: Values) -> Values:
        is_per_layer = isinstance(vector.values, dict)
        rows = list(vector.values.values()) if isinstance(vector.values, dict) else [vector.values]
        # Rows of unequal length stay in the spec, whose validation rejects them.
        if id(vector) not in keys and len(set(map(len, rows))) == 1:
            key = keys[id(vector)] = f"values-{len(keys)}"
            tensors[key] = np.array(rows if is_per_layer else rows[0], dtype=np.float64)
            if isinstance(vector.values, dict):
                layers[key] = list(vector.values)
        return vector

    def to_stored(vector: Values) -> Values | Stored:
        if id(vector) not in keys:
            return vector
        return Stored(artifact=artifact, key=keys[id(vector)], from_layer=vector.from_layer)

    _replace_values(request, collect_values)
    if not tensors:
        return request
    artifact = upload(to_safetensors(tensors, layers))
    stored: Request = _replace_values(request, to_stored)
    return stored


def _replace_values(node: Any, replace: Callable[[Values], Any]) -> Any:
    if node is None or isinstance(node, (str, int, float)):
        return node
    if isinstance(node, dict):
        return {name: _replace_values(value, replace) for name, value in node.items()}
    if isinstance(node, list):
        return [_replace_values(value, replace) for value in node]
    if isinstance(node, Values):
        return replace(node)
    if isinstance(node, BaseModel) and (fields := _replace_values(vars(node), replace)) != vars(
        node
    ):
        return node.model_copy(update=fields)
    return node
