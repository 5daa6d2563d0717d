"""Finds the texts whose spans cover the same positions, without the tokenizer's slow offsets.

In an ASCII text, each byte-level token covers as many characters as it has itself:

    tokens      "The"  " capital"  " of"  " Pe"  "ru"
    ends          3        11        14     17    19

so the span [15, 19) covers the positions from 3 to 4.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from stereotax_schemas.specs.prompts import Passage
from stereotax_schemas.validation.spans import find_span
from stereotax_worker.models.tokenizer import Tokenizer
from stereotax_worker.tensor_ops.ragged import RaggedArray, expand_ranges


def supports_span_key(tokenizer: Tokenizer, passage: Passage) -> bool:
    """Whether the positions of its spans follow from its tokens' lengths."""
    return (
        passage.text is not None
        and passage.text.isascii()
        and {str, tuple}.issuperset(map(type, passage.spans.values()))
        and tokenizer.token_lengths is not None
    )


def compute_span_keys(
    tokenizer: Tokenizer, passages: Sequence[Passage], tokens: RaggedArray
) -> list[tuple[Hashable, ...] | None]:
    """For each checked passage, its spans' names and positions; None if they are unknown.

    A passage with spans has `tokens` only if it `supports_span_key`.
    """
    keys: list[tuple[Hashable, ...] | None] = [None if p.spans else () for p in passages]
    if None not in keys or (token_lengths := tokenizer.token_lengths) is None:
        return keys
    rows = np.flatnonzero(tokens.lengths)
    leading_count = len(tokenizer.leading_tokens)
    token_counts = tokens.lengths[rows] - leading_count - len(tokenizer.trailing_tokens)
    _, item_indices = expand_ranges(tokens.offsets[rows] + leading_count, token_counts)
    # Characters and tokens are counted through all texts, without the added special tokens.
    token_starts = np.append(0, token_lengths[tokens.items[item_indices]].cumsum())
    first_tokens = np.append(0, token_counts.cumsum())  # [rows + 1]
    text_lengths = np.diff(token_starts[first_tokens])  # [rows]

    span_rows, names, ranges = [], [], list[int]()
    for index, (row, length) in enumerate(zip(rows.tolist(), text_lengths.tolist(), strict=True)):
        text = passages[row].text or ""
        if len(text) != length:  # such as where a character is not in the vocabulary
            continue
        for name, span in passages[row].spans.items():
            assert isinstance(span, str | tuple)
            span_rows.append(index)
            names.append(name)
            ranges += find_span(span, [text], False, name)[1:]
    text_starts = first_tokens[span_rows, None]  # [spans, 1]
    characters = np.array(ranges, np.int64).reshape(-1, 2) - [0, 1]  # the first and the last
    ends = token_starts.searchsorted(token_starts[text_starts] + characters, "right") - text_starts
    for row, span_key in zip(
        rows[span_rows].tolist(), zip(names, *ends.T.tolist(), strict=True), strict=True
    ):
        keys[row] = (*(keys[row] or ()), span_key)
    return keys
