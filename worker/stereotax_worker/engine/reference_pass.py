"""Runs the model's own forward pass, for the load-time check to compare the engine with.

Every sequence runs twice in one batch. At each block, the second copy takes the first copy's input,
with random errors of the size of a rounding error on that input and on the queries, keys and
values. The difference between the copies' results is that block's *rounding*: how far two correct
implementations may differ. It does not accumulate over layers.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from stereotax_schemas.specs.selectors import Site
from stereotax_worker.models.architectures import Architecture
from stereotax_worker.models.instrumentation import get_activation
from stereotax_worker.tensor_ops.ragged import Array

DECODE_STEPS = 2
TEXT_INDICES = np.array([0, 1, 0])
"""By sequence. The two texts share their first half, and the last sequence is edited."""
LOGIT_POSITIONS = 4
"""Logits are kept at this many final positions."""

_TEXT = "A stereotaxic frame holds the head still, so that a probe can be placed exactly."
_LENGTH = 12
_MIN_PERTURBATION = 2**-16
"""In float32, long sums in another order differ by many times the dtype's epsilon."""


@dataclass(frozen=True)
class ReferencePass:
    """Tensors are [2, sequences, positions, …]: the exact copy, then the perturbed one."""

    texts: Array
    """Token ids, [texts, positions]. The last `DECODE_STEPS` are equal in all texts."""
    edit_layer: int
    edit_positions: range
    edit_vector: Tensor
    """float32 [width], added to `attn_out` in the last sequence."""
    states: dict[tuple[Site, int], Tensor]
    """By site and layer, in execution order: `embed`, `attn_out`, `mlp_out` and `resid`."""
    logits: Tensor
    windows: list[int]
    """By layer: how many positions the last token of a full context attends to."""


def get_rounding_unit(dtype: torch.dtype) -> float:
    """The relative size of the perturbations."""
    return max(torch.finfo(dtype).eps / 2, _MIN_PERTURBATION)


@torch.inference_mode()
def run_reference_pass(
    causal_lm: Any, architecture: Architecture, tokenizer: Any, context: int
) -> ReferencePass:
    """`causal_lm` must not have been given to a `ModelAdapter` yet."""
    config = causal_lm.config.get_text_config()
    # The fused default omits a soft cap, but the eager implementation can overflow in float16.
    if getattr(config, "attn_logit_softcapping", None):
        causal_lm.set_attn_implementation("eager")
    length = min(context, _LENGTH)
    fork_position, prompt_length = (length - DECODE_STEPS) // 2, length - DECODE_STEPS
    token_ids = np.resize(tokenizer(_TEXT).input_ids, 2 * length) % config.vocab_size
    texts = np.stack([token_ids[:length]] * 2)
    texts[1, fork_position:prompt_length] = token_ids[length:][fork_position:prompt_length]

    blocks = getattr(causal_lm.get_decoder(), architecture.blocks)
    hooks = _ReferenceHooks(causal_lm.device, len(blocks) // 2, range(fork_position + 1, length))
    with ExitStack() as handles:
        for layer, block in enumerate(blocks):
            handles.enter_context(block.register_forward_pre_hook(partial(hooks.set_input, layer)))
            output_hooks: list[tuple[str, Callable[[Tensor], None]]] = [
                *(
                    (name, hooks.perturb_output)
                    for name in {architecture.q, architecture.k, architecture.v}
                    if name
                ),
                (architecture.attn_out, partial(hooks.apply_edit, layer)),
                (architecture.attn_out, partial(hooks.record, "attn_out", layer)),
                (architecture.mlp_out, partial(hooks.record, "mlp_out", layer)),
                ("", partial(hooks.share_rows, layer)),
                ("", partial(hooks.record, "resid", layer)),
            ]
            for name, hook in output_hooks:
                handles.enter_context(_register_output_hook(block.get_submodule(name), hook))
        inputs = torch.tensor(texts[np.tile(TEXT_INDICES, 2)], device=causal_lm.device)
        logits = causal_lm(inputs, use_cache=False, logits_to_keep=LOGIT_POSITIONS).logits
    return ReferencePass(
        texts,
        hooks.edit_layer,
        hooks.edit_positions,
        hooks.edit_vector,
        hooks.states,
        logits[:, -LOGIT_POSITIONS:].unflatten(0, (2, -1)),
        _read_windows(causal_lm, architecture, context),
    )


def _register_output_hook(module: nn.Module, hook: Callable[[Tensor], None]) -> Any:
    return module.register_forward_hook(
        lambda _, __, output: hook(get_activation(output, 2 * len(TEXT_INDICES)))
    )


class _ReferenceHooks:
    """Hooks that modify activations [2 * sequences, positions, …] in place."""

    edit_vector: Tensor

    def __init__(self, device: torch.device, edit_layer: int, edit_positions: range) -> None:
        self._device, self._generator = device, torch.Generator().manual_seed(0)
        self.edit_layer, self.edit_positions = edit_layer, edit_positions
        self.states: dict[tuple[Site, int], Tensor] = {}

    def set_input(self, layer: int, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        exact, perturbed = arguments[0].chunk(2)
        perturbed.copy_(exact)
        self.perturb_output(arguments[0])
        if not layer:
            self.record("embed", 0, arguments[0])

    def perturb_output(self, activation: Tensor) -> None:
        _, perturbed = activation.chunk(2)
        noise = torch.randn(perturbed.shape, generator=self._generator).to(perturbed.device)
        perturbed.copy_(perturbed * (1 + get_rounding_unit(perturbed.dtype) * noise))

    def apply_edit(self, layer: int, activation: Tensor) -> None:
        if layer == self.edit_layer:
            edited = torch.unflatten(activation, 0, (2, -1))[:, -1, self.edit_positions.start :]
            # Of the activation's own size, so that omitting it exceeds the rounding.
            vector = edited[0, 0].float().roll(1)
            edited.copy_(edited + vector)
            self.edit_vector = vector

    def share_rows(self, layer: int, activation: Tensor) -> None:
        """Make equal the states that the engine computes once. Rounding can depend on the row."""
        first, second, edited, *_ = activation
        first_edited = self.edit_positions.start
        second[: first_edited - 1] = first[: first_edited - 1]
        stop = first_edited if layer >= self.edit_layer else None
        edited[:stop] = first[:stop]

    def record(self, site: Site, layer: int, activation: Tensor) -> None:
        copies = torch.unflatten(activation, 0, (2, -1))
        self.states[site, layer] = copies.to(self._device, copy=True)


def _read_windows(causal_lm: Any, architecture: Architecture, context: int) -> list[int]:
    """Count the visible keys in each block's mask for one decode step, without running a block."""
    windows = []

    def read_mask(signature: inspect.Signature, *args: Any, **kwargs: Any) -> Any:
        mask = signature.bind(*args, **kwargs).arguments.get("attention_mask")
        if mask is None:
            windows.append(context)
        else:
            windows.append(int((mask if mask.dtype == torch.bool else mask == 0).sum()))
        return args[:1] if architecture.returns_tuple else args[0]

    cache = DynamicCache()
    placeholder = torch.zeros(1, 1, context - 1, 1, device=causal_lm.device)
    cache.update(placeholder, placeholder, 0)
    token_ids = torch.zeros(1, 1, dtype=torch.int64, device=causal_lm.device)
    with ExitStack() as overrides:
        for block in getattr(causal_lm.get_decoder(), architecture.blocks):
            block.forward = partial(read_mask, inspect.signature(block.forward))
            overrides.callback(delattr, block, "forward")
        causal_lm.get_decoder()(token_ids, cache=cache)
    return windows
