"""Finds the `Architecture` of a model type that has no row, from one traced forward pass.

The trace has the input and output of each module. A module is identified by the values that pass
through it: the final norm receives the last block's output, and `attn_out` and `mlp_out` are the
two outputs whose sum the block adds to its input. The result is only a hypothesis, which the
load-time check then verifies.
"""

from contextlib import ExitStack
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from stereotax_worker.models.architectures import Architecture, UnsupportedArchitectureError
from stereotax_worker.models.checkpoints import Checkpoint
from stereotax_worker.models.instrumentation import (
    ATTENTION_IMPLEMENTATION,
    LocalCallbacks,
    get_activation,
    use_callbacks,
)

_TOKEN_COUNT = 5
_ATTENTION_LAYER_TYPES = {"attention", "full_attention", "sliding_attention"}
_POSITIONAL_OPERATORS = {"arange", "convolution", "cumsum", "topk"}
"""Before attention, these make a row depend on others or on its index, even if only far apart."""
_FUSED_QKV_NAMES = {
    "qkv_proj": "by_site",
    "c_attn": "by_site",
    "Wqkv": "by_site",
    "query_key_value": "by_head",
}


class _Call(NamedTuple):
    """Tensors are [1, tokens, width], and None where the module has no such input or output."""

    name: str
    input: Tensor | None
    output: Tensor | None


class _Trace(TorchDispatchMode, LocalCallbacks):
    """The calls of one forward pass, in the order in which they return."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.block_calls: list[_Call] = []
        """Of the first block's modules, and last of that block itself."""
        self.decoder_calls: list[_Call] = []
        """Of the decoder's children, and of each block under the name ""."""
        self.attention_counts: list[int] = []
        """By block."""
        self.attention_index = 0
        """How many `block_calls` precede attention."""
        self.attention_output: Tensor
        self.rotary_calls: dict[int, tuple[str, int]] = {}
        """By `id` of its result: a child of the decoder, and how many arguments it took."""
        self.block_options: list[dict[str, Any]] = []
        self.returns_tuple = False
        self._is_before_attention = False
        self._position_ids: Tensor | None = None
        """Those of the running block. The engine passes none, which a block may silently accept."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if self._is_before_attention and name in _POSITIONAL_OPERATORS:
            raise UnsupportedArchitectureError(
                f"layer {len(self.attention_counts) - 1} mixes or counts positions outside "
                f"attention, with the operator {name}"
            )
        if any(argument is self._position_ids for argument in args if argument is not None):
            raise UnsupportedArchitectureError("its blocks depend on the position ids directly")
        return op(*args, **(kwargs or {}))

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output, self._is_before_attention = super().attend(query, key, value), False
        self.attention_counts[-1] += 1
        if self.attention_counts == [1]:
            self.attention_index, self.attention_output = len(self.block_calls), output.clone()
        return output

    def enter_block(self, _: nn.Module, args: Any, options: dict[str, Any]) -> None:
        self.attention_counts.append(0)
        self.block_options.append(options)
        self._is_before_attention, self._position_ids = True, options.get("position_ids")

    def exit_block(self, _: nn.Module, args: Any, output: Any) -> None:
        self._is_before_attention, self.returns_tuple = False, isinstance(output, tuple)
        self._position_ids = None
        if (count := self.attention_counts[-1]) != 1:
            raise UnsupportedArchitectureError(
                f"layer {len(self.attention_counts) - 1} calls attention {count} times, not once"
            )

    def record_rotary(self, name: str, _: Any, args: Any, options: Any, output: Any) -> None:
        self.rotary_calls[id(output)] = name, len(args) + len(options)


def check_configuration(checkpoint: Checkpoint) -> None:
    """Raise `UnsupportedArchitectureError` for what shows before the weights are read."""
    model_type = checkpoint.model_type
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise UnsupportedArchitectureError("transformers has no causal language model of that type")
    config = AutoConfig.from_pretrained(checkpoint.source, **checkpoint.load_options)
    layer_types = getattr(config.get_text_config(), "layer_types", None) or ()
    if other_types := set(layer_types) - _ATTENTION_LAYER_TYPES:
        raise UnsupportedArchitectureError(f'it has layers of the type "{min(other_types)}"')
    if not MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]._can_set_attn_implementation():
        raise UnsupportedArchitectureError("its attention cannot be replaced")


@torch.inference_mode()
def inspect_architecture(causal_lm: Any) -> Architecture:
    """Raises `UnsupportedArchitectureError`, or any error of the model's own code."""
    decoder, config = causal_lm.get_decoder(), causal_lm.config.get_text_config()
    blocks_name = _find_blocks(decoder, config.num_hidden_layers)
    blocks = getattr(decoder, blocks_name)
    trace, logits = _trace_forward(causal_lm, blocks)

    rotary, argument_count = None, 0
    if (tables := trace.block_options[0].get("position_embeddings")) is not None:
        if not isinstance(tables, tuple) or id(tables) not in trace.rotary_calls:
            raise UnsupportedArchitectureError("its rotary embeddings are not cosines and sines")
        rotary, argument_count = trace.rotary_calls[id(tables)]
    learned_positions = [
        name
        for name, child in decoder.named_children()
        if isinstance(child, nn.Embedding) and child is not decoder.get_input_embeddings()
    ]
    norm = _find_final_norm(trace)
    residual_multiplier = getattr(blocks[0], "residual_multiplier", 1.0)
    return Architecture(
        name=type(config).__name__.removesuffix("Config").removesuffix("Text"),
        blocks=blocks_name,
        norm=norm.name,
        rotary=rotary,
        rotary_per_layer_type=argument_count > 2,
        learned_positions=learned_positions[0] if learned_positions else None,
        gain_offset=_measure_gain_offset(getattr(decoder, norm.name)),
        logit_scale=_find_logit_scale(causal_lm, norm, logits),
        residual_multiplier=residual_multiplier,
        returns_tuple=trace.returns_tuple,
        is_inspected=True,
        **_find_sites(trace, blocks, residual_multiplier),
    )


