"""The fair-share scheduler of one model. Its operations run atomically in `scheduler.lua`.

A worker leases a task of the owner who has been charged the fewest seconds, renews the lease while
it computes, and commits the result under that lease. If the lease expires, the task is retried.
RQ only wakes workers: its jobs name no work.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Any
from uuid import uuid4

from redis import Redis
from rq import Queue
from rq.job import Job
from rq.serializers import JSONSerializer

from stereotax_schemas.errors import JobFailed
from stereotax_schemas.records.jobs import Failure
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.experiment import normalize_model_name
from stereotax_store.records import LEASE_SECONDS, JobOutcome, JobRecord, Requirement, Slice
from stereotax_store.redis import keys
from stereotax_store.redis.jobs import JobRepository, encode_fields
from stereotax_store.redis.store import Store

MAX_FAULTS = 4
"""A job fails once this many workers have been lost on one of its tasks."""
_PROGRESS_FIELDS = {"cells", "cells_done", "prepared", "forecast", "forecast_done"}
_WAKEUP_FIELDS = set(b"data origin status created_at timeout result_ttl failure_ttl".split())

StepSeconds = Mapping[str, float]
"""Seconds of compute in each step, which are charged to the job's owner."""


@dataclass(frozen=True)
class Lease:
    job_id: str
    task: str
    """`prepare`, a slice's index or `finish`."""
    attempt: str
    fault_count: int = 0
    """The number of workers that have been lost on this task."""
    token_count: int = 0
    """The job's estimated size."""

    def __str__(self) -> str:
        """The lease's member in `keys.LEASES`."""
        return f"{self.job_id} {self.task} {self.attempt}"


class WakeupJob(Job):
    """An RQ job that calls what its worker sets as `handler`, never a function named in Redis."""

    handler: Callable[[], None]

    def restore(self, raw_data: dict[bytes, bytes]) -> Any:
        """Drops callbacks, webhooks and every other field outside `_WAKEUP_FIELDS`."""
        return super().restore({name: raw_data[name] for name in _WAKEUP_FIELDS & raw_data.keys()})

    def perform(self) -> None:
        self.handler()


def get_wakeup_queue(redis: Redis, model: str) -> Queue:
    name = keys.WAKEUP_QUEUE.format(model_hash=sha256(model.encode()).hexdigest()[:16])
    return Queue(name, connection=redis, job_class=WakeupJob, serializer=JSONSerializer)


def list_scheduled_models(store: Store) -> list[str]:
    """The models that have ever had a job."""
    prefix = keys.OWNER_SECONDS.format(model="")
    matches = store.redis.scan_iter(f"{prefix}*", count=10_000)
    return [key.decode().removeprefix(prefix) for key in matches]


