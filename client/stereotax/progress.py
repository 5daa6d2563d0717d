"""A job's progress on standard error: a bar, or in a log file an occasional line."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

from stereotax.backends.interface import ProgressCallback
from stereotax_schemas.records.jobs import JobStatus

# Without tqdm's own forecast, which assumes that all cells cost the same.
_BAR_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} {unit} [{elapsed}{postfix}]"
_LOG_INTERVAL_SECONDS = 30


def format_time_left(status: JobStatus) -> str:
    """Such as `01:30`, or empty while it is unknown."""
    left = status.seconds_left
    return "" if left is None else tqdm.format_interval(math.ceil(left))


@contextmanager
def open_progress_reporter(is_enabled: bool) -> Iterator[ProgressCallback]:
    if not is_enabled:
        yield lambda status: None
    elif sys.stderr.isatty() or "ipykernel" in sys.modules:
        with tqdm(desc="starting", unit="", bar_format=_BAR_FORMAT, leave=False, miniters=0) as bar:

            def update_bar(status: JobStatus) -> None:
                state, bar.unit, forecast = _describe_status(status)
                bar.set_description(state, refresh=False)
                bar.set_postfix_str(forecast, refresh=False)
                if bar.total != status.cells:
                    bar.reset(status.cells)
                bar.update(status.cells_done - bar.n)

            yield update_bar
    else:
        yield _create_line_reporter()


def _create_line_reporter() -> ProgressCallback:
    last_time, last_reason = time.monotonic(), None

    def print_line(status: JobStatus) -> None:
        nonlocal last_time, last_reason
        is_due = time.monotonic() - last_time >= _LOG_INTERVAL_SECONDS
        if is_due or status.waiting_reason != last_reason:
            last_time, last_reason = time.monotonic(), status.waiting_reason
            state, unit, forecast = _describe_status(status)
            count = f"{status.cells_done:,}/{status.cells:,} {unit}" if status.cells else ""
            details = ", ".join(filter(None, (state, count, forecast)))
            print(f"job {status.id}: {details}", file=sys.stderr, flush=True)

    return print_line


def _describe_status(status: JobStatus) -> tuple[str, str, str]:
    """The state, the unit of progress, and the time left or why the job waits."""
    queue_position = f", position {status.place}" if status.place else ""
    unit, left = "cells" if status.kind == "experiment" else "parts", format_time_left(status)
    return status.state + queue_position, unit, status.waiting_reason or (left and f"{left} left")
