"""Submits, looks up, cancels and deletes jobs: their records in Redis, and their files."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Any

from pydantic_core import to_json

from stereotax_schemas.errors import Conflict, Forbidden, OverQuota
from stereotax_store.blobs.blob_store import StoreError
from stereotax_store.blobs.job_files import JobFiles
from stereotax_store.records import JobRecord, make_job_not_found_error
from stereotax_store.redis import keys
from stereotax_store.redis.quotas import check_storage_quota, load_limits
from stereotax_store.redis.shares import ShareRepository
from stereotax_store.redis.store import Store
from stereotax_store.redis.temporary import TemporaryArtifacts
from stereotax_store.redis.users import UserRepository
from stereotax_store.redis.workers import WorkerRegistry, get_waiting_reason

_SECONDS_PER_DAY = 86_400


def encode_fields(**values: Any) -> dict[str, str]:
    """Encode each value as JSON, as in the hash `keys.JOB`."""
    return {name: to_json(value).decode() for name, value in values.items()}


class JobRepository:
    def __init__(self, store: Store) -> None:
        self._store, self._redis = store, store.redis
        self.shares = ShareRepository(store, "job")

    def get_files(self, job_id: str) -> JobFiles:
        return JobFiles(self._store.blobs, job_id)

    def submit(
        self, record: JobRecord, spec: bytes, idempotency_key: str | None = None
    ) -> JobRecord:
        """Store and enqueue a job. If its owner has used `idempotency_key`, return that job."""
        files, idempotent_job_key = self.get_files(record.id), ""
        if idempotency_key:
            key_hash = sha256(idempotency_key.encode()).hexdigest()
            idempotent_job_key = keys.IDEMPOTENT_JOB.format(owner=record.owner, key_hash=key_hash)
        try:
            check_storage_quota(self._store, record.owner, len(spec))
        except OverQuota:
            if not self._redis.exists(idempotent_job_key):  # a repeated request stores nothing
                raise
        try:
            files.write_spec(spec)
        except OSError:
            files.delete()
            raise
        TemporaryArtifacts(self._store, record.owner).add_references(record.id, spec)
        max_unfinished = load_limits(self._store).unfinished_jobs
        accepted_id = self._store.run_operation(
            "submit",
            job_id=record.id,
            fields=encode_fields(**dict(record)),
            idempotent_job_key=idempotent_job_key,
            byte_count=len(spec),
            max_unfinished=max_unfinished,
        )
        if accepted_id is None:
            files.delete()
            raise OverQuota(
                f"you have reached the limit of {max_unfinished:,} unfinished jobs; wait, or "
                "cancel some"
            )
        accepted = self.get_owned(record.owner, accepted_id.decode())
        if accepted.id != record.id:
            files.delete()
            if self.get_files(accepted.id).read_spec() != spec:
                raise Conflict(
                    f"Idempotency-Key: job {accepted.id} has this key and a different spec; use a "
                    "new key"
                )
        return accepted

    def find(self, job_id: str) -> JobRecord | None:
        """Checks no access, and leaves `waiting_reason` unset."""
        fields = self._redis.hgetall(keys.JOB.format(job_id=job_id)) if job_id.isalnum() else {}
        if not fields:
            return None
        record = JobRecord(**{name.decode(): json.loads(value) for name, value in fields.items()})
        if record.state == "queued":
            queue_index = self._redis.zrank(keys.QUEUED_JOBS.format(model=record.model), job_id)
            record.place = 1 + (queue_index or 0)
        return record

    def get_readable(self, user: str, job_id: str) -> JobRecord:
        """Raises `NotFound` unless `user` owns the job or it is shared with them."""
        record = self.find(job_id)
        if record and (record.owner == user or self.shares.has(record.owner, job_id, user)):
            return self._set_waiting_reasons([record])[0]
        raise make_job_not_found_error(job_id)

    def get_owned(self, owner: str, job_id: str) -> JobRecord:
        record = self.get_readable(owner, job_id)
        if record.owner != owner:
            raise Forbidden(f"job {job_id} is {record.owner}'s, and shared with you only to read")
        return record

    def list_owned(self, owner: str, limit: int, offset: int) -> list[JobRecord]:
        """Newest first."""
        key = keys.OWNER_JOBS.format(owner=owner)
        job_ids = self._redis.zrevrange(key, offset, offset + limit - 1)
        return self._load_records(map(bytes.decode, job_ids))

    def list_shared(self, user: str) -> list[JobRecord]:
        """The jobs that are shared with `user`, newest first."""
        records = self._load_records(share.id for share in self.shares.list_received(user))
        return sorted(records, key=lambda record: record.created, reverse=True)

    def list_unfinished(self, limit: int, offset: int) -> list[JobRecord]:
        """Return the unfinished jobs of all owners, oldest first."""
        scored_ids: list[tuple[bytes, float]] = []
        for owner in UserRepository(self._store).list_names():
            sets = [key.format(owner=owner) for key in (keys.UNFINISHED_JOBS, keys.OWNER_JOBS)]
            scored_ids += self._redis.zinter(sets, withscores=True)
        scored_ids.sort(key=lambda pair: pair[::-1])
        records = self._load_records(job_id.decode() for job_id, _ in scored_ids[offset:][:limit])
        return [record for record in records if not record.ended]

    def cancel(self, user: str, job_id: str) -> JobRecord:
        """An admin may cancel another user's job, but is not shown its error or table names."""
        record = self.find(job_id)
        is_admin = record and record.owner != user and UserRepository(self._store).get(user).admin
        owner = record.owner if record and is_admin else user
        self._store.run_operation("cancel", job_id=self.get_owned(owner, job_id).id)
        self.delete_unused_files(job_id)
        record = self.get_owned(owner, job_id)
        return record.model_copy(update={"error": None, "tables": []}) if is_admin else record

    def delete(self, owner: str, job_id: str) -> None:
        self._delete_job(self.get_owned(owner, job_id))

    def delete_older_than(self, days: float) -> Iterator[str]:
        """Delete the jobs that ended more than `days` ago, and yield their ids."""
        cutoff = self._store.get_time() - days * _SECONDS_PER_DAY
        for owner in UserRepository(self._store).list_names():
            job_ids = self._redis.zrangebyscore(keys.OWNER_JOBS.format(owner=owner), "-inf", cutoff)
            for record in self._load_records(map(bytes.decode, job_ids)):
                if record.ended and record.ended.timestamp() < cutoff:
                    self._delete_job(record)
                    yield record.id

    def delete_unused_files(self, job_id: str) -> None:
        """All files of a deleted job; the work files and uncommitted tables of an ended one."""
        record, files = self.find(job_id), self.get_files(job_id)
        with suppress(StoreError):  # the change in Redis stands, and `cleanup` retries this
            if record is None:
                files.delete()
            elif record.ended:
                files.delete_work_files()
                files.delete_tables(except_attempt=record.finished_by)

    def _load_records(self, job_ids: Iterable[str]) -> list[JobRecord]:
        return self._set_waiting_reasons(list(filter(None, map(self.find, job_ids))))

    def _set_waiting_reasons(self, records: list[JobRecord]) -> list[JobRecord]:
        if unfinished_records := [record for record in records if not record.ended]:
            workers = WorkerRegistry(self._store).list_workers()
            for record in unfinished_records:
                record.waiting_reason = get_waiting_reason(record.requirement, workers)
        return records

    def _delete_job(self, record: JobRecord) -> None:
        self._store.run_operation("delete", job_id=record.id)
        self.delete_unused_files(record.id)
        self.shares.remove_all(record.owner, record.id)
