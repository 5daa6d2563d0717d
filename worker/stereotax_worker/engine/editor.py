"""Turns a plan's edit applications into hooks, so that each distinct row is edited once."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stereotax_worker.engine.edit_ops import EDIT_OPS, PARAMETER_COLUMNS, EditBatch, compute_norms
from stereotax_worker.engine.edit_table import EditTable
from stereotax_worker.engine.forward_context import ForwardContext, Knockout
from stereotax_worker.engine.hooks import HOOKS_PER_LAYER
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.engine.planner import ForwardPlan
from stereotax_worker.engine.reference_sequences import ReferenceSequences
from stereotax_worker.tensor_ops.ragged import Array, RaggedArray, iter_groups
from stereotax_worker.tensor_ops.transfer import upload


class _Targets(NamedTuple):
    """The rows that some applications edit, in the order of the applications."""

    indices: Array
    """Among those applications."""
    nodes: Array
    rows: Array


class Editor:
    def __init__(
        self, model: LanguageModel, edits: EditTable, references: ReferenceSequences
    ) -> None:
        self._kernels, self._edits, self._references = model.kernels, edits, references
        device, rows = model.adapter.device, edits.rows
        self._vectors = {slot: matrix.to_device(device) for slot, matrix in edits.vectors.items()}
        parameters = np.array([rows[name] for name in PARAMETER_COLUMNS], np.float32)
        self._parameters, self._ranks = upload(parameters, device), upload(rows["rank"], device)
        self._layers, self._unit_sets = (
            rows["hook_index"] // HOOKS_PER_LAYER,
            rows["unit_set"].copy(),
        )
        self._is_resized = (
            rows["relative"] | np.isfinite(rows["cap"]) | (rows["matched_set_id"] >= 0)
        )

        # Rows with the same hook, order and opcode are applied together.
        orders = rows["hook_index"].astype(np.int64) * (rows["edit_order"].max(initial=0) + 1)
        keys = (orders + rows["edit_order"]) * len(EDIT_OPS) + rows["opcode"]
        unique_keys, group_ids = np.unique(keys, return_inverse=True)
        self._group_ids = group_ids.astype(np.min_scalar_type(len(unique_keys)))  # sorts faster

    def install(self, context: ForwardContext) -> None:
        plan, table, device = context.plan, self._edits.rows, context.device
        applications = plan.applications
        indices = np.flatnonzero(~table["is_noop"][applications.edit_rows])
        indices = indices[
            np.argsort(self._group_ids[applications.edit_rows[indices]], kind="stable")
        ]
        targets = self._find_targets(plan, indices)
        if not len(targets.rows):
            return
        edit_rows, entries = applications.edit_rows[indices], applications.vector_entries[indices]
        device_indices, device_rows = upload(targets.indices, device), upload(targets.rows, device)
        device_edit_rows = upload(edit_rows, device).index_select(0, device_indices)
        vector_rows = self._upload_vector_rows(context, edit_rows, entries, device_indices)
        parameters = self._parameters.index_select(1, device_edit_rows)
        ranks = self._ranks.index_select(0, device_edit_rows)

        for group in iter_groups(self._group_ids[edit_rows]):
            span = slice(*targets.indices.searchsorted([group.start, group.stop]))
            if span.start == span.stop:
                continue
            group_targets, rows = _Targets(*(column[span] for column in targets)), edit_rows[group]
            first = table[rows[0]]
            hook_index, order = int(first["hook_index"]), int(first["edit_order"])
            layer, slot = divmod(hook_index, HOOKS_PER_LAYER)
            target_edit_rows = edit_rows[group_targets.indices]
            unit_sets = self._unit_sets[target_edit_rows]
            if (apply := EDIT_OPS[first["opcode"]].apply) is None:
                key_sets, sets = table["key_set"][target_edit_rows], self._edits.sets
                context.knockouts[layer].append(
                    Knockout(group_targets.rows, key_sets, sets, unit_sets)
                )
                continue
            reference_rows, matches = device_rows[span], []
            if is_resized := bool(self._is_resized[rows].any()):
                matches = self._measure_matches(
                    context, hook_index, target_edit_rows, group_targets
                )
            if table["clamp"][rows].any():
                reference_rows = upload(
                    self._find_clean_rows(plan, hook_index, target_edit_rows, group_targets), device
                )
            batch = EditBatch(
                kernels=self._kernels,
                rows=device_rows[span],
                reference_rows=reference_rows,
                vectors=self._vectors[slot],
                vector_rows=vector_rows[span],
                ranks=ranks[span],
                max_rank=int(table["rank"][rows].max()),
                parameters=dict(zip(PARAMETER_COLUMNS, parameters[:, span], strict=True)),
                is_resized=is_resized,
                get_unit_mask=create_unit_mask(self._edits.sets, unit_sets, device),
                matches=matches,
            )
            context.add_hook(hook_index, partial(apply, batch), order)

    def _find_targets(self, plan: ForwardPlan, indices: Array) -> _Targets:
        """A row is edited only for the sequence that owns it, and only once it has forked."""
        applications, tree = plan.applications, plan.tree
        remaining = (
            applications.class_lengths[applications.classes[indices]] - applications.depths[indices]
        )
        layers = self._layers[applications.edit_rows[indices]]
        repeated, sequences = applications.expand(indices)
        remaining = remaining[repeated]
        is_owner = remaining <= tree.owned_counts[sequences]
        nodes = (tree.leaf_indices + 1)[sequences] - remaining
        has_forked = plan.fork_layers.take(nodes, mode="clip") <= layers[repeated]
        if not (is_target := is_owner & has_forked).all():
            repeated, nodes = repeated[is_target], nodes[is_target]
        return _Targets(repeated, nodes, plan.rows[-1][nodes])

    def _upload_vector_rows(
        self, context: ForwardContext, edit_rows: Array, entries: Array, indices: Tensor
    ) -> Tensor:
        """The current step's vectors for the applications with these `indices`."""
        advances = self._edits.rows["by_position"][edit_rows]
        step_count = context.counter.limit if advances.any() else 1
        entries = entries + np.arange(step_count)[:, None] * advances
        by_step = upload(self._edits.get_vector_rows(edit_rows, entries), context.device)
        current, step = by_step[0].index_select(0, indices), context.counter.index

        def select_step() -> None:
            torch.index_select(by_step.index_select(0, step)[0], 0, indices, out=current)

        if step_count > 1:
            context.step_callbacks.append(select_step)
        return current

    def _find_clean_rows(
        self, plan: ForwardPlan, hook_index: int, edit_rows: Array, targets: _Targets
    ) -> Array:
        """The unedited sequence's row for each target that clamps, and otherwise its own."""
        sequences, clamps = plan.tree.owners[targets.nodes], self._edits.rows["clamp"][edit_rows]
        sequences = np.where(clamps, self._references.get_clean(sequences), sequences)
        return plan.get_rows(hook_index, plan.get_nodes(sequences, plan.positions[targets.nodes]))

    def _measure_matches(
        self, context: ForwardContext, hook_index: int, edit_rows: Array, targets: _Targets
    ) -> list[tuple[Tensor, Callable[[], Tensor]]]:
        """For the targets that match another edit, the norms of that edit's changes."""
        plan, set_ids = context.plan, self._edits.rows["matched_set_id"][edit_rows]
        orders = np.where(set_ids >= 0, self._edits.rows["matched_order"][edit_rows], -1)
        matches: list[tuple[Tensor, Callable[[], Tensor]]] = []
        for order in np.unique(orders[orders >= 0]).tolist():
            indices = np.flatnonzero(orders == order)
            nodes = targets.nodes[indices]
            matched = self._references.get_matched(plan.tree.owners[nodes], set_ids[indices])
            rows = plan.get_rows(hook_index, plan.get_nodes(matched, plan.positions[nodes]))
            all_units = np.full(len(rows), -1)
            meter = EditNormMeter(context, hook_index, order, rows, all_units, self._edits.sets)
            matches.append((upload(indices, context.device), meter.get_change_norms))
        return matches


