"""Finds the distinct states of a batch. Plain arrays in and out; no model is needed.

A *sequence* is some tokens under one cell's edits. Sequences with the same tokens and edits up to a
position share a *node* of the prefix tree there. Nodes that differ only by edits from some layer
on share a *row* of the packed batch below that layer, where the later node *forks* as a copy. Rows
are numbered by fork layer, so the batch only grows at its end.

For example, with two blocks, where sequence 2 has its last token edited at the input of block 1:

    sequence  tokens  nodes      plan.rows       node 0  1  2  3    row_counts
    0         a b     0 2        layer 0              0  1  1  2    3
    1         a c     0 3        layer 1              0  3  1  2    4
    2         a b     0 1        layer 2 (output)     0  3  1  2    4

Either of nodes 1 and 2 may be the one that forks. Nodes and rows are distinguished by sums of
64-bit hashes.
"""

from dataclasses import dataclass

import numpy as np

from stereotax_worker.engine.edit_applications import ApplicationFinder, EditApplications
from stereotax_worker.engine.edit_table import EditTable
from stereotax_worker.engine.hooks import HOOKS_PER_LAYER, MIXER_INPUT_SLOTS
from stereotax_worker.engine.prefix_tree import PrefixTree, TokenBatch
from stereotax_worker.tensor_ops.ragged import Array, count_equal_columns, sort_rows
from stereotax_worker.tensor_ops.rng import hash_integers


