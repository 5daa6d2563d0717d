"""The batcher: estimates memory, splits work into batches, and retries those that do not fit."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.engine.overflow import StateOverflowError
from stereotax_worker.models.devices import is_out_of_memory
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.resumable import Resumable

Result = TypeVar("Result")

_MIN_WORK_RATIO = 8
"""A batch does at least this many times the work that the next one would have to repeat.
The last does at least half as much, or it joins the one before."""
_LONG_PROMPT_ALLOWANCE = 1.25
"""Where a shared prefix alone fills the budget, its batch may take a quarter as much again."""


class Cost(NamedTuple):
    rows: float
    bytes: float
    flops: float

    def plus(self, other: "Cost") -> "Cost":
        return Cost(self.rows + other.rows, self.bytes + other.bytes, self.flops + other.flops)


def estimate_row_bytes(model: LanguageModel, length: int) -> int:
    """Peak bytes inside a block for one packed token of a sequence of `length` tokens."""
    info = model.info
    activations = 4 * (model.adapter.block_parameter_count // info.width + 8 * info.width)
    plan_and_tiles = 64 * info.n_layers + length // 2
    return activations + plan_and_tiles


def estimate_kv_bytes(model: LanguageModel) -> int:
    """Bytes of one token's cached keys and values, and of its entries in decode masks."""
    adapter = model.adapter
    key_bytes = adapter.kv_head_count * adapter.head_dim * adapter.dtype.itemsize
    return 2 * adapter.layer_count * key_bytes + 128


def estimate_planner_bytes(length: int) -> int:
    """Bytes of the planner's arrays for one text of `length` tokens, shared or not."""
    return 64 * length


def get_available_bytes(model: LanguageModel) -> int:
    """The memory budget, less attention masks and scratch tensors such as logits."""
    return model.memory_budget - 8 * model.scratch_bytes


def split_into_batches(
    model: LanguageModel,
    marginal: Array,
    standalone: Array,
    *,
    max_flops: float = np.inf,
    max_bytes: float = np.inf,
    overhead_flops: Array | None = None,
    is_attached: Array | None = None,
    first_scale: float = 1.0,
) -> Iterator[tuple[slice, Cost]]:
    """Split consecutive items into batches within the memory budget and `max_bytes`, with costs.

    `marginal` and `standalone` are [items, 3] `Cost` rows: an item's cost after the previous item,
    and as the first of a batch. A batch ends at `model.max_batch_rows` or `max_flops`, unless the
    next batch would then spend much of its time on repeated work and on its `overhead_flops`.
    An item that `is_attached` stays with the previous one. `first_scale` scales the first
    batch's size, and the scale doubles with each batch until it is 1.
    """
    item_count, budget = len(marginal), min(get_available_bytes(model), max_bytes)
    remaining_flops = marginal[::-1, 2].cumsum(dtype=np.float64)[::-1]
    start, lookahead, scale = 0, 16, first_scale
    while start < item_count:
        window = slice(start, start + lookahead)
        costs = np.vstack([standalone[window][:1], marginal[window][1:]])
        totals = costs.cumsum(axis=0, dtype=np.float64)  # [lookahead, 3]
        rows, byte_counts, flops = totals.T
        _, repeated_bytes, repeated_flops = (standalone[window] - marginal[window]).T
        if overhead_flops is not None:
            repeated_flops = repeated_flops + overhead_flops[window]

        is_full = (flops > max_flops) | (rows > scale * model.max_batch_rows)
        min_flops = scale * _MIN_WORK_RATIO * repeated_flops
        is_efficient = (flops > min_flops) & (remaining_flops[window] > min_flops / 2)
        byte_limits = np.maximum(budget, _LONG_PROMPT_ALLOWANCE * repeated_bytes)
        starts_batch = (is_full & is_efficient) | (byte_counts > byte_limits)
        if is_attached is not None:
            starts_batch &= ~is_attached[window]
        size = 1 + int(np.append(starts_batch[1:], True).argmax())
        if size == lookahead and window.stop < item_count:
            lookahead *= 4
            continue
        yield slice(start, start + size), Cost(*totals[size - 1].tolist())
        start, lookahead, scale = start + size, 2 * size + 16, min(2 * scale, 1.0)


def retry_with_split_batch(
    compute: Callable[[int, int], Resumable[Result]],
    start: int,
    stop: int,
    make_error: Callable[[int, str], Exception],
) -> Resumable[list[Result]]:
    """Run `compute(start, stop)`; in halves if it runs out of memory or a state overflows.

    If a single item fails, raises `make_error(index, reason)`.
    """
    try:
        return [(yield from compute(start, stop))]
    except StateOverflowError:
        reason = "overflows to infinity; weaken its edits, or use a wider dtype"
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        reason = "does not fit in the device's memory; shorten it, or measure less of it"
    # Only outside the handler has the traceback released the batch's tensors.
    torch.cuda.empty_cache()
    if stop - start == 1:
        raise make_error(start, reason)
    middle = (start + stop) // 2
    first_half = yield from retry_with_split_batch(compute, start, middle, make_error)
    return first_half + (yield from retry_with_split_batch(compute, middle, stop, make_error))