class EditNormMeter:
    """Compares some rows just before and just after the edits of one hook and order."""

    def __init__(
        self,
        context: ForwardContext,
        hook_index: int,
        edit_order: int,
        rows: Array,
        unit_sets: Array,
        sets: RaggedArray,
        receive: Callable[[Tensor], None] = lambda _: None,
    ) -> None:
        """`receive` is called with [2, rows]: the norms of the change and of the state before."""
        unique, inverse = np.unique(np.stack([rows, unit_sets]), axis=1, return_inverse=True)
        self._rows = upload(unique[0], context.device)
        self._inverse = upload(inverse.reshape(-1), context.device)
        self._get_unit_mask = create_unit_mask(sets, unique[1], context.device)
        self._receive = receive
        self._original = self._norms = torch.empty(0)
        context.add_hook(hook_index, self._save_original, edit_order - 0.25)
        context.add_hook(hook_index, self._compute_norms, edit_order + 0.25)

    def get_change_norms(self) -> Tensor:
        return self._norms[0]

    def _save_original(self, activation: Tensor) -> None:
        self._original = activation.index_select(0, self._rows).float()

    def _compute_norms(self, activation: Tensor) -> None:
        original, self._original = self._original, torch.empty(0)
        mask = self._get_unit_mask(activation.shape[1])
        change = activation.index_select(0, self._rows).float() - original
        norms = torch.stack([compute_norms(change, mask), compute_norms(original, mask)])
        self._norms = norms.index_select(1, self._inverse)
        self._receive(self._norms)


def create_unit_mask(
    sets: RaggedArray, unit_sets: Array, device: torch.device
) -> Callable[[int], Tensor | None]:
    """A function from a site's width to bool [unit_sets, width], or None if all are whole."""
    if (unit_sets < 0).all():
        return lambda _: None
    unique_sets, inverse = np.unique(unit_sets, return_inverse=True)
    indices = upload(inverse, device)
    get_masks = cache(lambda width: upload(sets.to_mask(unique_sets, width), device))
    return lambda width: get_masks(width).index_select(0, indices)
