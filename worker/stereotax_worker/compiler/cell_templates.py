"""The cells of one prompt, costed, and ordered so that neighbors share the most states.

Prompts with the same layout, cost model and conditions have the same template.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stereotax_schemas.validation.context import BoundVector
from stereotax_worker.compiler.conditions import ConditionResolver, ResolvedCondition
from stereotax_worker.compiler.cost_model import CostModel
from stereotax_worker.compiler.noop_patches import find_donor_patch
from stereotax_worker.compiler.position_resolver import PromptLayout
from stereotax_worker.compiler.yield_timer import YieldTimer
from stereotax_worker.engine.batching import Cost
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.resumable import Resumable

_BYTES_PER_EDIT_APPLICATION = 256
"""Of the planner's arrays, for one edit at one layer and position of one sequence."""
_BYTES_PER_SUM_TERM = 64
"""Of indices and weights, for one term of a sum at one layer and position."""

COSTED_CELL = np.dtype(
    [
        ("prompt", "i4"),  # index in the experiment
        ("condition", "i4"),
        ("resolved_condition", "i4"),  # index into `ConditionResolver.resolved`
        ("fork_position", "i4"),  # the first position whose states the previous cell lacks
        ("row_cost", "f4", 3),  # `Cost` of each position from there on
        ("marginal_cost", "f4", 3),  # `Cost` after the previous cell
        ("standalone_cost", "f4", 3),  # `Cost` as the first cell of a batch
        ("overhead_flops", "f4"),
        ("is_duplicate", "?"),  # has exactly the states of the previous cell
        ("is_noop", "?"),  # on this prompt, its patches change nothing
    ],
    align=True,
)


class CellTemplate(NamedTuple):
    cells: Array
    """`COSTED_CELL`, without the prompt's index and the cost of its clean states."""
    per_prompt_sources: list[int]
    """The indices of the sources that each prompt must request for itself."""
    edit_size_row_count: int
    """The rows that one prompt adds to `edit_size` tables."""
    donor_patches: dict[BoundVector, Array]
    """By donor, [2, cells]: indices into `cells`, and each one's `noop_prefix_length`."""
    cost_model: CostModel


class _EditKey(NamedTuple):
    """Orders edits from the lowest hook up. Edits with equal keys have the same effect."""

    hook_index: int
    position: int
    identity: tuple[int, ...]


