"""Lays out a chunk's vectors, with a Python call for each request and none for each sum of them.

A vector is a weighted sum of terms, each of which reads some layers and positions of a request's
value. An *entry* is a vector at one layer and position; a *leaf* is the same of a request. Both are
numbered by vector (or request), then by layer, then by position. Entry 0 stands for no vector.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.records.models import ModelInfo
from stereotax_worker.compiler.position_resolver import ResolvedTerm
from stereotax_worker.compiler.vector_requests import LesionFill, VectorRequest
from stereotax_worker.compiler.yield_timer import YieldTimer
from stereotax_worker.engine.hooks import get_hook_slot
from stereotax_worker.engine.vector_matrix import VectorMatrix, WeightedSums
from stereotax_worker.tensor_ops.ragged import (
    Array,
    RaggedArray,
    expand_ranges,
    find_unique_rows,
    iter_groups,
)
from stereotax_worker.tensor_ops.resumable import Resumable

VECTOR_TERM = np.dtype([*ResolvedTerm.__annotations__.items(), ("request", int)])

_SAFE_MAGNITUDE = float(np.finfo(np.float32).max) / 2
_FINGERPRINT_COLUMNS = 16
_FINGERPRINT_MULTIPLIER = 0x9E3779B97F4A7C15
_MAX_UNUSED_FRACTION = 0.25
"""Duplicate rows stay in a table, unused, up to this fraction: removing them copies the rest."""


class VectorTable:
    def __init__(
        self,
        info: ModelInfo,
        requests: Sequence[VectorRequest],
        terms: Array,
        term_counts: Array,
        layer_index_sets: RaggedArray,
    ) -> None:
        """Vector i has the next `term_counts[i]` of `terms`, which are `VECTOR_TERM`.

        Their `request` and `layer_index_set` index `requests` and `layer_index_sets`.
        """
        self._info, self._requests = info, requests
        self._terms, self._term_counts, self._layer_index_sets = (
            terms,
            term_counts,
            layer_index_sets,
        )
        self._first_terms = term_counts.cumsum() - term_counts
        leading_terms = terms.take(self._first_terms)  # [vectors]
        self._leading_requests = leading_terms["request"]
        self._is_sum = (term_counts > 1) | (leading_terms["weight"] != 1)

        self._leaves_per_layer = np.array([each.position_count for each in requests], np.int64)
        request_layer_counts = np.array([len(each.layers) for each in requests], np.int64)
        self._first_leaves = np.append(0, np.cumsum(self._leaves_per_layer * request_layer_counts))

        varies_by_position = self._leaves_per_layer[terms["request"]] > 1
        position_counts = np.where(varies_by_position, terms["position_count"], 1)
        self.entries_per_layer = np.maximum.reduceat(position_counts, self._first_terms)
        """[vectors]"""
        layer_counts = np.diff(layer_index_sets.offsets)[leading_terms["layer_index_set"]]
        self._entry_counts = self.entries_per_layer * layer_counts
        self.first_entries = 1 + self._entry_counts.cumsum() - self._entry_counts
        """[vectors]"""

    def fill(
        self, values: Sequence[Array], get_sum_path: Callable[[int], str]
    ) -> Resumable[tuple[Array, dict[int, VectorMatrix], Array]]:
        """Each entry's matrix row, the matrices by hook slot, and each vector's rank.

        `values` are those of the requests. Equal values share a row, as do equal sums of equal
        values. `get_sum_path` names a vector, by its index, in an error.
        """
        request_slots = [get_hook_slot(each.site_selection.site) for each in self._requests]
        hook_slots = np.array(request_slots, np.int64)[self._leading_requests]  # [vectors]
        ranks = np.array([value.shape[2] for value in values], np.int64)[self._leading_requests]
        block_keys = np.stack([self._term_counts, self._is_sum, ranks, hook_slots])
        order = np.lexsort(block_keys)

        entry_rows = np.zeros(1 + self._entry_counts.sum(), np.int64)
        blocks: defaultdict[int, list[Array | WeightedSums]] = defaultdict(list)
        for group in iter_groups(*block_keys[:, order]):
            vectors = order[group]
            build_block = self._build_sums if self._is_sum[vectors[0]] else self._build_rows
            block, rows, is_finite = yield from build_block(vectors, values)
            owners, entries = expand_ranges(
                self.first_entries[vectors], self._entry_counts[vectors]
            )
            if not is_finite.all():
                path = self._get_path(int(vectors[owners[is_finite.argmin()]]), get_sum_path)
                raise InvalidSpec(f"{path}: its values overflow float32; make them smaller")
            slot_blocks = blocks[int(hook_slots[vectors[0]])]
            entry_rows[entries] = sum(map(len, slot_blocks)) + rows
            slot_blocks.append(block)
        return entry_rows, {slot: VectorMatrix(*each) for slot, each in blocks.items()}, ranks

    def _build_rows(
        self, vectors: Array, values: Sequence[Array]
    ) -> Resumable[tuple[Array | WeightedSums, Array, Array]]:
        """For vectors that are not sums: a block, and each entry's row and whether it is finite."""
        table, rows = yield from self._read_leaves(self._find_leaves(vectors), values, np.float32)
        rows, is_finite = rows[:, 0], np.ones(len(rows), bool)
        if not np.isfinite(_bound_magnitude(table)):
            is_finite = np.isfinite(np.abs(table).max(axis=(1, 2))[rows])
        _, rank, width = table.shape
        return table.reshape(-1, width), rows * rank, is_finite

    def _build_sums(
        self, vectors: Array, values: Sequence[Array]
    ) -> Resumable[tuple[Array | WeightedSums, Array, Array]]:
        """As `_build_rows`, for sums that have equally many terms. Each has rank 1."""
        table, term_rows = yield from self._read_leaves(self._find_leaves(vectors), values, None)
        weights = self._get_terms(vectors)["weight"]  # [vectors, term_count]
        owners = np.repeat(np.arange(len(vectors)), self._entry_counts[vectors])  # [entries]
        weight_ids = _find_first_equal_rows(weights)[owners]
        distinct, rows = _number_distinct_rows(
            _find_first_equal_rows(np.column_stack([term_rows, weight_ids]))
        )
        block = WeightedSums(table[:, 0], term_rows[distinct], weights[owners[distinct]])

        is_finite = np.ones(len(rows), bool)
        largest_weight = float(np.abs(weights).max())
        if not weights.shape[1] * largest_weight * _bound_magnitude(table) < _SAFE_MAGNITUDE:
            is_finite = block.evaluate(torch.device("cpu")).isfinite().all(1).numpy()[rows]
        return block, rows, is_finite

    def _get_terms(self, vectors: Array) -> Array:
        """`VECTOR_TERM` [vectors, term_count], of vectors with equally many terms."""
        term_offsets = np.arange(self._term_counts[vectors[0]])
        terms: Array = self._terms.take(self._first_terms[vectors, None] + term_offsets)
        return terms

    def _find_leaves(self, vectors: Array) -> Array:
        """[entries, term_count]: the leaf that each term of each entry of `vectors` reads."""
        terms, sets = self._get_terms(vectors), self._layer_index_sets
        layer_strides = self._leaves_per_layer[terms["request"]]  # [vectors, term_count]
        position_strides = layer_strides > 1
        bases = self._first_leaves[terms["request"]] + position_strides * terms["position_offset"]
        set_starts = sets.offsets[terms["layer_index_set"]]

        entry_counts = self._entry_counts[vectors]
        owners, offsets = expand_ranges(np.zeros_like(entry_counts), entry_counts)  # [entries]
        layers, positions = np.divmod(offsets, self.entries_per_layer[vectors][owners])
        request_layers = sets.items[set_starts.take(owners, axis=0) + layers[:, None]]
        leaves: Array = bases.take(owners, axis=0)
        leaves += request_layers * layer_strides.take(owners, axis=0)
        leaves += positions[:, None] * position_strides.take(owners, axis=0)
        return leaves

    def _read_leaves(
        self, leaves: Array, values: Sequence[Array], dtype: type | None
    ) -> Resumable[tuple[Array, Array]]:
        """A table [rows, rank, site_width], zero outside selected heads, and each leaf's row.

        Equal leaves have the same row. If `dtype` is None, it is the widest of the values read.
        """
        is_used = np.zeros(self._first_leaves[-1], bool)
        is_used[leaves] = True
        used_leaves = np.flatnonzero(is_used)
        row_offsets = used_leaves.searchsorted(self._first_leaves)  # [requests + 1]
        used_requests = np.flatnonzero(np.diff(row_offsets)).tolist()

        site = self._requests[used_requests[0]].site_selection.site
        shape = len(used_leaves), values[used_requests[0]].shape[2], self._info.get_site_width(site)
        table: Array = np.empty(
            shape, dtype or np.result_type(*{values[index].dtype for index in used_requests})
        )
        timer = YieldTimer()
        for index in used_requests:
            yield from timer.yield_if_due()
            rows = slice(row_offsets[index], row_offsets[index + 1])
            offsets = used_leaves[rows] - self._first_leaves[index]
            self._copy_leaves(self._requests[index], values[index], offsets, table[rows])

        yield from timer.yield_if_due()
        table_rows = _find_first_equal_rows(table.reshape(len(table), -1))
        distinct, compacted_rows = _number_distinct_rows(table_rows)
        if len(distinct) < (1 - _MAX_UNUSED_FRACTION) * len(table):
            table, table_rows = table[distinct], compacted_rows
        return table, table_rows[is_used.cumsum() - 1][leaves]

    @np.errstate(over="ignore")
    def _copy_leaves(
        self, request: VectorRequest, value: Array, offsets: Array, out: Array
    ) -> None:
        """Write the leaves at ascending `offsets` within one request to the contiguous `out`."""
        layer_count, position_count = len(request.layers), request.position_count
        if len(offsets) == layer_count * position_count:
            out = out.reshape(layer_count, position_count, *out.shape[1:])  # saves a gather
        else:
            layers, positions = np.divmod(offsets, position_count)
            value = value[layers, positions % value.shape[1]]
        if request.site_selection.heads:
            out[...] = 0
            out[..., request.site_selection.get_coordinates(self._info)] = value
        else:
            out[...] = value

    def _get_path(self, vector_index: int, get_sum_path: Callable[[int], str]) -> str:
        vector = self._requests[int(self._leading_requests[vector_index])].vector
        if self._is_sum[vector_index] or isinstance(vector, LesionFill):
            return get_sum_path(vector_index)
        return vector.path