def _find_blocks(decoder: nn.Module, layer_count: int) -> str:
    for name, child in decoder.named_children():
        if isinstance(child, nn.ModuleList) and len(child) == layer_count:
            return name
    raise UnsupportedArchitectureError(f"it has no list of {layer_count} blocks")


def _trace_forward(causal_lm: Any, blocks: nn.ModuleList) -> tuple[_Trace, Tensor]:
    """The trace and the logits, with each token attending only to itself."""
    decoder, trace = causal_lm.get_decoder(), _Trace()
    children = [(name, child) for name, child in decoder.named_children() if child is not blocks]
    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(
                block.register_forward_pre_hook(trace.enter_block, with_kwargs=True)
            )
            stack.enter_context(block.register_forward_hook(trace.exit_block))
        for name, child in children:
            hook = partial(trace.record_rotary, name)
            stack.enter_context(child.register_forward_hook(hook, with_kwargs=True))
        for calls, modules in (
            (trace.block_calls, blocks[0].named_modules()),
            (trace.decoder_calls, [*children, *(("", block) for block in blocks)]),
        ):
            for name, module in modules:
                stack.enter_context(module.register_forward_hook(partial(_record, calls, name)))
        stack.callback(decoder.set_attn_implementation, decoder.config._attn_implementation)
        decoder.set_attn_implementation(ATTENTION_IMPLEMENTATION)
        token_ids = torch.arange(_TOKEN_COUNT, device=causal_lm.device)[None] + _TOKEN_COUNT
        with use_callbacks(trace), trace:
            return trace, causal_lm(token_ids, use_cache=False).logits


