"""One leased task: compute it, then commit its result or record its failure."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

import torch
from redis import RedisError

from stereotax_schemas.errors import JobCancelled, JobFailed, StereotaxError
from stereotax_schemas.job_kinds import JOB_KINDS
from stereotax_schemas.records.jobs import Failure
from stereotax_schemas.records.models import ModelInfo
from stereotax_store.blobs.blob_store import StoreError, is_disk_full
from stereotax_store.records import JobOutcome, JobRecord
from stereotax_store.redis.artifacts import ServiceArtifacts
from stereotax_store.redis.jobs import JobRepository
from stereotax_store.redis.quotas import check_storage_quota
from stereotax_store.redis.scheduler import Lease, Scheduler
from stereotax_store.redis.store import Store
from stereotax_worker.jobs.chunk_queue import MAX_BUFFERED_BYTES, ChunkQueue
from stereotax_worker.jobs.driver import StepTimer
from stereotax_worker.jobs.steps import SLICE_SECONDS, Chunk
from stereotax_worker.jobs.stored_job import StoredJob
from stereotax_worker.models.loaded_model import LoadedModel
from stereotax_worker.service.spec_loader import defer_full_gc, load_spec
from stereotax_worker.tensor_ops.resumable import Resumable
from stereotax_worker.tensor_ops.serialization import WorkFormatError

log = logging.getLogger("stereotax.worker")

_MAX_SMALL_CHUNK_SECONDS = 3.0
"""A job of one chunk is small up to this forecast; one of several, up to `SLICE_SECONDS`."""
_MAX_STREAM_SECONDS = 5.0
"""A job of several chunks is streamed under its `prepare` lease up to this forecast."""


class DeviceFault(Exception):
    """The device is in an error state, so this process must be restarted."""


class SmallJob(NamedTuple):
    """A prepared job that stays in memory, to run in one batch with others."""

    chunks: list[Chunk]
    job_metadata: bytes

    @property
    def shared_seconds(self) -> float:
        return sum(chunk.shared_seconds for chunk in self.chunks)

    @property
    def result_bytes(self) -> float:
        return sum(chunk.result_bytes for chunk in self.chunks)


class Task:
    """An error caused by the job fails only the job. See `raise_if_worker_fault` for others."""

    job: StoredJob
    """Set by `start`."""

    def __init__(
        self, lease: Lease, model: LoadedModel, store: Store, scheduler: Scheduler
    ) -> None:
        self.lease = lease
        self.timer = StepTimer()
        self._model = model
        self._store = store
        self._scheduler = scheduler
        self._is_streaming = False

    def start(self, may_stream: bool) -> Resumable[SmallJob | None]:
        """Compute and commit the task, except that a small job is only prepared, and returned."""
        lease, scheduler = self.lease, self._scheduler
        with self._fail_job_on_error():
            record = self._load_unfinished_record()
            if mismatch := record.requirement.find_mismatch(self._model.info):
                if scheduler.requeue_task(lease, record.requirement):
                    log.warning("job %s waits: %s", lease.job_id, mismatch)
                return None
            artifacts = ServiceArtifacts(self._store, record.owner, record.id)
            self.job = StoredJob(
                self._model, self._store.blobs, record, artifacts, lease.attempt, self.timer
            )
            if lease.task == "prepare":
                with self.timer.measure("prepare"):
                    spec = self.job.files.read_spec()
                with defer_full_gc(spec):
                    return (yield from self._prepare(spec, may_stream))
            try:
                if lease.task == "finish":
                    info = combine_model_infos(
                        scheduler.get_model_infos(lease.job_id), self._model.info
                    )
                    table_sizes = yield from self.job.finish_slices(
                        scheduler.get_slice_attempts(lease.job_id)
                    )
                    self._commit_tables(
                        self.job.create_outcome(table_sizes, record.cells or 0, info)
                    )
                else:
                    yield from self.job.run_slice(int(lease.task))
                    scheduler.commit_slice(lease, self.timer.seconds, self._model.info)
            except WorkFormatError as error:
                if scheduler.restart_job(lease, self.timer.seconds):
                    log.info("job %s is prepared again from its spec: %s", lease.job_id, error)
        return None

    def finish_small_job(
        self, small_job: SmallJob, partial_results: Sequence[bytes]
    ) -> Resumable[None]:
        with self._fail_job_on_error():
            table_sizes = yield from self.job.finish(small_job.job_metadata, partial_results)
            cell_count = sum(chunk.cells for chunk in small_job.chunks)
            self._commit_tables(self.job.create_outcome(table_sizes, cell_count))

    def poll(self) -> None:
        """Publish a streamed job's progress. Raises `JobCancelled` if the job has ended."""
        self._load_unfinished_record()
        if self._is_streaming:
            self._scheduler.report_progress(self.lease, self.job.record)

    def fail(self, error: Exception) -> None:
        """End the lease, and fail the job unless it has already ended."""
        if isinstance(error, OSError) and is_disk_full(error):
            error = JobFailed(
                f"the service's disk is full ({error.strerror}); free some space and submit again"
            )
        outcome = JobOutcome.from_exception(error)
        if self._scheduler.end_job(self.lease, self.timer.seconds, outcome):
            failure = Failure.from_exception(error)
            unexpected = None if isinstance(error, StereotaxError) else error
            log.info("job %s failed: %s", self.lease.job_id, failure.message, exc_info=unexpected)

    def _prepare(self, spec: bytes, may_stream: bool) -> Resumable[SmallJob | None]:
        job = self.job
        loading = load_spec(JOB_KINDS[job.record.kind].request_type, spec)
        request = yield from self.timer.measure_task("prepare", loading)
        with closing(job.open_queue(request)) as queue:
            first_chunk = yield from queue.peek()
            has_several_chunks = first_chunk is not None and first_chunk.cells != queue.cell_count
            if may_stream and has_several_chunks and queue.forecast_seconds <= _MAX_STREAM_SECONDS:
                self._is_streaming = True
                if outcome := (yield from job.run_streamed(queue, _MAX_STREAM_SECONDS)):
                    self._commit_tables(outcome)
                    return None
            elif small_job := (yield from _prepare_small_job(queue)):
                return small_job
            slices, completed_count = yield from job.store_slices(queue)
        self._scheduler.commit_prepare(
            self.lease, self.timer.seconds, slices, self._model.info, completed_count
        )
        return None

    def _load_unfinished_record(self) -> JobRecord:
        record = JobRepository(self._store).find(self.lease.job_id)
        if record is None or record.ended:
            raise JobCancelled("the job has ended")
        return record

    @contextmanager
    def _fail_job_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise_if_worker_fault(self._model, error)
            if isinstance(error, OSError):  # such as from a scratch file on the store's disk
                self._store.blobs.check_health()
            self.fail(error)

    def _commit_tables(self, outcome: JobOutcome) -> None:
        record, cell_count = self.job.record, outcome.fields["cells"]
        check_storage_quota(self._store, record.owner, outcome.table_bytes)
        if self._scheduler.end_job(self.lease, self.timer.seconds, outcome):
            log.info("job %s of %s is done (%s cells)", record.id, record.owner, cell_count)


