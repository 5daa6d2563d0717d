"""Child processes that are restarted if they exit or stay stopped, and end with their parent."""

import logging
import math
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from threading import Event, Thread
from typing import Any, Self

import psutil

from stereotax_schemas.errors import Unavailable

log = logging.getLogger("stereotax.serve")

_POLL_INTERVAL_SECONDS = 0.05
_TERMINATE_TIMEOUT_SECONDS = 5
_MAX_BACKOFF_SECONDS = 4
"""Short, since the slices of a dead worker wait for this and then for its model to load."""
_BACKOFF_RESET_SECONDS = 30


class ChildProcess:
    def __init__(self, name: str, start_process: Callable[[], subprocess.Popen[Any]]) -> None:
        self.name = name
        self.process = start_process()
        self._start_process = start_process
        self._start_time = time.monotonic()
        self._backoff_seconds = 0.0
        self._restart_time: float | None = None
        self._last_running_time = self._start_time

    def kill_if_stopped(self, timeout: float) -> None:
        """Kill it once a signal such as SIGSTOP has suspended it for `timeout` seconds."""
        now = time.monotonic()
        if (
            self.process.poll() is not None
            or psutil.Process(self.process.pid).status() != psutil.STATUS_STOPPED
        ):
            self._last_running_time = now
        elif now - self._last_running_time > timeout:
            log.warning("%s has been stopped for %g s; killing it", self.name, timeout)
            self.process.kill()
            self._last_running_time = now

    def restart_if_exited(self) -> None:
        """With an exponential backoff while it keeps exiting."""
        now = time.monotonic()
        if self._restart_time is None and self.process.poll() is not None:
            if now - self._start_time > _BACKOFF_RESET_SECONDS:
                self._backoff_seconds = 0.0
            log.warning("%s exited with code %s; restarting it", self.name, self.process.returncode)
            self._restart_time = now + self._backoff_seconds
            self._backoff_seconds = min(2 * self._backoff_seconds + 0.5, _MAX_BACKOFF_SECONDS)
        if self._restart_time is not None and now >= self._restart_time:
            self._restart_time = None
            self.process, self._start_time = self._start_process(), now


class Supervisor:
    def __init__(self, stopped_timeout: float = math.inf) -> None:
        self._stopped_timeout = stopped_timeout
        self._children: list[ChildProcess] = []
        self._stop_requested = Event()
        self._monitor_thread = Thread(target=self._monitor_children, name="supervisor", daemon=True)
        # The children join this process's group. It kills the group when its stdin closes, even
        # after kill -9 of the parent. The separate group also keeps Ctrl-C from the children.
        self._group_leader = subprocess.Popen(
            ["/bin/sh", "-c", "read _; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Stop the children, last started first."""
        with self._group_leader:
            self._stop_requested.set()
            if self._monitor_thread.is_alive():
                self._monitor_thread.join()
            for child in reversed(self._children):
                child.process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(_TERMINATE_TIMEOUT_SECONDS)
                child.process.kill()
                child.process.wait()

    def start(self, name: str, command: Sequence[str], **options: Any) -> ChildProcess:
        """`options` are those of `subprocess.Popen`."""
        options |= {"stdin": subprocess.DEVNULL, "process_group": self._group_leader.pid}
        self._children.append(ChildProcess(name, partial(subprocess.Popen, command, **options)))
        return self._children[-1]

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        """Raises if a child exits meanwhile, since during startup it would only exit again."""
        while not is_ready():
            for child in self._children:
                if child.process.poll() is not None:
                    raise Unavailable(f"{child.name} could not start; see its error above")
            time.sleep(_POLL_INTERVAL_SECONDS)

    def start_monitoring(self) -> None:
        self._monitor_thread.start()

    def _monitor_children(self) -> None:
        while not self._stop_requested.wait(_POLL_INTERVAL_SECONDS):
            for child in self._children:
                try:
                    child.kill_if_stopped(self._stopped_timeout)
                    child.restart_if_exited()
                except (OSError, psutil.Error) as error:
                    log.warning("cannot restart %s yet: %s", child.name, error)
