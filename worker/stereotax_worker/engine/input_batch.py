"""What the engine is asked to run, and what it generates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from stereotax_schemas.specs.measures import Generate
from stereotax_worker.engine.edit_table import EditTable
from stereotax_worker.engine.prefix_tree import TokenBatch
from stereotax_worker.tensor_ops.ragged import Array

FINISH_REASONS = ("length", "eos", "stop")
LENGTH, EOS, STOP = range(3)


class SamplingGroup(NamedTuple):
    """Sequences that sample their own tokens, with the same settings."""

    spec: Generate
    sequences: Array
    keys: Array
    """The seed of each one's random stream."""


@dataclass(frozen=True)
class InputBatch:
    """Arrays are by sequence."""

    tokens: TokenBatch
    known_lengths: Array
    read_lengths: Array
    """One past the last position that a recorder reads."""
    cell_indices: Array
    """Whose edits the sequence takes; -1 for none."""
    edits: EditTable
    last_hook_index: int
    """No block after this hook runs."""
    sampling_groups: Sequence[SamplingGroup] = ()
    followers: tuple[Array, Array] | None = None
    """Sequences that are fed another's generated tokens, and those others."""

    @classmethod
    def from_text(cls, token_ids: Array, last_hook_index: int) -> Self:
        """One unedited sequence, all of which is read."""
        lengths, tokens = np.array([len(token_ids)]), TokenBatch(token_ids[None], np.array([0]))
        return cls(tokens, lengths, lengths, np.array([-1]), EditTable(), last_hook_index)

    @cached_property
    def token_sources(self) -> Array:
        """The sequence whose generated tokens each takes."""
        sources = np.arange(len(self.known_lengths))
        if self.followers:
            sources[self.followers[0]] = self.followers[1]
        return sources

    @cached_property
    def max_new_tokens(self) -> Array:
        """How many tokens each may sample itself."""
        counts = np.zeros_like(self.known_lengths)
        for group in self.sampling_groups:
            counts[group.sequences] = group.spec.max_new_tokens
        return counts

    def get_required_lengths(self, token_counts: Array) -> Array:
        """How many positions must be computed, if the sequences sample `token_counts` tokens."""
        lengths = self.known_lengths + token_counts[self.token_sources]
        for_sampling = np.where(token_counts > 0, lengths - 1, 0)
        required: Array = np.maximum(np.minimum(self.read_lengths, lengths), for_sampling)
        return required


class GeneratedTokens(NamedTuple):
    """By sequence. Only the first `counts` of its `token_ids` are meaningful."""

    token_ids: Array
    counts: Array
    finish_reasons: Array
    """Indices into `FINISH_REASONS`."""
