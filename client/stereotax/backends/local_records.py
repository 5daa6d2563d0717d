"""Records of in-process jobs, as files that other processes can read and cancel."""

import re
import weakref
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from filelock import BaseFileLock, FileLock, Timeout

from stereotax_schemas.errors import JobCancelled, JobFailed, NotFound
from stereotax_store.blobs.blob_store import BlobStore
from stereotax_store.blobs.job_files import JobFiles
from stereotax_store.records import JobOutcome, JobRecord, make_job_not_found_error

_RECORD_FILE, _CANCELLED_FILE = "record.json", "cancelled.json"


class LocalRecord(JobRecord):
    lab: str = ""
    """The id of the computing lab, which holds a lock of that name while it is alive."""


class LocalJobRepository:
    def __init__(self, root: Path) -> None:
        self.blobs = BlobStore(str(root), durable=False)
        self._lock_directory = root / "labs"
        self._lab_id = uuid4().hex
        self._liveness_lock = FileLock(self._lock_directory / self._lab_id, thread_local=False)
        weakref.finalize(self, _remove_lock, self._liveness_lock)

    def add(self, record: LocalRecord, spec: bytes) -> None:
        if not self._liveness_lock.is_locked:
            self._liveness_lock.acquire()
        record.lab = self._lab_id
        JobFiles(self.blobs, record.id).write_spec(spec)
        self.save(record)

    def save(self, record: LocalRecord) -> None:
        self.blobs.write(self._get_path(record.id, _RECORD_FILE), record.model_dump_json().encode())

    def get(self, job_id: str) -> LocalRecord:
        record = self._read(job_id)
        if not record.ended and not self._is_lab_alive(record.lab):
            record = self._read(job_id)  # it may have ended just before its lab did
            if not record.ended:
                message = "the process that was computing this job has ended; submit it again"
                record.end(JobOutcome.from_exception(JobFailed(message)))
                self.save(record)
                JobFiles(self.blobs, job_id).delete_work_files()
        return record

    def list_newest_first(self) -> list[LocalRecord]:
        records = []
        for job_id in self.blobs.list_names("jobs"):
            with suppress(NotFound):  # it is being added or deleted
                records.append(self.get(job_id))
        return sorted(records, key=lambda record: record.created, reverse=True)

    def cancel(self, job_id: str) -> LocalRecord:
        record = self.get(job_id)
        if not record.ended:
            record.end(JobOutcome.from_exception(JobCancelled()))
            # A separate file, which the computing lab's next progress update cannot overwrite.
            self.blobs.write(
                self._get_path(job_id, _CANCELLED_FILE), record.model_dump_json().encode()
            )
        return record

    def check_not_cancelled(self, job_id: str) -> None:
        """Raise `JobCancelled` if the job was cancelled or deleted."""
        if not JobFiles(self.blobs, job_id).exists() or self._has_file(job_id, _CANCELLED_FILE):
            raise JobCancelled(f"job {job_id} was cancelled")

    def _read(self, job_id: str) -> LocalRecord:
        if not re.fullmatch("[0-9a-f]{32}", job_id):
            raise make_job_not_found_error(job_id)
        name = _CANCELLED_FILE if self._has_file(job_id, _CANCELLED_FILE) else _RECORD_FILE
        try:
            return LocalRecord.model_validate_json(self.blobs.read(self._get_path(job_id, name)))
        except FileNotFoundError:
            raise make_job_not_found_error(job_id) from None

    def _is_lab_alive(self, lab_id: str) -> bool:
        lock = FileLock(self._lock_directory / lab_id)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return True
        _remove_lock(lock)
        return False

    def _has_file(self, job_id: str, name: str) -> bool:
        return self.blobs.exists(self._get_path(job_id, name))

    def _get_path(self, job_id: str, name: str) -> str:
        return JobFiles(self.blobs, job_id).get_path(name)


def _remove_lock(lock: BaseFileLock) -> None:
    lock.release(force=True)
    Path(lock.lock_file).unlink(missing_ok=True)
