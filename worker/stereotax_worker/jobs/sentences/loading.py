"""Loads a sentence model, and refuses one whose reference embeddings are not reproduced."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.models import CompileOption, ModelInfo
from stereotax_worker.jobs.sentences.model import SentenceModel
from stereotax_worker.jobs.sentences.pipelines import PipelineEncoder
from stereotax_worker.models.checkpoints import Checkpoint
from stereotax_worker.models.devices import (
    get_default_budget,
    get_device_profile,
    select_device,
    select_dtype,
)
from stereotax_worker.models.loaded_model import get_library_versions
from stereotax_worker.models.onednn import pack_linears, select_kernels
from stereotax_worker.models.pretrained import copy_mapped_weights, translate_load_errors
from stereotax_worker.models.tokenizer import splits_at_spaces
from stereotax_worker.tensor_ops.resumable import run_to_completion

if TYPE_CHECKING:
    from stereotax_worker.jobs.sentences.sonar import SonarDecoder, SonarEncoder

_SONAR_TYPE = "m2m_100"
_PACKABLE_TYPES = {"bert", "distilbert", "mpnet", "roberta", "xlm-roberta", _SONAR_TYPE}
"""Architectures that call their linear layers and never read the weights, which oneDNN repacks."""
_CHECK_TEXTS = ["The Cat sat.", "Is it raining in Zürich, or NOT?", "one  two"]


def is_sentence_model(checkpoints: Sequence[Checkpoint]) -> bool:
    first = checkpoints[0]
    return (
        len(checkpoints) > 1
        or first.model_type == _SONAR_TYPE
        or bool(first.find_file("modules.json"))
    )


def load_sentence_model(
    name: str,
    checkpoints: Sequence[Checkpoint],
    device: str | None,
    dtype: str | None,
    memory_budget: int | None,
    kernels: str,
    compile: CompileOption,
) -> SentenceModel:
    if "," in (device or ""):
        raise InvalidSpec(f'device: a sentence model runs on one device, not "{device}"')
    torch_device = select_device(device or "")
    encoder, decoder = _read_components(name, checkpoints, select_dtype(dtype, torch_device))
    if decoder and decoder.width != encoder.width:
        raise InvalidSpec(
            f"model: the encoder of {name} has width {encoder.width} and its decoder "
            f"{decoder.width}; name two that were trained together"
        )
    components = [component for component in (encoder, decoder) if component]
    modules = [getattr(component, "pipeline", component.network) for component in components]
    try:
        for module in modules:
            copy_mapped_weights(module.requires_grad_(False).eval().to(torch_device))
    except torch.OutOfMemoryError:
        raise InvalidSpec(
            f"device: {name} does not fit on {torch_device}; use a smaller dtype"
        ) from None
    expected = []
    if isinstance(encoder, PipelineEncoder):
        expected = list(map(encoder.compute_reference_embedding, _CHECK_TEXTS))

    linears = [m for m in encoder.network.modules() if isinstance(m, torch.nn.Linear)]
    weight_bytes = sum(weight.nbytes for module in modules for weight in module.parameters())
    kernels = _select_kernels(kernels, torch_device, encoder.network)
    config = encoder.network.config
    extra_libraries = ["sentence-transformers"] if isinstance(encoder, PipelineEncoder) else []
    revisions = [checkpoint.compute_revision(nested=True) for checkpoint in checkpoints]
    info = ModelInfo(
        name=name,
        kind="autoencoder" if decoder else "encoder",
        family=config.model_type,
        revision="+".join(revision.current for revision in revisions),
        former_revision="+".join(revision.format_1 for revision in revisions),
        dtype=str(encoder.network.dtype).removeprefix("torch."),
        device=str(torch_device),
        kernels=kernels,
        compile_fallbacks={"blocks": "sentence models are not compiled"} if compile is True else {},
        n_layers=config.num_hidden_layers,
        width=encoder.width,
        n_heads=config.num_attention_heads,
        n_kv_heads=getattr(config, "num_key_value_heads", None) or config.num_attention_heads,
        head_dim=getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads,
        n_neurons=max((linear.out_features for linear in linears), default=None),
        vocab_size=config.vocab_size,
        context=min(component.context for component in components),
        chat=False,
        splits_at_spaces=splits_at_spaces(encoder.tokenizer),
        versions=get_library_versions(*extra_libraries),
    )
    parameter_count = sum(linear.weight.numel() for linear in linears) or weight_bytes // 4
    if kernels == "onednn":
        pack_linears(encoder.network)
        if decoder:
            pack_linears(decoder.network.get_decoder())
    budget = memory_budget or get_default_budget(torch_device, weight_bytes)
    profile = get_device_profile(torch_device, encoder.network.dtype)
    model = SentenceModel(info, encoder, decoder, profile, budget, parameter_count)
    if expected:
        _check_embeddings(model, torch.stack(expected).float().cpu())
    return model


def _read_components(
    name: str, checkpoints: Sequence[Checkpoint], dtype: torch.dtype | str
) -> "tuple[PipelineEncoder | SonarEncoder, SonarDecoder | None]":
    first, *decoder_checkpoints = checkpoints
    model_types = {checkpoint.model_type for checkpoint in checkpoints}
    if decoder_checkpoints and model_types != {_SONAR_TYPE}:
        raise InvalidSpec(
            f"model: both halves of {name} must be in SONAR's M2M100 classes, but they are "
            + " and ".join(f'"{checkpoint.model_type}"' for checkpoint in checkpoints)
        )
    with translate_load_errors(name):
        if first.model_type != _SONAR_TYPE:
            return PipelineEncoder(first, dtype, name), None
        from stereotax_worker.jobs.sentences.sonar import (  # slow to import
            SonarDecoder,
            SonarEncoder,
        )

        encoder = SonarEncoder(first, dtype)
        if not decoder_checkpoints:
            return encoder, None
        return encoder, SonarDecoder(decoder_checkpoints[0], encoder.network.dtype)


def _select_kernels(name: str, device: torch.device, network: Any) -> str:
    model_type = network.config.model_type
    if model_type not in _PACKABLE_TYPES and name == "onednn":
        raise InvalidSpec(
            f'kernels: "onednn" is not offered for "{model_type}" encoders; use "auto"'
        )
    needs_torch = name == "auto" and model_type not in _PACKABLE_TYPES
    return select_kernels("torch" if needs_torch else name, device, network.dtype)


def _check_embeddings(model: SentenceModel, expected: torch.Tensor) -> None:
    """Compare one padded batch with sentence-transformers' embedding of each text alone."""
    with model.in_use():
        token_ids = run_to_completion(model.tokenize(_CHECK_TEXTS, None))
        actual = run_to_completion(model.embed(token_ids))
    error = float(np.linalg.norm(actual - expected.numpy()) / expected.norm().item())
    tolerance = 1e-3 if model.info.dtype == "float32" else 0.05
    if not error < tolerance:
        raise InvalidSpec(
            f"model: embeddings of {model.info.name} differ by {error:.1%} from those of "
            "sentence-transformers, as when it uses a chat template; choose another encoder"
        )
