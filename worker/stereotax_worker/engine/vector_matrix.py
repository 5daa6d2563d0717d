"""The vectors of a chunk at one site.

A sweep can have a different sum of a few terms in every cell. Such rows are stored as indices and
weights, and evaluated on the device, so that the host copies each term once and adds nothing up.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from stereotax_worker.tensor_ops.ragged import Array, split_evenly
from stereotax_worker.tensor_ops.transfer import get_widest_float, upload

CANCELLATION_TOLERANCE = 1e-6
"""A sum that is at most this fraction of its largest term is rounding error, and becomes zero.
Sizes are maximum norms."""

_CPU_SCRATCH_ELEMENTS = 2**16  # stays in the cache
_GPU_SCRATCH_ELEMENTS = 2**23


@dataclass(frozen=True)
class WeightedSums:
    """Row i is the sum over k of `weights[i, k] * terms[term_indices[i, k]]`."""

    terms: Array
    """float32 or float64 [distinct_terms, site_width]"""
    term_indices: Array
    """[row_count, term_count]"""
    weights: Array
    """float64 [row_count, term_count]"""

    def __len__(self) -> int:
        return len(self.weights)

    def evaluate(self, device: torch.device) -> Tensor:
        """float32 [row_count, site_width], computed in the device's widest float type."""
        terms, weights = self.terms, self.weights
        if get_widest_float(device) == torch.float32:
            terms, weights = terms.astype(np.float32), weights.astype(np.float32)
        table = upload(terms, device)
        indices, factors = upload(self.term_indices.T, device), upload(weights.T, device)
        term_sizes = torch.maximum(table.amax(1), -table.amin(1))  # [distinct_terms]
        largest_terms = (factors.abs() * term_sizes[indices]).amax(0)  # [row_count]
        # An infinite term must stay visible, so that the sum is rejected.
        thresholds = (CANCELLATION_TOLERANCE * largest_terms).nan_to_num_(posinf=-1)

        result = table.new_empty((len(self), table.shape[1]), dtype=torch.float32)
        scratch_elements = _CPU_SCRATCH_ELEMENTS if device.type == "cpu" else _GPU_SCRATCH_ELEMENTS
        for rows in split_evenly(len(self), max(scratch_elements // table.shape[1], 1)):
            products = (
                table.index_select(0, index) * factor[:, None]
                for index, factor in zip(indices[:, rows], factors[:, rows], strict=True)
            )
            total = next(products)
            for product in products:
                total += product
            is_cancelled = total.abs().amax(1) <= thresholds[rows]
            result[rows].copy_(total).masked_fill_(is_cancelled[:, None], 0)
        return result


class VectorMatrix:
    """The rows of several blocks, in order. An array block is float32 [row_count, site_width]."""

    def __init__(self, *blocks: Array | WeightedSums) -> None:
        self._blocks = blocks

    def __len__(self) -> int:
        return sum(map(len, self._blocks))

    def to_device(self, device: torch.device) -> Tensor:
        """Contiguous float32 [row_count, site_width]. Does not wait for the device."""
        tensors = [
            block.evaluate(device) if isinstance(block, WeightedSums) else upload(block, device)
            for block in self._blocks
        ]
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

    def to_arrays(self) -> dict[str, Array]:
        arrays: dict[str, Array] = {}
        for index, block in enumerate(self._blocks):
            fields = vars(block) if isinstance(block, WeightedSums) else {"rows": block}
            arrays |= {f"{index}/{name}": array for name, array in fields.items()}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        fields_by_block: defaultdict[int, dict[str, Array]] = defaultdict(dict)
        for key, array in arrays.items():
            index, name = key.split("/")
            fields_by_block[int(index)][name] = array
        ordered = (fields_by_block[index] for index in range(len(fields_by_block)))
        return cls(*(each["rows"] if "rows" in each else WeightedSums(**each) for each in ordered))

    @classmethod
    def concatenate(cls, matrices: Sequence[Self]) -> Self:
        return cls(*(block for matrix in matrices for block in matrix._blocks))
