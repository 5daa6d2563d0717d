"""A thread that renews the worker's leases and registration, until the `Watchdog` stops it."""

import logging
import os
import time
from collections.abc import Callable
from typing import Self

from redis import RedisError

from stereotax_schemas.records.models import ModelInfo
from stereotax_store.records import LEASE_SECONDS
from stereotax_store.redis.scheduler import Lease, Scheduler
from stereotax_store.redis.workers import WorkerRegistry
from stereotax_worker.service.periodic_thread import PeriodicThread

log = logging.getLogger("stereotax.worker")

_INTERVAL_SECONDS = LEASE_SECONDS / 5
_REDIS_TIMEOUT_SECONDS = 120


class Heartbeat(PeriodicThread):
    def __init__(
        self,
        scheduler: Scheduler,
        registry: WorkerRegistry,
        info: ModelInfo,
        leases: set[Lease],
        get_problem: Callable[[], str | None],
    ) -> None:
        super().__init__("heartbeat", _INTERVAL_SECONDS)
        self._scheduler, self._registry, self._info = scheduler, registry, info
        self._leases, self._get_problem = leases, get_problem
        self._last_reply_time = time.monotonic()

    def __enter__(self) -> Self:
        self._send_heartbeat()
        return super().__enter__()

    def run_once(self) -> None:
        try:
            self._send_heartbeat()
        except Exception as error:
            log.warning("missed a heartbeat: %s", error)
            if isinstance(error, RedisError):
                if time.monotonic() - self._last_reply_time > _REDIS_TIMEOUT_SECONDS:
                    log.error("Redis is unreachable, so this worker exits and frees its device")
                    os._exit(1)  # RQ would try to reconnect indefinitely
                return
        self._last_reply_time = time.monotonic()

    def _send_heartbeat(self) -> None:
        self._scheduler.renew_leases(self._leases.copy())
        problem = self._get_problem()
        self._registry.send_heartbeat(self._info, problem)
        self._scheduler.reclaim_expired_leases()
        self._scheduler.release_held_jobs(self._info)
        self._scheduler.wake_worker(even_without_work=bool(problem))  # to probe the store again
