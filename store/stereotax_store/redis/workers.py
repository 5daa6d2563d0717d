"""The workers' registrations: which models are served, and whether each worker is healthy."""

import os
import socket
from collections.abc import Sequence

from pydantic import Field

from stereotax_schemas.errors import Conflict
from stereotax_schemas.job_kinds import find_served_model
from stereotax_schemas.records.models import ModelInfo
from stereotax_store.records import LEASE_SECONDS, Record, Requirement, describe_pinned
from stereotax_store.redis import keys
from stereotax_store.redis.store import Store

_RESTART_GRACE_SECONDS = 600
"""For this long after its last heartbeat, jobs are still accepted for a worker's model."""


class Registration(Record):
    """A worker's entry in `keys.WORKERS`. `owner` is the worker's name."""

    info: ModelInfo
    started: float = 0.0
    """The Redis time of the worker's first heartbeat."""
    problem: str | None = None
    """Why it cannot compute, such as `has hung`."""
    is_withdrawn: bool = False
    """Whether it has stopped on request."""
    last_heartbeat: float = Field(0.0, exclude=True)
    is_alive: bool = Field(False, exclude=True)
    """Whether its last heartbeat is at most `LEASE_SECONDS` old."""

    @property
    def is_healthy(self) -> bool:
        return self.is_alive and not self.problem

    def describe_problem(self) -> str:
        return self.problem or "sends no heartbeat"

    def replaces(self, other: "Registration") -> bool:
        is_same_slot = (self.info.name, self.info.device) == (other.info.name, other.info.device)
        return is_same_slot and self.started > other.last_heartbeat


def get_worker_name(pid: int) -> str:
    return f"{socket.gethostname()}:{pid}"


class WorkerRegistry:
    def __init__(self, store: Store) -> None:
        self._store, self._redis = store, store.redis
        self._start_time: float | None = None
        self._own_member = ""

    def check_compatibility(self, info: ModelInfo) -> None:
        """Workers share a model's jobs, so they must compute the same numbers."""
        for other in self.list_alive():
            if other.info.name == info.name and not info.matches(other.info):
                raise Conflict(
                    f"worker {other.owner} serves {info.name} as {describe_pinned(other.info)}, "
                    f"and this one has {describe_pinned(info)}; match it, or stop it first"
                )

    def send_heartbeat(
        self, info: ModelInfo, problem: str | None = None, is_withdrawn: bool = False
    ) -> None:
        """Register this process, or renew its registration. Not thread-safe."""
        now = self._store.get_time()
        self._start_time = self._start_time or now
        member = Registration(
            owner=get_worker_name(os.getpid()),
            info=info,
            started=self._start_time,
            problem=problem,
            is_withdrawn=is_withdrawn,
        ).model_dump_json()
        with self._redis.pipeline() as pipeline:
            pipeline.zrem(keys.WORKERS, self._own_member)
            pipeline.zadd(keys.WORKERS, {member: now})
            pipeline.zremrangebyscore(keys.WORKERS, "-inf", now - _RESTART_GRACE_SECONDS)
            pipeline.execute()
        self._own_member = member

    def withdraw_all(self) -> None:
        self._redis.delete(keys.WORKERS)

    def list_registrations(self) -> list[Registration]:
        """In order of their last heartbeat."""
        now, registrations = self._store.get_time(), []
        members = self._redis.zrangebyscore(
            keys.WORKERS, now - _RESTART_GRACE_SECONDS, "+inf", withscores=True
        )
        for member, heartbeat in members:
            registration = Registration.model_validate_json(member)
            registration.last_heartbeat = heartbeat
            is_recent = now - heartbeat <= LEASE_SECONDS
            registration.is_alive = is_recent and not registration.is_withdrawn
            registrations.append(registration)
        return registrations

    def list_alive(self) -> list[Registration]:
        return [worker for worker in self.list_registrations() if worker.is_alive]

    def list_workers(self) -> list[Registration]:
        """Return the workers, except withdrawn ones and unhealthy ones that have been replaced."""
        registrations = self.list_registrations()
        return [
            worker
            for worker in registrations
            if not worker.is_withdrawn
            and (worker.is_healthy or not any(other.replaces(worker) for other in registrations))
        ]

    def list_models(self) -> list[ModelInfo]:
        infos = {worker.info.name: worker.info for worker in self.list_registrations()}
        return [infos[name] for name in sorted(infos)]

    def get_model_info(self, name: str) -> ModelInfo:
        return find_served_model(name, self.list_models())


def get_waiting_reason(requirement: Requirement, workers: Sequence[Registration]) -> str | None:
    """Why none of `workers` can compute a job with `requirement`, or None if one can."""
    model, reason = requirement.model, f"no worker serves {requirement.model}"
    for worker in workers:
        if worker.info.name == model:
            mismatch = requirement.find_mismatch(worker.info)
            if worker.is_healthy and not mismatch:
                return None
            reason = mismatch or f"the worker of {model} {worker.describe_problem()}"
    return reason
