"""The base class of the worker's two background threads, `Heartbeat` and `Watchdog`."""

from abc import ABC, abstractmethod
from threading import Event, Thread
from typing import Self


class PeriodicThread(ABC):
    """Within its `with` block, a daemon thread calls `run_once` after each `interval` seconds."""

    def __init__(self, name: str, interval: float) -> None:
        self._interval = interval
        self._stop_requested = Event()
        self._thread = Thread(target=self._run_until_stopped, name=name, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @abstractmethod
    def run_once(self) -> None: ...

    def stop(self) -> None:
        self._stop_requested.set()
        self._thread.join()

    def _run_until_stopped(self) -> None:
        while not self._stop_requested.wait(self._interval):
            self.run_once()
