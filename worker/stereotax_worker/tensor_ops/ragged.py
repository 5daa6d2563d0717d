"""Lists of unequal length as flat arrays, so that no Python loop runs over cells."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]


def expand_ranges(starts: Array, counts: Array) -> tuple[Array, Array]:
    """Concatenate the ranges `start … start + count`. Returns each item's range, and the item.

    For starts [5, 2] and counts [2, 3], that is [0, 0, 1, 1, 1] and [5, 6, 2, 3, 4].
    """
    range_indices = np.repeat(np.arange(len(counts)), counts)
    output_offsets = np.cumsum(counts) - counts
    return range_indices, np.arange(len(range_indices)) + (starts - output_offsets)[range_indices]


def pad_ranges(starts: Array, counts: Array) -> Array:
    """The ranges `start … start + count` as rows, padded with -1."""
    columns = np.arange(counts.max())
    return np.where(columns < counts[:, None], starts[:, None] + columns, -1)


def iter_groups(*keys: Array) -> Iterator[slice]:
    """The maximal slices over which all `keys` are constant."""
    changes = np.flatnonzero(np.any([key[1:] != key[:-1] for key in keys], axis=0)) + 1
    boundaries = [0, *changes.tolist(), len(keys[0])]
    return (slice(start, stop) for start, stop in pairwise(boundaries) if stop > start)


def split_evenly(count: int, max_size: int) -> Iterator[slice]:
    """Cover `range(count)` with slices of nearly equal size, so that none is very small."""
    slice_count = max(-(-count // max_size), 1)
    size = -(-count // slice_count) or 1
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def sort_rows(table: Array) -> tuple[Array, Array]:
    """The rows' lexicographic order, and each sorted row's common prefix with the previous one."""
    width = table.shape[1]
    as_bytes = np.ascontiguousarray(table, ">u8").view(f"S{8 * width}")[:, 0]
    order = np.argsort(as_bytes, kind="stable")
    return order, count_equal_columns(table.take(order, axis=0))


def count_equal_columns(table: Array) -> Array:
    """The length of each row's common prefix with the previous row; 0 for the first."""
    differs = np.ones((len(table), table.shape[1] + 1), bool)
    np.not_equal(table[1:], table[:-1], out=differs[1:, :-1])
    counts: Array = differs.argmax(axis=1)
    return counts


def find_unique_rows(table: Array) -> tuple[Array, Array]:
    """The index of the first of each distinct row, and each row's index among those."""
    flat = np.ascontiguousarray(table).reshape(len(table), -1)
    rows = flat.view(f"V{flat[0].nbytes}")[:, 0]
    order = rows.argsort(kind="stable")  # `np.unique` would copy the rows three times
    return np.unique(order[rows.searchsorted(rows, sorter=order)], return_inverse=True)


def sort_lists(items: Array, starts: Array, counts: Array) -> tuple[Array, Array]:
    """`sort_rows` for lists of which none is a proper prefix of another.

    The common prefix of equal lists is at least their length. Each round compares more items of
    only the lists that are still tied, so one long list does not pad all the others.
    """
    order, prefix_lengths = np.arange(len(starts)), np.zeros(len(starts), np.int64)
    tied, compared = order.copy(), 0
    while len(tied):
        lists, columns = order[tied], np.arange(compared, 2 * compared + 3)
        table = items[starts[lists, None] + np.minimum(columns, counts[lists, None] - 1)]
        tie_groups = np.cumsum(prefix_lengths[tied] < compared, dtype=table.dtype)
        tied_order, matched = sort_rows(np.column_stack([tie_groups, table]))
        order[tied] = lists[tied_order]
        prefix_lengths[tied] = np.where(matched, compared + matched - 1, prefix_lengths[tied])
        compared += len(columns)
        ties_previous = (prefix_lengths[tied] >= compared) & (counts[order[tied]] > compared)
        tied = tied[ties_previous | np.roll(ties_previous, -1)]
    return order, prefix_lengths


@dataclass(frozen=True)
class RaggedArray:
    """Lists of integers, such as positions, heads or token ids, in compressed sparse row form."""

    items: Array
    offsets: Array
    """List i is `items[offsets[i] : offsets[i + 1]]`."""

    @classmethod
    def from_lists(cls, lists: Sequence[Sequence[int]], dtype: DTypeLike = np.int64) -> Self:
        offsets = np.cumsum([0, *map(len, lists)])
        return cls(np.fromiter(chain.from_iterable(lists), dtype, offsets[-1]), offsets)

    @classmethod
    def concatenate(cls, arrays: Sequence[Self]) -> Self:
        lengths = np.concatenate([[0], *(array.lengths for array in arrays)])
        return cls(np.concatenate([array.items for array in arrays]), lengths.cumsum())

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def get_tuple(self, index: int) -> tuple[int, ...]:
        return tuple(self.items[self.offsets[index] : self.offsets[index + 1]].tolist())

    def take(self, indices: Array) -> Self:
        starts = self.offsets[indices]
        counts = self.offsets[indices + 1] - starts
        _, item_indices = expand_ranges(starts, counts)
        return type(self)(self.items[item_indices], np.append(0, counts.cumsum()))

    def to_padded(self, indices: Array, width: int) -> Array:
        """The lists with these `indices`, padded with zeros to [indices, width]."""
        lists, table = self.take(indices), np.zeros((len(indices), width), np.int64)
        table[np.arange(width) < lists.lengths[:, None]] = lists.items
        return table

    def to_mask(self, indices: Array, width: int) -> Array:
        """Membership of `range(width)` in these lists, [indices, width]. List -1 contains all."""
        counts = np.where(indices < 0, 0, self.offsets[indices + 1] - self.offsets[indices])
        rows, item_indices = expand_ranges(self.offsets[indices], counts)
        mask = np.zeros((len(indices), width + 1), bool)
        mask[rows, np.minimum(self.items[item_indices], width)] = True
        mask[indices < 0] = True
        return mask[:, :width]
