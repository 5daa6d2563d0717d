"""Lets a resumable loop yield by elapsed time, however long its iterations take."""

from time import monotonic

from stereotax_worker.tensor_ops.resumable import Resumable

_YIELD_INTERVAL_SECONDS = 0.01


class YieldTimer:
    def __init__(self) -> None:
        self._deadline = monotonic() + _YIELD_INTERVAL_SECONDS

    def yield_if_due(self) -> Resumable[None]:
        if monotonic() >= self._deadline:
            yield None
            self._deadline = monotonic() + _YIELD_INTERVAL_SECONDS
