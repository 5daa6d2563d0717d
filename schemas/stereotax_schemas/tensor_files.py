"""safetensors files as streams. The library reads and writes only whole files.

A file is the length of its header in 8 bytes, the header as JSON, and then each tensor's bytes.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from tempfile import NamedTemporaryFile
from typing import IO, Any, NamedTuple

import safetensors
from pydantic_core import from_json

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.gc_pause import pause_gc

LENGTH_BYTES = 8
BLOCK_BYTES = 2**22
"""The unit in which files are copied."""
_MAX_HEADER_BYTES = 100_000_000  # the library's limit
_METADATA_KEY = "__metadata__"
_ENTRIES_PER_BATCH = 4096


class TensorLayout(NamedTuple):
    name: str
    dtype: str
    """Such as `F32`."""
    shape: Sequence[int]
    byte_count: int


def build_header(layouts: Iterable[TensorLayout], metadata: Mapping[str, str]) -> bytes:
    """The length prefix and the JSON header. The tensors must follow in the order of `layouts`."""

    def iter_entries() -> Iterator[tuple[str, object]]:
        if metadata:
            yield _METADATA_KEY, metadata
        offset = 0
        for name, dtype, shape, byte_count in layouts:
            offsets = offset, (offset := offset + byte_count)
            yield name, {"dtype": dtype, "shape": shape, "data_offsets": offsets}

    entries, parts = iter_entries(), []
    while batch := dict(islice(entries, _ENTRIES_PER_BATCH)):
        parts.append(json.dumps(batch, separators=(",", ":"), ensure_ascii=False)[1:-1].encode())
    header = b"{" + b",".join(parts) + b"}"
    header += b" " * (-len(header) % LENGTH_BYTES)
    return len(header).to_bytes(LENGTH_BYTES, "little") + header


def get_header_size(data: bytes | bytearray) -> int:
    """The offset of the first tensor, from a file's first `LENGTH_BYTES`."""
    length = int.from_bytes(data[:LENGTH_BYTES], "little")
    if length > _MAX_HEADER_BYTES:
        raise make_format_error(f"its header would take {length:,} bytes")
    return LENGTH_BYTES + length


def read_header(file: IO[bytes]) -> bytes:
    start = file.read(LENGTH_BYTES)
    return start + file.read(get_header_size(start) - LENGTH_BYTES)


def parse_tensor_shapes(data: bytes) -> tuple[dict[str, list[int]], dict[str, str]]:
    """Each tensor's shape, and the metadata. The file must be valid, as every artifact is."""
    entries, metadata = _parse_header(data)
    return {name: entry["shape"] for name, entry in entries.items()}, metadata


def get_file_size(header: bytes) -> int:
    """The size that a user's `header` claims for its file."""
    try:
        entries, _ = _parse_header(header)
        return len(header) + max(
            (int(entry["data_offsets"][1]) for entry in entries.values()), default=0
        )
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise make_format_error("its header does not list tensors") from None


def validate_header(header: bytes, file_size: int) -> None:
    """Have the library check a sparse file with this header, which needs no tensor data."""
    with NamedTemporaryFile() as file:
        file.write(header)
        file.truncate(max(file_size, len(header)))
        try:
            safetensors.safe_open(file.name, "numpy")
        except safetensors.SafetensorError as error:
            raise make_format_error(str(error)) from None


def make_format_error(reason: str) -> InvalidSpec:
    return InvalidSpec(f"artifact: not a safetensors file ({reason})")


class TensorFile:
    """Reads single tensors of a valid, seekable file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        header = read_header(file)
        self._data_offset = len(header)
        self._entries, self.metadata = _parse_header(header)

    @cached_property
    def names(self) -> list[str]:
        """In the order of the file, in which they are read fastest."""
        return sorted(self._entries, key=self.get_offset)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def get_offset(self, name: str) -> int:
        return self._data_offset + int(self._entries[name]["data_offsets"][0])

    def get_layout(self, name: str) -> TensorLayout:
        entry = self._entries[name]
        start, stop = entry["data_offsets"]
        return TensorLayout(name, entry["dtype"], entry["shape"], stop - start)

    def iter_blocks(self, name: str) -> Iterator[bytes]:
        byte_count = self.get_layout(name).byte_count
        self._file.seek(self.get_offset(name))
        for offset in range(0, byte_count, BLOCK_BYTES):
            block_bytes = min(BLOCK_BYTES, byte_count - offset)
            if len(block := self._file.read(block_bytes)) < block_bytes:
                raise make_format_error(f"it is truncated within the tensor {name!r}")
            yield block

    def read(self, name: str) -> tuple[TensorLayout, bytearray]:
        layout = self.get_layout(name)
        data = bytearray(layout.byte_count)
        for index, block in enumerate(self.iter_blocks(name)):
            data[index * BLOCK_BYTES : index * BLOCK_BYTES + len(block)] = block
        return layout, data


@pause_gc()
def _parse_header(data: bytes) -> tuple[dict[str, Any], dict[str, str]]:
    entries = from_json(data[LENGTH_BYTES : get_header_size(data)])
    return entries, entries.pop(_METADATA_KEY, None) or {}
