"""Sorts token sequences so that those with a common prefix are adjacent."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stereotax_worker.compiler.yield_timer import YieldTimer
from stereotax_worker.tensor_ops.ragged import Array, RaggedArray, expand_ranges, iter_groups
from stereotax_worker.tensor_ops.resumable import Resumable

_BLOCK_TOKENS = 2**18
"""Tokens compared at once, which bounds the memory and the time between yields."""


def sort_by_prefix(
    tokens: RaggedArray, primary_keys: Array | None = None
) -> Resumable[tuple[Array, Array]]:
    """A stable order, and in that order each sequence's common prefix length with the previous.

    With `primary_keys`, the tokens only break their ties.
    """
    items = np.ascontiguousarray(tokens.items, np.int32)
    byte_offsets = items.itemsize * tokens.offsets.astype(np.int64)
    keys = pa.LargeBinaryArray.from_buffers(
        pa.large_binary(),
        len(byte_offsets) - 1,
        [None, pa.py_buffer(byte_offsets), pa.py_buffer(items)],
    )
    order = pc.sort_indices(keys).to_numpy().astype(np.int64)
    if primary_keys is not None:
        order = order[primary_keys[order].argsort(kind="stable")]

    starts, lengths = tokens.offsets[order], tokens.lengths[order]
    shared_lengths = np.minimum(lengths, np.roll(lengths, 1))  # an upper bound until compared
    shared_lengths[:1] = 0
    distances, timer = np.roll(starts, 1) - starts, YieldTimer()
    for block in iter_groups(shared_lengths.cumsum() // _BLOCK_TOKENS):
        yield from timer.yield_if_due()
        rows, item_indices = expand_ranges(starts[block], shared_lengths[block])
        differs = items[item_indices] != items[item_indices + distances[block][rows]]
        rows, item_indices = rows[differs], item_indices[differs]
        np.minimum.at(shared_lengths[block], rows, item_indices - starts[block][rows])
    return order, shared_lengths
