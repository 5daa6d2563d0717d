"""A lens's tensors, which are loaded one at a time, and the control lenses derived from them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stereotax.io.arrays import LazyArray, serialize_arrays
from stereotax.io.files import FileContent
from stereotax_schemas.records.lenses import PERMUTATION_KEY, LensInfo, get_matrix_key


@dataclass(frozen=True)
class LensWeights:
    info: LensInfo
    tensors: dict[str, LazyArray]

    def serialize(self) -> FileContent:
        return serialize_arrays(self.tensors, self.info.to_metadata())

    def load_matrix(self, layer: int) -> NDArray[np.float32]:
        return self.tensors[get_matrix_key(layer)].load().astype(np.float32, copy=False)

    def replace(self, tensors: dict[str, LazyArray], **info_fields: Any) -> "LensWeights":
        """A copy with `tensors` and `info_fields` added or replaced."""
        return LensWeights(self.info.model_copy(update=info_fields), self.tensors | tensors)


def create_random_control(lens: LensWeights, seed: int) -> LensWeights:
    """Replace each matrix by A·diag(s)·Bᵀ: s is its singular values, A and B random orthogonal."""

    def randomize(layer: int, matrix: NDArray[Any]) -> Any:
        rng = np.random.default_rng([seed, layer])
        singular_values = np.linalg.svdvals(matrix.astype(np.float32, copy=False))
        left, right = _sample_orthogonal(rng, len(matrix)), _sample_orthogonal(rng, len(matrix))
        return (left * singular_values) @ right.T

    matrices = {
        key: lens.tensors[key].map(partial(randomize, layer), np.float32)
        for layer in lens.info.layers
        for key in [get_matrix_key(layer)]
    }
    return lens.replace(matrices, control="random", seed=seed, agreement={})


def create_permuted_control(lens: LensWeights, seed: int, vocab_size: int) -> LensWeights:
    permutation = np.random.default_rng(seed).permutation(vocab_size).astype(np.int64)
    tensors = {PERMUTATION_KEY: LazyArray.from_array(permutation)}
    return lens.replace(tensors, control="permuted", seed=seed, agreement={})


def _sample_orthogonal(rng: np.random.Generator, width: int) -> NDArray[np.float32]:
    q, r = np.linalg.qr(rng.standard_normal((width, width), dtype=np.float32))
    # Without the sign correction, Q follows the factorization's convention and is not uniform.
    uniform: NDArray[np.float32] = q * np.copysign(1, np.diagonal(r))
    return uniform
