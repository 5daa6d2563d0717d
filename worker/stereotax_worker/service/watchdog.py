"""A thread that ends the process when its task has hung, so that its supervisor replaces it.

A task makes progress each time that its generator yields. How long it may go without depends on
what the process does meanwhile, since a slow layer or a compiler is not a hang:

| The process and its children | The task has hung after |
|---|---|
| use no CPU | `timeout` |
| compute, or wait for the store | 4 × `timeout`, doubled for each worker that the task has lost |
"""

import faulthandler
import logging
import os
from collections.abc import Callable
from contextlib import suppress

import psutil

from stereotax_store.blobs.blob_store import BlobStore
from stereotax_store.redis.scheduler import Lease
from stereotax_worker.models.loaded_model import LoadedModel
from stereotax_worker.service.periodic_thread import PeriodicThread

log = logging.getLogger("stereotax.worker")

_BUSY_TIMEOUT_FACTOR = 4
_MIN_BUSY_CPU_SHARE = 0.05
"""Of one core. Heartbeats take less."""
_CHECKS_PER_TIMEOUT = 10


class Watchdog(PeriodicThread):
    def __init__(
        self,
        model: LoadedModel,
        blobs: BlobStore,
        leases: set[Lease],
        timeout: float,
        report_hang: Callable[[float], None],
    ) -> None:
        """`report_hang` gets the seconds without progress, and is called before the exit."""
        super().__init__("watchdog", timeout / _CHECKS_PER_TIMEOUT)
        self._model, self._blobs, self._leases = model, blobs, leases
        self._timeout, self._report_hang = timeout, report_hang
        self._last_state: tuple[int, set[Lease]] | None = None
        self._last_cpu_seconds: float | None = None
        # Intervals are counted and not timed, so that time spent suspended is excluded.
        self._stalled_seconds = self._idle_seconds = 0.0

    def stop(self) -> None:
        super().stop()
        faulthandler.cancel_dump_traceback_later()

    def run_once(self) -> None:
        leases = self._leases.copy()
        fault_count = max((lease.fault_count for lease in leases), default=0)
        busy_timeout = self._timeout * _BUSY_TIMEOUT_FACTOR * 2**fault_count
        # A call that holds the GIL stops this thread too. This timer's thread needs no GIL.
        faulthandler.dump_traceback_later(busy_timeout + self._timeout, exit=True)
        state = self._model.step_count, leases
        if not leases or state != self._last_state:
            self._last_state, self._last_cpu_seconds = state, None
            self._stalled_seconds = self._idle_seconds = 0.0
            return
        cpu_seconds = _get_cpu_seconds()
        is_busy = self._blobs.is_in_use or (
            self._last_cpu_seconds is not None
            and abs(cpu_seconds - self._last_cpu_seconds) > _MIN_BUSY_CPU_SHARE * self._interval
        )
        self._last_cpu_seconds = cpu_seconds
        self._stalled_seconds += self._interval
        self._idle_seconds = 0.0 if is_busy else self._idle_seconds + self._interval
        if self._idle_seconds >= self._timeout or self._stalled_seconds >= busy_timeout:
            self._exit_after_hang(self._stalled_seconds)

    def _exit_after_hang(self, stalled_seconds: float) -> None:
        log.error("no progress for %.0f s, so this worker exits; its threads:", stalled_seconds)
        faulthandler.dump_traceback()
        try:
            self._report_hang(stalled_seconds)
        finally:
            os._exit(1)  # the main thread cannot be interrupted


def _get_cpu_seconds() -> float:
    """Return the CPU time of this process and its descendants, such as compilers."""
    total, process = 0.0, psutil.Process()
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.Error):
            times = each.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total