@dataclass(frozen=True)
class ForwardPlan:
    start: Array
    stop: Array
    """By sequence: the positions that the pass computes, in its first step."""
    step_count: int
    """How many times the pass may run, each time one position later."""
    tree: PrefixTree
    positions: Array
    fork_layers: Array
    """By node: its position, and the layer from which it has its own row."""
    rows: Array
    """[layers, nodes]: the row that holds each node's state."""
    row_nodes: Array
    row_sources: Array
    """By row: the node that forks into it, and the row that it starts as a copy of."""
    row_counts: list[int]
    """By layer."""
    applications: EditApplications

    def get_nodes(self, sequences: Array, positions: Array) -> Array:
        depths = positions - self.start[sequences]
        return self.tree.get_ancestors(self.tree.leaf_indices[sequences], depths)

    def get_rows(self, hook_indices: int | Array, nodes: Array) -> Array:
        rows: Array = self.rows[hook_indices // HOOKS_PER_LAYER, nodes]
        return rows


class Planner:
    """Plans the passes of one batch: first all known tokens, then the generated ones."""

    def __init__(self, edit_set_ids: Array, edits: EditTable, last_hook_index: int) -> None:
        """`edit_set_ids` is by sequence; -1 for none."""
        self.finder = ApplicationFinder(edit_set_ids, edits, last_hook_index)
        self._layer_count = last_hook_index // HOOKS_PER_LAYER + 1
        self._own_layers, slots = np.divmod(edits.rows["hook_index"], HOOKS_PER_LAYER)
        self._later_layers = self._own_layers + ~np.isin(slots, MIXER_INPUT_SLOTS)
        """By edit row: the layer from which it affects its own position, and later ones."""
        self._previous: ForwardPlan | None = None

    def plan_forward(
        self, tokens: TokenBatch, start: Array, stop: Array, step_count: int = 1
    ) -> ForwardPlan:
        """Plan each sequence's positions from `start` to `stop`.

        A sequence that skips a pass cannot be in a later one. With a `step_count` above 1, which
        `finder.count_uniform_steps` bounds, equal `tokens` must be equal in every later step too.
        """
        applications = self.finder.find(start, stop, is_multi_step=step_count > 1)
        roots = self._previous.tree.leaf_indices if self._previous else np.zeros_like(stop)
        tree = PrefixTree(tokens, stop - start, roots, applications.sum_by_position())
        edit_hashes, node_entries = self._propagate_hashes(tree, applications)
        if self._previous:
            dependency_hashes = edit_hashes[node_entries]
            dependency_hashes[:, 0] += hash_integers(hash_integers(tree.prefix_ids))
            dependency_hashes += hash_integers(~self._previous.rows[:, roots[tree.owners]].T)
            order, fork_layers = sort_rows(dependency_hashes)
        else:
            order, fork_layers = _sort_prefill_nodes(tree.prefix_ids, edit_hashes, node_entries)
        positions = start[tree.owners] + tree.depths
        row_arrays = _assign_rows(order, fork_layers, self._layer_count)
        plan = ForwardPlan(start, stop, step_count, tree, positions, *row_arrays, applications)
        self._previous = plan
        return plan

    def _propagate_hashes(
        self, tree: PrefixTree, applications: EditApplications
    ) -> tuple[Array, Array]:
        """Sum the hashes of the edits that first affect each position at each layer.

        Returns uint64 [entries, layers] and each node's entry. A class has an entry for each of
        its last positions that has a node of one of its sequences.
        """
        entry_counts = np.zeros_like(applications.class_lengths)
        np.maximum.at(entry_counts, applications.sequence_classes, tree.owned_counts)
        entry_ends = entry_counts.cumsum()
        classes, edit_rows = applications.classes, applications.edit_rows
        ends, counts = entry_ends[classes], entry_counts[classes]
        remaining = applications.class_lengths[classes] - applications.depths
        own_entries = ends - np.minimum(remaining, counts)
        later_entries = ends - np.minimum(remaining - 1, counts)

        # A hash is added at the start of its range of entries and subtracted at the end.
        differences = np.zeros((entry_ends[-1] + 1, self._layer_count + 1), np.uint64)
        flat, stride = differences.reshape(-1), differences.shape[1]
        for first, last, layers in (
            (own_entries, later_entries, self._own_layers[edit_rows]),
            (later_entries, ends, self._later_layers[edit_rows]),
        ):
            np.add.at(flat, first * stride + layers, applications.hashes)
            np.subtract.at(flat, last * stride + layers, applications.hashes)
        first_entries = entry_ends - applications.class_lengths  # of depth 0, if it had one
        node_entries = first_entries[applications.sequence_classes[tree.owners]] + tree.depths
        return np.cumsum(differences, axis=0, out=differences)[:-1, :-1], node_entries


def _sort_prefill_nodes(
    prefix_ids: Array, edit_hashes: Array, node_entries: Array
) -> tuple[Array, Array]:
    """`sort_rows` for nodes whose rows are their prefix followed by their `edit_hashes`."""
    ranks = _invert_permutation(sort_rows(edit_hashes)[0])
    order = np.argsort(prefix_ids * len(ranks) + ranks[node_entries], kind="stable")
    has_same_prefix = np.diff(prefix_ids[order], prepend=-1) == 0
    return order, count_equal_columns(edit_hashes[node_entries[order]]) * has_same_prefix


def _assign_rows(
    order: Array, sorted_fork_layers: Array, layer_count: int
) -> tuple[Array, Array, Array, Array, list[int]]:
    """In `order`, a node shares the previous one's row below its fork layer. See `ForwardPlan`."""
    node_count = len(order)
    fork_layers = np.empty(node_count, np.int64)
    fork_layers[order] = sorted_fork_layers
    row_nodes = np.argsort(fork_layers.astype(np.uint16), kind="stable")
    own_rows = _invert_permutation(row_nodes)

    # Until it forks, a node has the row of the nearest earlier node in sorted order that has.
    has_forked = sorted_fork_layers <= np.arange(layer_count)[:, None]  # [layers, nodes]
    sorted_indices = has_forked * np.arange(node_count, dtype=np.int32)
    holders = np.maximum.accumulate(sorted_indices, axis=1)
    rows = own_rows[order].take(holders.take(_invert_permutation(order), axis=1))
    row_counts = np.bincount(fork_layers, minlength=layer_count).cumsum()[:layer_count].tolist()
    row_nodes = row_nodes[: row_counts[-1]]
    row_sources = rows[np.maximum(fork_layers[row_nodes] - 1, 0), row_nodes]
    return fork_layers, rows, row_nodes, row_sources, row_counts


def _invert_permutation(permutation: Array) -> Array:
    inverse = np.empty_like(permutation)
    inverse[permutation] = np.arange(len(permutation))
    return inverse
