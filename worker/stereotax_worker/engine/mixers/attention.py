"""Attention over packed rows, which the model's own blocks call in place of theirs.

`PackedAttention` owns the tiles and the key-value cache. A backend computes the outputs: PyTorch's
fused attention on gathered tiles on any device, or one Triton kernel on CUDA.
"""

import torch
from torch import Tensor

from stereotax_worker.engine.forward_context import ForwardContext
from stereotax_worker.engine.kv_cache import KVCacheGroup, create_cache_groups, store_kv
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.engine.mixers.attention_metadata import AttentionMetadata
from stereotax_worker.engine.mixers.torch_attention import TorchAttention
from stereotax_worker.engine.tiles import create_prefill_tiles
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.transfer import upload


class PackedAttention:
    def __init__(self, model: LanguageModel, decode_steps: Array) -> None:
        self._model, self._decode_steps = model, decode_steps
        self._store_kv = model.kernels.get(store_kv)
        self._caches: list[KVCacheGroup] = []

    def prepare(self, context: ForwardContext) -> None:
        model, plan, device = self._model, context.plan, context.device
        self._observers = context.observers
        self._node_rows = node_rows = upload(plan.rows, device)
        self._prefill_writes = []
        if plan.start.any():
            self._groups = [
                AttentionMetadata(context, node_rows, layout[0], cache, layout[1])
                for cache in self._caches
                if (layout := cache.create_decode_tiles(plan))
            ]
        else:
            max_scores = model.scratch_bytes // (4 * model.adapter.head_count)
            all_tiles = create_prefill_tiles(plan, max_scores)
            self._groups = [AttentionMetadata(context, node_rows, tiles) for tiles in all_tiles]
            self._caches = [
                *create_cache_groups(model.adapter, plan, self._decode_steps, max_scores)
            ]
            for cache in self._caches:
                columns = torch.arange(cache.prefill_nodes.shape[1], device=device)
                self._prefill_writes.append((cache, upload(cache.prefill_nodes, device), columns))

        self._torch_backend = TorchAttention(model, context, node_rows, self._groups)
        self._attend = self._torch_backend.attend
        if create_backend := model.kernels.attention_backend:
            self._attend = create_backend(model, context, node_rows, self._groups).attend

    def mix(self, layer: int, *inputs: Tensor) -> Tensor:
        """From queries [rows, heads, head_dim], and keys and values [rows, kv_heads, head_dim]."""
        query, key, value = inputs
        for cache, nodes, columns in self._prefill_writes:
            self._store_kv(*cache.layers[layer], key, value, self._node_rows[layer][nodes], columns)
        for group in self._groups:
            if group.cache:
                rows = group.new_rows[layer]
                self._store_kv(*group.cache.layers[layer], key, value, rows, group.columns)
        if layer in self._observers:
            self._torch_backend.observe(layer, query, key, value)
        return self._attend(layer, query, key, value)
