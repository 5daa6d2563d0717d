"""One planned pass as edits, recorders and mixers see it.

A decode pass may run for several steps, and be replayed without Python after the first. Hooks must
therefore not wait for the device or depend on a host value that changes between steps. They read
the step from `StepCounter.index`, and write results through a `StepOutput`. The first step always
runs in Python, so it may upload and allocate what later steps reuse.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stereotax_worker.engine.hooks import Hook
from stereotax_worker.engine.planner import ForwardPlan
from stereotax_worker.tensor_ops.ragged import Array, RaggedArray

AFTER_EDITS = float("inf")


class StepCounter:
    def __init__(self, limit: int, device: torch.device) -> None:
        self.limit = limit
        self.index = torch.zeros(1, dtype=torch.int64, device=device)
        """The current step, on the device."""
        self.completed = 0
        """How many steps the host has queued."""


class StepOutput:
    """A tensor for each step of a pass."""

    def __init__(self, counter: StepCounter) -> None:
        self._counter = counter
        self._buffer: Tensor | None = None

    def write(self, value: Tensor) -> None:
        if self._counter.limit == 1:
            self._buffer = value[None]
            return
        if self._buffer is None:
            self._buffer = value.new_empty((self._counter.limit, *value.shape))
        self._buffer.index_copy_(0, self._counter.index, value[None])

    def read(self) -> Tensor:
        """[completed steps, …]"""
        assert self._buffer is not None
        return self._buffer[: self._counter.completed]


@dataclass(frozen=True, eq=False)
class AttentionEdges:
    """From each of some query rows to a set of key positions."""

    rows: Array
    key_sets: Array
    sets: RaggedArray


@dataclass(frozen=True, eq=False)
class Knockout(AttentionEdges):
    """No row may occur twice."""

    head_sets: Array


@dataclass(frozen=True, eq=False)
class AttentionObserver(AttentionEdges):
    receive: Callable[[Tensor], None]
    """Called with the weights summed over each row's keys, float32 [rows, heads]."""


class Locations(NamedTuple):
    """The requested positions that a pass may compute."""

    request_indices: Array
    steps: Array
    nodes: Array


@dataclass(frozen=True)
class ForwardContext:
    plan: ForwardPlan
    counter: StepCounter
    hooks: defaultdict[int, list[tuple[float, Hook]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    knockouts: defaultdict[int, list[Knockout]] = field(default_factory=lambda: defaultdict(list))
    observers: defaultdict[int, list[AttentionObserver]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """Both by layer."""
    step_callbacks: list[Callable[[], None]] = field(default_factory=list)
    """Called before each step of a pass that has several, to update tensors in place."""

    @property
    def device(self) -> torch.device:
        return self.counter.index.device

    def add_hook(self, hook_index: int, hook: Hook, order: float = AFTER_EDITS) -> None:
        """Hooks at one index run by ascending `order`. Edits have their `edit_order`."""
        self.hooks[hook_index].append((order, hook))

    def locate(self, sequences: Array, positions: Array) -> Locations:
        start, stop = self.plan.start[sequences], self.plan.stop[sequences]
        steps = np.maximum(positions - (stop - 1), 0)
        indices = np.flatnonzero(
            (start < stop) & (start <= positions) & (steps < self.counter.limit)
        )
        nodes = self.plan.get_nodes(sequences[indices], (positions - steps)[indices])
        return Locations(indices, steps[indices], nodes)
