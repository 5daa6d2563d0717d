"""Chunks, partial results and job metadata as bytes, with nothing pickled.

The layout is one line of JSON, then each named item as a `.npy` array or an Arrow IPC stream.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from stereotax_worker.tensor_ops.ragged import Array

WORK_FORMAT = 3
"""Increment it whenever the contents of a chunk, a partial result or job metadata change.

No migration is needed: an unfinished job in another format is prepared again from its spec.
"""


_ALIGNMENT = 16


class WorkFormatError(Exception):
    """The data was written by a release with another `WORK_FORMAT`."""


def serialize(header: Mapping[str, Any], items: Mapping[str, Array | pa.Table]) -> bytes:
    """A line of JSON, followed by each item's bytes at an aligned offset."""
    layouts = {}
    buffers: list[bytes | memoryview] = []
    for name, item in items.items():
        if isinstance(item, pa.Table):
            stream = pa.BufferOutputStream()
            with pa.ipc.new_stream(stream, item.schema) as writer:
                writer.write_table(item)
            buffer, array_type = memoryview(stream.getvalue()), None
        else:
            buffer = np.asarray(item, order="C").reshape(-1).view(np.uint8).data
            array_type = np.lib.format.dtype_to_descr(item.dtype), item.shape
        layouts[name] = buffer.nbytes, array_type
        buffers += [buffer, bytes(-buffer.nbytes % _ALIGNMENT)]
    line = json.dumps({"format": WORK_FORMAT, "items": layouts, **header}).encode()
    return b"".join([line, b" " * (-(len(line) + 1) % _ALIGNMENT), b"\n", *buffers])


def deserialize(data: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
    """The header and the items, which are read-only views of `data`."""
    offset = data.index(b"\n") + 1
    header, items = json.loads(data[:offset]), {}
    if header["format"] != WORK_FORMAT:
        raise WorkFormatError(
            f"its work files have format {header['format']}; this worker reads format {WORK_FORMAT}"
        )
    for name, (size, array_type) in header.pop("items").items():
        buffer = memoryview(data)[offset : offset + size]
        if array_type is None:
            items[name] = pa.ipc.open_stream(pa.py_buffer(buffer)).read_all()
        else:
            description, shape = array_type
            items[name] = np.frombuffer(buffer, np.lib.format.descr_to_dtype(description)).reshape(
                shape
            )
        offset += size + -size % _ALIGNMENT
    return header, items
