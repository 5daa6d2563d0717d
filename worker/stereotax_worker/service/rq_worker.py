"""The long-lived worker, which keeps one model loaded.

An RQ job (a `WakeupJob`) only wakes it. It then leases its tasks from the `Scheduler`.
"""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from redis import RedisError
from rq import Queue, SimpleWorker
from rq.job import Job
from rq.serializers import JSONSerializer

from stereotax_schemas.errors import Unavailable
from stereotax_store.redis.scheduler import Lease, Scheduler, WakeupJob, get_wakeup_queue
from stereotax_store.redis.store import Store
from stereotax_store.redis.workers import WorkerRegistry
from stereotax_worker.jobs.steps import SLICE_SECONDS
from stereotax_worker.models.loaded_model import LoadedModel
from stereotax_worker.service.dispatch import Dispatcher
from stereotax_worker.service.heartbeat import Heartbeat
from stereotax_worker.service.tasks import DeviceFault
from stereotax_worker.service.watchdog import Watchdog

log = logging.getLogger("stereotax.worker")

_PROBE_TIMEOUT_SECONDS = 5.0


class ModelWorker(SimpleWorker):
    max_connection_wait_time = 2.0  # RQ would back off for up to a minute after Redis is back

    def __init__(self, model: LoadedModel, store: Store, hang_timeout: float) -> None:
        self._model = model
        self._scheduler = Scheduler(store, model.info.name)
        self._registry = WorkerRegistry(store)
        self._blobs = store.blobs
        self._leases = leases = set[Lease]()
        self._dispatcher = dispatcher = Dispatcher(model, store, self._scheduler, leases)
        self._heartbeat = Heartbeat(
            self._scheduler, self._registry, model.info, leases, lambda: dispatcher.store_problem
        )
        self._probe_timeout = min(_PROBE_TIMEOUT_SECONDS, hang_timeout / 2)
        self._watchdog = Watchdog(model, store.blobs, leases, hang_timeout, self._report_hang)
        self._fault: DeviceFault | None = None
        # RQ lengthens the socket timeout for its blocking reads, but only on unused connections.
        connection = store.create_redis_client()
        super().__init__(
            [get_wakeup_queue(connection, model.info.name)],
            connection=connection,
            job_class=WakeupJob,
            serializer=JSONSerializer,
        )

    def serve(self) -> None:
        """Run until a shutdown is requested. Raises `Unavailable` if the process must restart."""
        info = self._model.info
        self._registry.check_compatibility(info)
        self._scheduler.migrate_unnormalized_model_names()
        with suppress(RedisError):
            with self._heartbeat, self._watchdog:
                log.info("serving %s %s", info.name, info.describe_execution())
                self.work(logging_level="WARNING")
            if self._shutdown_requested_date:
                self._registry.send_heartbeat(info, is_withdrawn=True)
        if not self._shutdown_requested_date:
            raise Unavailable(f"the worker must be restarted: {self._fault or 'it lost Redis'}")

    def subscribe(self) -> None:
        """Skip RQ's command channel: it is unused, and closing it can delay the exit by 60 s."""

    def execute_job(self, job: Job, queue: Queue) -> None:
        assert isinstance(job, WakeupJob)
        job.handler = self._run_tasks
        super().execute_job(job, queue)

    def _run_tasks(self) -> None:
        """Run tasks for about `SLICE_SECONDS`, then return to RQ, which handles shutdown."""
        deadline = time.monotonic() + SLICE_SECONDS
        try:
            while time.monotonic() < deadline and self._dispatcher.run_next_task():
                pass
        except DeviceFault as fault:
            self._fault, self._stop_requested = fault, True
        if not self._dispatcher.store_problem:
            self._scheduler.wake_worker()

    def _is_store_responsive(self) -> bool:
        probe = ThreadPoolExecutor(1).submit(self._blobs.check_health)
        with suppress(OSError):  # which includes `TimeoutError`
            probe.result(self._probe_timeout)
            return True
        return False

    def _report_hang(self, stalled_seconds: float) -> None:
        """Called in the watchdog's thread, while the main thread is blocked."""
        # If only this task's call is slow, it counts as a fault, which doubles the next timeout.
        is_store_blocked = self._blobs.is_in_use and not self._is_store_responsive()
        self._heartbeat.stop()
        problem = "gets no response from the store" if is_store_blocked else "has hung"
        self._registry.send_heartbeat(self._model.info, problem)
        self._scheduler.record_hang()
        for lease in self._leases.copy():
            if is_store_blocked:
                self._scheduler.requeue_task(lease)
            else:
                self._scheduler.record_fault(
                    lease, f"it made no progress for {stalled_seconds:.0f} s"
                )
        self._scheduler.wake_worker()
