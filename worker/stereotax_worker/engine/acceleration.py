"""Builds each accelerated path at load, and keeps it only if it agrees with the eager one."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from stereotax_schemas.specs.measures import Generate
from stereotax_schemas.specs.selectors import Site
from stereotax_worker.engine.backward import (
    backpropagate_block,
    create_random_backward_inputs,
)
from stereotax_worker.engine.compilation import (
    compile_function,
    use_persistent_cache,
    use_symbolic_vmap_rules,
)
from stereotax_worker.engine.compiled_blocks import compile_blocks, compile_for_layers
from stereotax_worker.engine.cuda_graphs import CudaGraphCapture
from stereotax_worker.engine.edit_ops import ADD, EDIT_ROW, MASK_ATTENTION
from stereotax_worker.engine.edit_table import EditTable
from stereotax_worker.engine.execution import run_batch
from stereotax_worker.engine.hooks import (
    HOOKS_PER_LAYER,
    RESIDUAL,
    get_attention_hook_index,
    get_hook_index,
)
from stereotax_worker.engine.input_batch import InputBatch, SamplingGroup
from stereotax_worker.engine.kernels import FUSABLE_FUNCTIONS, CompiledBlock, GraphCapture, Kernels
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.engine.mixers.torch_attention import TorchAttention
from stereotax_worker.engine.prefix_tree import TokenBatch
from stereotax_worker.engine.recorders import StateRecorder
from stereotax_worker.engine.vector_matrix import VectorMatrix
from stereotax_worker.models.instrumentation import LocalCallbacks
from stereotax_worker.tensor_ops.ragged import RaggedArray
from stereotax_worker.tensor_ops.resumable import run_to_completion
from stereotax_worker.tensor_ops.transfer import to_numpy

log = logging.getLogger("stereotax.worker")

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""On the norm of a row's error, relative to the row's norm."""
_CHECKED_SIZES = (1, 19)
"""Neither is the size that the code is compiled for."""


class MismatchError(Exception):
    """An accelerated path does not agree with the eager one."""


def accelerate_model(model: LanguageModel, check_model: Callable[[LanguageModel], None]) -> None:
    """Set `model.kernels`, and record in `model.info` which paths run and why others do not.

    A path is also dropped if `check_model` raises for the model with that path added.
    """
    use_persistent_cache()
    builders: dict[str, Callable[[LanguageModel], Kernels]] = {"blocks": _build_blocks}
    builders |= {entry.path: partial(_build_functions, entry.path) for entry in FUSABLE_FUNCTIONS}
    builders["backward"] = _build_backward
    if model.adapter.device.type == "cuda":
        builders |= {"triton_attention": _build_triton_attention, "cuda_graphs": _build_cuda_graphs}

    compiled, fallbacks = [], {}
    for path, build in builders.items():
        previous_kernels = model.kernels
        try:
            with torch.inference_mode():
                model.kernels = build(model)
            check_model(model)
            compiled.append(path)
        except Exception as error:
            model.kernels = previous_kernels
            first_line = str(error).strip().partition("\n")[0]
            fallbacks[path] = f"{type(error).__name__}: {first_line:.300}"
            log.warning("%s: %s runs eagerly: %s", model.info.name, path, fallbacks[path])
            log.debug("the error in %s", path, exc_info=True)
    update = {"compiled": tuple(compiled), "compile_fallbacks": fallbacks}
    model.info = model.info.model_copy(update=update)


def _get_typical_size(model: LanguageModel) -> int:
    return 1021 if model.adapter.device.type == "cuda" else 61


def _build_functions(path: str, model: LanguageModel) -> Kernels:
    functions = dict(model.kernels.functions)
    for _, function, create_inputs in (e for e in FUSABLE_FUNCTIONS if e.path == path):
        get_inputs = partial(create_inputs, model.adapter)
        functions[function] = compile_function(function, get_inputs, _get_typical_size(model))
        for size in _CHECKED_SIZES:
            results = []
            for version in (functions[function], function):
                inputs = get_inputs(size)  # the function may modify them
                results.append(
                    [t for t in tree_leaves(version(*inputs)) if t is not None] + [*inputs]
                )
            for actual, expected in zip(*results, strict=True):
                _check_close(actual.flatten(), expected.flatten(), function.__name__)
    return replace(model.kernels, functions=functions)


