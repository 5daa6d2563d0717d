"""A model's own modules, behind one interface with which the engine calls a block at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from stereotax_schemas.specs.selectors import Site
from stereotax_worker.models.architectures import Architecture, UnsupportedArchitectureError
from stereotax_worker.models.instrumentation import (
    ATTENTION_IMPLEMENTATION,
    AttentionOptions,
    AttentionShape,
    BlockCallbacks,
    LocalCallbacks,
    get_activation,
    instrument_block,
    use_callbacks,
)
from stereotax_worker.models.norms import fuse_norms
from stereotax_worker.models.onednn import PackedLinear, onednn_attention, onednn_bmm, pack_linears

QKV_SITES: tuple[Site, ...] = ("q", "k", "v")


class ModelAdapter:
    def __init__(
        self,
        causal_lm: Any,
        architecture: Architecture,
        kernels: str,
        block_devices: Sequence[torch.device],
    ) -> None:
        """Modifies `causal_lm`, whose own forward pass no longer works afterwards."""
        self._decoder = decoder = causal_lm.get_decoder()
        self._final_norm: nn.Module = getattr(decoder, architecture.norm)
        self._logit_soft_cap = getattr(causal_lm.config, "final_logit_softcapping", None)
        self.architecture = architecture
        self.config = causal_lm.config.get_text_config()
        self.unembedding: Tensor = causal_lm.get_output_embeddings().weight
        """[vocab_size, width]"""
        self._logit_bias: Tensor | None = causal_lm.get_output_embeddings().bias
        self.vocab_size, self.width = self.unembedding.shape
        self.dtype: torch.dtype = self.unembedding.dtype
        self.device: torch.device = self.unembedding.device
        """Of the embeddings and of all the engine's tensors."""
        self.block_devices = block_devices
        self.gain = torch.full([self.width], architecture.gain_offset, device=self.device)
        """Of the final norm."""
        if isinstance(norm_weight := getattr(self._final_norm, "weight", None), Tensor):
            self.gain += norm_weight
        self.is_centred = self._is_norm_centred()

        self.blocks: nn.ModuleList = getattr(decoder, architecture.blocks)
        self.layer_count = len(self.blocks)
        self.mixer_kinds = ["attention"] * self.layer_count
        """By layer: what mixes its positions."""
        self.expert_count = _count_experts(self.blocks)
        """The most that a block has; 0 without a mixture of experts."""
        self.block_parameter_count = _count_active_parameters(
            self.blocks[-1], self.config, self.expert_count
        )
        """Those that one token passes through."""
        self.neuron_count: int | None = None
        if architecture.neurons:
            weight = self.blocks[0].get_parameter(f"{architecture.neurons}.weight")
            self.neuron_count = weight.numel() // self.width

        self.attend: Callable[..., Tensor] = nn.functional.scaled_dot_product_attention
        self.bmm: Callable[[Tensor, Tensor], Tensor] = torch.bmm
        self._project = _create_projection(self.unembedding, kernels)
        if not (architecture.is_inspected or self.is_centred or architecture.gain_offset):
            fuse_norms(self.blocks, type(self._final_norm))
        if kernels == "onednn":
            self.attend, self.bmm = onednn_attention, onednn_bmm
            pack_linears(self.blocks)
        decoder.set_attn_implementation(ATTENTION_IMPLEMENTATION)
        for block in self.blocks:
            instrument_block(block, architecture)
        options, shapes = zip(*map(self._read_attention, range(self.layer_count)), strict=True)
        if len(set(shapes)) > 1:
            raise UnsupportedArchitectureError("its layers have heads of different shapes")
        self.attention_options: Sequence[AttentionOptions] = options
        shape: AttentionShape = shapes[0]
        self.head_count, self.kv_head_count, self.head_dim, self.value_dim = shape

    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Block 0's input, [1, rows, width]."""
        hidden_states: Tensor = self._decoder.get_input_embeddings()(token_ids)
        if (multiplier := getattr(self._decoder, "embedding_multiplier", 1)) != 1:
            hidden_states = hidden_states * multiplier
        if name := self.architecture.learned_positions:
            table = getattr(self._decoder, name)
            rows = positions + table.offset if hasattr(table, "offset") else positions
            hidden_states = hidden_states + nn.functional.embedding(rows, table.weight)
        return hidden_states[None]

    def get_rotary_tables(
        self, length: int, dtype: torch.dtype | None = None
    ) -> list[tuple[Tensor, ...]]:
        """By layer: cosines and sines, each [length, rotary_dim], or nothing.

        Layers with the same tables have the same tuple object.
        """
        if self.architecture.rotary is None:
            return [()] * self.layer_count
        module = getattr(self._decoder, self.architecture.rotary)
        positions = torch.arange(length, device=self.device)[None]
        like = self.unembedding[:1].to(dtype)  # the module takes its dtype and device from this
        layer_types: list[tuple[str, ...]] = [()] * self.layer_count
        if self.architecture.rotary_per_layer_type:
            layer_types = [(name,) for name in self.config.layer_types]
        tables = {
            key: tuple(part[0].contiguous() for part in module(like, positions, *key))
            for key in set(layer_types)
        }
        return [tables[key] for key in layer_types]

    def run_block(
        self,
        layer: int,
        hidden_states: Tensor,
        rotary: Sequence[Tensor],
        callbacks: BlockCallbacks,
        weights: Sequence[Tensor] | None = None,
    ) -> Tensor:
        """Run a block on [1, rows, width], on its device; with `weights` in place of its own."""
        block: Callable[..., Tensor] = self.blocks[layer]
        options = _get_block_options(rotary, None)
        with use_callbacks(callbacks):
            if weights is None:
                return get_activation(block(hidden_states, **options), 1)
            named = dict(zip(self.get_block_weights(layer), weights, strict=True))
            output = torch.func.functional_call(
                self.blocks[layer], named, (hidden_states,), options
            )
            return get_activation(output, 1)

    def get_block_weights(self, layer: int) -> dict[str, Tensor]:
        block = self.blocks[layer]
        return dict(chain(block.named_parameters(), block.named_buffers()))

    def create_block_inputs(self, layer: int, row_count: int) -> list[Tensor]:
        """Random hidden states [1, rows, width], followed by the layer's rotary embeddings."""
        rotary = (table[None] for table in self.get_rotary_tables(row_count)[layer])
        inputs = [self.create_random(1, row_count, self.width), *rotary]
        return [tensor.to(self.block_devices[layer]) for tensor in inputs]

    def create_random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Standard normal values that depend only on `shape`, by default in the model's dtype."""
        generator = torch.Generator(self.device).manual_seed(sum(shape))
        return torch.randn(shape, generator=generator, device=self.device).to(dtype or self.dtype)

    def select_site(self, site: Site, activation: Tensor) -> Tensor:
        """The site's part of its module's `activation` [1, rows, …], as a view [rows, …]."""
        if not self.architecture.fused or site not in QKV_SITES:
            return activation[0]
        index = QKV_SITES.index(site)
        if self.architecture.fused == "by_head":
            return torch.unflatten(activation[0], 1, (self.head_count, 3, -1))[:, :, index]
        widths = [self.head_count * self.head_dim] + 2 * [self.kv_head_count * self.head_dim]
        return activation[0].narrow(1, sum(widths[:index]), widths[index])

    def unembed(self, normed: Tensor) -> Tensor:
        """From [rows, width] to float32 [rows, vocab_size]."""
        return self._project(normed.to(self.dtype))

    def compute_logits(self, states: Tensor, soft_cap: bool = True) -> Tensor:
        """Apply the final norm, the unembedding, and any bias, scale and soft cap."""
        logits = self.unembed(self._final_norm(states))
        if self._logit_bias is not None:
            logits.add_(self._logit_bias)
        if self.architecture.logit_scale != 1:
            logits.mul_(self.architecture.logit_scale)
        if self._logit_soft_cap and soft_cap:
            logits.div_(self._logit_soft_cap).tanh_().mul_(self._logit_soft_cap)
        return logits

    @torch.inference_mode()
    def _read_attention(self, layer: int) -> tuple[AttentionOptions, AttentionShape]:
        observed: list[tuple[AttentionOptions, AttentionShape]] = []
        hidden_states, *rotary = self.create_block_inputs(layer, 1)
        with use_callbacks(LocalCallbacks()):
            self.blocks[layer](hidden_states, **_get_block_options(rotary, observed.append))
        if not observed:
            raise UnsupportedArchitectureError(f"layer {layer} builds its own attention mask")
        return observed[0]

    @torch.inference_mode()
    def _is_norm_centred(self) -> bool:
        """Whether the final norm maps a constant vector to what it maps zero to."""
        ones = self.unembedding.new_ones(1, self.width)
        difference = self._final_norm(ones) - self._final_norm(0 * ones)
        return bool(difference.float().norm() < self.gain.norm() / 2)


