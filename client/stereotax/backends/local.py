"""The backend that computes jobs in this process, with the worker's steps and file layout."""

import gc
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, partial
from threading import BoundedSemaphore, Lock
from typing import IO

from stereotax.backends.interface import ProgressCallback, Shareable
from stereotax.backends.local_records import LocalJobRepository, LocalRecord
from stereotax.home import create_private_directory
from stereotax.io.files import FileContent
from stereotax_schemas.errors import NotFound, StereotaxError
from stereotax_schemas.job_kinds import check_model_kind, get_kind_name, validate_request
from stereotax_schemas.records.artifacts import ArtifactInfo
from stereotax_schemas.records.jobs import Failure, JobResult, JobStatus
from stereotax_schemas.records.lenses import LensInfo, ListedLens
from stereotax_schemas.records.models import CompileOption, ModelInfo
from stereotax_schemas.specs.experiment import Request, Tokenize
from stereotax_store.blobs.artifacts import ArtifactFiles
from stereotax_store.blobs.job_files import JobFiles
from stereotax_store.records import JobOutcome
from stereotax_worker.jobs.driver import Execution, StepTimer
from stereotax_worker.jobs.stored_job import StoredJob
from stereotax_worker.loader import load_model
from stereotax_worker.models.loaded_model import LoadedModel
from stereotax_worker.tensor_ops.resumable import Resumable

_OWNER = "local"
_ATTEMPT = "local"
_POLL_SECONDS = 0.02
_PROGRESS_SECONDS = 0.25
"""How often a running job saves its progress and checks for cancellation."""
_MAX_CONCURRENT_JOBS = 3
"""Jobs in different threads interleave, and each may hold a batch's memory while suspended."""


