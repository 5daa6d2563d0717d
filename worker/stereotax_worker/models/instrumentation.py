"""Makes a model's own blocks call back into the engine, at each site and for attention."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from stereotax_schemas.specs.selectors import Site
from stereotax_worker.models.architectures import Architecture, UnsupportedArchitectureError

ATTENTION_IMPLEMENTATION = "stereotax"

_INPUT_SITES: tuple[Site, ...] = ("heads", "neurons")
_OUTPUT_SITES: tuple[Site, ...] = ("q", "k", "v", "attn_out", "mlp_out")
_thread_state = threading.local()


class AttentionOptions(NamedTuple):
    scale: float
    soft_cap: float | None
    window: int | None
    """How many positions a query sees, its own included; None for all."""
    sinks: Tensor | None
    """[heads]: the score of an extra key, whose value is zero."""


class AttentionShape(NamedTuple):
    head_count: int
    kv_head_count: int
    head_dim: int
    value_dim: int
    """At most `head_dim`. The engine sees values padded with zeros to that."""


def compute_attention_weights(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """The softmax of `scores` [..., kv_heads, queries * group_size, keys], with `sinks` [heads]."""
    if sinks is None:
        return scores.softmax(-1)
    kv_head_count, row_count = scores.shape[-3:-1]
    by_group = sinks.to(scores).view(kv_head_count, -1, 1)
    by_row = by_group.repeat(1, row_count // by_group.shape[1], 1)
    return (scores - torch.logaddexp(scores.logsumexp(-1, keepdim=True), by_row)).exp()


class BlockCallbacks(Protocol):
    def run_hook(self, site: Site, activation: Tensor) -> None:
        """May modify `activation`, the input or output of the site's module, in place."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """From contiguous [rows, heads or kv_heads, head_dim] to a new tensor like `query`."""


class LocalCallbacks:
    """Runs a block without context: no hooks, and each row attends only to itself."""

    def run_hook(self, site: Site, activation: Tensor) -> None:
        pass

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)


@contextmanager
def use_callbacks(callbacks: BlockCallbacks) -> Iterator[None]:
    previous = getattr(_thread_state, "callbacks", None)
    _thread_state.callbacks = callbacks
    try:
        yield
    finally:
        _thread_state.callbacks = previous


def _get_callbacks() -> BlockCallbacks:
    callbacks: BlockCallbacks = _thread_state.callbacks
    return callbacks


def get_activation(value: Any, batch_size: int) -> Tensor:
    """A view [batch_size, positions, width] of a module's arguments or output."""
    tensor: Tensor = value[0] if isinstance(value, tuple) else value
    return torch.unflatten(tensor, 0, (batch_size, -1)) if tensor.ndim == 2 else tensor


def fold_residual_multiplier(block: Any, architecture: Architecture) -> None:
    """Move the block's multiplier into its modules, so that their outputs are what it adds."""
    if (multiplier := architecture.residual_multiplier) == 1:
        return

    def scale_output(_: nn.Module, __: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return output[0] * multiplier, *output[1:]
        return output * multiplier

    block.residual_multiplier = 1.0
    for name in (architecture.attn_out, architecture.mlp_out):
        block.get_submodule(name).register_forward_hook(scale_output)


def instrument_block(block: nn.Module, architecture: Architecture) -> None:
    """Register a forward hook for each site that the architecture has."""
    for site in (*_INPUT_SITES, *_OUTPUT_SITES):
        if module_name := getattr(architecture, site):
            _register_hook(block.get_submodule(module_name), site)


def _register_hook(module: nn.Module, site: Site) -> None:
    def run_hook(value: Any) -> None:
        _get_callbacks().run_hook(site, get_activation(value, 1))

    if site in _INPUT_SITES:
        module.register_forward_pre_hook(lambda _, args: run_hook(args))
    else:
        module.register_forward_hook(lambda _, __, output: run_hook(output))


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Callable[[tuple[AttentionOptions, AttentionShape]], None] | None = None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **other_options: Any,
) -> tuple[Tensor, None]:
    """Blocks pass `attention_mask` on untouched, so the adapter uses it to read the options."""
    head_dim, value_dim = query.shape[-1], value.shape[-1]
    if callable(attention_mask):
        for name, option in other_options.items():
            if isinstance(option, Tensor):
                raise UnsupportedArchitectureError(f"its attention takes the tensor {name}")
        options = AttentionOptions(scaling or head_dim**-0.5, softcap, sliding_window, s_aux)
        attention_mask((options, AttentionShape(query.shape[1], key.shape[1], head_dim, value_dim)))
    if value_dim > head_dim:
        raise UnsupportedArchitectureError("its values are wider than its keys")
    if value_dim < head_dim:
        value = nn.functional.pad(value, (0, head_dim - value_dim))
    packed = (tensor[0].transpose(0, 1).contiguous() for tensor in (query, key, value))
    output = _get_callbacks().attend(*packed)[None]
    return output[..., :value_dim].contiguous() if value_dim < head_dim else output, None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _attend)