def _get_block_options(rotary: Sequence[Tensor], attention_mask: Any) -> dict[str, Any]:
    options = {"attention_mask": attention_mask}
    return options | {"position_embeddings": tuple(rotary)} if rotary else options


def _create_projection(unembedding: Tensor, kernels: str) -> Callable[[Tensor], Tensor]:
    """A matrix product with `unembedding` whose result is float32 in every dtype."""
    if kernels == "onednn":
        return PackedLinear(unembedding, None)
    if unembedding.is_cuda and unembedding.dtype != torch.float32:
        return partial(torch.mm, mat2=unembedding.T, out_dtype=torch.float32)
    upcast = unembedding.float()
    return lambda normed: nn.functional.linear(normed.float(), upcast)


def _count_experts(blocks: nn.Module) -> int:
    weights = blocks.named_parameters()
    return max((len(w) for name, w in weights if ".experts." in name and w.ndim == 3), default=0)


def _count_active_parameters(block: nn.Module, config: Any, expert_count: int) -> int:
    active_count = getattr(config, "num_experts_per_tok", None)
    active_share = active_count / expert_count if active_count and expert_count else 1
    return int(
        sum(
            weight.numel() * (active_share if ".experts." in name else 1)
            for name, weight in block.named_parameters()
        )
    )
