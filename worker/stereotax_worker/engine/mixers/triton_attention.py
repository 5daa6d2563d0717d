"""Attention in one Triton kernel for each group of tiles.

It reads queries, keys and values through the tiles' indices and writes each output to its row, so
nothing is gathered and no mask is stored. The arithmetic is FlashAttention's online softmax.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from stereotax_worker.engine.forward_context import ForwardContext, Knockout
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.engine.mixers.attention_metadata import AttentionMetadata
from stereotax_worker.tensor_ops.transfer import upload

_MAX_KEY_BLOCK_BYTES = 2**14  # so that the blocks fit the shared memory of consumer cards


class TritonAttention:
    def __init__(
        self,
        model: LanguageModel,
        context: ForwardContext,
        node_rows: Tensor,
        groups: Sequence[AttentionMetadata],
    ) -> None:
        self._adapter, self._node_rows, self._groups = model.adapter, node_rows, groups
        self._knockouts = _KnockoutTables(context, model.adapter.head_count, groups[0].max_length)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (row_count, head_count, head_dim), kv_heads = query.shape, key.shape[1]
        scale, soft_cap, window, sinks = self._adapter.attention_options[layer]
        group_size = head_count // kv_heads
        padded_dim = max(triton.next_power_of_2(head_dim), 16)
        knockout_ids, knockout_depth = self._knockouts.create_row_ids(layer, row_count)
        output = torch.empty_like(query)
        for group in self._groups:
            tile_count, query_count = group.count_forked(layer)
            if not tile_count:
                continue
            keys, values = group.cache.layers[layer] if group.cache else (key, value)
            # Each pair of block sizes is compiled once, by the load-time check.
            if group.cache:
                query_block, key_block = 16, 64
            else:
                query_block = key_block = 32 if group.keys.shape[2] <= 64 else 64
            key_block = max(min(key_block, _MAX_KEY_BLOCK_BYTES // padded_dim // key.itemsize), 16)
            block_count = triton.cdiv(query_count * group_size, query_block)
            with torch.cuda.device(query.get_device()):
                _attend_tiles[(tile_count * block_count * kv_heads,)](
                    *(query, keys, values, output),
                    query if sinks is None else sinks.to(query.device),
                    *(group.queries, group.keys, group.key_nodes, self._node_rows, group.step),
                    *(knockout_ids, self._knockouts.key_masks, self._knockouts.head_masks),
                    *group.queries.shape[1:],
                    group.keys.shape[2],
                    block_count,
                    row_count,
                    layer * self._node_rows.shape[1],
                    keys.shape[2],
                    group.first_column,
                    window or group.max_length,
                    knockout_depth,
                    group.max_length,
                    float(scale),
                    SOFT_CAP=float(soft_cap or 0),
                    HAS_SINKS=sinks is not None,
                    IS_DECODE=group.cache is not None,
                    KV_HEADS=kv_heads,
                    GROUP_SIZE=group_size,
                    HEAD_DIM=head_dim,
                    PADDED_DIM=padded_dim,
                    QUERY_BLOCK=query_block,
                    KEY_BLOCK=key_block,
                    num_stages=2,
                )
        return output


class _KnockoutTables:
    """A pass's knockouts as tables of masks, which each row refers to by index."""

    def __init__(self, context: ForwardContext, head_count: int, max_length: int) -> None:
        device = context.device
        self._placeholder = context.counter.index
        self.key_masks = self.head_masks = torch.empty(1, dtype=torch.bool, device=device)
        """bool [masks, positions] and [masks, heads]. Mask 0 hides nothing."""
        self._entries: dict[int, tuple[Tensor, int]] = {}
        """By layer: [4, entries] of depth, row, key mask and head mask; and the maximum depth."""
        knockouts: list[Knockout] = [
            k for layer_knockouts in context.knockouts.values() for k in layer_knockouts
        ]
        if not knockouts:
            return
        columns = [
            np.concatenate(
                [
                    np.full(len(k.rows), depth)
                    for layer_knockouts in context.knockouts.values()
                    for depth, k in enumerate(layer_knockouts)
                ]
            ),
            np.concatenate([knockout.rows for knockout in knockouts]),
        ]
        tables = []
        for name, width in (("key_sets", max_length), ("head_sets", head_count)):
            all_sets = np.concatenate([getattr(knockout, name) for knockout in knockouts])
            is_used = np.bincount(all_sets + 1) > 0  # shifted, since set -1 is everything
            masks = knockouts[0].sets.to_mask(np.flatnonzero(is_used) - 1, width)
            tables.append(upload(np.vstack([np.zeros(width, bool), masks]), device))
            columns.append(np.cumsum(is_used)[all_sets + 1])
        self.key_masks, self.head_masks = tables
        sizes = [
            sum(len(k.rows) for k in layer_knockouts)
            for layer_knockouts in context.knockouts.values()
        ]
        by_layer = torch.split(upload(np.stack(columns), device), sizes, dim=1)
        for (layer, layer_knockouts), entries in zip(
            context.knockouts.items(), by_layer, strict=True
        ):
            self._entries[layer] = entries, len(layer_knockouts)

    def create_row_ids(self, layer: int, row_count: int) -> tuple[Tensor, int]:
        """[depth, rows, 2]: the key mask and head mask of each knockout of each row; and depth."""
        if layer not in self._entries:
            return self._placeholder, 0
        entries, depth = self._entries[layer]
        row_ids = entries.new_zeros((depth, row_count, 2))
        row_ids[entries[0], entries[1]] = entries[2:].T
        return row_ids, depth


