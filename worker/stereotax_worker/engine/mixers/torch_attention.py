"""Attention by PyTorch's fused kernel, on tiles gathered from the packed rows.

Query heads that share a key head are folded into the axis of queries. The scores are materialised
only for a soft cap, sinks or an observer.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from stereotax_worker.engine.forward_context import AttentionEdges, ForwardContext, Knockout
from stereotax_worker.engine.kv_cache import gather_rows
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.engine.mixers.attention_metadata import AttentionMetadata
from stereotax_worker.models.instrumentation import compute_attention_weights
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.transfer import upload

SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN's, which builds a kernel for each new shape; tiles change shape with every layer."""


class _GatheredTiles(NamedTuple):
    """[tiles, kv_heads, …]"""

    group: AttentionMetadata
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor


class _LocatedEdges(NamedTuple):
    """The edges that start in one group of tiles. Tensors are [edges] unless they say otherwise."""

    edge_indices: Tensor
    tiles: Tensor
    queries: Tensor
    set_indices: Tensor
    key_masks: Tensor
    """bool [distinct sets, positions]"""
    head_masks: Tensor | None
    """bool [edges, heads], for a knockout of only some heads."""

    def select_keys(self, group: AttentionMetadata) -> Tensor:
        """bool [edges, keys]"""
        return self.key_masks[self.set_indices[:, None], group.keys[2][self.tiles]]


