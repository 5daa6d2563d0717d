"""Rows of one prompt's Jacobians: one forward pass, then a batched backward pass."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stereotax_worker.engine.batching import split_into_batches
from stereotax_worker.engine.execution import run_batch
from stereotax_worker.engine.hooks import get_hook_index
from stereotax_worker.engine.input_batch import InputBatch
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.engine.model_runner import run_backward, run_upcast_forward
from stereotax_worker.engine.overflow import OverflowDetector
from stereotax_worker.engine.recorders import StateRecorder
from stereotax_worker.tensor_ops.ragged import Array, split_evenly
from stereotax_worker.tensor_ops.resumable import Resumable


def compute_jacobian_rows(
    model: LanguageModel,
    token_ids: Array,
    skip_first: int,
    layers: Sequence[int],
    rows: range,
    dtype: torch.dtype,
) -> Resumable[Tensor]:
    """The mean over valid positions, float32 [layers, rows, width]. Raises `StateOverflowError`.

    `dtype` is that of the states and gradients: the model's own, or float32.
    """
    adapter, token_ids = model.adapter, token_ids[:-1]  # no valid position depends on the last
    overflow = OverflowDetector(adapter.device)
    if dtype == adapter.dtype:
        block_inputs = yield from _compute_block_inputs(model, token_ids, layers[0])
    else:
        block_inputs = (yield from run_upcast_forward(model, token_ids))[layers[0] + 1 :]
        overflow.add(block_inputs)
    position_count = len(token_ids) - skip_first
    dimensions = torch.arange(adapter.width, device=adapter.device)
    one_hot = (dimensions[rows.start : rows.stop, None] == dimensions).to(dtype)
    gradients = [
        one_hot[batch, None].repeat(1, position_count, 1)
        for batch in _split_rows(model, len(rows), len(token_ids), position_count, dtype)
    ]
    means = []

    def add_means(layer: int, input_gradients: Sequence[Tensor]) -> None:
        if layer - 1 in layers:
            means.append(
                torch.cat([gradient.mean(1, dtype=torch.float32) for gradient in input_gradients])
            )

    yield from run_backward(model, block_inputs, gradients, add_means)
    jacobians = torch.stack(means[::-1])
    overflow.add(jacobians)
    yield from overflow.check()
    return jacobians


def _compute_block_inputs(
    model: LanguageModel, token_ids: Array, first_layer: int
) -> Resumable[Tensor]:
    """The inputs of the blocks after `first_layer`, [blocks, length, width]."""
    hook_indices = [get_hook_index("resid", i) for i in range(first_layer, model.info.n_layers)]
    positions = np.arange(len(token_ids))
    recorder = StateRecorder(np.zeros_like(positions), positions, hook_indices[:-1])
    yield from run_batch(model, InputBatch.from_text(token_ids, hook_indices[-1]), [recorder])
    return recorder.get_states().transpose(0, 1).contiguous()


def _split_rows(
    model: LanguageModel, row_count: int, length: int, position_count: int, dtype: torch.dtype
) -> list[slice]:
    """The batches in which `row_count` gradients pass through a block."""
    info = model.info
    widest = max(info.n_neurons or 0, 3 * info.width, info.n_heads * max(length, info.head_dim))
    row_bytes = 8 * position_count * widest * dtype.itemsize
    costs = np.tile([position_count, row_bytes, 1], (row_count, 1))
    first_batch, _ = next(split_into_batches(model, costs, costs))
    return list(split_evenly(row_count, first_batch.stop))
