"""Splits the prefix tree into attention tiles: a few queries, and all the keys that they can see.

In depth-first order, every node that precedes a range of nodes and is visible from it lies on the
path to its first node. So a tile's keys are that path and the range itself, and cells that share a
prefix read one copy of it between them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stereotax_worker.engine.planner import ForwardPlan
from stereotax_worker.tensor_ops.ragged import Array, iter_groups

KEY_ALIGNMENT = 8
"""Fused CUDA attention copies a mask whose rows are not aligned."""


@dataclass(frozen=True)
class Tiles:
    """Tiles of similar size, padded to one shape and sorted by their first fork layer."""

    query_nodes: Array
    """[tiles, queries]; -1 where the output is not needed."""
    query_ranks: Array
    """[tiles, queries]: each query's index in a depth-first order."""
    query_fork_layers: Array
    """[tiles, queries], ascending along a tile."""
    key_nodes: Array
    """[tiles, keys of this pass]"""
    key_rank_ranges: Array
    """[2, tiles, all keys]: the start and stop of the query ranks that see each key."""
    key_positions: Array
    """[tiles, all keys]"""


def create_prefill_tiles(plan: ForwardPlan, max_scores: int) -> Iterator[Tiles]:
    """Each node that ever has its own row is a query of exactly one tile."""
    node_count, never = len(plan.positions), len(plan.row_counts)
    # Longer ranges read a long prefix less often, but score more pairs that the mask hides.
    range_size = int(np.clip(2 ** np.floor(np.log2(plan.positions.mean() + 1)), 16, 256))
    starts = np.arange(0, node_count, range_size)
    sizes, path_lengths = np.minimum(node_count - starts, range_size), plan.positions[starts]
    key_counts = path_lengths + sizes
    first_fork_layers = np.minimum.reduceat(plan.fork_layers, starts)

    classes = [get_size_classes(key_counts**2, 64**2)]
    for tiles in group_tiles(classes, first_fork_layers, sizes, key_counts, max_scores):
        start, size, path_length = (
            starts[tiles, None],
            sizes[tiles, None],
            path_lengths[tiles, None],
        )
        columns = np.arange(-(-key_counts[tiles].max() // KEY_ALIGNMENT) * KEY_ALIGNMENT)
        path_nodes = plan.tree.get_ancestors(start, np.minimum(columns, path_length))
        key_nodes = path_nodes + np.clip(columns - path_length, 0, size - 1)
        is_key = columns < path_length + size
        rank_ranges = np.stack([key_nodes, plan.tree.subtree_ends[key_nodes] * is_key])

        columns = np.arange(size.max())
        nodes = start + np.minimum(columns, size - 1)
        fork_layers = np.where(columns < size, plan.fork_layers[nodes], never)
        nodes = np.take_along_axis(nodes, fork_layers.argsort(kind="stable"), axis=1)
        fork_layers = np.sort(fork_layers)
        query_nodes = np.where(fork_layers < never, nodes, -1)
        key_positions = plan.positions[key_nodes]
        yield Tiles(query_nodes, nodes, fork_layers, key_nodes, rank_ranges, key_positions)


def get_size_classes(sizes: Array, min_size: int | Array = 1) -> Array:
    """Sizes in one class are within a factor of two."""
    classes: Array = np.ceil(np.log2(np.maximum(sizes, min_size)))
    return classes


def group_tiles(
    classes: list[Array], sort_keys: Array, query_counts: Array, key_counts: Array, max_scores: int
) -> Iterator[Array]:
    """Indices of tiles with equal `classes`, sorted, in groups of at most `max_scores` scores."""
    order = np.lexsort([sort_keys, *classes])
    for group in iter_groups(*(sizes[order] for sizes in classes)):
        tiles = order[group]
        group_size = max(max_scores // int(query_counts[tiles].max() * key_counts[tiles].max()), 1)
        yield from np.split(tiles, range(group_size, len(tiles), group_size))
