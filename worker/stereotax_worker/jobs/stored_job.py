"""One attempt at a job: its steps, with the files that they read and write. Both labs use it.

A job is computed in one of two ways:

- Streamed, by one process: `run_streamed`. Chunks never reach a file.
- In slices, by any workers: `store_slices`, `run_slice` for each, then `finish_slices`.

A stream that stops early continues in slices; what it has computed becomes the first of them.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from itertools import chain, count

import torch

from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.experiment import Request
from stereotax_store.blobs.blob_store import BlobStore
from stereotax_store.blobs.job_files import JobFiles
from stereotax_store.records import JobOutcome, JobRecord, Slice
from stereotax_worker.jobs.chunk_queue import MAX_BUFFERED_BYTES, ChunkQueue
from stereotax_worker.jobs.driver import StepTimer
from stereotax_worker.jobs.registry import KINDS
from stereotax_worker.jobs.steps import SLICE_SECONDS, Chunk
from stereotax_worker.models.loaded_model import LoadedModel
from stereotax_worker.models.weight_cache import Artifacts
from stereotax_worker.tensor_ops.resumable import Resumable, run_pipelined

_METADATA_FILE = "notes"
_CHUNKS_FILE = "chunks-{}"
_RESULTS_FILE = "parts-{}"


class _SliceBuffer:
    """Consecutive chunks, or their partial results, that will share one file."""

    def __init__(self) -> None:
        self.items: list[bytes] = []
        self.byte_count = 0
        self.result_bytes = 0.0
        self.size = Slice(cells=0, seconds=0.0)

    def append(self, chunk: Chunk, item: bytes) -> None:
        self.items.append(item)
        self.byte_count += len(item)
        self.result_bytes += chunk.result_bytes
        self.size = Slice(self.size.cells + chunk.cells, self.size.seconds + chunk.seconds)


class _IncrementalFinish:
    """A `finish` step that consumes partial results as they arrive."""

    def __init__(
        self,
        finish: Callable[[Iterable[bytes]], Resumable[dict[str, int]]],
        earlier_results: Iterator[bytes],
        earlier_count: int,
    ) -> None:
        self._later_results: deque[bytes | None] = deque()
        """`None` marks the end. Reading past the last result so far raises `IndexError`."""
        self._pending_count = earlier_count
        self._task = finish(chain(earlier_results, iter(self._later_results.popleft, None)))

    def append(self, partial_result: bytes) -> None:
        self._later_results.append(partial_result)
        self._pending_count += 1

    def consume_pending(self) -> Resumable[None]:
        while self._pending_count:
            self._pending_count -= 1
            yield next(self._task)

    def complete(self) -> Resumable[dict[str, int]]:
        """The rest of the step, once every result has been appended."""
        self._later_results.append(None)
        return self._task


class StoredJob:
    def __init__(
        self,
        model: LoadedModel,
        storage: BlobStore,
        record: JobRecord,
        artifacts: Artifacts,
        attempt: str,
        timer: StepTimer,
    ) -> None:
        self.files = JobFiles(storage, record.id)
        self.record = record
        """`stream` keeps its progress fields up to date."""
        self.artifacts = artifacts
        self._model = model
        self._steps = KINDS[record.kind]
        self._attempt = attempt
        self._timer = timer
        self._slices: list[Slice] = []
        self._streamed_results = _SliceBuffer()
        self._streamed_count = 0
        self._finish: _IncrementalFinish | None = None

    def open_queue(self, request: Request) -> ChunkQueue:
        """Start preparing `request`. The caller closes the queue."""
        steps, model = self._steps, self._model
        cell_count = steps.count_cells(request) if steps.count_cells else None
        return ChunkQueue(
            lambda emit: self._timer.measure_task(
                "prepare", steps.prepare(model, request, self.artifacts, emit)
            ),
            cell_count,
            is_lazy=cell_count is not None and model.info.device.startswith("cuda"),
        )

    def run_streamed(
        self,
        queue: ChunkQueue,
        max_seconds: float = math.inf,
        before_finish: Callable[[], None] = lambda: None,
    ) -> Resumable[JobOutcome | None]:
        """Compute the job and write its tables. Returns None if `stream` stops early."""
        yield from self.stream(queue, max_seconds)
        if not queue.is_exhausted:
            return None
        before_finish()
        table_sizes = yield from self._start_finish(queue).complete()
        return self.create_outcome(table_sizes, self.record.cells_done)

    def create_outcome(
        self, table_sizes: dict[str, int], cell_count: int, info: ModelInfo | None = None
    ) -> JobOutcome:
        """The outcome of a job whose tables this attempt wrote. `info` defaults to its model's."""
        info = info or self._model.info
        return JobOutcome.from_tables(self._attempt, table_sizes, info, cell_count)

    def stream(self, queue: ChunkQueue, max_seconds: float = math.inf) -> Resumable[None]:
        """Run chunks as they are prepared, while the job's forecast is at most `max_seconds`.

        While the device computes, the host prepares later chunks and reduces earlier results.
        """
        stops_early = False

        def run_next_chunk() -> Resumable[tuple[Chunk, bytes] | None]:
            chunk = yield from queue.take()
            self._update_forecast(queue)
            if chunk is None:
                return None
            (result,) = yield from self._steps.run(self._model, [chunk.data], [self.artifacts])
            return chunk, result

        def generate_tasks() -> Iterator[Resumable[tuple[Chunk, bytes] | None]]:
            nonlocal stops_early
            while not queue.is_exhausted and queue.forecast_seconds <= max_seconds:
                yield run_next_chunk()
            stops_early = not queue.is_exhausted

        pipeline = run_pipelined(generate_tasks(), self._keep_result, self._steps.pipeline_depth)
        with closing(self._timer.measure_task("run", pipeline)) as events:
            for event in events:
                while event is not None and queue.can_advance and not _is_complete(event):
                    yield from queue.advance()
                # Once the forecast is exact, a stream that is within its limit runs to the end.
                stops_early |= queue.is_prepared and queue.forecast_seconds > max_seconds
                runs_to_end = queue.is_prepared and not stops_early
                if event is not None and runs_to_end and self._steps.finishes_incrementally:
                    yield from self._start_finish(queue).consume_pending()
                yield event
        self._update_forecast(queue)

    def store_slices(self, queue: ChunkQueue) -> Resumable[tuple[list[Slice], int]]:
        """Store the remaining chunks in slices of about `SLICE_SECONDS`, and the job metadata.

        Returns all of the job's slices, and how many of the first `stream` has already computed.
        """
        self._write_slice(_RESULTS_FILE, self._streamed_results, "run")
        completed_count = len(self._slices)
        buffer = _SliceBuffer()
        while chunk := (yield from queue.take()):
            is_too_long = buffer.size.seconds + chunk.seconds > SLICE_SECONDS
            byte_count = buffer.byte_count + buffer.result_bytes + chunk.result_bytes
            if is_too_long or byte_count > MAX_BUFFERED_BYTES:
                self._write_slice(_CHUNKS_FILE, buffer, "prepare")
                buffer = _SliceBuffer()
                yield None
            buffer.append(chunk, chunk.data)
        self._write_slice(_CHUNKS_FILE, buffer, "prepare")
        assert queue.job_metadata is not None
        with self._timer.measure("prepare"):
            self.files.write_work(self._attempt, _METADATA_FILE, [queue.job_metadata])
        return self._slices, completed_count

    def run_slice(self, index: int) -> Resumable[None]:
        with self._timer.measure("run"):
            chunks = list(self.files.read_work(self.record.prepared_by, _CHUNKS_FILE.format(index)))
        task = self._steps.run(self._model, chunks, [self.artifacts] * len(chunks))
        partial_results = yield from self._timer.measure_task("run", task)
        with self._timer.measure("run"):
            self.files.write_work(self._attempt, _RESULTS_FILE.format(index), partial_results)

    def finish(
        self, job_metadata: bytes, partial_results: Iterable[bytes]
    ) -> Resumable[dict[str, int]]:
        """Write the job's tables. Returns the size of each in bytes, by name."""
        tables = self._steps.finish(job_metadata, partial_results, self.artifacts)
        task = self.files.write_tables(self._attempt, tables)
        return self._timer.measure_task("finish", task)

    def finish_slices(self, slice_attempts: Sequence[str]) -> Resumable[dict[str, int]]:
        """`slice_attempts` has the attempt that committed each slice."""
        with self._timer.measure("finish"):
            (job_metadata,) = self.files.read_work(self.record.prepared_by, _METADATA_FILE)
        return self.finish(job_metadata, self._read_results(slice_attempts))

    def _start_finish(self, queue: ChunkQueue) -> _IncrementalFinish:
        """Later calls return the same object."""
        if self._finish is None:
            assert queue.job_metadata is not None
            spilled = self._read_results([self._attempt] * len(self._slices))
            self._finish = _IncrementalFinish(
                partial(self.finish, queue.job_metadata),
                chain(spilled, self._streamed_results.items),
                self._streamed_count,
            )
        return self._finish

    def _keep_result(self, completed: tuple[Chunk, bytes] | None) -> None:
        if completed is None:
            return
        chunk, partial_result = completed
        self._streamed_count += 1
        if self._finish:
            self._finish.append(partial_result)
        else:
            self._streamed_results.append(chunk, partial_result)
        if self._streamed_results.byte_count > MAX_BUFFERED_BYTES:
            self._write_slice(_RESULTS_FILE, self._streamed_results, "run")
            self._streamed_results = _SliceBuffer()
        self.record.cells_done += chunk.cells
        self.record.forecast_done += chunk.seconds

    def _update_forecast(self, queue: ChunkQueue) -> None:
        if math.isfinite(queue.forecast_seconds):
            self.record.cells, self.record.forecast = queue.cell_count, queue.forecast_seconds
            self.record.prepared = self.record.prepared or datetime.now(UTC)

    def _write_slice(self, file_pattern: str, buffer: _SliceBuffer, step: str) -> None:
        if buffer.items:
            name = file_pattern.format(len(self._slices))
            with self._timer.measure(step):
                self.files.write_work(self._attempt, name, buffer.items)
            self._slices.append(buffer.size)

    def _read_results(self, slice_attempts: Sequence[str]) -> Iterator[bytes]:
        names = map(_RESULTS_FILE.format, count())
        return chain.from_iterable(map(self.files.read_work, slice_attempts, names))


def _is_complete(event: torch.cuda.Event) -> bool:
    return bool(event.query())  # type: ignore[no-untyped-call]