class TorchAttention:
    def __init__(
        self,
        model: LanguageModel,
        context: ForwardContext,
        node_rows: Tensor,
        groups: Sequence[AttentionMetadata],
    ) -> None:
        self._adapter, self._node_rows, self._groups = model.adapter, node_rows, groups
        self._plan, self._knockouts, self._observers = (
            context.plan,
            context.knockouts,
            context.observers,
        )
        self._group_size = model.adapter.head_count // model.adapter.kv_head_count
        sizes = [group.tiles.query_nodes.size for group in groups]
        self._output_offsets = dict(zip(groups, np.cumsum([0, *sizes]).tolist(), strict=False))
        self._output_count = sum(sizes)
        self._masks: dict[tuple[AttentionMetadata, int | None], Tensor] = {}
        self._max_mask_bytes = 2 * model.scratch_bytes
        self._located: dict[tuple[AttentionMetadata, AttentionEdges], _LocatedEdges | None] = {}
        context.step_callbacks.append(self._masks.clear)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        options, (row_count, _, head_dim) = self._adapter.attention_options[layer], query.shape
        outputs = query.new_empty((self._output_count, key.shape[1], self._group_size, head_dim))
        for tiles in self._gather_tiles(layer, query, key, value):
            if options.soft_cap or options.sinks is not None:
                mixed = self._compute_weights(layer, tiles).to(value.dtype) @ tiles.value
            else:
                mixed = self._adapter.attend(*tiles[1:], scale=options.scale)
            mixed = torch.unflatten(mixed, 2, (-1, self._group_size)).transpose(1, 2)
            shape = tiles.group.tiles.query_nodes.shape
            group_outputs = outputs[self._output_offsets[tiles.group] :][: shape[0] * shape[1]]
            torch.unflatten(group_outputs, 0, shape)[: len(mixed), : mixed.shape[1]] = mixed
        return outputs.index_select(0, self._device_output_indices[:row_count]).view(query.shape)

    def observe(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> None:
        """Pass the layer's attention weights to its observers."""
        observers = self._observers[layer]
        shapes = ((len(observer.rows), query.shape[1]) for observer in observers)
        sums = [query.new_empty(shape, dtype=torch.float32) for shape in shapes]
        for tiles in self._gather_tiles(layer, query, key, value):
            weights = torch.unflatten(
                self._compute_weights(layer, tiles), 2, (-1, self._group_size)
            )
            for observer, observer_sums in zip(observers, sums, strict=True):
                if edges := self._locate_edges(tiles.group, observer):
                    by_head = weights[edges.tiles, :, edges.queries].flatten(1, 2)
                    is_selected = edges.select_keys(tiles.group)[:, None]
                    observer_sums.index_copy_(
                        0, edges.edge_indices, (by_head * is_selected).sum(-1)
                    )
        for observer, observer_sums in zip(observers, sums, strict=True):
            observer.receive(observer_sums)

    @cached_property
    def _output_indices(self) -> Array:
        """By row: its index among the queries of all tiles."""
        query_nodes = np.concatenate([group.tiles.query_nodes.ravel() for group in self._groups])
        by_node = np.empty(len(self._plan.positions) + 1, np.int64)  # the last is for padding
        by_node[query_nodes] = np.arange(len(query_nodes))
        return by_node[self._plan.row_nodes]

    @cached_property
    def _device_output_indices(self) -> Tensor:
        return upload(self._output_indices, self._adapter.device)

    def _gather_tiles(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor
    ) -> Iterator[_GatheredTiles]:
        _, kv_heads, head_dim = key.shape
        query = query.view(len(query), kv_heads, -1)
        for group in self._groups:
            tile_count, query_count = group.count_forked(layer)
            if not tile_count:
                continue
            queries = gather_rows(query, group.query_rows[layer, :tile_count, :query_count])
            queries = queries.reshape(tile_count, kv_heads, -1, head_dim)
            if group.cache:
                keys, values = (t[:, :, : group.keys.shape[2]] for t in group.cache.layers[layer])
            else:
                key_rows = self._node_rows[layer][group.key_nodes[:tile_count]]
                keys, values = gather_rows(key, key_rows), gather_rows(value, key_rows)
            mask = self._get_mask(group, layer)[:tile_count, :, :query_count]
            mask = self._apply_knockouts(group, layer, mask).flatten(2, 3)
            yield _GatheredTiles(group, queries, keys, values, mask)

    def _compute_weights(self, layer: int, tiles: _GatheredTiles) -> Tensor:
        scale, soft_cap, _, sinks = self._adapter.attention_options[layer]
        scores = (tiles.query.float() @ tiles.key.float().mT).mul_(scale / (soft_cap or 1))
        if soft_cap:
            scores.tanh_().mul_(soft_cap)
        return compute_attention_weights(scores.add_(tiles.mask), sinks)

    def _get_mask(self, group: AttentionMetadata, layer: int) -> Tensor:
        """Masks grow with the square of a prompt's length, so not all are kept between layers."""
        window = self._adapter.attention_options[layer].window
        window = window if window and window < group.max_length else None
        if (mask := self._masks.get((group, window))) is None:
            mask = group.compute_mask(window, self._group_size, self._adapter.dtype)
            if sum(kept.nbytes for kept in (mask, *self._masks.values())) <= self._max_mask_bytes:
                self._masks[group, window] = mask
        return mask

    def _apply_knockouts(self, group: AttentionMetadata, layer: int, mask: Tensor) -> Tensor:
        original = mask
        for knockout in self._knockouts.get(layer, ()):
            if not (edges := self._locate_edges(group, knockout)):
                continue
            is_hidden = edges.select_keys(group)[:, None, None]  # [edges, kv_heads, group, keys]
            if edges.head_masks is not None:
                is_hidden = is_hidden & edges.head_masks.view(
                    len(is_hidden), -1, self._group_size, 1
                )
            if mask is original or mask.shape[1] < is_hidden.shape[1]:
                mask = mask.repeat(1, is_hidden.shape[1], 1, 1, 1)
            edited = mask[edges.tiles, :, edges.queries].masked_fill_(is_hidden, -torch.inf)
            mask[edges.tiles, :, edges.queries] = edited
        return mask

    def _locate_edges(
        self, group: AttentionMetadata, edges: AttentionEdges
    ) -> _LocatedEdges | None:
        if (group, edges) in self._located:
            return self._located[group, edges]
        device, query_nodes, located = self._adapter.device, group.tiles.query_nodes, None
        offsets = self._output_indices[edges.rows] - self._output_offsets[group]
        indices = np.flatnonzero((offsets >= 0) & (offsets < query_nodes.size))
        if len(indices):
            key_sets, set_indices = np.unique(edges.key_sets[indices], return_inverse=True)
            tiles, queries = np.divmod(offsets[indices], query_nodes.shape[1])
            head_masks = None
            if isinstance(edges, Knockout) and (edges.head_sets[indices] >= 0).any():
                heads = edges.sets.to_mask(edges.head_sets[indices], self._adapter.head_count)
                head_masks = upload(heads, device)
            columns = upload(np.stack([indices, tiles, queries, set_indices]), device)
            key_masks = upload(edges.sets.to_mask(key_sets, group.max_length), device)
            located = _LocatedEdges(*columns, key_masks, head_masks)  # type: ignore[call-arg]
        if self._plan.step_count > 1:
            self._located[group, edges] = located
        return located