def _check_weights_unpacked(model: LanguageModel) -> None:
    if model.info.kernels == "onednn":
        raise ValueError(
            'weights that are packed for oneDNN cannot be compiled; use kernels="torch"'
        )


def _build_blocks(model: LanguageModel) -> Kernels:
    _check_weights_unpacked(model)
    adapter = model.adapter
    blocks = compile_blocks(adapter, 8 * _get_typical_size(model) + 3)
    for layer, run_block in enumerate(blocks):
        for size in _CHECKED_SIZES:
            hidden_states, *rotary = adapter.create_block_inputs(layer, size)
            versions: list[CompiledBlock] = [run_block, partial(adapter.run_block, layer)]
            checks, results = (_CheckCallbacks(), _CheckCallbacks()), []
            for run, callbacks in zip(versions, checks, strict=True):
                results.append([run(hidden_states, rotary, callbacks), *callbacks.activations])
            if checks[0].sites != checks[1].sites:
                raise MismatchError(f"block {layer} calls its hooks in the order {checks[0].sites}")
            for actual, expected in zip(*results, strict=True):
                _check_close(actual, expected, f"block {layer}")
    return replace(model.kernels, blocks=blocks)


class _CheckCallbacks(LocalCallbacks):
    """Records the activation at each site and the inputs of attention, and edits every site."""

    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.activations: list[Tensor] = []

    def run_hook(self, site: Site, activation: Tensor) -> None:
        self.sites.append(site)
        self.activations.append(activation.clone())
        activation.neg_()

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.activations += [tensor.flatten(1).clone() for tensor in (query, key, value)]
        return super().attend(query, key, value)


def _build_backward(model: LanguageModel) -> Kernels:
    _check_weights_unpacked(model)
    if any(options.sinks is not None for options in model.adapter.attention_options):
        raise ValueError("layers with different attention sinks cannot share compiled code")
    adapter, create_inputs = model.adapter, partial(create_random_backward_inputs, model.adapter)
    eager = partial(backpropagate_block, adapter)
    with use_symbolic_vmap_rules():
        functions = compile_for_layers(adapter, eager, create_inputs, _get_typical_size(model))
    for layer, function in enumerate(functions):
        for size in _CHECKED_SIZES:
            inputs = create_inputs(layer, size)
            _check_close(function(*inputs), eager(layer, None, *inputs), f"block {layer}")
    return replace(model.kernels, block_gradients=functions)


def _build_triton_attention(model: LanguageModel) -> Kernels:
    from stereotax_worker.engine.mixers.triton_attention import TritonAttention  # needs Triton

    return check_attention_backend(model, TritonAttention)


def check_attention_backend(model: LanguageModel, create_backend: Callable[..., Any]) -> Kernels:
    """The model's kernels with this backend, if it agrees with `TorchAttention` in every row."""

    class ComparedAttention:
        def __init__(self, *arguments: Any) -> None:
            self._backends = create_backend(*arguments), TorchAttention(*arguments)

        def attend(self, layer: int, *inputs: Tensor) -> Tensor:
            actual, expected = (backend.attend(layer, *inputs) for backend in self._backends)
            _check_close(actual.flatten(1), expected.flatten(1), f"layer {layer}", quantile=1)
            return expected

    for length in (12, 100):  # for each of the kernel's block sizes
        _run_test_batch(model, replace(model.kernels, attention_backend=ComparedAttention), length)
    return replace(model.kernels, attention_backend=create_backend)


