"""Compiles the model's own block once, for every layer and row count.

The block's weights are inputs of the compiled function, so layers that run the same operators share
it. Attention and the hook at each site are custom operators, which call back into Python. A hook
site is the input or output of a matrix product, which is in memory anyway, so hooks cost no fusion
and a layer with edits runs the same code as one without.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from stereotax_schemas.specs.selectors import Site
from stereotax_worker.engine.compilation import compile_function
from stereotax_worker.engine.kernels import CompiledBlock
from stereotax_worker.models.adapter import ModelAdapter
from stereotax_worker.models.instrumentation import (
    BlockCallbacks,
    LocalCallbacks,
)

_active = threading.local()
"""Its `callbacks` are those of the compiled block that this thread is running."""

# Every hook also mutates `order_token`, so that the compiler keeps the hooks in program order.
_LIBRARY = torch.library.Library("stereotax", "DEF")  # type: ignore[no-untyped-call]
for _schema, _implementation, _fake in (
    (
        "run_hook(Tensor(a!) activation, Tensor(b!) order_token, str site) -> ()",
        lambda activation, _, site: _active.callbacks.run_hook(site, activation),
        lambda *_: None,
    ),
    (
        "attend(Tensor query, Tensor key, Tensor value) -> Tensor",
        lambda query, key, value: _active.callbacks.attend(query, key, value),
        lambda query, *_: query.new_empty(query.shape),
    ),
):
    _name = _LIBRARY.define(_schema)  # type: ignore[no-untyped-call]
    _LIBRARY.impl(_name, _implementation, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"stereotax::{_name}", _fake, lib=_LIBRARY)


def compile_blocks(adapter: ModelAdapter, typical_size: int) -> list[CompiledBlock]:
    """One callable for each layer."""

    def run_block(layer: int, weights: Sequence[Tensor], *inputs: Tensor) -> Tensor:
        hidden_states, *rotary = inputs
        callbacks = _OperatorCallbacks(hidden_states.new_empty(1))
        return adapter.run_block(layer, hidden_states, rotary, callbacks, weights)

    functions = compile_for_layers(adapter, run_block, adapter.create_block_inputs, typical_size)
    return [partial(_run_with_callbacks, function) for function in functions]


def compile_for_layers(
    adapter: ModelAdapter,
    function: Callable[..., Tensor],
    create_inputs: Callable[[int, int], Sequence[Tensor]],
    typical_size: int,
) -> list[Callable[..., Tensor]]:
    """By layer, a compiled `function(layer, weights, *inputs)` that takes only the inputs.

    `create_inputs(layer, size)` gives examples. Equivalent layers share their compiled code.
    """

    def compile_layer(layer: int, weights: list[Tensor]) -> Callable[..., Tensor]:
        count = len(weights)
        return compile_function(
            lambda *tensors: function(layer, tensors[:count], *tensors[count:]),
            lambda size: [*weights, *create_inputs(layer, size)],
            typical_size,
        )

    compiled: dict[Hashable, Callable[..., Tensor]] = {}
    functions: list[Callable[..., Tensor]] = []
    for layer in range(adapter.layer_count):
        weights = [weight.detach() for weight in adapter.get_block_weights(layer).values()]
        if (signature := _get_signature(adapter, layer)) not in compiled:
            compiled[signature] = compile_layer(layer, weights)
        functions.append(partial(compiled[signature], *weights))
    return functions


def _get_signature(adapter: ModelAdapter, layer: int) -> Hashable:
    """Equal for layers that run the same operators on the same shapes and constants."""
    hidden_states, *rotary = adapter.create_block_inputs(layer, 1)
    with _OperatorLog() as log:
        adapter.run_block(layer, hidden_states, rotary, LocalCallbacks())
    return adapter.attention_options[layer].soft_cap, *log.calls


def _run_with_callbacks(
    function: Callable[..., Tensor],
    hidden_states: Tensor,
    rotary: Sequence[Tensor],
    callbacks: BlockCallbacks,
) -> Tensor:
    _active.callbacks = callbacks
    try:
        return function(hidden_states, *rotary)
    finally:
        del _active.callbacks


class _OperatorCallbacks:
    """Puts the custom operators into the traced graph."""

    def __init__(self, order_token: Tensor) -> None:
        self._order_token = order_token

    def run_hook(self, site: Site, activation: Tensor) -> None:
        torch.ops.stereotax.run_hook(activation, self._order_token, site)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output: Tensor = torch.ops.stereotax.attend(query, key, value)
        return output


class _OperatorLog(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[str] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        described = tree_map_only(Tensor, lambda t: (t.shape, t.dtype, t.device), (args, kwargs))
        self.calls.append(f"{op}{described}")
        return op(*args, **(kwargs or {}))
