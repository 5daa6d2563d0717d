"""Runs a job's `prepare` step on demand, so that preparing and running can overlap."""

import math
from collections import deque
from collections.abc import Callable

from stereotax_worker.jobs.steps import Chunk
from stereotax_worker.tensor_ops.resumable import Resumable

MAX_BUFFERED_BYTES = 2**24
"""Bytes of chunks, or of partial results, that a job holds in memory. One item may exceed it."""


class ChunkQueue:
    """The chunks that `prepare` has emitted and that have not been taken yet."""

    def __init__(
        self,
        prepare: Callable[[Callable[[Chunk], None]], Resumable[bytes]],
        expected_cell_count: int | None,
        is_lazy: bool,
    ) -> None:
        """A lazy queue hands out a chunk as soon as it has one, so that the device starts early.

        Any other fills its buffer first, so that errors and an exact forecast come early.
        """
        self.chunks: deque[Chunk] = deque()
        self.job_metadata: bytes | None = None
        """What `prepare` returned, once it has."""
        self._task = prepare(self._append)
        self._expected_cell_count = expected_cell_count
        self._is_lazy = is_lazy
        self._buffered_bytes = 0
        self._emitted_cell_count = 0
        self._emitted_seconds = 0.0

    @property
    def is_prepared(self) -> bool:
        return self.job_metadata is not None

    @property
    def is_exhausted(self) -> bool:
        return self.is_prepared and not self.chunks

    @property
    def can_advance(self) -> bool:
        return not self.is_prepared and self._buffered_bytes <= MAX_BUFFERED_BYTES

    @property
    def cell_count(self) -> int | None:
        """The job's total cell count, or None if it is not known yet."""
        return self._emitted_cell_count if self.is_prepared else self._expected_cell_count

    @property
    def forecast_seconds(self) -> float:
        """The job's total seconds, extrapolated from the emitted chunks; infinite if unknown."""
        if self.is_prepared:
            return self._emitted_seconds
        if self._expected_cell_count is None or not self._emitted_cell_count:
            return math.inf
        return self._emitted_seconds * self._expected_cell_count / self._emitted_cell_count

    def advance(self) -> Resumable[None]:
        """Run `prepare` to its next yield.

        Its CUDA events are not passed on, since a pipeline would then start another consumer.
        """
        try:
            next(self._task)
        except StopIteration as stop:
            self.job_metadata = stop.value
        yield None

    def fill_buffer(self) -> Resumable[None]:
        while self.can_advance:
            yield from self.advance()

    def peek(self) -> Resumable[Chunk | None]:
        """Return the next chunk, or None after the last."""
        while self.can_advance and not (self._is_lazy and self.chunks):
            yield from self.advance()
        return self.chunks[0] if self.chunks else None

    def take(self) -> Resumable[Chunk | None]:
        """Remove and return the next chunk, or return None after the last."""
        if chunk := (yield from self.peek()):
            self.chunks.popleft()
            self._buffered_bytes -= len(chunk.data)
        return chunk

    def close(self) -> None:
        self._task.close()

    def _append(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        self._buffered_bytes += len(chunk.data)
        self._emitted_cell_count += chunk.cells
        self._emitted_seconds += chunk.seconds
