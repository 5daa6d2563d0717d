"""Gathers the states that rows of a capture table refer to, from their artifacts.

A row's state is `tensors[key][index]` in the safetensors file `artifact`. A capture has a tensor
for each token, so rows are converted to byte offsets and copied a block of the file at a time.
"""

import math
from collections.abc import Callable
from typing import IO

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.tensor_files import BLOCK_BYTES, TensorFile

_STATE_DTYPE = np.dtype("<f4")


def read_states(
    rows: pd.DataFrame, open_artifact: Callable[[str], IO[bytes]]
) -> NDArray[np.float32]:
    columns = ["artifact", "key", "index"]
    if rows.empty or any(name not in rows or rows[name].hasnans for name in columns):
        raise InvalidSpec("rows: expected a capture's table, or at least one row of it")
    artifact_codes, artifacts = rows["artifact"].factorize()
    states = None
    for code, artifact in enumerate(artifacts):
        row_indices = np.flatnonzero(artifact_codes == code)
        with open_artifact(artifact) as file:
            offsets, shapes = _locate_states(file, rows[["key", "index"]].iloc[row_indices])
            if states is None:
                states = np.empty((len(rows), *min(shapes)), _STATE_DTYPE)
            if shapes != {states.shape[1:]}:
                raise InvalidSpec("rows: they belong to captures with different shapes")
            _copy_states(file, offsets, states, row_indices)
    assert states is not None
    return states


def _locate_states(
    file: IO[bytes], rows: pd.DataFrame
) -> tuple[NDArray[np.int64], set[tuple[int, ...]]]:
    """Return each row's byte offset, and the set of the states' shapes.

    The parsed header takes about 700 bytes per tensor, and is freed before any state is read.
    """
    tensors = TensorFile(file)
    key_codes, keys = rows["key"].factorize()
    tensor_offsets, lengths, shapes = [], [], set()
    for key in map(str, keys.tolist()):
        layout = tensors.get_layout(key) if key in tensors else None
        if layout is None or layout.dtype != "F32" or not layout.shape:
            raise InvalidSpec(f"rows: the key {key!r:.80} is not a captured tensor of its artifact")
        tensor_offsets.append(tensors.get_offset(key))
        lengths.append(layout.shape[0])
        shapes.add(tuple(layout.shape[1:]))
    indices = rows["index"].to_numpy(np.int64)
    if (is_invalid := (indices < 0) | (indices >= np.take(lengths, key_codes))).any():
        raise InvalidSpec(f"rows: the index {indices[is_invalid][0]} is out of range for its key")
    state_bytes = math.prod(min(shapes)) * _STATE_DTYPE.itemsize
    return np.take(tensor_offsets, key_codes) + indices * state_bytes, shapes


def _copy_states(
    file: IO[bytes],
    offsets: NDArray[np.int64],
    states: NDArray[np.float32],
    row_indices: NDArray[np.intp],
) -> None:
    """Copy the state at `offsets[i]` of `file` to `states[row_indices[i]]`."""
    target = states.reshape(len(states), -1).view(np.uint8)  # [rows, state_bytes]
    state_bytes = target.shape[1]
    order = np.argsort(offsets)
    block_starts = np.flatnonzero(np.diff(offsets[order] // BLOCK_BYTES)) + 1
    for group in np.split(order, block_starts):
        start, stop = int(offsets[group[0]]), int(offsets[group[-1]]) + state_bytes
        file.seek(start)
        block = np.frombuffer(file.read(stop - start), np.uint8)
        states_by_offset = sliding_window_view(block, state_bytes)  # [offsets, state_bytes]
        target[row_indices[group]] = states_by_offset[offsets[group] - start]
