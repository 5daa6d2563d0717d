"""Detects states that are not finite, with one transfer from the device for a whole batch."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from stereotax_worker.engine.forward_context import ForwardContext, StepOutput
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.resumable import Resumable
from stereotax_worker.tensor_ops.transfer import download, upload


class StateOverflowError(ArithmeticError):
    """A state is infinite or NaN. It may have spread to other sequences of the batch."""


class OverflowDetector:
    def __init__(self, device: torch.device) -> None:
        self._is_finite = torch.ones((), dtype=torch.bool, device=device)
        self._multi_step_passes: list[tuple[StepOutput, Array, Array, Array]] = []

    def add(self, states: Tensor) -> None:
        """Check `states` […, width]."""
        self._is_finite &= _has_finite_norm(states).all()

    def install(self, context: ForwardContext, parents: Array) -> Callable[[Tensor], None]:
        """A function that checks the final states of each step of a pass."""
        if context.counter.limit == 1:
            return self.add
        # A sequence may run on for some steps after its end, and those states do not count.
        plan, output = context.plan, StepOutput(context.counter)
        active = np.flatnonzero(plan.stop > plan.start)
        rows = plan.rows[-1, plan.tree.leaf_indices[active]]
        self._multi_step_passes.append((output, rows, parents[active], plan.start[active]))
        return lambda states: output.write(_has_finite_norm(states))

    def finish(self, required_lengths: Array) -> None:
        """Account for the passes of several steps, once the sequences' lengths are known."""
        device = self._is_finite.device
        for output, rows, sequences, start in self._multi_step_passes:
            is_finite = output.read().index_select(1, upload(rows, device))  # [steps, sequences]
            is_surplus = start + np.arange(len(is_finite))[:, None] >= required_lengths[sequences]
            self._is_finite &= (is_finite | upload(is_surplus, device)).all()

    def check(self) -> Resumable[None]:
        """Raises `StateOverflowError`."""
        (is_finite,) = yield from download(self._is_finite)
        if not is_finite:
            raise StateOverflowError


def _has_finite_norm(states: Tensor) -> Tensor:
    """A norm layer would turn a finite state whose norm overflows into zeros."""
    norms: Tensor = torch.linalg.vector_norm(states, dim=-1, dtype=torch.float32)
    return norms < torch.inf