def _prepare_small_job(queue: ChunkQueue) -> Resumable[SmallJob | None]:
    """Return None if the job is not small."""
    yield from queue.fill_buffer()
    max_seconds = SLICE_SECONDS if len(queue.chunks) > 1 else _MAX_SMALL_CHUNK_SECONDS
    if queue.job_metadata is None or queue.forecast_seconds > max_seconds:
        return None
    small_job = SmallJob(list(queue.chunks), queue.job_metadata)
    return small_job if small_job.result_bytes <= MAX_BUFFERED_BYTES else None


def raise_if_worker_fault(model: LoadedModel, error: Exception) -> None:
    """Raise `RedisError`, `StoreError` or `DeviceFault`, after which the task is retried.

    A CUDA assert can surface as any exception, but also makes every later operation fail.
    """
    if isinstance(error, RedisError | StoreError):
        raise error
    devices = model.info.device.split(",")
    try:
        is_usable = all(torch.ones(1, device=device).item() for device in devices)
    except RuntimeError:
        is_usable = False
    if isinstance(error, torch.AcceleratorError) or not is_usable:
        raise DeviceFault(Failure.from_exception(error).message) from error


def combine_model_infos(infos: Sequence[ModelInfo], own_info: ModelInfo) -> ModelInfo:
    """Describe the workers that computed a job, which need not include this one.

    A path that only some of them compiled is in both `compiled` and `compile_fallbacks`.
    """
    if not infos:
        return own_info
    compiled = tuple(dict.fromkeys(path for info in infos for path in info.compiled))
    fallbacks = {path: reason for info in infos for path, reason in info.compile_fallbacks.items()}
    for path in compiled:
        if any(path not in info.compiled for info in infos):
            reason = fallbacks.get(path, "it was not requested")
            fallbacks[path] = f"on some of the workers that computed this job, {reason}"
    base = own_info if own_info in infos else infos[0]
    return base.model_copy(update={"compiled": compiled, "compile_fallbacks": fallbacks})
