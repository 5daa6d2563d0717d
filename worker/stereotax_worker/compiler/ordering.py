"""Orders all cells so that consecutive ones share the most states, and sets their marginal costs.

The order is prompt by prompt, unless edits fall within a prefix that adjacent prompts share. Such
prompts form a *prefix group*, which is ordered condition by condition, so that each condition
computes its edited prefix only once.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from stereotax_worker.compiler.cell_templates import CellTemplate
from stereotax_worker.compiler.conditions import ConditionResolver
from stereotax_worker.compiler.noop_patches import count_states_shared_with_donor
from stereotax_worker.compiler.texts import TokenizedTexts
from stereotax_worker.compiler.yield_timer import YieldTimer
from stereotax_worker.engine.batching import get_available_bytes
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.tensor_ops.ragged import Array, expand_ranges
from stereotax_worker.tensor_ops.resumable import Resumable

_ROWS, _BYTES, _FLOPS = range(3)  # the columns of a `Cost`
_MIN_SAVED_FRACTION = 0.2
"""The fraction of a prompt's FLOPs that joining a prefix group must save."""
_MAX_GROUP_BUDGET_FRACTION = 1 / 6
"""The fraction of the memory budget that a prefix group's clean states may take."""


class SortedPrompts(NamedTuple):
    """The prompts that have cells, in execution order. Each array is [prompts]."""

    indices: Array
    template_indices: Array
    shared_lengths: Array
    """The length of the common prefix with the previous prompt."""
    marginal_bytes: Array
    """Of the planner's arrays and the measures' vectors, after the previous prompt."""
    standalone_bytes: Array
    """The same, as the first prompt of a batch."""


def order_cells(
    model: LanguageModel,
    texts: TokenizedTexts,
    conditions: ConditionResolver,
    templates: Sequence[CellTemplate],
    prompts: SortedPrompts,
) -> Resumable[Array]:
    """Instantiate each prompt's template. Returns `COSTED_CELL`, in execution order."""
    template_sizes = np.array([len(template.cells) for template in templates])
    template_starts = template_sizes.cumsum() - template_sizes
    cell_counts = template_sizes[prompts.template_indices]  # [prompts]
    first_cells = cell_counts.cumsum() - cell_counts  # [prompts]
    prompt_rows, template_rows = expand_ranges(
        template_starts[prompts.template_indices], cell_counts
    )  # [cells]
    cells: Array = np.concatenate([template.cells for template in templates]).take(template_rows)
    cells["prompt"] = prompts.indices[prompt_rows]

    cost_models = [template.cost_model for template in templates]
    lengths = np.array([each.computed_length for each in cost_models])[prompts.template_indices]
    shared_lengths = np.minimum(prompts.shared_lengths, np.minimum(lengths, np.roll(lengths, 1)))
    if any(template.donor_patches for template in templates):
        yield from _mark_noop_patches(cells, first_cells, texts, templates, prompts)
        _discount_noop_patches(cells, lengths[prompt_rows])

    # The cost of each prompt's clean states, [prompts, 3].
    row_costs = np.array([each.estimate_row_cost(0) for each in cost_models], np.float64)
    row_costs = row_costs[prompts.template_indices]
    marginal = (lengths - shared_lengths)[:, None] * row_costs
    standalone = lengths[:, None] * row_costs
    marginal[:, _BYTES] += prompts.marginal_bytes
    standalone[:, _BYTES] += prompts.standalone_bytes

    yield None
    continues_group = np.zeros(len(lengths), bool)  # [prompts]
    shared_row_counts = _count_shared_edited_rows(conditions, cells, prompt_rows, shared_lengths)
    if shared_row_counts.any():
        savings = shared_row_counts[:, None] * cells["row_cost"]  # [cells, 3]
        saved_flops = np.bincount(prompt_rows, savings[:, _FLOPS])  # [prompts]
        cell_flops = np.bincount(prompt_rows, cells["marginal_cost"][:, _FLOPS])
        is_worthwhile = saved_flops > _MIN_SAVED_FRACTION * (cell_flops + marginal[:, _FLOPS])
        continues_group = _group_prompts(model, is_worthwhile, shared_lengths, marginal, standalone)
        cells["marginal_cost"] -= savings * continues_group[prompt_rows, None]

    # A batch that starts anywhere in a group computes all of the group's clean states.
    group_starts = np.flatnonzero(~continues_group)  # [groups]
    cell_groups = (np.cumsum(~continues_group) - 1)[prompt_rows]  # [cells]
    costs_in_group = np.where(continues_group[:, None], marginal, standalone)
    group_costs = np.add.reduceat(costs_in_group, group_starts)  # [groups, 3]
    for column in (_ROWS, _BYTES, _FLOPS):  # several times faster than one inner loop of length 3
        cells["standalone_cost"][:, column] += group_costs[:, column].take(cell_groups)
    if continues_group.any():
        has_several_prompts = np.diff(group_starts, append=len(lengths)) > 1  # [groups]
        ranks = _rank_conditions(cells) * has_several_prompts[cell_groups]
        cells = cells.take(np.lexsort((ranks, cell_groups)))
    cells["marginal_cost"][first_cells[group_starts]] += np.add.reduceat(marginal, group_starts)
    return cells


