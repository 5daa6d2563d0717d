"""Long computations as generators, so that their caller decides what runs next.

A resumable task yields `None` wherever the scheduler may suspend or cancel it, and a CUDA event
where it cannot continue until the device has reached that event:

    def compute_total(batches) -> Resumable[float]:
        total = 0.0
        for batch in batches:
            (sums,) = yield from download(batch.sum(1))
            total += sums.sum()
            yield
        return total

A task must not yield inside a context manager that changes global or thread-local state, since
other tasks run while it is suspended.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")
Resumable = Generator[torch.cuda.Event | None, None, Result]


def run_to_completion(task: Resumable[Result]) -> Result:
    """Run `task` without suspending it."""
    while True:
        try:
            next(task)
        except StopIteration as stop:
            result: Result = stop.value
            return result


def gather(tasks: Sequence[Resumable[Any]]) -> Resumable[list[Any]]:
    """Run `tasks` in order, so that all have queued their device work before any waits for it."""
    results: list[Any] = []
    yield from run_pipelined(tasks, results.append, depth=len(tasks))
    return results


def run_pipelined(
    tasks: Iterable[Resumable[Result]], emit: Callable[[Result], None], depth: int = 2
) -> Resumable[None]:
    """Start the next task whenever one waits for the device, with up to `depth` in flight.

    The host then prepares one task and finishes another while the device computes. Results are
    passed to `emit` in the order of `tasks`. Without CUDA, tasks run one after another.
    """
    in_flight: deque[_InFlight] = deque()
    remaining = iter(tasks)
    try:
        while True:
            while in_flight and in_flight[0].is_done:
                emit(in_flight.popleft().result)
            if len(in_flight) < depth and (task := next(remaining, None)) is not None:
                in_flight.append(entry := _InFlight(task))
            elif in_flight:
                entry = in_flight[0]
                yield entry.event
            else:
                return
            yield from entry.advance()
    finally:
        for entry in in_flight:
            entry.task.close()


class _InFlight:
    def __init__(self, task: Resumable[Any]) -> None:
        self.task = task
        self.event: torch.cuda.Event | None = None
        self.is_done = False
        self.result: Any = None

    def advance(self) -> Resumable[None]:
        """Run the task until it waits for the device or returns."""
        try:
            while (event := next(self.task)) is None:
                yield None
            self.event = event
        except StopIteration as stop:
            self.is_done, self.result = True, stop.value
