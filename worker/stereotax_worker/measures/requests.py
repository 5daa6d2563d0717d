"""One job's cells in a batch, and the positions that its measures read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from stereotax_worker.engine.recorders import StateRecorder
from stereotax_worker.measures.payload import ChunkPayload
from stereotax_worker.measures.sequence_batch import Branch, SequenceBatch
from stereotax_worker.models.prompt_table import TokenizedPrompt
from stereotax_worker.models.tokenizer import Tokens
from stereotax_worker.tensor_ops.ragged import Array, RaggedArray, expand_ranges


class ReadRequest(NamedTuple):
    """What a measure reads of one sequence."""

    branch: Branch
    positions: Sequence[int]
    """Ascending."""
    targets: Tokens = ()
    """A token to score at each position."""
    metadata: Any = None
    """For the measure's own use."""


@dataclass(frozen=True)
class RequestTable:
    """One entry for each cell, read request and position, in that order of nesting."""

    reads: list[ReadRequest]
    read_indices: Array
    cells: Array
    sequences: Array
    positions: Array
    ordinals: Array
    """The position's index within its read request."""
    targets: Array

    @cached_property
    def group_starts(self) -> Array:
        """The first entry of each group, which is one read request of one cell."""
        return np.flatnonzero(self.ordinals == 0)

    @cached_property
    def group_indices(self) -> Array:
        indices: Array = np.cumsum(self.ordinals == 0) - 1
        return indices


class CellBatch:
    def __init__(
        self, sequences: SequenceBatch, payload: ChunkPayload, cells: range, samples: range
    ) -> None:
        """Only these `cells` of the payload run, and only these `samples` of each."""
        self.sequences, self.payload = sequences, payload
        self._cells, self._samples = np.arange(cells.start, cells.stop), samples

    def request(self, get_reads: Callable[[TokenizedPrompt], list[ReadRequest]]) -> RequestTable:
        """Have these positions computed. `get_reads` is called once for each prompt layout."""
        prompts = self.payload.prompts
        cell_layouts = prompts.layout_indices[self.payload.prompt_rows[self._cells]]
        used_layouts, layout_indices = np.unique(cell_layouts, return_inverse=True)
        reads_by_layout = [
            [
                read
                for read in get_reads(prompts.layouts[index])
                if read.branch.sample in self._samples
            ]
            for index in used_layouts.tolist()
        ]
        reads = list(chain.from_iterable(reads_by_layout))
        positions = RaggedArray.from_lists([read.positions for read in reads])
        targets = RaggedArray.from_lists(
            [read.targets or (0,) * len(read.positions) for read in reads]
        )

        read_counts = np.array([len(layout_reads) for layout_reads in reads_by_layout])
        read_offsets = read_counts.cumsum() - read_counts
        group_cells, group_reads = expand_ranges(
            read_offsets[layout_indices], read_counts[layout_indices]
        )
        group_cells, branches = self._cells[group_cells], [read.branch for read in reads]
        group_sequences = self.sequences.add_sequences(
            self.payload, group_cells, branches, group_reads
        )

        group_offsets = positions.offsets[group_reads]
        groups, items = expand_ranges(group_offsets, positions.lengths[group_reads])
        table = RequestTable(
            reads=reads,
            read_indices=group_reads[groups],
            cells=group_cells[groups],
            sequences=group_sequences[groups],
            positions=positions.items[items],
            ordinals=items - group_offsets[groups],
            targets=targets.items[items],
        )
        self.sequences.require_positions(table.sequences, table.positions)
        return table

    def record_states(self, requests: RequestTable, hook_indices: Sequence[int]) -> StateRecorder:
        recorder = StateRecorder(requests.sequences, requests.positions, hook_indices)
        self.sequences.recorders.append(recorder)
        return recorder

    def get_prompt_tokens(self, cells: Array, positions: Array) -> Array:
        tokens = self.payload.prompts.tokens
        token_ids: Array = tokens.items[tokens.offsets[self.payload.prompt_rows[cells]] + positions]
        return token_ids

    def group_by_prompt(self, cells: Array) -> tuple[list[int], Array]:
        """The distinct prompt indices of `cells`, and each cell's index among those."""
        prompts, inverse = np.unique(self.payload.cells["prompt"][cells], return_inverse=True)
        return prompts.tolist(), inverse