def _record(calls: list[_Call], name: str, _: nn.Module, args: Any, output: Any) -> None:
    def copy_activation(value: Any) -> Tensor | None:
        first = value[0] if isinstance(value, tuple) and value else value
        if not isinstance(first, Tensor) or first.shape[:-1] not in (
            (_TOKEN_COUNT,),
            (1, _TOKEN_COUNT),
        ):
            return None
        return get_activation(first, 1).clone()

    calls.append(_Call(name, copy_activation(args), copy_activation(output)))


def _are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    return first is not None and second is not None and first.equal(second)


def _find_final_norm(trace: _Trace) -> _Call:
    last_block = [call for call in trace.decoder_calls if not call.name][-1]
    for call in reversed(trace.decoder_calls):
        if call.name and _are_equal(call.input, last_block.output):
            return call
    raise UnsupportedArchitectureError("no norm follows its last block")


def _measure_gain_offset(norm: Any) -> float:
    if (weight := getattr(norm, "weight", None)) is None:
        return 1.0
    signs = torch.ones_like(weight)
    signs[::2] = -1  # zero mean and unit variance, which any norm leaves unchanged
    gain = signs * (norm(signs[None]) - norm(-signs[None]))[0] / 2
    return float((gain - weight).float().median().round())


def _find_logit_scale(causal_lm: Any, norm: _Call, logits: Tensor) -> float:
    """Configurations disagree on whether their factor multiplies or divides."""
    config = causal_lm.config.get_text_config()
    factor = getattr(config, "logit_scale", None) or getattr(config, "logits_scaling", None) or 1.0
    unscaled = causal_lm.get_output_embeddings()(norm.output).float()
    return float(min(factor, 1 / factor, key=lambda scale: float(logits.dist(scale * unscaled))))


def _find_sites(trace: _Trace, blocks: nn.ModuleList, multiplier: float) -> dict[str, Any]:
    """The fields of `Architecture` that name modules within a block."""
    shared_names = set.intersection(*(set(dict(block.named_modules())) for block in blocks))
    *calls, block = trace.block_calls
    earlier, later = (
        [call for call in part if call.name in shared_names]
        for part in (calls[: trace.attention_index], calls[trace.attention_index :])
    )
    attn_out, mlp_out = _find_residual_terms(block, later, multiplier)

    sites: dict[str, Any] = dict.fromkeys(("q", "k", "v", "heads", "neurons"))
    for call in earlier:
        last_name = call.name.rpartition(".")[2]
        if last_name in ("q_proj", "k_proj", "v_proj"):
            sites[last_name[0]] = call.name
        elif last_name in _FUSED_QKV_NAMES:
            sites |= dict.fromkeys("qkv", call.name) | {"fused": _FUSED_QKV_NAMES[last_name]}
    # The first module after attention projects the heads, and the MLP's last one the neurons.
    if later[0].input is not None:
        sites["heads"] = later[0].name
    for call in later[attn_out + 1 : mlp_out + 1]:
        weights = [getattr(each.get_submodule(call.name), "weight", None) for each in blocks]
        shapes = {tuple(getattr(weight, "shape", ())) for weight in weights}
        if call.input is not None and [len(shape) for shape in shapes] == [2]:
            sites["neurons"] = call.name
    return sites | {"attn_out": later[attn_out].name, "mlp_out": later[mlp_out].name}


def _find_residual_terms(block: _Call, calls: list[_Call], multiplier: float) -> tuple[int, int]:
    """The indices of the two `calls` whose outputs best explain what `block` adds to its input."""
    if block.input is None or block.output is None:
        raise UnsupportedArchitectureError("its blocks do not map one residual stream to another")
    added = block.output.float() - block.input.float()
    outputs = {
        index: multiplier * call.output.float()
        for index, call in enumerate(calls)
        if call.output is not None and call.output.shape == added.shape
    }
    if len(outputs) < 2:
        raise UnsupportedArchitectureError("its blocks do not add two terms to the residual stream")
    return min(
        combinations(outputs, 2),
        key=lambda pair: float(added.dist(outputs[pair[0]] + outputs[pair[1]])),
    )