_SIZE_PARAMETERS = [
    *("tile_count", "query_count", "key_count", "block_count", "row_count", "layer_offset"),
    *("cache_capacity", "first_column", "window", "knockout_depth", "max_length"),
]


@triton.jit(do_not_specialize=_SIZE_PARAMETERS)  # type: ignore[untyped-decorator]
def _attend_tiles(  # type: ignore[no-untyped-def]
    query_ptr, key_ptr, value_ptr, output_ptr, sinks_ptr,
    queries_ptr, keys_ptr, key_nodes_ptr, node_rows_ptr, step_ptr,
    knockout_ids_ptr, key_masks_ptr, head_masks_ptr,
    tile_count, query_count, key_count, block_count, row_count, layer_offset,
    cache_capacity, first_column, window, knockout_depth, max_length, scale,
    SOFT_CAP: tl.constexpr, IS_DECODE: tl.constexpr, KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    QUERY_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, HAS_SINKS: tl.constexpr,
):  # fmt: skip
    """One program handles one key head of one block of a tile's (query, head in group) pairs."""
    program = tl.program_id(0)
    kv_head = program % KV_HEADS
    block = program // KV_HEADS % block_count
    tile = (program // KV_HEADS // block_count).to(tl.int64)
    step = tl.load(step_ptr).to(tl.int32)
    dims = tl.arange(0, PADDED_DIM)
    is_dim = dims[None, :] < HEAD_DIM

    # See `AttentionMetadata.queries`. Only a query that has forked has its row at this layer.
    pairs = block * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK)
    heads = kv_head * GROUP_SIZE + pairs % GROUP_SIZE
    query_fields = queries_ptr + tile * query_count + pairs // GROUP_SIZE
    query_stride = tile_count.to(tl.int64) * query_count
    in_tile = pairs // GROUP_SIZE < query_count
    rows = tl.load(query_fields, mask=in_tile, other=row_count)
    is_query = rows < row_count
    ranks = tl.load(query_fields + query_stride, mask=in_tile, other=0).to(tl.int32)
    positions = tl.load(query_fields + 2 * query_stride, mask=in_tile, other=0).to(tl.int32) + step
    offsets = ((rows * KV_HEADS * GROUP_SIZE + heads) * HEAD_DIM)[:, None] + dims[None, :]
    query = tl.load(query_ptr + offsets, mask=is_query[:, None] & is_dim, other=0.0)

    key_stride = tile_count.to(tl.int64) * key_count
    column_count = first_column + (step + 1) * query_count if IS_DECODE else key_count
    maxima = tl.full([QUERY_BLOCK], -3.0e38, tl.float32)
    normalisers = tl.zeros([QUERY_BLOCK], tl.float32)
    if HAS_SINKS:
        maxima = tl.load(sinks_ptr + heads).to(tl.float32)
        normalisers += 1.0
    total = tl.zeros([QUERY_BLOCK, PADDED_DIM], tl.float32)
    for start in range(0, column_count * tl.max(is_query.to(tl.int32), 0), KEY_BLOCK):
        columns = start + tl.arange(0, KEY_BLOCK)
        is_key = columns < column_count
        key_fields = keys_ptr + tile * key_count + columns
        start_ranks = tl.load(key_fields, mask=is_key, other=0).to(tl.int32)
        stop_ranks = tl.load(key_fields + key_stride, mask=is_key, other=0).to(tl.int32)
        key_positions = tl.load(key_fields + 2 * key_stride, mask=is_key, other=0).to(tl.int32)
        if IS_DECODE:
            key_indices = (tile * KV_HEADS + kv_head) * cache_capacity + columns
        else:
            nodes = tl.load(key_nodes_ptr + tile * key_count + columns, mask=is_key, other=0)
            key_indices = tl.load(node_rows_ptr + layer_offset + nodes) * KV_HEADS + kv_head
        key_offsets = (key_indices * HEAD_DIM)[:, None] + dims[None, :]
        key = tl.load(key_ptr + key_offsets, mask=is_key[:, None] & is_dim, other=0.0)
        value = tl.load(value_ptr + key_offsets, mask=is_key[:, None] & is_dim, other=0.0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if SOFT_CAP > 0:
            scores = SOFT_CAP * (2 * tl.sigmoid(2 * scores / SOFT_CAP) - 1)  # tanh
        is_visible = (start_ranks[None, :] <= ranks[:, None]) & (
            ranks[:, None] < stop_ranks[None, :]
        )
        is_visible &= key_positions[None, :] > positions[:, None] - window
        scores = tl.where(is_visible, scores, float("-inf"))
        for depth in range(knockout_depth):
            ids = knockout_ids_ptr + (depth * row_count + rows) * 2
            key_masks = tl.load(ids, mask=is_query, other=0)
            head_masks = tl.load(ids + 1, mask=is_query, other=0)
            hides_head = tl.load(head_masks_ptr + head_masks * KV_HEADS * GROUP_SIZE + heads) != 0
            key_masks = tl.where(hides_head, key_masks, 0)
            hides_key = tl.load(
                key_masks_ptr + (key_masks * max_length)[:, None] + key_positions[None, :]
            )
            scores = tl.where(hides_key != 0, float("-inf"), scores)

        new_maxima = tl.maximum(maxima, tl.max(scores, 1))
        weights = tl.exp(scores - new_maxima[:, None])
        correction = tl.exp(maxima - new_maxima)
        normalisers = normalisers * correction + tl.sum(weights, 1)
        total = total * correction[:, None]
        total += tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        maxima = new_maxima

    output = (total / normalisers[:, None]).to(output_ptr.dtype.element_ty)
    tl.store(output_ptr + offsets, output, mask=is_query[:, None] & is_dim)
