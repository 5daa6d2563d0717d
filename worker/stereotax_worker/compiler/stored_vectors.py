"""The values of `stored` vectors: tensors of a safetensors artifact."""

import json
import os
from collections.abc import Sequence
from io import BytesIO

import numpy as np

from stereotax_schemas.errors import InvalidSpec, suggest_name
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.vectors import Stored
from stereotax_schemas.tensor_files import TensorFile
from stereotax_schemas.validation.sites import find_layer_indices
from stereotax_worker.models.weight_cache import Artifacts
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.tensor_files import read_tensor

_MAX_PRELOADED_BYTES = 2**25
"""Of a larger artifact, only the tensors in use are read."""


class StoredVectors:
    def __init__(self, artifacts: Artifacts, info: ModelInfo) -> None:
        self._artifacts, self._info = artifacts, info
        self._files: dict[str, TensorFile] = {}
        """By artifact id."""

    def read(self, spec: Stored, layers: Sequence[int], path: str) -> Array:
        """float64 [layers, width]"""
        file = self._open_file(spec.artifact, f"{path}.artifact")
        path = f"{path}.key"
        if spec.key not in file:
            raise InvalidSpec(
                f'{path}: the artifact has no tensor "{spec.key}"; '
                f"{suggest_name(spec.key, file.names)}"
            )
        tensor, metadata = read_tensor(file, spec.key, path), file.metadata
        layers_json = metadata.get(f"layers/{spec.key}", metadata.get("layers"))
        if layers_json is None and set(tensor.shape[:-1]) == {1}:  # such as [1, width]
            tensor = tensor.flatten()
        if tensor.ndim not in (1, 2) or not tensor.is_floating_point():
            raise InvalidSpec(
                f"{path}: the tensor is {tensor.dtype} of shape {list(tensor.shape)}; a vector is "
                "floating-point, [width] or [layers, width]"
            )
        if tensor.ndim == 1:
            tensor = tensor.expand(len(layers), -1)
        else:
            row_layers = self._parse_row_layers(layers_json, len(tensor), path)
            tensor = tensor[find_layer_indices(row_layers, layers, self._info, path)]
        values = tensor.double().numpy()
        if not np.isfinite(values).all():
            raise InvalidSpec(f"{path}: the tensor holds NaN or infinity; upload finite numbers")
        return values

    def _parse_row_layers(self, layers_json: str | None, row_count: int, path: str) -> list[int]:
        """The layer of each row of a tensor. Without metadata, it must have every layer."""
        all_layers = list(range(self._info.n_layers))
        try:
            layers = all_layers if layers_json is None else json.loads(layers_json)
        except ValueError:
            layers = None
        if not isinstance(layers, list) or [type(layer) for layer in layers] != [int] * row_count:
            raise InvalidSpec(
                f"{path}: the tensor has {row_count} rows; give one for each of the model's "
                f"{self._info.n_layers} layers, or list its {row_count} layers in the metadata "
                '"layers"'
            )
        return layers

    def _open_file(self, artifact: str, path: str) -> TensorFile:
        if artifact not in self._files:
            if not (file := self._artifacts.open(artifact)):
                raise InvalidSpec(f"{path}: you have no artifact {artifact}; upload it first")
            is_small = file.seek(0, os.SEEK_END) <= _MAX_PRELOADED_BYTES
            file.seek(0)
            self._files[artifact] = TensorFile(BytesIO(file.read()) if is_small else file)
        return self._files[artifact]
