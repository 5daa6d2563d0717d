"""Spreads a model's blocks over several devices.

The first device also has the embeddings and all of the engine's tensors. The model runner sends a
block on another device its inputs, and fetches its output.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from stereotax_worker.models.architectures import Architecture


def place_blocks(
    causal_lm: Any, architecture: Architecture, devices: list[torch.device]
) -> tuple[list[torch.device], int]:
    """Give each device about the same bytes. Returns each block's device, and the first's bytes."""
    decoder = causal_lm.get_decoder()
    blocks = getattr(decoder, architecture.blocks)
    total_bytes = _count_bytes(causal_lm)
    placed_bytes = first_device_bytes = total_bytes - _count_bytes(blocks)
    setattr(decoder, architecture.blocks, nn.ModuleList())
    causal_lm.to(devices[0])
    setattr(decoder, architecture.blocks, blocks)

    block_devices = []
    for block in blocks:
        block_bytes = _count_bytes(block)
        index = (placed_bytes + block_bytes // 2) * len(devices) // total_bytes
        block_devices.append(devices[index])
        block.to(devices[index])
        placed_bytes += block_bytes
        first_device_bytes += 0 if index else block_bytes
    return block_devices, first_device_bytes


@contextmanager
def forward_across_devices(
    causal_lm: Any, architecture: Architecture, block_devices: list[torch.device]
) -> Iterator[None]:
    """Lets the model's own forward pass run on the placed blocks."""

    def move_inputs(device: torch.device, module: nn.Module, *inputs: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), inputs)

    def move_output(module: nn.Module, arguments: Any, output: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(first_device), output)

    blocks, first_device = getattr(causal_lm.get_decoder(), architecture.blocks), causal_lm.device
    with ExitStack() as hooks:
        for block, device in zip(blocks, block_devices, strict=True):
            hooks.enter_context(
                block.register_forward_pre_hook(partial(move_inputs, device), with_kwargs=True)
            )
            hooks.enter_context(block.register_forward_hook(move_output))
        yield


def _count_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in chain(module.parameters(), module.buffers()))
