"""Loads a model of any kind by name, and refuses one that the engine does not reproduce."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.utils.logging import set_tqdm_hook

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.models import CompileOption, ModelInfo
from stereotax_worker.engine.acceleration import accelerate_model
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.engine.reference_pass import run_reference_pass
from stereotax_worker.engine.self_check import check_engine, is_dtype_accurate
from stereotax_worker.jobs.sentences.loading import is_sentence_model, load_sentence_model
from stereotax_worker.models.adapter import ModelAdapter
from stereotax_worker.models.architectures import ARCHITECTURES, UnsupportedArchitectureError
from stereotax_worker.models.checkpoints import Checkpoint, find_checkpoints
from stereotax_worker.models.devices import (
    get_default_budget,
    get_device_profile,
    is_out_of_memory,
    select_device,
    select_dtype,
)
from stereotax_worker.models.heap import keep_freed_memory
from stereotax_worker.models.inspection import check_configuration, inspect_architecture
from stereotax_worker.models.instrumentation import fold_residual_multiplier
from stereotax_worker.models.loaded_model import LoadedModel, get_library_versions
from stereotax_worker.models.onednn import select_kernels
from stereotax_worker.models.placement import forward_across_devices, place_blocks
from stereotax_worker.models.pretrained import (
    copy_mapped_weights,
    read_network,
    read_tokenizer,
    translate_load_errors,
)
from stereotax_worker.models.site_check import find_missing_sites
from stereotax_worker.models.tokenizer import Tokenizer, splits_at_spaces

_MAX_UPCAST_PARAMETER_COUNT = 10**9
"""A larger model is loaded in float32 only on request, since it may not fit on its device."""


def load_model(
    name: str,
    *,
    device: str | None = None,
    dtype: str | None = None,
    memory_budget: int | None = None,
    kernels: str = "auto",
    compile: CompileOption = "auto",
) -> LoadedModel:
    if memory_budget is not None and memory_budget < 1:
        raise InvalidSpec(f"memory_budget: {memory_budget} is not a positive number of bytes")
    checkpoints = find_checkpoints(name)
    load = load_sentence_model if is_sentence_model(checkpoints) else _load_language_model
    # With `disable=None`, tqdm draws only on a terminal, and writes no carriage returns to a log.
    hook = set_tqdm_hook(lambda create, args, options: create(*args, **{"disable": None} | options))
    try:
        model: LoadedModel = load(name, checkpoints, device, dtype, memory_budget, kernels, compile)
    finally:
        set_tqdm_hook(hook)
    model.checkpoints = checkpoints
    if model.is_outdated():  # its revision may be that of other files than those that were read
        raise InvalidSpec(
            f"model: the files of {name} changed while it was loading; load it again once they "
            "are completely written"
        )
    keep_freed_memory()
    return model


def _load_language_model(name: str, checkpoints: list[Checkpoint], *options: Any) -> LanguageModel:
    (checkpoint,) = checkpoints
    with _translate_architecture_errors(name, checkpoint.model_type):
        if checkpoint.model_type not in ARCHITECTURES:
            check_configuration(checkpoint)
        return _load_and_check(name, checkpoint, *options)


@contextmanager
def _translate_architecture_errors(name: str, model_type: str | None) -> Iterator[None]:
    """The code of an inspected model may fail in any way when the engine calls it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UnsupportedArchitectureError):
            reason = str(error)
        elif (
            isinstance(error, InvalidSpec) or is_out_of_memory(error) or model_type in ARCHITECTURES
        ):
            raise
        else:
            first_line = str(error).strip().partition("\n")[0]
            reason = f"its code fails in the engine ({type(error).__name__}: {first_line:.200})"
        raise InvalidSpec(
            f'model: {name} has the architecture "{model_type}", which is not supported, since '
            f"{reason}; choose a type that docs/model-types.md lists"
        ) from error


