"""The sequences that measures ask for in one batch, which may hold the cells of several jobs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stereotax_schemas.specs.measures import Generate
from stereotax_worker.engine.edit_table import EditTable
from stereotax_worker.engine.input_batch import InputBatch, SamplingGroup
from stereotax_worker.engine.prefix_tree import TokenBatch
from stereotax_worker.engine.recorders import Recorder
from stereotax_worker.measures.payload import ChunkPayload
from stereotax_worker.models.tokenizer import Tokens
from stereotax_worker.tensor_ops.intern_table import InternTable
from stereotax_worker.tensor_ops.ragged import Array, RaggedArray, expand_ranges
from stereotax_worker.tensor_ops.rng import derive_key


class Branch(NamedTuple):
    """What follows the prompt in one sequence of a cell."""

    forced: Tokens = ()
    generate: str = ""
    """The name of the measure that generates."""
    sample: int = 0
    clean: bool = False
    """Whether it has the cell's tokens but none of its edits."""


class SequenceBatch:
    """A sequence is a cell and a branch. Cells and prompts are numbered across the payloads."""

    def __init__(self, payloads: Sequence[ChunkPayload]) -> None:
        self.edits = EditTable.concatenate([payload.edits for payload in payloads])
        self.recorders: list[Recorder] = []
        self._payloads = payloads
        cell_offsets = np.cumsum([0, *(len(payload.cells) for payload in payloads)]).tolist()
        self._cell_offsets, self._cell_count = (
            dict(zip(payloads, cell_offsets, strict=False)),
            cell_offsets[-1],
        )
        self._branches = InternTable[tuple[ChunkPayload, Branch]]()
        self._keys = np.zeros(0, np.int64)
        """By sequence: `branch_index * cell_count + cell`."""
        self._reads: list[tuple[Array, Array]] = []

    def __len__(self) -> int:
        return len(self._keys)

    def add_sequences(
        self, payload: ChunkPayload, cells: Array, branches: Sequence[Branch], branch_indices: Array
    ) -> Array:
        """The index of each cell's sequence with its entry of `branches`. New ones are added."""
        interned = np.array(
            [self._branches.intern((payload, branch)) for branch in branches], np.int64
        )
        keys = interned[branch_indices] * self._cell_count + self._cell_offsets[payload] + cells
        distinct_keys, key_indices = np.unique(keys, return_inverse=True)
        new_keys = np.setdiff1d(distinct_keys, self._keys, assume_unique=True)
        self._keys = np.append(self._keys, new_keys)
        return self._find_sequences(distinct_keys)[key_indices]

    def require_positions(self, sequences: Array, positions: Array) -> None:
        self._reads.append((sequences, positions))

    def build_input(self) -> InputBatch:
        branch_indices, cells = np.divmod(self._keys, self._cell_count)
        prompt_offsets = np.cumsum([0, *(len(payload.prompts.ids) for payload in self._payloads)])
        cell_prompts = np.concatenate(
            [
                p.prompt_rows + offset
                for p, offset in zip(self._payloads, prompt_offsets, strict=False)
            ]
        )
        text_keys, text_indices = np.unique(
            branch_indices * prompt_offsets[-1] + cell_prompts[cells], return_inverse=True
        )
        text_branches, text_prompts = np.divmod(text_keys, prompt_offsets[-1])
        texts, text_lengths = self._join_texts(text_prompts, text_branches)

        read_lengths = np.zeros(len(self), np.int64)
        for sequences, positions in self._reads:
            np.maximum.at(read_lengths, sequences, positions + 1)
        is_clean = np.array([branch.clean for _, branch in self._branches])[branch_indices]
        return InputBatch(
            tokens=TokenBatch(texts, text_indices),
            known_lengths=text_lengths[text_indices],
            read_lengths=read_lengths,
            cell_indices=np.where(is_clean, -1, cells),
            edits=self.edits,
            last_hook_index=max(payload.last_hook_index for payload in self._payloads),
            sampling_groups=self._create_sampling_groups(text_branches, text_prompts, text_indices),
            followers=self._find_followers(branch_indices, cells),
        )

    def _find_sequences(self, keys: Array) -> Array:
        order = self._keys.argsort(kind="stable")
        return order[self._keys[order].searchsorted(keys)]

    def _join_texts(self, prompts: Array, branch_indices: Array) -> tuple[Array, Array]:
        """Each prompt's tokens followed by its branch's, padded with zeros; and their lengths."""
        prompt_tokens = RaggedArray.concatenate(
            [payload.prompts.tokens for payload in self._payloads]
        )
        forced = RaggedArray.from_lists([branch.forced for _, branch in self._branches]).take(
            branch_indices
        )
        prompt_lengths = prompt_tokens.lengths[prompts]
        lengths = prompt_lengths + forced.lengths
        texts = prompt_tokens.to_padded(prompts, int(lengths.max()))
        texts[expand_ranges(prompt_lengths, forced.lengths)] = forced.items
        return texts, lengths

    def _create_sampling_groups(
        self, text_branches: Array, text_prompts: Array, text_indices: Array
    ) -> list[SamplingGroup]:
        """One group for each distinct `generate` spec."""
        specs = {
            (payload, name): spec.model_dump_json()
            for payload in self._payloads
            for name, spec in payload.generate_specs.items()
        }
        groups: defaultdict[str, list[int]] = defaultdict(list)
        for index, (payload, branch) in enumerate(self._branches):
            if branch.generate and not branch.clean:
                groups[specs[payload, branch.generate]].append(index)
        prompt_ids = [name for payload in self._payloads for name in payload.prompts.ids]
        sampling_groups = []
        for branch_indices in groups.values():
            payload, branch = self._branches[branch_indices[0]]
            spec: Generate = payload.generate_specs[branch.generate]
            is_member, keys = (
                np.isin(text_branches, branch_indices),
                np.zeros(len(text_branches), np.int64),
            )
            for text in np.flatnonzero(is_member).tolist() if spec.temperature else ():
                payload, branch = self._branches[text_branches[text]]
                keys[text] = derive_key(
                    "sample", payload.seed, prompt_ids[text_prompts[text]], branch.sample
                )
            sequences = np.flatnonzero(is_member[text_indices])
            sampling_groups.append(SamplingGroup(spec, sequences, keys[text_indices[sequences]]))
        return sampling_groups

    def _find_followers(self, branch_indices: Array, cells: Array) -> tuple[Array, Array]:
        """The clean sequences that are fed generated tokens, and those that sample them."""
        leaders = np.array(
            [
                self._branches.intern((payload, branch._replace(clean=False)))
                if branch.generate and branch.clean
                else -1
                for payload, branch in self._branches
            ]
        )[branch_indices]
        followers = np.flatnonzero(leaders >= 0)
        return followers, self._find_sequences(
            leaders[followers] * self._cell_count + cells[followers]
        )