def _build_cuda_graphs(model: LanguageModel) -> Kernels:
    adapter = model.adapter
    if set(adapter.block_devices) != {adapter.device}:
        raise ValueError("the model is spread over several devices")
    # Any other grouped product waits for the device. During capture, transformers replaces it by
    # a copy of the experts' weights for each row, which only the check's few rows can afford.
    if adapter.expert_count and not (
        adapter.dtype == torch.bfloat16
        and torch.cuda.get_device_capability(adapter.device)[0] in (9, 10)
    ):
        raise ValueError("a mixture of experts needs bfloat16 and compute capability 9 or 10")
    return check_graph_capture(model, CudaGraphCapture(adapter.device))


def check_graph_capture(model: LanguageModel, capture_graph: GraphCapture) -> Kernels:
    """The model's kernels with `capture_graph`, if replayed steps equal steps run in Python."""
    kernels = replace(model.kernels, capture_graph=capture_graph)
    expected = _run_test_batch(model, replace(kernels, capture_graph=lambda run_step: run_step), 12)
    _check_close(_run_test_batch(model, kernels, 12), expected, "the decoded states")
    return kernels


def _run_test_batch(model: LanguageModel, kernels: Kernels, length: int) -> Tensor:
    """The final states at six sampled tokens of four sequences that share a prefix.

    One sequence is steered, and one has a knockout.
    """
    length, token_count = min(length, model.info.context - 6), 6
    texts = np.tile(np.arange(length) % model.info.vocab_size, (2, 1))
    texts[1, -2] = 0
    rows = np.zeros(2, EDIT_ROW)
    rows["edit_set_id"], rows["opcode"] = (0, 1), (ADD, MASK_ATTENTION)
    rows["hook_index"] = HOOKS_PER_LAYER, get_attention_hook_index(0)
    rows["unit_set"], rows["key_set"], rows["matched_set_id"] = (-1, 2), (-1, 1), -1
    rows["rank"], rows["strength"], rows["cap"] = 1, 0.1, np.inf
    # The knockout hides most keys from every second head, so that its effect exceeds any tolerance.
    keys, heads = range(length - 2), range(0, model.info.n_heads, 2)
    sets = RaggedArray.from_lists([range(length - 1, length + token_count), keys, heads])
    vector = to_numpy(model.adapter.create_random(1, model.info.width, dtype=torch.float32))
    edits = EditTable(
        rows, sets, vectors={RESIDUAL: VectorMatrix(vector)}, edit_set_ids=np.arange(2)
    )

    sequences, hook_index = np.arange(4), get_hook_index("resid", model.info.n_layers - 1)
    spec = Generate(max_new_tokens=token_count, temperature=1, top_p=0.9, ignore_eos=True)
    batch = InputBatch(
        tokens=TokenBatch(texts, np.array([0, 0, 0, 1])),
        known_lengths=np.full(4, length),
        read_lengths=np.full(4, length + token_count),
        cell_indices=np.array([0, 1, -1, -1]),
        edits=edits,
        last_hook_index=hook_index,
        sampling_groups=[SamplingGroup(spec, sequences, sequences)],
    )
    positions = np.tile(np.arange(length, length + token_count), 4)
    recorder = StateRecorder(sequences.repeat(token_count), positions, [hook_index])
    run_to_completion(run_batch(replace(model, kernels=kernels), batch, [recorder]))
    return recorder.get_states()


def _check_close(actual: Tensor, expected: Tensor, name: str, quantile: float = 0.9) -> None:
    """The fraction `quantile` of rows must agree: rounding may route a few to other experts."""
    if not actual.is_floating_point():
        error = float((actual != expected).float().mean())
    else:
        scale = expected.float().norm(dim=-1).clamp(min=1e-20)
        errors = (actual.float() - expected.float()).norm(dim=-1) / scale
        errors = errors.nan_to_num(torch.inf).flatten()
        error = float(errors.quantile(quantile, interpolation="lower"))
    if not error <= _TOLERANCES.get(actual.dtype, 0):
        raise MismatchError(f"{name} differs from the eager result by {error:.2g} of its norm")
