"""Evaluates vector specs as offsets of embeddings: [1, 1, width], for one layer and position."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.vectors import Stored, Values
from stereotax_schemas.validation.binding import VectorNode
from stereotax_worker.compiler.algebra import (
    LazyVector,
    define_derived_vector,
)
from stereotax_worker.compiler.stored_vectors import StoredVectors
from stereotax_worker.models.weight_cache import Artifacts
from stereotax_worker.tensor_ops.ragged import Array


class _StoredOffsets(StoredVectors):
    def _parse_row_layers(self, layers_json: str | None, row_count: int, path: str) -> list[int]:
        if row_count != 1:
            raise InvalidSpec(
                f"{path}: the tensor has {row_count} rows, and an offset is one; upload that row, "
                'or capture with reduce "mean" over "prompts"'
            )
        return [0]


class OffsetBuilder:
    """`add` checks a vector, and returns a function to call once its donors are embedded."""

    def __init__(
        self,
        info: ModelInfo,
        artifacts: Artifacts,
        seed: int,
        get_embedding: Callable[[str], Array],
    ) -> None:
        self._info = info
        self._seed = seed
        self._get_embedding = get_embedding
        self._stored = _StoredOffsets(artifacts, info)
        self._vectors: dict[VectorNode, LazyVector] = {}

    def add(self, node: VectorNode) -> LazyVector:
        if node not in self._vectors:
            self._vectors[node] = cache(self._build_vector(node))
        return self._vectors[node]

    def _build_vector(self, node: VectorNode) -> LazyVector:
        spec, width = node.spec, self._info.width
        match spec:
            case Values():
                # Rounded to float32, as the client does when it uploads a large spec's values.
                return lambda: np.array([[spec.values]], np.float32).astype(np.float64)
            case Stored():
                values = self._stored.read(spec, [0], node.path)
                if values.shape[1] != width:
                    raise InvalidSpec(
                        f"{node.path}.key: the vector has width {values.shape[1]}, but the "
                        f"embeddings of {self._info.name} have {width}"
                    )
                return lambda: values[None]
        if node.donors:
            texts = [donor.text or "" for donor, _ in node.donors]
            return partial(self._compute_mean_embedding, texts)
        return define_derived_vector(node, self._seed, self.add, [0], [-1], width)

    def _compute_mean_embedding(self, texts: list[str]) -> Array:
        mean: Array = np.stack([self._get_embedding(text) for text in texts]).mean(0, np.float64)
        return mean[None, None]
