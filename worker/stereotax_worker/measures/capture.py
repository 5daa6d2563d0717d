"""States, their means or their Gram matrices, stored as an artifact."""

from functools import cached_property
from math import prod

import numpy as np
import pyarrow as pa
from torch import Tensor

from stereotax_schemas.specs.measures import Capture
from stereotax_worker.measures.base import Columns, MeasureCost, Reduction, count_positions
from stereotax_worker.measures.requests import CellBatch, ReadRequest, RequestTable
from stereotax_worker.measures.states import ValueExecutor
from stereotax_worker.tensor_ops.ragged import Array, split_evenly
from stereotax_worker.tensor_ops.resumable import Resumable
from stereotax_worker.tensor_ops.transfer import download, get_widest_float, upload

CAPTURE_COPIES = 3
"""Of a chunk's tensors that are in memory at once."""


class CaptureExecutor(ValueExecutor[Capture]):
    """Its partial results have a row for each tensor, which `finish` moves into an artifact."""

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of one captured tensor."""
        width = self.model.info.get_site_width(self.spec.site)
        return (len(self.layers), *[width] * (2 if self.spec.reduce == "gram" else 1))

    def count_tensors(self, reads: list[ReadRequest]) -> int:
        """Count the tensors that one cell does not share with others."""
        if self.spec.over == "prompts":
            return 0
        return len(reads) if self.spec.reduce else count_positions(reads)

    def estimate_cost(self, reads: list[ReadRequest]) -> MeasureCost:
        state_bytes = self.estimate_state_bytes(
            count_positions(reads) * len(self.layers), self.shape[1]
        )
        tensor_count = self.count_tensors(reads)
        return MeasureCost(
            tensor_count * len(self.layers),
            state_bytes + CAPTURE_COPIES * 4 * tensor_count * prod(self.shape),
        )

    def start(self, batch: CellBatch) -> Reduction:
        requests = batch.request(self.get_reads)
        get_values = self.record_values(batch, requests)
        return lambda output: self._reduce(batch, requests, *get_values(output))

    def _reduce(
        self, batch: CellBatch, requests: RequestTable, values: Tensor, rows: Array
    ) -> Resumable[Columns]:
        entries = np.flatnonzero(rows[:, 0] >= 0)
        if self.spec.reduce is None:
            (states,) = yield from download(values.float())
            return self.get_key_columns(requests, entries) | {
                "position": requests.positions[entries],
                "tensor": _build_tensor_column(states[rows[entries]]),
            }
        is_pooled = self.spec.over == "prompts"
        keys = (
            batch.payload.cells["condition"][requests.cells]
            if is_pooled
            else requests.group_indices
        )
        entries = entries[np.argsort(keys[entries], kind="stable")]
        _, starts, counts = np.unique(keys[entries], return_index=True, return_counts=True)
        tensors = yield from self._reduce_groups(values, rows[entries], starts, counts)
        first = entries[starts]
        key_columns = (
            {"cell": requests.cells[first]} if is_pooled else self.get_key_columns(requests, first)
        )
        return key_columns | {"n_tokens": counts, "tensor": _build_tensor_column(tensors)}

    def _reduce_groups(
        self, values: Tensor, rows: Array, starts: Array, counts: Array
    ) -> Resumable[Array]:
        """A tensor for each range of `rows` [tokens, layers]. Ranges of one length are batched."""
        tensors = np.empty((len(counts), *self.shape), np.float32)
        for count in np.unique(counts).tolist():
            groups = np.flatnonzero(counts == count)
            group_bytes = 8 * (count * prod(self.shape[:2]) + prod(self.shape))
            for block in split_evenly(len(groups), max(self.model.scratch_bytes // group_bytes, 1)):
                indices = rows[starts[groups[block], None] + np.arange(count)].swapaxes(1, 2)
                states = values[
                    upload(indices, values.device)
                ].float()  # [groups, layers, count, width]
                if self.spec.reduce == "gram":
                    reduced = states.mT @ states
                else:
                    reduced = states.mean(2, dtype=get_widest_float(states.device))
                (tensors[groups[block]],) = yield from download(reduced)
        return tensors


def _build_tensor_column(tensors: Array) -> pa.Array:
    offsets = np.arange(len(tensors) + 1) * prod(tensors.shape[1:])
    return pa.LargeListArray.from_arrays(offsets, tensors.reshape(-1))
