"""Recorders: each collects one kind of value from all the passes of a batch."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from stereotax_worker.engine.edit_ops import EDIT_OPS
from stereotax_worker.engine.edit_table import EditTable
from stereotax_worker.engine.editor import EditNormMeter
from stereotax_worker.engine.forward_context import (
    AttentionObserver,
    ForwardContext,
    Locations,
    StepOutput,
)
from stereotax_worker.engine.hooks import get_attention_hook_index
from stereotax_worker.engine.overflow import OverflowDetector
from stereotax_worker.tensor_ops.ragged import Array, RaggedArray, iter_groups
from stereotax_worker.tensor_ops.transfer import upload


class Recorder(Protocol):
    def install(self, context: ForwardContext) -> None:
        """Add hooks or observers to a pass, before its first step."""

    def finish(self, lengths: Array, overflow: OverflowDetector) -> None:
        """Assemble the result from the sequences' final `lengths`. Does not wait."""


class _Recording(NamedTuple):
    """What one hook or observer records in one pass."""

    column: int
    locations: Locations
    output_rows: Array
    output: StepOutput


class _PositionRecorder:
    """Records a vector for each requested position in each column, storing equal ones once."""

    values: Tensor
    """[distinct vectors, width], after `finish`."""

    def __init__(self, sequences: Array, positions: Array, column_count: int) -> None:
        self._sequences, self._positions = sequences, positions
        self._recordings: list[_Recording] = []
        self.indices = np.full((len(sequences), column_count), -1)
        """[requests, columns]: rows of `values`, or -1 where generation ended earlier."""

    def finish(self, lengths: Array, overflow: OverflowDetector) -> None:
        tensors, offset, has_surplus = [], 0, False
        for column, (requests, steps, _), output_rows, output in self._recordings:
            tensor = output.read()  # [steps, rows, width]
            is_done = steps < len(tensor)
            indices = offset + steps * tensor.shape[1] + output_rows
            self.indices[requests[is_done], column] = indices[is_done]
            tensors.append(tensor.flatten(0, 1))
            offset, has_surplus = offset + len(tensors[-1]), has_surplus or len(tensor) > 1
        self._recordings.clear()
        is_past_end = self._positions >= lengths[self._sequences]
        self.indices[is_past_end] = -1
        self.values = tensors[0] if len(tensors) == 1 else torch.cat(tensors or [torch.empty(0, 1)])
        if has_surplus or is_past_end.any():
            exists = self.indices >= 0
            used_rows, self.indices[exists] = np.unique(self.indices[exists], return_inverse=True)
            self.values = self.values.index_select(0, upload(used_rows, self.values.device))
        if len(self.values):
            overflow.add(self.values)


class StateRecorder(_PositionRecorder):
    """States in the model's dtype, with a column for each hook."""

    def __init__(self, sequences: Array, positions: Array, hook_indices: Sequence[int]) -> None:
        super().__init__(sequences, positions, len(hook_indices))
        self._hook_indices = hook_indices

    def install(self, context: ForwardContext) -> None:
        locations = context.locate(self._sequences, self._positions)
        if not len(locations.nodes):
            return
        for column, hook_index in enumerate(self._hook_indices):
            all_rows = context.plan.get_rows(hook_index, locations.nodes)
            rows, output_rows = np.unique(all_rows, return_inverse=True)
            output = StepOutput(context.counter)
            context.add_hook(hook_index, partial(_save_rows, output, upload(rows, context.device)))
            self._recordings.append(_Recording(column, locations, output_rows, output))

    def get_states(self) -> Tensor:
        """[requests, hooks, width], if every requested position was computed."""
        return self.values[upload(self.indices, self.values.device)]


def _save_rows(output: StepOutput, rows: Tensor, activation: Tensor) -> None:
    output.write(activation.index_select(0, rows))


class AttentionRecorder(_PositionRecorder):
    """Each head's attention weight summed over a set of keys, with a column for each layer."""

    def __init__(
        self,
        sequences: Array,
        positions: Array,
        layers: Sequence[int],
        key_sets: Array,
        sets: RaggedArray,
    ) -> None:
        """`key_sets` is by request, and indexes `sets`."""
        super().__init__(sequences, positions, len(layers))
        self._layers, self._key_sets, self._sets = layers, key_sets, sets

    def install(self, context: ForwardContext) -> None:
        locations = context.locate(self._sequences, self._positions)
        if not len(locations.nodes):
            return
        set_count = len(self._sets.offsets)
        for column, layer in enumerate(self._layers):
            all_rows = context.plan.get_rows(get_attention_hook_index(layer), locations.nodes)
            keys = all_rows * set_count + self._key_sets[locations.request_indices]
            unique_keys, output_rows = np.unique(keys, return_inverse=True)
            rows, key_sets = np.divmod(unique_keys, set_count)
            output = StepOutput(context.counter)
            context.observers[layer].append(
                AttentionObserver(rows, key_sets, self._sets, output.write)
            )
            self._recordings.append(_Recording(column, locations, output_rows, output))


class EditNormRecorder:
    """The norm of every edit's change, and of the state before it, in some sequences."""

    applications: Array
    """[3, entries], after `finish`: the index into `sequences`, the edit row and the position."""
    norms: Tensor
    """float32 [2, entries]"""

    def __init__(self, sequences: Array, edits: EditTable) -> None:
        self._sequences, self._edits = sequences, edits
        self._recordings: list[tuple[Array, StepOutput]] = []
        self._has_norm = np.array([op.apply is not None for op in EDIT_OPS])[edits.rows["opcode"]]

    def install(self, context: ForwardContext) -> None:
        plan, table = context.plan, self._edits.rows
        requests = np.full(len(plan.stop), -1)
        requests[self._sequences] = np.arange(len(self._sequences))
        indices = np.flatnonzero(self._has_norm[plan.applications.edit_rows])
        repeated, sequences = plan.applications.expand(indices)
        edit_rows = plan.applications.edit_rows[indices][repeated]
        positions = plan.applications.positions[indices][repeated]
        selected = np.flatnonzero(requests[sequences] >= 0)
        hook_indices, orders = (table[name][edit_rows] for name in ("hook_index", "edit_order"))
        selected = selected[np.lexsort((orders[selected], hook_indices[selected]))]
        for group in iter_groups(hook_indices[selected], orders[selected]):
            members = selected[group]
            hook_index, order = int(hook_indices[members[0]]), int(orders[members[0]])
            rows = plan.get_rows(hook_index, plan.get_nodes(sequences[members], positions[members]))
            output, unit_sets = StepOutput(context.counter), table["unit_set"][edit_rows[members]]
            EditNormMeter(
                context, hook_index, order, rows, unit_sets, self._edits.sets, output.write
            )
            applications = np.stack(
                [requests[sequences[members]], edit_rows[members], positions[members]]
            )
            self._recordings.append((applications, output))

    def finish(self, lengths: Array, overflow: OverflowDetector) -> None:
        arrays, tensors = [np.zeros((3, 0), np.int64)], []
        for first_step, output in self._recordings:
            norms = output.read()  # [steps, 2, entries]
            arrays.append(np.tile(first_step, len(norms)))
            arrays[-1][2] += np.arange(len(norms)).repeat(first_step.shape[1])
            tensors.append(norms.transpose(0, 1).flatten(1))
        requests, _, positions = applications = np.concatenate(arrays, axis=1)
        kept = np.flatnonzero(positions < lengths[self._sequences[requests]])
        norms = torch.cat(tensors or [torch.empty(2, 0)], dim=1)
        self.applications, self.norms = applications[:, kept], norms[:, upload(kept, norms.device)]