def _mark_noop_patches(
    cells: Array,
    first_cells: Array,
    texts: TokenizedTexts,
    templates: Sequence[CellTemplate],
    prompts: SortedPrompts,
) -> Resumable[None]:
    is_noop, timer = cells["is_noop"], YieldTimer()
    rows = np.column_stack([prompts.indices, prompts.template_indices, first_cells])
    for prompt_index, template_index, first_cell in rows.tolist():
        yield from timer.yield_if_due()
        for vector, (offsets, prefix_lengths) in templates[template_index].donor_patches.items():
            shared_count = count_states_shared_with_donor(texts, vector, prompt_index)
            is_noop[first_cell + offsets[prefix_lengths <= shared_count]] = True


def _discount_noop_patches(cells: Array, computed_lengths: Array) -> None:
    """Correct the costs, which the templates set as if every patch were computed."""
    noops = np.flatnonzero(cells["is_noop"])
    skipped_rows = (computed_lengths[noops] - cells["fork_position"][noops]).clip(0)
    savings = skipped_rows[:, None] * cells["row_cost"][noops]  # [noops, 3]
    cells["marginal_cost"][noops] -= savings
    cells["standalone_cost"][noops] -= savings
    # These were costed as sharing a patch with the previous cell, which does not compute it.
    successors = np.flatnonzero(np.roll(cells["is_noop"], 1) & ~cells["is_noop"])
    cells["marginal_cost"][successors] = cells["standalone_cost"][successors]


def _count_shared_edited_rows(
    conditions: ConditionResolver, cells: Array, prompt_rows: Array, shared_lengths: Array
) -> Array:
    """[cells]: how many edited positions each shares with its condition on the previous prompt."""
    row_counts = np.zeros(len(cells), np.int64)
    forks_in_prefix = cells["fork_position"] < shared_lengths[prompt_rows]
    candidates = np.flatnonzero(forks_in_prefix & ~cells["is_noop"])
    if not len(candidates):
        return row_counts

    # Find the cell that has each candidate's condition on the previous prompt.
    condition_count = len(conditions.lowered_edits)
    keys = prompt_rows * condition_count + cells["condition"]
    order = keys.argsort(kind="stable")
    previous_keys = keys[candidates] - condition_count
    previous_cells = order[keys[order].searchsorted(previous_keys)]
    exists = keys[previous_cells] == previous_keys
    candidates, previous_cells = candidates[exists], previous_cells[exists]

    resolved, resolved_count = (
        cells["resolved_condition"].astype(np.int64),
        len(conditions.resolved),
    )
    pair_keys = resolved[candidates] * resolved_count + resolved[previous_cells]
    pairs, pair_indices = np.unique(pair_keys, return_inverse=True)
    divergences = _find_divergences(conditions, *np.divmod(pairs, resolved_count))[pair_indices]
    shared_ends = np.minimum(divergences, shared_lengths[prompt_rows[candidates]])
    row_counts[candidates] = (shared_ends - cells["fork_position"][candidates]).clip(0)
    return row_counts


def _find_divergences(conditions: ConditionResolver, left: Array, right: Array) -> Array:
    """For pairs of resolutions of one condition, the first position where they may differ."""
    positions, index_sets = conditions.positions, conditions.positions.index_sets

    @cache
    def find_first_difference(left_set: int, right_set: int) -> float:
        return min({*index_sets[left_set]} ^ {*index_sets[right_set]}, default=math.inf)

    def find_divergence(left_index: int, right_index: int) -> float:
        left_edits, right_edits = (conditions.resolved[i].edits for i in (left_index, right_index))
        if [each.edit for each in left_edits] != [each.edit for each in right_edits]:
            return 0
        candidates = [math.inf]
        for one, other in zip(left_edits, right_edits, strict=True):
            if (
                positions.has_per_prompt_term(one.term_list)
                or one.matched_condition >= 0
                or (one.term_list, one.key_set) != (other.term_list, other.key_set)
            ):
                candidates += [positions.get_positions(one)[0], positions.get_positions(other)[0]]
            else:
                candidates.append(find_first_difference(one.position_set, other.position_set))
        return min(candidates)

    return np.array(list(map(find_divergence, left.tolist(), right.tolist())))


def _group_prompts(
    model: LanguageModel,
    is_worthwhile: Array,
    shared_lengths: Array,
    marginal: Array,
    standalone: Array,
) -> Array:
    """[prompts]: whether each is in the prefix group of the previous one.

    A larger group computes its edited prefixes less often, but has more clean states, which each of
    its chunks computes. The two balance near the geometric mean of the prefix and a batch, in rows.
    """
    max_rows = np.maximum(4 * shared_lengths, np.sqrt(shared_lengths * model.max_batch_rows))
    max_bytes = _MAX_GROUP_BUDGET_FRACTION * get_available_bytes(model)
    continues_group = np.zeros(len(shared_lengths), bool)
    row_count = byte_count = 0.0
    for i in np.flatnonzero(is_worthwhile).tolist():
        if not continues_group[i - 1]:
            row_count, byte_count, _ = standalone[i - 1]
        row_count += marginal[i, _ROWS]
        byte_count += marginal[i, _BYTES]
        continues_group[i] = row_count <= max_rows[i] and byte_count <= max_bytes
    return continues_group


def _rank_conditions(cells: Array) -> Array:
    """[cells]: the index of its condition's first cell. A duplicate has its original's rank."""
    originals = np.maximum.accumulate(np.arange(len(cells)) * ~cells["is_duplicate"])
    _, first_cells, inverse = np.unique(cells["condition"], return_index=True, return_inverse=True)
    ranks: Array = first_cells[inverse[originals]]
    return ranks