@np.errstate(over="ignore", invalid="ignore")
def _bound_magnitude(table: Array) -> float:
    """At least the largest absolute value, in one pass. It may overflow although no value does."""
    return 1 + math.sqrt(np.vdot(table, table))  # the 1 covers squares that underflow


def _find_first_equal_rows(table: Array) -> Array:
    """For each row of a 2-D `table`, the index of the first row with the same bytes.

    Rows are matched by a fingerprint of a few columns, and only the matches are read in full.
    """
    bits = table.view(f"u{table.itemsize}")
    sample = bits[:, :: -(-bits.shape[1] // _FINGERPRINT_COLUMNS)].astype(np.uint64)
    multipliers = np.full(sample.shape[1], _FINGERPRINT_MULTIPLIER, np.uint64).cumprod()
    _, first_rows, inverse = np.unique(sample @ multipliers, return_index=True, return_inverse=True)
    result: Array = first_rows[inverse]
    matches = np.flatnonzero(result != np.arange(len(table)))
    collisions = matches[(bits[matches] != bits[result[matches]]).any(axis=1)]
    if len(collisions):
        first_rows, inverse = find_unique_rows(bits[collisions])
        result[collisions] = collisions[first_rows[inverse]]
    return result


def _number_distinct_rows(first_equal_rows: Array) -> tuple[Array, Array]:
    """The indices of the distinct rows, and each row's index among those."""
    is_first = first_equal_rows == np.arange(len(first_equal_rows))
    return np.flatnonzero(is_first), (is_first.cumsum() - 1)[first_equal_rows]
