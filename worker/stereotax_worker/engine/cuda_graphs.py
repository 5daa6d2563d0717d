"""Captures a decode step as a CUDA graph, which replays all its kernels with one launch."""

from collections.abc import Callable
from contextlib import suppress

import torch


class CudaGraphCapture:
    """The graphs of one model share a memory pool.

    That is safe because replays never overlap, and a step keeps no result in the pool.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._last_graph: torch.cuda.CUDAGraph | None = None
        """Keeps the pool alive."""

    def __call__(self, run_step: Callable[[], None]) -> Callable[[], None]:
        """Record `run_step` without running it."""
        graph = torch.cuda.CUDAGraph()
        pool = self._last_graph.pool() if self._last_graph else None
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            with torch.inference_mode(False):  # it creates state that other graphs modify
                graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                run_step()
            except BaseException:
                with suppress(RuntimeError):  # it fails again if the capture was invalidated
                    graph.capture_end()
                raise
            graph.capture_end()
        self._last_graph = graph
        return graph.replay
