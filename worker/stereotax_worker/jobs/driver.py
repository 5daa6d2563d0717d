"""Runs a job's generators a time slice at a time, and measures how long each step takes."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Generic

from stereotax_schemas.gc_pause import pause_gc
from stereotax_worker.models.loaded_model import LoadedModel
from stereotax_worker.tensor_ops.resumable import Result, Resumable

_MAX_EXCLUSIVE_SECONDS = 0.1
"""After this long the model's lock is released and the garbage collector may run, so that
reference cycles cannot accumulate device memory."""


class Execution(Generic[Result]):
    """A generator that is suspended between calls of `resume`.

    The model's lock, inference mode and the paused garbage collector apply only while it runs.
    """

    def __init__(self, model: LoadedModel, task: Resumable[Result]) -> None:
        self.result: Result | None = None
        """What the generator returned, once it has."""
        self._model = model
        self._task = task

    def resume(self, timeout: float) -> bool:
        """Run until it returns (True), or to its first yield after `timeout` seconds (False)."""
        deadline = time.monotonic() + timeout
        while True:
            release_time = min(deadline, time.monotonic() + _MAX_EXCLUSIVE_SECONDS)
            with self._model.in_use(), pause_gc():
                try:
                    self._step()
                    while time.monotonic() < release_time:
                        self._step()
                except StopIteration as stop:
                    self.result = stop.value
                    return True
            if time.monotonic() >= deadline:
                return False

    def close(self) -> None:
        """Abandon the generator, which releases its tensors and removes its unfinished files."""
        with self._model.in_use():
            self._task.close()

    def _step(self) -> None:
        self._model.step_count += 1
        next(self._task)


class StepTimer:
    """Seconds spent in each step, excluding time suspended and time in nested measurements."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def measure(self, step: str) -> Iterator[None]:
        """Measure a block that does not yield."""
        start, total_before = time.perf_counter(), sum(self.seconds.values())
        try:
            yield
        finally:
            nested_seconds = sum(self.seconds.values()) - total_before
            self.seconds[step] += time.perf_counter() - start - nested_seconds

    def measure_task(self, step: str, task: Resumable[Result]) -> Resumable[Result]:
        with closing(task):
            while True:
                with self.measure(step):
                    try:
                        event = next(task)
                    except StopIteration as stop:
                        result: Result = stop.value
                        return result
                yield event