@torch.inference_mode(False)  # weights created in that mode could not be used to fit a lens
def _load_and_check(
    name: str,
    checkpoint: Checkpoint,
    device: str | None,
    dtype: str | None,
    memory_budget: int | None,
    kernels: str,
    compile: CompileOption,
) -> LanguageModel:
    devices = [select_device(part.strip()) for part in (device or "").split(",")]
    try:
        causal_lm, hf_tokenizer = _read_checkpoint(
            checkpoint, devices, select_dtype(dtype, devices[0]), name
        )
        architecture = ARCHITECTURES.get(checkpoint.model_type or "")
        architecture = architecture or inspect_architecture(causal_lm)
        block_devices, weight_bytes = place_blocks(causal_lm, architecture, devices)
    except torch.OutOfMemoryError:
        raise InvalidSpec(
            f"device: {name} does not fit on {', '.join(map(str, devices))}; spread it over more "
            'cards, as in "cuda:0,cuda:1", or use a smaller dtype'
        ) from None
    copy_mapped_weights(causal_lm)
    should_compile = devices[0].type == "cuda" if compile == "auto" else compile
    if kernels == "auto" and (should_compile or architecture.is_inspected):
        kernels = "torch"  # packed weights cannot be compiled, and unknown code may read weights
    for block in getattr(causal_lm.get_decoder(), architecture.blocks):
        fold_residual_multiplier(block, architecture)

    context = _get_context_length(causal_lm.config.get_text_config())
    with forward_across_devices(causal_lm, architecture, block_devices):
        reference = run_reference_pass(causal_lm, architecture, hf_tokenizer, context)
    if (
        causal_lm.dtype != torch.float32
        and causal_lm.num_parameters() <= _MAX_UPCAST_PARAMETER_COUNT
        and not is_dtype_accurate(reference)
    ):
        load_float32 = partial(_load_and_check, name, checkpoint, device, "float32")
        if dtype is None:
            del causal_lm
            return load_float32(memory_budget, kernels, compile)
        load_float32(memory_budget, "torch", False)  # for its check: rounding would hide a fault
    kernels = select_kernels(kernels, devices[0], causal_lm.dtype)
    adapter = ModelAdapter(causal_lm, architecture, kernels, block_devices)
    info = _describe_model(name, checkpoint, adapter, kernels, devices, hf_tokenizer)
    model = LanguageModel(
        info,
        adapter,
        Tokenizer(hf_tokenizer, causal_lm.generation_config.eos_token_id, info.vocab_size),
        get_device_profile(devices[0], adapter.dtype),
        memory_budget or get_default_budget(devices[0], weight_bytes),
    )
    check_engine(model, reference)
    if should_compile:
        accelerate_model(model, partial(check_engine, reference=reference))
    return model


def _read_checkpoint(
    checkpoint: Checkpoint, devices: list[torch.device], dtype: torch.dtype | str, name: str
) -> tuple[Any, Any]:
    """The model and its tokenizer. Weights for a single GPU are read straight onto it."""
    is_one_gpu = len(devices) == 1 and devices[0].type != "cpu"
    with translate_load_errors(name):
        tokenizer = read_tokenizer(checkpoint)
        causal_lm = read_network(
            AutoModelForCausalLM,
            checkpoint,
            dtype=dtype,
            device_map=devices[0] if is_one_gpu else None,
            use_kernels=False,  # on a GPU, transformers would download code to replace layers
        )
    return causal_lm.requires_grad_(False).eval(), tokenizer


def _get_context_length(config: Any) -> int:
    limit: int = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope)  # where they differ by layer type
    if rope.get("rope_type") == "longrope":  # past this, every state depends on the batch's length
        return int(rope["original_max_position_embeddings"])
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(limit, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return limit


def _describe_model(
    name: str,
    checkpoint: Checkpoint,
    adapter: ModelAdapter,
    kernels: str,
    devices: list[torch.device],
    hf_tokenizer: Any,
) -> ModelInfo:
    revision, missing_sites = checkpoint.compute_revision(), find_missing_sites(adapter)
    return ModelInfo(
        name=name,
        family=adapter.architecture.name,
        revision=revision.current,
        former_revision=revision.format_1,
        dtype=str(adapter.dtype).removeprefix("torch."),
        device=",".join(map(str, devices)),
        kernels=kernels,
        n_layers=adapter.layer_count,
        width=adapter.width,
        n_heads=adapter.head_count,
        n_kv_heads=adapter.kv_head_count,
        head_dim=adapter.value_dim,
        n_neurons=None if "neurons" in missing_sites else adapter.neuron_count,
        missing_sites=missing_sites,
        vocab_size=adapter.vocab_size,
        context=_get_context_length(adapter.config),
        chat=bool(hf_tokenizer.chat_template),
        splits_at_spaces=splits_at_spaces(hf_tokenizer),
        centred=adapter.is_centred,
        versions=get_library_versions("nnsight"),
    )
