"""Backpropagates a batch of gradients through one block, for one sequence.

The block is recomputed from its input. Only the last positions have gradients, so the earlier ones
contribute their keys and values and nothing else.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.engine.mixers.attention_backward import DifferentiableAttention
from stereotax_worker.models.adapter import ModelAdapter
from stereotax_worker.models.instrumentation import LocalCallbacks


def prepare_block_backward(
    model: LanguageModel, layer: int, block_input: Tensor, rotary: Sequence[Tensor], count: int
) -> Callable[[Tensor], Tensor]:
    """A function from gradients [batch, count, width] on the block's output to those on its input.

    `block_input` is [length, width], and the gradients are on its last `count` positions.
    The block runs in their dtype, which may be wider than the model's.
    """
    adapter, compiled = model.adapter, model.kernels.block_gradients
    device = adapter.block_devices[layer]
    weights = _cast_weights(adapter, layer, block_input.dtype)
    block_inputs = [t[None].to(device) for t in (block_input, *rotary)]
    inputs = _create_inputs(adapter, layer, block_inputs, count, weights)
    eager = partial(backpropagate_block, adapter, layer, weights)
    function = compiled[layer] if compiled and weights is None else eager
    return lambda gradient: function(gradient.to(device), *inputs).to(adapter.device)


def recompute_block(
    adapter: ModelAdapter, layer: int, block_input: Tensor, rotary: Sequence[Tensor]
) -> Tensor:
    """The block's output for `block_input` [length, width], in the dtype of that."""
    weights = _cast_weights(adapter, layer, block_input.dtype)
    inputs = [t[None].to(adapter.block_devices[layer]) for t in (block_input, *rotary)]
    keys, values, is_hidden, scale, *_ = _create_inputs(
        adapter, layer, inputs, len(block_input), weights
    )
    options = adapter.attention_options[layer]
    attention = DifferentiableAttention(keys, values, is_hidden, scale, options, adapter.bmm)
    with _use_eager_experts(adapter.config):
        output = adapter.run_block(layer, inputs[0], inputs[1:], attention, weights)
    return output[0].to(adapter.device)


@torch.inference_mode(False)
def _cast_weights(adapter: ModelAdapter, layer: int, dtype: torch.dtype) -> list[Tensor] | None:
    """The block's weights in `dtype`, or None if they have it already."""
    if dtype == adapter.dtype:
        return None
    return [weight.to(dtype) for weight in adapter.get_block_weights(layer).values()]


@torch.inference_mode(False)
@torch.enable_grad()
def backpropagate_block(
    adapter: ModelAdapter,
    layer: int,
    weights: Sequence[Tensor] | None,
    gradient: Tensor,
    keys: Tensor,
    values: Tensor,
    is_hidden: Tensor,
    scale: Tensor,
    hidden_states: Tensor,
    *rotary: Tensor,
) -> Tensor:
    """The inputs after `gradient` are those of `_create_inputs`."""
    options = adapter.attention_options[layer]
    attention = DifferentiableAttention(keys, values, is_hidden, scale, options, adapter.bmm)
    # Autograd cannot save tensors that were created in inference mode.
    hidden_states = hidden_states.clone().requires_grad_()
    with _use_eager_experts(adapter.config):
        output = adapter.run_block(
            layer, hidden_states, [t.clone() for t in rotary], attention, weights
        )
    direct, on_attention = _compute_gradients(
        output, [hidden_states, attention.output], gradient[:, None]
    )
    on_inputs = attention.backpropagate(on_attention)
    (through_attention,) = _compute_gradients(attention.inputs, [hidden_states], on_inputs)
    return through_attention.add_(direct)[:, 0].contiguous()


def create_random_backward_inputs(adapter: ModelAdapter, layer: int, size: int) -> list[Tensor]:
    """Inputs of `backpropagate_block`, from `gradient` on."""
    count = size.bit_length() ** 2
    block_inputs = adapter.create_block_inputs(layer, count + size.bit_length())
    gradient = adapter.create_random(size // 8 + 1, count, adapter.width)
    return [
        gradient.to(block_inputs[0].device),
        *_create_inputs(adapter, layer, block_inputs, count),
    ]


def _create_inputs(
    adapter: ModelAdapter,
    layer: int,
    block_inputs: Sequence[Tensor],
    count: int,
    weights: Sequence[Tensor] | None = None,
) -> list[Tensor]:
    """`block_inputs` are the hidden states and rotary embeddings of all positions."""
    hidden_states, *rotary = block_inputs
    try:
        adapter.run_block(layer, hidden_states, rotary, _StopAtAttention(), weights)
    except _AttentionReached as reached:
        keys, values = (tensor.transpose(0, 1).contiguous() for tensor in reached.args)
    scale, _, window, _ = adapter.attention_options[layer]
    positions = torch.arange(keys.shape[1], device=keys.device)
    distances = positions[-count:, None] - positions
    is_hidden = (distances < 0) | (distances >= (window or len(positions)))
    scale_tensor = keys.new_full(
        (), scale, dtype=torch.float32
    )  # an input, since it may differ by layer
    return [
        keys,
        values,
        is_hidden,
        scale_tensor,
        *(t[:, -count:].contiguous() for t in block_inputs),
    ]


class _AttentionReached(Exception):
    """Ends a block early. Its arguments are the keys and the values."""


class _StopAtAttention(LocalCallbacks):
    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        raise _AttentionReached(key, value)


def _compute_gradients(outputs: Any, inputs: list[Tensor], gradients: Any) -> tuple[Tensor, ...]:
    # Not `is_grads_batched`, whose older vmap loops over the batch for many operators.
    compute_one = partial(torch.autograd.grad, outputs, inputs, retain_graph=True)
    return tuple(torch.vmap(compute_one)(gradients))


@contextmanager
def _use_eager_experts(config: Any) -> Iterator[None]:
    """The grouped products that a mixture of experts uses by default cannot be batched."""
    original, config._experts_implementation = config._experts_implementation, "eager"
    try:
        yield
    finally:
        config._experts_implementation = original