class Scheduler:
    """A method that ends a lease returns False if the lease was lost or the job has ended."""

    def __init__(self, store: Store, model: str, lease_seconds: float = LEASE_SECONDS) -> None:
        self.wakeup_queue = get_wakeup_queue(store.redis, model)
        self._store = store
        self._model = model
        self._lease_seconds = lease_seconds

    def wake_worker(self, even_without_work: bool = False) -> None:
        """Enqueue a wakeup if a task is waiting. Heartbeats call it too, so one may be lost."""
        if not self.wakeup_queue.count and (even_without_work or self._run("has_ready_job")):
            self.wakeup_queue.enqueue("wakeup", job_timeout=-1, result_ttl=0, failure_ttl=60)

    def lease_next_task(self) -> Lease | None:
        return self._lease("lease_next_task")

    def lease_small_job(self, max_tokens: int) -> Lease | None:
        """Lease the `prepare` task of a queued job whose estimated size is at most `max_tokens`."""
        return self._lease("lease_small_job", max_tokens=max_tokens)

    def renew_leases(self, leases: Iterable[Lease]) -> None:
        self._run("renew_leases", leases=list(map(str, leases)), lease_seconds=self._lease_seconds)

    def get_slice_attempts(self, job_id: str) -> list[str]:
        """The attempt that committed each slice, in the order of the slices."""
        attempts = self._store.redis.hgetall(keys.JOB_SLICE_ATTEMPTS.format(job_id=job_id))
        return [attempts[index].decode() for index in sorted(attempts, key=int)]

    def get_model_infos(self, job_id: str) -> list[ModelInfo]:
        """Return the `ModelInfo` of each worker that prepared the job or ran its slices."""
        members = self._store.redis.smembers(keys.JOB_MODEL_INFOS.format(job_id=job_id))
        return [ModelInfo.model_validate_json(member) for member in sorted(members)]

    def report_progress(self, lease: Lease, record: JobRecord) -> None:
        """Publish the progress of a job that is streamed under its `prepare` lease."""
        fields = encode_fields(**record.model_dump(include=_PROGRESS_FIELDS))
        self._run("report_progress", job_id=lease.job_id, lease=str(lease), fields=fields)

    def commit_prepare(
        self,
        lease: Lease,
        seconds: StepSeconds,
        slices: list[Slice],
        info: ModelInfo,
        completed_count: int = 0,
    ) -> bool:
        """This attempt has also computed the first `completed_count` of the slices."""
        return self._end_lease(
            "commit_prepare",
            lease,
            seconds,
            slices=[each._asdict() for each in slices],
            model_info=info.model_dump_json(),
            completed_count=completed_count,
        )

    def commit_slice(self, lease: Lease, seconds: StepSeconds, info: ModelInfo) -> bool:
        return self._end_lease("commit_slice", lease, seconds, model_info=info.model_dump_json())

    def end_job(self, lease: Lease, seconds: StepSeconds, outcome: JobOutcome) -> bool:
        """A small or streamed job ends under its `prepare` lease."""
        state, fields, table_bytes = outcome
        return self._end_lease(
            "end_job",
            lease,
            seconds,
            state=state,
            fields=encode_fields(**fields),
            byte_count=table_bytes,
        )

    def restart_job(self, lease: Lease, seconds: StepSeconds) -> bool:
        """Discard the job's slices and results, so that it is prepared again from its spec."""
        return self._end_lease("restart_job", lease, seconds)

    def requeue_task(self, lease: Lease, requirement: Requirement | None = None) -> bool:
        """With `requirement`, the task's job is held until a worker meets that."""
        encoded = json.dumps(requirement) if requirement else ""
        return self._end_lease("requeue_task", lease, {}, requirement=encoded)

    def record_fault(self, lease: Lease, reason: str, only_if_expired: bool = False) -> bool:
        """The worker is lost. The job may not be the cause, so is retried up to `MAX_FAULTS`."""
        error = JobFailed(f"a worker was lost on this job {MAX_FAULTS} times: {reason}")
        return self._end_lease(
            "record_fault",
            lease,
            {},
            only_if_expired=only_if_expired,
            max_faults=MAX_FAULTS,
            failure_fields=encode_fields(error=Failure.from_exception(error)),
            penalty_seconds=LEASE_SECONDS,
        )

    def record_hang(self) -> None:
        self._store.redis.hincrby(keys.MODEL_COUNTERS.format(model=self._model), "hangs")

    def reclaim_expired_leases(self) -> None:
        reason = "the worker died or stopped responding, as it does when memory runs out"
        for lease in self._run("list_expired_leases"):
            self.record_fault(Lease(*lease.decode().split()), reason, only_if_expired=True)

    def release_held_jobs(self, info: ModelInfo) -> None:
        """Schedule the held jobs that a worker can compute if it serves `info`."""
        for member in self._store.redis.smembers(keys.UNMET_REQUIREMENTS.format(model=self._model)):
            if not Requirement(*json.loads(member)).find_mismatch(info):
                self._run("release_held_jobs", requirement=member.decode())

    def migrate_unnormalized_model_names(self) -> None:
        """Format 1 can have this model's jobs under another spelling, such as `directory/`."""
        for name in list_scheduled_models(self._store):
            if name != self._model == normalize_model_name(name):
                self._run("rename_model", old_model=name)

    def _lease(self, operation: str, **arguments: Any) -> Lease | None:
        attempt = uuid4().hex
        reply = self._run(
            operation, attempt=attempt, lease_seconds=self._lease_seconds, **arguments
        )
        if not reply:
            return None
        job_id, task, fault_count, token_count = reply
        return Lease(job_id.decode(), task.decode(), attempt, fault_count, token_count)

    def _end_lease(
        self, operation: str, lease: Lease, seconds: StepSeconds, **arguments: Any
    ) -> bool:
        is_committed = self._run(operation, lease=str(lease), seconds=dict(seconds), **arguments)
        JobRepository(self._store).delete_unused_files(lease.job_id)
        return bool(is_committed)

    def _run(self, operation: str, **arguments: Any) -> Any:
        return self._store.run_operation(operation, model=self._model, **arguments)
