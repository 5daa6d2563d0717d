"""A group of attention tiles on the device, for one pass."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from stereotax_worker.engine.forward_context import ForwardContext
from stereotax_worker.engine.kv_cache import KVCacheGroup
from stereotax_worker.engine.tiles import Tiles
from stereotax_worker.tensor_ops.transfer import upload


class AttentionMetadata:
    """Tensors are [tiles, queries] or [tiles, keys] unless they say otherwise."""

    def __init__(
        self,
        context: ForwardContext,
        node_rows: Tensor,
        tiles: Tiles,
        cache: KVCacheGroup | None = None,
        first_column: int = 0,
    ) -> None:
        """`node_rows` is `plan.rows`. In decode, the pass's keys start at `first_column`."""
        plan, device = context.plan, context.device
        self.tiles, self.cache, self.first_column = tiles, cache, first_column
        self.step = context.counter.index
        self._node_rows = node_rows
        self._tile_fork_layers = tiles.query_fork_layers[:, 0]
        self._query_fork_layers = tiles.query_fork_layers.min(axis=0)

        is_query = tiles.query_nodes >= 0
        forked_rows = np.where(is_query, plan.rows[-1, tiles.query_nodes], plan.row_counts[-1])
        # Padding has position 0, so that no window hides all of its keys.
        positions = plan.positions[tiles.query_nodes] * is_query
        self.queries = upload(np.stack([forked_rows, tiles.query_ranks, positions]), device)
        """[3, tiles, queries]: the row that each forks into, its rank, and its first position."""
        # The keys of a sequence that has ended would count past the longest sequence.
        self.max_length = int(plan.stop.max()) + plan.step_count - 1
        positions = tiles.key_positions.clip(max=self.max_length - 1)
        self.keys = upload(np.concatenate([tiles.key_rank_ranges, positions[None]]), device)
        """[3, tiles, keys]: the start and stop of the ranks that see each, and its position."""
        self.key_nodes = upload(tiles.key_nodes, device)

        if cache:
            self.new_rows = node_rows[:, self.key_nodes]
            """[layers, tiles, sequences]: the rows whose keys and values go into the cache."""
            sequence_count = tiles.key_nodes.shape[1]
            first_columns = torch.arange(first_column, first_column + sequence_count, device=device)
            self.columns = columns = first_columns.clone()
            """Where they go in the current step."""
            step = self.step

            def select_columns() -> None:
                torch.add(first_columns, step, alpha=sequence_count, out=columns)

            context.step_callbacks.append(select_columns)

    @cached_property
    def query_rows(self) -> Tensor:
        """[layers, tiles, queries]: each query's row at each layer, forked or not."""
        if self.cache:
            return self.new_rows
        return self._node_rows[:, upload(self.tiles.query_nodes, self.step.device)]

    def count_forked(self, layer: int) -> tuple[int, int]:
        """How many tiles, and queries of each, cover the queries with their own row at `layer`."""
        tile_count = self._tile_fork_layers.searchsorted(layer, side="right")
        return int(tile_count), int(self._query_fork_layers.searchsorted(layer, side="right"))

    def compute_mask(self, window: int | None, group_size: int, dtype: torch.dtype) -> Tensor:
        """The current step's additive mask, [tiles, 1, queries, group_size, keys]."""
        _, ranks, positions = self.queries[:, :, :, None]
        start_ranks, stop_ranks, key_positions = self.keys[:, :, None]
        is_visible = (start_ranks <= ranks).logical_and_(ranks < stop_ranks)
        if self.cache:  # it has columns for later steps
            is_visible &= torch.arange(is_visible.shape[2], device=ranks.device) <= self.columns[-1]
        if window is not None:
            is_visible &= key_positions > positions + self.step - window
        mask = torch.where(is_visible, 0.0, -torch.inf).to(dtype)
        return mask[:, None, :, None].repeat(1, 1, 1, group_size, 1)