class CellTemplateBuilder:
    def __init__(self, conditions: ConditionResolver, last_hook_index: int) -> None:
        self._conditions, self._positions = conditions, conditions.positions
        self._last_hook_index = last_hook_index
        self._timer = YieldTimer()

    def build(
        self,
        condition_indices: Sequence[int],
        prompt_index: int,
        layout: PromptLayout,
        cost_model: CostModel,
    ) -> Resumable[CellTemplate]:
        """Raises `InvalidSpec` if a condition is not valid on the prompt."""
        conditions, positions = self._conditions, self._positions
        entries = []
        source_indices: dict[int, None] = {}
        for condition_index in condition_indices:
            yield from self._timer.yield_if_due()
            resolved_index = conditions.resolve(condition_index, prompt_index, layout)
            condition = conditions.resolved[resolved_index]
            entries.append((self._get_edit_keys(condition), condition_index, resolved_index))
            source_indices |= dict.fromkeys(condition.source_indices)
        for source_index in source_indices:
            yield from self._timer.yield_if_due()
            positions.request_source(source_index, prompt_index)

        cells: list[tuple[object, ...]] = []
        donor_patches: defaultdict[BoundVector, list[tuple[int, int]]] = defaultdict(list)
        previous_keys, edit_size_row_count = None, 0
        for keys, condition_index, resolved_index in sorted(entries):
            yield from self._timer.yield_if_due()
            condition = conditions.resolved[resolved_index]
            patch = find_donor_patch(condition, positions)
            if patch and patch.noop_prefix_length < layout.length:
                donor_patches[patch.vector].append((len(cells), patch.noop_prefix_length))
            if sequence_count := cost_model.edit_size_sequence_count:
                edit_size_row_count += sequence_count * self._count_state_edits(condition)
            costs = self._estimate_costs(condition, keys, previous_keys or [], cost_model)
            cells.append((0, condition_index, resolved_index, *costs, keys == previous_keys, False))
            previous_keys = keys
        return CellTemplate(
            np.array(cells, COSTED_CELL),
            list(filter(positions.is_per_prompt, source_indices)),
            edit_size_row_count,
            {vector: np.array(pairs).T for vector, pairs in donor_patches.items()},
            cost_model,
        )

    def _get_edit_keys(self, condition: ResolvedCondition) -> list[_EditKey]:
        """Sorted keys of the edits that can make a cell differ from the clean one."""
        return sorted(
            _EditKey(
                resolved.edit.hook_indices[0],
                self._positions.get_positions(resolved)[0],
                (resolved.edit.effect_id, *resolved[1:]),
            )
            for resolved in condition.edits
            if not resolved.edit.is_noop and resolved.edit.hook_indices[0] <= self._last_hook_index
        )

    def _estimate_costs(
        self,
        condition: ResolvedCondition,
        keys: Sequence[_EditKey],
        previous_keys: Sequence[_EditKey],
        cost_model: CostModel,
    ) -> tuple[int, Cost, Cost, Cost, float]:
        """The fields of `COSTED_CELL` from `fork_position` to `overhead_flops`."""
        shared_count = 0
        for key, previous_key in zip(keys, previous_keys, strict=False):
            if key != previous_key:
                break
            shared_count += 1
        edit_bytes = self._estimate_edit_bytes(condition, cost_model)
        hook_index, position = _find_fork(keys[shared_count:], cost_model)
        marginal = standalone = cost_model.estimate_cell_cost(hook_index, position, edit_bytes)
        if shared_count:
            standalone = cost_model.estimate_cell_cost(*_find_fork(keys, cost_model), edit_bytes)
        for cost in self._estimate_reference_costs(condition, cost_model):
            marginal, standalone = marginal.plus(cost), standalone.plus(cost)
        row_cost = cost_model.estimate_row_cost(hook_index)
        return position, row_cost, marginal, standalone, cost_model.overhead_flops

    def _estimate_reference_costs(
        self, condition: ResolvedCondition, cost_model: CostModel
    ) -> list[Cost]:
        """The costs of the sequences that a cell's `match` and `clamp` edits read."""
        matched = [self._conditions.resolved[index] for index in condition.matched_conditions]
        costs = [
            cost_model.estimate_cell_cost(
                *_find_fork(self._get_edit_keys(other), cost_model),
                self._estimate_edit_bytes(other, cost_model),
            )
            for other in matched
        ]
        edits = (resolved.edit for each in (condition, *matched) for resolved in each.edits)
        if any(edit.parameters.clamp for edit in edits):
            costs.append(cost_model.estimate_cell_cost(*_find_fork([], cost_model), 0))
        return costs

    def _estimate_edit_bytes(self, condition: ResolvedCondition, cost_model: CostModel) -> int:
        """Bytes of one cell's edit applications and vectors."""
        positions, byte_count = self._positions, 0
        for resolved in condition.edits:
            layer_count = len(resolved.edit.layers)
            application_count = layer_count * len(positions.get_positions(resolved))
            byte_count += (
                application_count * cost_model.sequence_count * _BYTES_PER_EDIT_APPLICATION
            )
            if terms := positions.get_terms(resolved):
                entry_bytes = positions.sources[terms[0].source_index].source.entry_bytes
                entry_bytes += (len(terms) - 1) * _BYTES_PER_SUM_TERM
                byte_count += layer_count * max(term.position_count for term in terms) * entry_bytes
        return byte_count

    def _count_state_edits(self, condition: ResolvedCondition) -> int:
        """Counts each layer and position of the edits that have a vector."""
        return sum(
            len(resolved.edit.layers) * len(self._positions.get_positions(resolved))
            for resolved in condition.edits
            if resolved.term_list >= 0
        )


def _find_fork(keys: Sequence[_EditKey], cost_model: CostModel) -> tuple[int, int]:
    """The hook index and position of the first states that the edits with sorted `keys` change."""
    if not keys:
        return 0, cost_model.computed_length
    return keys[0].hook_index, min(key.position for key in keys)
