"""Reads a checkpoint through transformers, and refuses what that would load incorrectly."""

import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from torch import nn
from transformers import AutoTokenizer

from stereotax_schemas.errors import InvalidSpec
from stereotax_worker.models.checkpoints import Checkpoint, check_repository_access

_LOAD_ERRORS = (
    OSError,
    ValueError,
    KeyError,
    ImportError,
    RuntimeError,
    EOFError,
    pickle.UnpicklingError,
    SafetensorError,
    StrictDataclassError,
)
_OBSOLETE_BUFFER = re.compile(r"\.((attn|attention)\.(masked_)?bias|inv_freq)$")
"""Causal masks and rotary frequencies, which older versions of transformers saved."""


@contextmanager
def translate_load_errors(name: str) -> Iterator[None]:
    """Raise `InvalidSpec` for a library's error in reading the model `name`."""
    try:
        yield
    except (InvalidSpec, torch.OutOfMemoryError):
        raise
    except _LOAD_ERRORS as error:
        check_repository_access(error, name)
        raise InvalidSpec(f'model: cannot load "{name}": {error}') from None


def read_tokenizer(checkpoint: Checkpoint) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(checkpoint.source, **checkpoint.load_options)
    check_tokenizer(tokenizer, checkpoint.source)
    return tokenizer


def check_tokenizer(tokenizer: Any, name: str) -> None:
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # the default for missing files
        raise InvalidSpec(f"model: {name} has no tokenizer; save one beside the weights")


def read_network(
    model_class: Any, checkpoint: Checkpoint, unused_prefixes: tuple[str, ...] = (), **options: Any
) -> Any:
    """`model_class.from_pretrained`, if the weights are exactly those that the config describes.

    Weights whose names start with one of `unused_prefixes` may be missing.
    """
    network, report = model_class.from_pretrained(
        checkpoint.source,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # they are then reported, and refused below by name
        **checkpoint.load_options,
        **options,
    )
    mismatch = f"model: the config.json of {checkpoint.source} does not match its weights"
    fix = "use the config.json that was saved with them"
    if report["mismatched_keys"]:
        key, stored_shape, expected_shape = min(report["mismatched_keys"])
        raise InvalidSpec(
            f"{mismatch}: {key} has shape {list(stored_shape)}, but the config gives "
            f"{list(expected_shape)}; {fix}"
        )
    if missing := [key for key in report["missing_keys"] if not key.startswith(unused_prefixes)]:
        raise InvalidSpec(  # transformers fills them with random numbers
            f"model: {checkpoint.source} lacks weights such as {min(missing)}; choose a complete "
            f"checkpoint of {type(network).__name__}"
        )
    if ignored := _select_block_keys(network, report["unexpected_keys"]):
        raise InvalidSpec(f"{mismatch}: {min(ignored)} would be ignored; {fix}")
    return network


def copy_mapped_weights(network: nn.Module) -> None:
    """Copy the weights on the CPU, which would otherwise change with their memory-mapped file."""
    for tensor in chain(network.parameters(), network.buffers()):
        if tensor.is_cpu:
            tensor.data = tensor.data.clone()


def _select_block_keys(network: Any, keys: list[str]) -> list[str]:
    """Return the `keys` that name a block's weight, and not, for example, another task's head."""
    base_prefix = f"{network.base_model_prefix}."
    block_prefixes = tuple(
        f"{name}.".removeprefix(base_prefix)
        for name, module in network.named_modules()
        if isinstance(module, nn.ModuleList)
    )
    return [
        key
        for key in keys
        if key.removeprefix(base_prefix).startswith(block_prefixes)
        and not _OBSOLETE_BUFFER.search(key)
    ]
