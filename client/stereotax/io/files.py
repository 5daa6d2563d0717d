"""Streaming a file's bytes, and writing a file atomically."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, Self
from uuid import uuid4

_BLOCK_BYTES = 2**20
"""httpx takes quadratic time to send one large block."""


@dataclass(frozen=True)
class FileContent:
    """A file's bytes as blocks. It can be iterated again, so that an upload can be retried."""

    size: int
    iter_parts: Callable[[], Iterable[bytes | memoryview]]
    """Yields consecutive parts of any length."""

    @classmethod
    def from_path(cls, path: Path) -> Self:
        def iter_parts() -> Iterator[bytes]:
            with path.open("rb") as file:
                yield from iter(partial(file.read, _BLOCK_BYTES), b"")

        return cls(path.stat().st_size, iter_parts)

    def __iter__(self) -> Iterator[bytes]:
        block = bytearray()
        for part in self.iter_parts():
            for start in range(0, len(part), _BLOCK_BYTES):
                block += memoryview(part)[start : start + _BLOCK_BYTES]
                if len(block) >= _BLOCK_BYTES:
                    yield bytes(block)
                    block.clear()
            del part  # before the next one is loaded
        yield bytes(block)


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` on success. A failure leaves `path` unchanged."""
    path = path.resolve()  # a symbolic link is written through
    temporary_path = path.with_name(f".{uuid4().hex}.draft")
    try:
        with temporary_path.open("w+b") as file:
            yield file
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
