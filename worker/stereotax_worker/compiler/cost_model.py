"""Estimates the rows, bytes and FLOPs of a prompt's cells, from what the measures read of them."""

from collections.abc import Hashable, Sequence
from typing import Any

from stereotax_worker.engine.batching import (
    Cost,
    estimate_kv_bytes,
    estimate_planner_bytes,
    estimate_row_bytes,
)
from stereotax_worker.engine.hooks import HOOKS_PER_LAYER, get_next_attention_hook_index
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.measures.base import MeasureExecutor
from stereotax_worker.measures.edit_size import EditSizeExecutor
from stereotax_worker.measures.probe import ProbeExecutor
from stereotax_worker.measures.sequence_batch import Branch
from stereotax_worker.models.prompt_table import TokenizedPrompt

_BYTES_PER_SEQUENCE = 512
_HOST_SECONDS_PER_ITEM = 3e-6
"""To plan a sequence or write a result row. It bounds a chunk's size, however fast the model is."""


class CostModel:
    """Holds for every prompt with the `layout_key` of `prompt` and the same `vector_counts`."""

    def __init__(
        self,
        model: LanguageModel,
        prompt: TokenizedPrompt,
        executors: Sequence[MeasureExecutor[Any]],
        vector_counts: Sequence[int],
        last_hook_index: int,
    ) -> None:
        """`vector_counts` has each measure's number of vectors, which a var may set by prompt."""
        self.read_requests = [executor.get_reads(prompt) for executor in executors]
        """By measure."""
        self.edit_size_sequence_count = 0
        """The sequences of a cell that report the norm of each edit."""
        self._read_locations: list[tuple[int, Sequence[int]]] = []
        """The last hook index and the positions of each read request."""
        measure_costs = []
        sequence_lengths: dict[Branch, int] = {}
        for executor, reads, vector_count in zip(
            executors, self.read_requests, vector_counts, strict=True
        ):
            measure_costs.append(executor.estimate_cost(reads))
            if isinstance(executor, ProbeExecutor):
                measure_costs.append(executor.estimate_table_cost(reads, vector_count))
            if isinstance(executor, EditSizeExecutor):
                self.edit_size_sequence_count += len(reads)
            for read in reads:
                length = max(sequence_lengths.get(read.branch, 0), read.positions[-1] + 1)
                sequence_lengths[read.branch] = length
                self._read_locations += [
                    (hook, read.positions) for hook in executor.hook_indices[-1:]
                ]

        prompt_length, max_length = len(prompt.tokens), max(sequence_lengths.values(), default=0)
        continuation_lengths = {
            branch: max(length - prompt_length, 0) for branch, length in sequence_lengths.items()
        }
        decode_steps = [n for branch, n in continuation_lengths.items() if branch.generate]
        self.result_row_count = sum(cost.result_rows for cost in measure_costs)
        """For each cell, at most."""
        self.sequence_count = len(sequence_lengths)
        """For each cell."""
        self.computed_length = min(max_length, prompt_length)
        """The number of the prompt's tokens that are computed."""
        self.continuation_length = max(max_length - prompt_length, 0)
        """The most tokens that a sequence computes after the prompt."""
        self._continuation_rows = sum(continuation_lengths.values())

        row_bytes, kv_bytes = estimate_row_bytes(model, max_length), estimate_kv_bytes(model)
        self.planner_bytes = self.sequence_count * estimate_planner_bytes(max_length)
        """For all cells of the prompt in one batch."""
        self._row_bytes = row_bytes + (2 * kv_bytes if decode_steps else 0)
        self._cell_bytes = sum(cost.bytes for cost in measure_costs)
        self._cell_bytes += self.sequence_count * _BYTES_PER_SEQUENCE
        for branch, length in continuation_lengths.items():
            if branch.generate:
                # One row at a time, its own KV cache, and its share of a copy of the prompt's.
                cached_tokens = length + 1 + min(length + 1, prompt_length)
                self._cell_bytes += row_bytes + cached_tokens * kv_bytes
            else:
                self._cell_bytes += length * row_bytes

        width = model.info.width
        self._block_count = -(-last_hook_index // HOOKS_PER_LAYER)
        self._block_flops = 2 * model.adapter.block_parameter_count + 2 * max_length * width
        unembed_flops = 2 * width * model.info.vocab_size
        host_seconds = (self.result_row_count + self.sequence_count) * _HOST_SECONDS_PER_ITEM
        self._cell_flops = sum(cost.unembedded_states for cost in measure_costs) * unembed_flops + (
            host_seconds * model.profile.flops
        )
        forward_count = 1 + max(decode_steps, default=0)
        token_flops = self._block_count * self._block_flops + unembed_flops
        self.overhead_flops = forward_count * model.profile.overhead_rows * token_flops
        """The fixed cost of a batch's forward passes, however few cells share them."""

    @property
    def key(self) -> Hashable:
        """Equal for prompts whose cells have the same costs, and are read at the same locations."""
        return (
            *(self.computed_length, self._continuation_rows),
            *(self.sequence_count, self.edit_size_sequence_count),
            *(self.planner_bytes, self._row_bytes, self._cell_bytes),
            *(self._block_flops, self._cell_flops),
            *self._read_locations,
        )

    def estimate_row_cost(self, hook_index: int) -> Cost:
        """The cost of one prompt position, from `hook_index` up."""
        block_count = max(self._block_count - hook_index // HOOKS_PER_LAYER, 0)
        return Cost(1, self._row_bytes, block_count * self._block_flops)

    def estimate_cell_cost(self, hook_index: int, position: int, edit_bytes: int) -> Cost:
        """The cost of a cell that shares all states below `hook_index` and before `position`."""
        row_count, row = max(self.computed_length - position, 0), self.estimate_row_cost(hook_index)
        continuation_flops = self._continuation_rows * self._block_count * self._block_flops
        return Cost(
            rows=row_count + self.sequence_count - 1,
            bytes=row_count * row.bytes + self._cell_bytes + edit_bytes,
            flops=row_count * row.flops + continuation_flops + self._cell_flops,
        )

    def reaches_measure(self, hook_index: int, positions: Sequence[int]) -> bool:
        """Whether an edit at `hook_index` and `positions` can change a state that is read."""
        attention_hook_index = get_next_attention_hook_index(hook_index)
        return any(
            (read_hook_index >= attention_hook_index and positions[0] < read_positions[-1])
            or (read_hook_index >= hook_index and not set(positions).isdisjoint(read_positions))
            for read_hook_index, read_positions in self._read_locations
        )