class LocalBackend:
    def __init__(
        self,
        device: str | None,
        dtype: str | None,
        memory_budget: int | None,
        kernels: str,
        compile: CompileOption,
    ) -> None:
        self._load_model = partial(
            load_model,
            device=device,
            dtype=dtype,
            memory_budget=memory_budget,
            kernels=kernels,
            compile=compile,
        )
        self._models: dict[str, LoadedModel] = {}
        self._load_lock = Lock()
        self._job_slots = BoundedSemaphore(_MAX_CONCURRENT_JOBS)
        self._records = LocalJobRepository(create_private_directory("local"))
        self._artifacts = ArtifactFiles(self._records.blobs, _OWNER)
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="stereotax")

    def __repr__(self) -> str:
        return "in this process"

    def run_job(self, request: Request, on_progress: ProgressCallback) -> JobStatus:
        model = self._get_loaded_model(request.model)
        record = self._create_record(request, model)
        self._compute_job(record, request, model, on_progress)
        record = self._records.get(record.id)  # another process may have cancelled or deleted it
        files = JobFiles(self._records.blobs, record.id)
        tables = {name: files.read_table(record, name) for name in record.tables}
        return JobResult(**dict(record.to_status()), spec=files.read_spec(), parquet=tables)

    def submit_job(self, request: Request) -> JobStatus:
        model = self._get_loaded_model(request.model)
        validate_request(request, model.info)
        record = self._create_record(request, model)
        self._store_job(record, request)
        status = record.to_status()
        # The job gets a copy, since the caller may mutate the lists of `request`.
        request = request.parse_json(self.read_spec(record.id))
        self._executor.submit(self._compute_job, record, request, model, is_stored=True)
        return status

    def get_status(self, job_id: str) -> JobStatus:
        return self._records.get(job_id).to_status()

    def wait_for_job(self, job_id: str, timeout: float, retry_timeout: float) -> JobStatus:
        deadline = time.monotonic() + timeout
        while not (record := self._records.get(job_id)).ended and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return record.to_status()

    def list_jobs(self, limit: int, offset: int, shared: bool) -> list[JobStatus]:
        records = [] if shared else self._records.list_newest_first()
        return [record.to_status() for record in records[offset:][:limit]]

    def cancel_job(self, job_id: str) -> JobStatus:
        return self._records.cancel(job_id).to_status()

    def delete_job(self, job_id: str) -> None:
        self._get_job_files(job_id).delete()

    def read_spec(self, job_id: str) -> bytes:
        return self._get_job_files(job_id).read_spec()

    def read_table(self, job_id: str, name: str) -> bytes:
        return JobFiles(self._records.blobs, job_id).read_table(self._records.get(job_id), name)

    def list_models(self) -> list[ModelInfo]:
        return [model.info for model in self._models.values()]

    def get_model(self, name: str) -> ModelInfo:
        return self._get_loaded_model(name).info

    def tokenize(self, request: Tokenize) -> bytes:
        model = self._get_loaded_model(request.model)
        record = self._create_record(request, model)
        try:
            self._compute_job(record, request, model)
            return self.read_table(record.id, "prompts")
        finally:
            self.delete_job(record.id)

    def upload_artifact(self, content: FileContent, lifetime: int | None = None) -> str:
        return self._artifacts.upload(content)

    def open_artifact(self, artifact: str) -> IO[bytes]:
        return self._artifacts.open_existing(artifact)

    def list_artifacts(self) -> list[ArtifactInfo]:
        return self._artifacts.list_infos()

    def delete_artifact(self, artifact: str) -> None:
        self._artifacts.delete(artifact)

    def get_lens_info(self, artifact: str) -> LensInfo:
        return self._artifacts.read_lens_info(artifact)

    def list_lenses(self, shared: bool) -> list[ListedLens]:
        return [] if shared else self._artifacts.list_lenses()

    def set_shared(self, kind: Shareable, id: str, user: str, is_shared: bool) -> None:
        raise NotFound(f"a lab in this process has no user {user!r}; sharing needs a service")

    def list_readers(self, job_id: str) -> list[str]:
        self._records.get(job_id)
        return []

    def close(self) -> None:
        self._executor.submit(self._models.clear).result()

    def _get_loaded_model(self, name: str) -> LoadedModel:
        with self._load_lock:
            if name in self._models and self._models[name].is_outdated():
                del self._models[name]
                gc.collect()  # its weights are in reference cycles, and two copies may not fit
            if name not in self._models:
                self._models[name] = self._load_model(name)
            return self._models[name]

    def _get_job_files(self, job_id: str) -> JobFiles:
        return JobFiles(self._records.blobs, self._records.get(job_id).id)

    def _create_record(self, request: Request, model: LoadedModel) -> LocalRecord:
        check_model_kind(request, model.info)
        return LocalRecord.create(_OWNER, get_kind_name(request), model.info)

    def _store_job(self, record: LocalRecord, request: Request) -> None:
        self._records.add(record, request.model_dump_json().encode())

    def _compute_job(
        self,
        record: LocalRecord,
        request: Request,
        model: LoadedModel,
        on_progress: ProgressCallback = lambda _: None,
        is_stored: bool = False,
    ) -> None:
        """Unless `is_stored`, the spec is written late, to overlap the work of the device."""
        store_once = cache(lambda: None if is_stored else self._store_job(record, request))
        timer = StepTimer()
        timer.seconds.update(prepare=0.0, run=0.0, finish=0.0)
        record.seconds, record.prepared_by = timer.seconds, _ATTEMPT
        job = StoredJob(model, self._records.blobs, record, self._artifacts, _ATTEMPT, timer)
        try:
            record.start()
            if is_stored:
                self._save_progress(record)
            on_progress(record.to_status())
            execution = Execution(model, self._stream_job(job, request, store_once))
            with self._job_slots, closing(execution):
                while not execution.resume(_PROGRESS_SECONDS):
                    store_once()
                    self._save_progress(record)
                    on_progress(record.to_status())
        except BaseException as error:
            record.end(JobOutcome.from_exception(error))
            if isinstance(error, Exception) and not isinstance(error, StereotaxError):
                raise Failure.from_exception(error).to_exception() from error
            raise
        finally:
            store_once()
            if job.files.exists():
                job.files.delete_work_files()
                self._records.save(record)
            else:
                job.files.delete()

    def _stream_job(
        self, job: StoredJob, request: Request, store_once: Callable[[], None]
    ) -> Resumable[None]:
        def check_not_cancelled() -> None:
            store_once()
            self._records.check_not_cancelled(job.record.id)

        def run_to_end() -> Resumable[None]:
            with closing(job.open_queue(request)) as queue:
                outcome = yield from job.run_streamed(queue, before_finish=check_not_cancelled)
            assert outcome
            job.record.end(outcome)

        with closing(run_to_end()) as events:
            for event in events:
                if event is not None:  # the device is busy
                    store_once()
                yield event

    def _save_progress(self, record: LocalRecord) -> None:
        self._records.check_not_cancelled(record.id)
        self._records.save(record)
