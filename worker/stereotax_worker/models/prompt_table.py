"""Tokenized prompts: one as an object, and many as arrays."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import compress, count
from operator import ne
from typing import Self

import numpy as np

from stereotax_worker.models.tokenizer import Tokens
from stereotax_worker.tensor_ops.ragged import Array, RaggedArray


@dataclass(eq=False)
class TokenizedPrompt:
    id: str
    tokens: Tokens
    spans: dict[str, tuple[int, ...]] = field(default_factory=dict)
    answers: dict[str, Tokens] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f'prompt "{self.id}"'

    @property
    def layout_key(self) -> Hashable:
        """Equal for prompts on which every measure reads the same positions and targets."""
        return len(self.tokens), tuple(self.spans.items()), tuple(self.answers.items())

    def count_common_tokens(self, other: "TokenizedPrompt") -> int:
        differences = compress(count(), map(ne, self.tokens, other.tokens))
        return next(differences, min(len(self.tokens), len(other.tokens)))


@dataclass(frozen=True)
class PromptTable:
    """Some prompts of an experiment, in columns, so that a batch needs no Python call for each."""

    indices: Array
    """Each prompt's index in the experiment, ascending."""
    ids: list[str]
    tokens: RaggedArray
    """Each prompt's token ids, in order."""
    layout_indices: Array
    """Each prompt's index into `layouts`."""
    layouts: list[TokenizedPrompt]
    """One prompt for each distinct `layout_key`."""

    def take(self, rows: Array) -> Self:
        """The table of the ascending `rows`."""
        used_layouts, layout_indices = np.unique(self.layout_indices[rows], return_inverse=True)
        return type(self)(
            indices=self.indices[rows],
            ids=[self.ids[row] for row in rows.tolist()],
            tokens=self.tokens.take(rows),
            layout_indices=layout_indices,
            layouts=[self.layouts[index] for index in used_layouts.tolist()],
        )

    def __getitem__(self, index: int) -> TokenizedPrompt:
        """The prompt with this index in the experiment."""
        row = int(self.indices.searchsorted(index))
        layout, tokens = self.layouts[self.layout_indices[row]], self.tokens.get_tuple(row)
        return TokenizedPrompt(self.ids[row], tokens, layout.spans, layout.answers)
