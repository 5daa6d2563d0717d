"""The tree that sequences form by having the same tokens and edits up to some position.

Building it takes time in proportion to its nodes and edited positions, not to the sequences times
their length, so a cell on a long prompt costs no more than one on a short prompt.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from stereotax_worker.tensor_ops.ragged import Array, expand_ranges, sort_lists, sort_rows

_END_OF_SEQUENCE = 2**32 - 1
"""Larger than any hash id."""


class TokenBatch(NamedTuple):
    """The tokens of one forward pass."""

    texts: Array
    """Token ids, [texts, max_length]."""
    text_indices: Array
    """By sequence."""


class EditHashes(NamedTuple):
    """The edited positions, sorted by sequence and depth."""

    sequences: Array
    depths: Array
    hash_ids: Array
    """Equal where the edits are equal."""


class _EventLists(NamedTuple):
    """For each sequence: its root, each edited position, and its end."""

    events: Array
    """A prefix id above a hash id. Sorting the lists gives depth-first order."""
    depths: Array
    """By event: how many tokens precede it."""
    starts: Array
    counts: Array


class PrefixTree:
    """Nodes are numbered depth first. Sequences with different `roots` share no node."""

    def __init__(self, tokens: TokenBatch, lengths: Array, roots: Array, edits: EditHashes) -> None:
        prefix_ids = _number_prefixes(tokens.texts)
        lists = _create_event_lists(prefix_ids, tokens.text_indices, lengths, roots, edits)
        active = np.flatnonzero(lengths)
        order, equal_items = sort_lists(lists.events, lists.starts[active], lists.counts[active])
        self.sequences = sequences = active[order]
        """Those with any nodes, in depth-first order."""

        # A sequence leaves the previous one at their first unequal event, or first unequal token.
        previous = np.roll(sequences, 1)
        current_event, previous_event = (
            lists.starts[side] + np.minimum(equal_items, lists.counts[side] - 1)
            for side in (sequences, previous)
        )
        max_shared = np.minimum(lists.depths[current_event], lists.depths[previous_event])
        texts, previous_texts = tokens.text_indices[sequences], tokens.text_indices[previous]
        shared = _find_common_lengths(prefix_ids, texts, previous_texts, max_shared)

        self.owned_counts = np.zeros(len(lengths), np.int64)
        """By sequence: how many of its last nodes no earlier sequence has."""
        self.owned_counts[sequences] = lengths[sequences] - shared
        self.leaf_indices = np.zeros(len(lengths), np.int64)
        """By sequence: its last node."""
        self.leaf_indices[sequences] = np.cumsum(self.owned_counts[sequences]) - 1
        owner_ranks, self.depths = expand_ranges(shared, self.owned_counts[sequences])
        self.owners = sequences[owner_ranks]
        """By node: the first sequence that has it."""
        self.prefix_ids = prefix_ids[tokens.text_indices[self.owners], self.depths]
        """By node: equal where the tokens of this pass are equal so far."""
        self._by_depth = np.argsort(self.depths, kind="stable")
        self._search_keys = self.depths[self._by_depth] * len(self.depths) + self._by_depth

    def get_ancestors(self, nodes: Array, depths: Array) -> Array:
        """Each node's ancestor at a depth, which is the last node there that does not follow it."""
        keys = depths * len(self.depths) + nodes
        ancestors: Array = self._by_depth[self._search_keys.searchsorted(keys, side="right") - 1]
        return ancestors

    @cached_property
    def subtree_ends(self) -> Array:
        """By node: the first later node that is not its descendant."""
        node_count, order = len(self.depths), self._by_depth
        ends = np.full(node_count, node_count)  # at first, the next node of the same depth
        ends[order[:-1]] = np.where(np.diff(self.depths[order]) == 0, order[1:], node_count)
        ancestors = self.get_ancestors(np.arange(node_count), np.maximum(self.depths - 1, 0))
        for _ in range(int(self.depths.max()).bit_length() + 1):  # pointer doubling
            ends, ancestors = np.minimum(ends, ends[ancestors]), ancestors[ancestors]
        return ends


def _number_prefixes(texts: Array) -> Array:
    """An id for each prefix of each text, directly followed by the ids of its extensions."""
    order, shared = sort_rows(texts)
    is_new = np.arange(texts.shape[1]) >= shared[:, None]
    new_ids = is_new * np.cumsum(is_new).reshape(texts.shape)
    prefix_ids = np.empty(texts.shape, np.int64)
    prefix_ids[order] = np.maximum.accumulate(new_ids)
    return prefix_ids


def _create_event_lists(
    prefix_ids: Array, text_indices: Array, lengths: Array, roots: Array, edits: EditHashes
) -> _EventLists:
    sequences, edit_depths, hash_ids = edits
    counts = np.bincount(sequences, minlength=len(lengths)) + 2
    ends = np.cumsum(counts) - 1
    starts = ends + 1 - counts
    edited = np.arange(len(sequences)) + 2 * sequences + 1

    events, depths = np.zeros((2, ends[-1] + 1), np.int64)
    events[starts] = roots
    events[edited] = prefix_ids[text_indices[sequences], edit_depths] << 32 | hash_ids
    events[ends] = prefix_ids[text_indices, lengths - 1] << 32 | _END_OF_SEQUENCE
    depths[edited], depths[ends] = edit_depths, lengths
    return _EventLists(events, depths, starts, counts)


def _find_common_lengths(prefix_ids: Array, left: Array, right: Array, limits: Array) -> Array:
    """How many leading tokens the texts `left` and `right` share, up to `limits`, by bisection."""
    lengths = np.zeros_like(limits)
    for bit in reversed(range(prefix_ids.shape[1].bit_length())):
        longer = np.minimum(lengths + 2**bit, limits)
        is_equal = prefix_ids[left, longer - 1] == prefix_ids[right, longer - 1]
        lengths = np.where(is_equal, longer, lengths)
    return lengths
