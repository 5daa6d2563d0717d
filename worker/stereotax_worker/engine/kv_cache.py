"""Preallocated keys and values for decoding, laid out as attention reads them.

Each generating sequence belongs to one tile. A tile holds its sequences' prefill keys, each once,
followed by one key for each sequence in each decode step:

    tile of sequences x and y:   | shared prefix | x's rest | y's rest | x0 y0 | x1 y1 | …

Sequences share a tile for as long as their own keys are fewer than the shared ones, so all copies
of prefixes together at most double the memory.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stereotax_worker.engine.kernels import fusable
from stereotax_worker.engine.planner import ForwardPlan
from stereotax_worker.engine.tiles import Tiles, get_size_classes, group_tiles
from stereotax_worker.models.adapter import ModelAdapter
from stereotax_worker.tensor_ops.ragged import Array, expand_ranges, pad_ranges
from stereotax_worker.tensor_ops.transfer import upload

_MAX_SEQUENCES_PER_TILE = 256
_FULL_TILE = 2**20
"""Tile occupancy is summed in fixed point, with this value for a full tile."""


class KVCacheGroup:
    """The cache of tiles of similar size."""

    def __init__(
        self,
        adapter: ModelAdapter,
        prefill: ForwardPlan,
        sequences: Array,
        ranks: Array,
        prefill_nodes: Array,
        step_count: int,
    ) -> None:
        """`ranks` [tiles, sequences] index `sequences`. In all arrays, -1 is padding."""
        self.prefill_nodes = prefill_nodes
        self._sequences, self._is_sequence = sequences[ranks], ranks >= 0
        self._ranks = np.where(self._is_sequence, ranks, ranks[:, :1])
        self._prefill_lengths = prefill.stop[self._sequences]

        leaves = prefill.tree.leaf_indices[sequences]
        subtrees = np.stack([prefill_nodes, prefill.tree.subtree_ends[prefill_nodes]])
        prefill_ranges = leaves.searchsorted(subtrees) * (prefill_nodes >= 0)
        decode_ranges = np.tile(np.stack([ranks, ranks + 1]) * self._is_sequence, step_count)
        self._rank_ranges = np.concatenate([prefill_ranges, decode_ranges], axis=2)
        decode_positions = [self._prefill_lengths + step for step in range(step_count)]
        self._positions = np.hstack([prefill.positions[prefill_nodes], *decode_positions])

        tile_count, capacity = self._positions.shape
        shape = (tile_count, adapter.kv_head_count, capacity, adapter.head_dim)
        # Zeros, since a masked key or value that happened to be NaN would still spread.
        create_zeros = partial(torch.zeros, shape, dtype=adapter.dtype, device=adapter.device)
        self.layers = [(create_zeros(), create_zeros()) for _ in range(adapter.layer_count)]
        """Keys and values, each [tiles, kv_heads, capacity, head_dim]."""

    def create_decode_tiles(self, plan: ForwardPlan) -> tuple[Tiles, int] | None:
        """The tiles of a decode pass, and the column of its first keys. None if all have ended."""
        is_active = self._is_sequence & (plan.stop > plan.start)[self._sequences]
        active_tiles = np.flatnonzero(is_active.any(axis=1))
        if 2 * len(active_tiles) <= len(is_active):
            self._keep_tiles(active_tiles)
            is_active = is_active[active_tiles]
        if not len(active_tiles):
            return None
        step = int((plan.start[self._sequences] - self._prefill_lengths)[is_active][0])
        first_column = self.prefill_nodes.shape[1] + step * is_active.shape[1]
        columns = slice(first_column + plan.step_count * is_active.shape[1])

        nodes = np.where(is_active, plan.tree.leaf_indices[self._sequences], -1)
        has_row = plan.fork_layers[nodes] < len(plan.row_counts)
        is_query = has_row & (plan.tree.owners[nodes] == self._sequences)
        tiles = Tiles(
            query_nodes=np.where(is_query, nodes, -1),
            query_ranks=self._ranks,
            query_fork_layers=np.zeros_like(nodes),
            key_nodes=nodes,
            key_rank_ranges=self._rank_ranges[:, :, columns],
            key_positions=self._positions[:, columns],
        )
        return tiles, first_column

    def _keep_tiles(self, tiles: Array) -> None:
        self._sequences, self._is_sequence = self._sequences[tiles], self._is_sequence[tiles]
        self._ranks, self._prefill_lengths = self._ranks[tiles], self._prefill_lengths[tiles]
        self._positions, self._rank_ranges = self._positions[tiles], self._rank_ranges[:, tiles]
        indices = upload(tiles, self.layers[0][0].device)
        for layer, (keys, values) in enumerate(self.layers):
            self.layers[layer] = keys.index_select(0, indices), values.index_select(0, indices)


def create_cache_groups(
    adapter: ModelAdapter, prefill: ForwardPlan, decode_steps: Array, max_scores: int
) -> Iterator[KVCacheGroup]:
    """Caches for the sequences of `prefill` that have any `decode_steps`."""
    decoding = prefill.tree.sequences[decode_steps[prefill.tree.sequences] > 0]
    classes = get_size_classes(decode_steps[decoding])  # a tile is sized for its longest one
    for size_class in np.unique(classes):
        sequences = decoding[classes == size_class]
        for layout in _lay_out_tiles(prefill, sequences, decode_steps[sequences], max_scores):
            yield KVCacheGroup(adapter, prefill, sequences, *layout)


def _lay_out_tiles(
    prefill: ForwardPlan, sequences: Array, decode_steps: Array, max_scores: int
) -> Iterator[tuple[Array, Array, int]]:
    """The `ranks`, `prefill_nodes` and `step_count` of each group. `sequences` are depth first."""
    tree = prefill.tree
    leaves, lengths = tree.leaf_indices[sequences], prefill.stop[sequences]
    # A sequence branches from the previous one at the shallowest node between their leaves.
    after_previous = np.append(0, leaves[:-1] + 1)
    boundaries = np.append(after_previous, leaves[-1] + 1)
    branch_depths = np.minimum.reduceat(np.append(tree.depths, 0), boundaries)[:-1]
    shared = np.where(after_previous > leaves, lengths, branch_depths)

    unshared_ratio = (lengths - shared + decode_steps) / np.maximum(shared, 1)
    occupancy = np.ceil(np.clip(unshared_ratio, 1 / _MAX_SEQUENCES_PER_TILE, 1) * _FULL_TILE)
    tile_indices = np.cumsum(occupancy) // _FULL_TILE
    tile_starts = np.flatnonzero(np.diff(tile_indices, prepend=-1))
    shared[tile_starts] = 0

    key_ranks, key_depths = expand_ranges(shared, lengths - shared)
    key_nodes = tree.get_ancestors(leaves[key_ranks], key_depths)
    sequence_counts = np.diff(tile_starts, append=len(sequences))
    prefill_counts = np.add.reduceat(lengths - shared, tile_starts)
    step_counts = np.maximum.reduceat(decode_steps, tile_starts)
    decode_counts = sequence_counts * step_counts
    classes = [
        get_size_classes(sequence_counts),
        get_size_classes(prefill_counts, decode_counts + 16),
    ]
    key_counts = prefill_counts + decode_counts
    for tiles in group_tiles(classes, tile_starts, sequence_counts, key_counts, max_scores):
        key_indices = pad_ranges(key_ranks.searchsorted(tile_starts[tiles]), prefill_counts[tiles])
        ranks = pad_ranges(tile_starts[tiles], sequence_counts[tiles])
        yield ranks, np.where(key_indices < 0, -1, key_nodes[key_indices]), step_counts[tiles].max()


def _create_store_inputs(adapter: ModelAdapter, size: int) -> list[Tensor]:
    heads, head_dim, key_count = adapter.kv_head_count, adapter.head_dim, size.bit_length()
    caches = [adapter.create_random(size, heads, 2 * key_count + 1, head_dim) + i for i in (0, 1)]
    packed = [adapter.create_random(size + 1, heads, head_dim) + i for i in (0, 1)]
    rows = torch.arange(size * key_count, device=adapter.device).view(size, -1) % (size + 1)
    return [*caches, *packed, rows, torch.arange(key_count, device=adapter.device) + 1]


@fusable("kv_cache", _create_store_inputs)
def store_kv(
    key_cache: Tensor,
    value_cache: Tensor,
    key: Tensor,
    value: Tensor,
    rows: Tensor,
    columns: Tensor,
) -> None:
    """Copy the `rows` [tiles, n] of packed keys and values to the `columns` [n] of each tile."""
    for cache, packed in ((key_cache, key), (value_cache, value)):
        cache.index_copy_(2, columns, gather_rows(packed, rows))


def gather_rows(packed: Tensor, rows: Tensor) -> Tensor:
    """From [rows, heads, head_dim] and indices [tiles, n] to [tiles, heads, n, head_dim]."""
    return torch.unflatten(packed.index_select(0, rows.flatten()), 0, rows.shape).transpose(1, 2)
