"""The three steps of every kind of job. They compute; their caller stores and schedules."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import pyarrow as pa

from stereotax_worker.models.loaded_model import LoadedModel
from stereotax_worker.models.weight_cache import Artifacts
from stereotax_worker.tensor_ops.resumable import Resumable

SLICE_SECONDS = 1.0
"""The target duration of a slice of chunks, or of a batch of small jobs."""

Model = TypeVar("Model", bound=LoadedModel)
Request = TypeVar("Request")

TableStream = Iterator[tuple[str, pa.Table] | None]
"""Named tables; a repeated name appends rows. `None` is a point at which the job may suspend."""


@dataclass(frozen=True)
class Chunk:
    """Work that can run on its own, on any worker with the same model."""

    data: bytes
    cells: int
    seconds: float
    """A forecast of its duration, from the device's nominal speed."""
    shared_seconds: float
    """A forecast of what it adds to a batch of other chunks."""
    result_bytes: float = 0
    """An upper bound on the tensors in its partial result, which are held in memory together."""


@dataclass(frozen=True)
class Steps(Generic[Model, Request]):
    """Each step returns a generator, to be run by an `Execution`."""

    prepare: Callable[[Model, Request, Artifacts, Callable[[Chunk], None]], Resumable[bytes]]
    """Check the request, pass each chunk to the callback, and return the job metadata.

    Raises `InvalidSpec` before any compute.
    """
    run: Callable[[Model, Sequence[bytes], Sequence[Artifacts]], Resumable[list[bytes]]]
    """Compute a partial result for each chunk, with the artifacts of that chunk's owner.

    The chunks may belong to different jobs. Raises `JobFailed` if a cell cannot be computed.
    """
    finish: Callable[[bytes, Iterable[bytes], Artifacts], TableStream]
    """Reduce the job metadata and the partial results, in the order of their chunks, to tables."""
    count_cells: Callable[[Request], int] | None = None
    """The total cells of a request's chunks. With it, chunks can run before `prepare` returns."""
    pipeline_depth: int = 1
    """How many calls of `run` may have work on the device at once."""
    finishes_incrementally: bool = False
    """Whether `finish` yields after each partial result, and stores nothing before the last.

    It can then consume the first results while the device computes the others.
    """
