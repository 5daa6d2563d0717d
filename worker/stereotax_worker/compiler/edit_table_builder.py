"""Gathers the edits and vectors of some cells into an `EditTable`, with no Python call per cell."""

from collections.abc import Callable, Sequence

import numpy as np

from stereotax_schemas.records.models import ModelInfo
from stereotax_worker.compiler.conditions import ConditionResolver
from stereotax_worker.compiler.vector_table import VECTOR_TERM, VectorTable
from stereotax_worker.engine.edit_table import EditTable
from stereotax_worker.tensor_ops.ragged import Array, RaggedArray, expand_ranges
from stereotax_worker.tensor_ops.resumable import Resumable

_EDIT = np.dtype(
    [
        ("first_row", "i8"),  # index into `ConditionResolver.edit_rows`
        ("layer_count", "i8"),
        ("position_set", "i8"),  # this and the next three are the fields of `ResolvedEdit`
        ("key_set", "i8"),
        ("term_list", "i8"),
        ("matched_condition", "i8"),
    ]
)


class EditTableBuilder:
    """The constructor finds the vectors that the cells need; `build` takes their values.

    Cells with the same resolved condition share an edit set, unless its vectors differ by prompt.
    The edit sets that are only read by a `match` come last.
    """

    def __init__(
        self,
        info: ModelInfo,
        conditions: ConditionResolver,
        prompt_indices: Array,
        resolved_conditions: Array,
        is_noop: Array | None = None,
        measure_requests: Sequence[int] = (),
    ) -> None:
        """The arrays are [cells]. `is_noop` marks cells whose edits change nothing on their prompt.

        The table also holds the whole value of each of `measure_requests`.
        """
        self._conditions, self._positions = conditions, conditions.positions
        # An edit set's key is its resolved condition, with `is_noop` as the lowest bit.
        cell_keys = 2 * resolved_conditions.astype(np.int64) + (0 if is_noop is None else is_noop)
        set_keys, set_prompts, self._cell_set_ids = _find_distinct(
            cell_keys, prompt_indices, lambda key: conditions.resolved[key // 2].is_per_prompt
        )
        set_ids, edits = self._list_edits(set_keys // 2)  # [edits]
        matched_set_ids = np.full(len(edits), -1)
        if (has_match := edits["matched_condition"] >= 0).any():
            matched_conditions, matched_prompts, inverse = _find_distinct(
                edits["matched_condition"][has_match],
                set_prompts[set_ids[has_match]],
                lambda index: conditions.resolved[index].is_per_prompt,
            )
            matched_set_ids[has_match] = len(set_keys) + inverse
            extra_set_ids, extra_edits = self._list_edits(matched_conditions)
            set_ids = np.append(set_ids, len(set_keys) + extra_set_ids)
            edits = np.append(edits, extra_edits)
            matched_set_ids = np.append(matched_set_ids, np.full(len(extra_edits), -1))
            set_keys = np.append(set_keys, 2 * matched_conditions)
            set_prompts = np.append(set_prompts, matched_prompts)
        self._edits, self._set_ids, self._matched_set_ids = edits, set_ids, matched_set_ids
        self._is_noop = (set_keys % 2 == 1)[set_ids]

        self._vector_edits = np.flatnonzero(edits["term_list"] >= 0)
        term_lists, vector_prompts, self._vector_indices = _find_distinct(
            edits["term_list"][self._vector_edits],
            set_prompts[set_ids[self._vector_edits]],
            self._positions.has_per_prompt_term,
        )
        terms, term_counts = self._list_terms(term_lists, vector_prompts, measure_requests)
        used_requests, terms["request"] = np.unique(terms["request"], return_inverse=True)
        self.request_indices: list[int] = used_requests.tolist()
        """The requests whose values `build` takes, in this order."""
        layer_index_sets, terms["layer_index_set"] = self._compact_sets(terms["layer_index_set"])
        requests = [self._positions.requests[index] for index in self.request_indices]
        self._vectors = VectorTable(info, requests, terms, term_counts, layer_index_sets)
        locations = np.column_stack([self._vectors.first_entries, self._vectors.entries_per_layer])
        self.measure_vector_locations: dict[int, tuple[int, int]] = dict(
            zip(measure_requests, map(tuple, locations[len(term_lists) :].tolist()), strict=True)
        )
        """For each of `measure_requests`: its first entry, and its entries per layer."""

    def build(self, values: Sequence[Array]) -> Resumable[EditTable]:
        """Raises `InvalidSpec` if a vector overflows float32."""
        edits, vectors, all_rows = self._edits, self._vectors, self._conditions.edit_rows
        vector_rows, matrices, vector_ranks = yield from vectors.fill(values, self._get_vector_path)
        first_entries, entries_per_layer, ranks = np.zeros((3, len(edits)), np.int64)
        first_entries[self._vector_edits] = vectors.first_entries[self._vector_indices]
        entries_per_layer[self._vector_edits] = vectors.entries_per_layer[self._vector_indices]
        ranks[self._vector_edits] = vector_ranks[self._vector_indices]
        unit_sets = all_rows["unit_set"][edits["first_row"]]
        sets, (position_sets, key_sets, unit_sets) = self._compact_sets(
            np.stack([edits["position_set"], edits["key_set"], unit_sets])
        )

        edit_indices, row_indices = expand_ranges(edits["first_row"], edits["layer_count"])
        rows = all_rows.take(row_indices)  # one for each edit and layer
        edit_fields = {
            "edit_set_id": self._set_ids,
            "matched_set_id": self._matched_set_ids,
            "position_set": position_sets,
            "key_set": key_sets,
            "unit_set": unit_sets,
            "by_position": entries_per_layer > 1,
            "rank": ranks,
        }
        for name, column in edit_fields.items():
            rows[name] = column[edit_indices]
        rows["is_noop"] |= self._is_noop[edit_indices]
        layer_offsets = row_indices - edits["first_row"][edit_indices]
        entry_offsets = layer_offsets * entries_per_layer[edit_indices]
        rows["vector_entry"] = first_entries[edit_indices] + entry_offsets
        return EditTable(rows, sets, vector_rows, matrices, self._cell_set_ids)

    def _list_edits(self, resolved_conditions: Array) -> tuple[Array, Array]:
        """For each edit of these conditions: its index into `resolved_conditions`, and `_EDIT`."""

        def get_rows(index: int) -> list[tuple[int, ...]]:
            edits = self._conditions.resolved[index].edits
            return [(each.edit.first_row, len(each.edit.layers), *each[1:]) for each in edits]

        return _concatenate_rows(resolved_conditions, get_rows, _EDIT)

    def _list_terms(
        self, term_lists: Array, prompt_indices: Array, measure_requests: Sequence[int]
    ) -> tuple[Array, Array]:
        """`VECTOR_TERM` of the edits' vectors and then the measures', and each vector's count."""
        positions = self._positions
        vector_indices, terms = _concatenate_rows(
            term_lists, lambda i: [(*term, 0) for term in positions.term_lists[i]], VECTOR_TERM
        )
        source_indices, source_prompts, inverse = _find_distinct(
            terms["source_index"], prompt_indices[vector_indices], positions.is_per_prompt
        )
        requests = map(positions.request_source, source_indices.tolist(), source_prompts.tolist())
        terms["request"] = np.fromiter(requests, np.int64)[inverse]

        measure_terms = []
        for index in measure_requests:
            request = positions.requests[index]
            all_layers = positions.index_sets.intern(tuple(range(len(request.layers))))
            measure_terms.append((-1, 0, request.position_count, all_layers, 1.0, index))
        return (
            np.append(terms, np.array(measure_terms, VECTOR_TERM)),
            np.append(np.bincount(vector_indices), np.ones(len(measure_terms), np.int64)),
        )

    def _compact_sets(self, set_indices: Array) -> tuple[RaggedArray, Array]:
        """The index sets that are referred to, and `set_indices` renumbered. -1 stays -1."""
        used = np.unique(np.append(-1, set_indices))
        sets = RaggedArray.from_lists(
            [self._positions.index_sets[index] for index in used[1:].tolist()]
        )
        return sets, used.searchsorted(set_indices) - 1

    def _get_vector_path(self, vector_index: int) -> str:
        edit_index = self._vector_edits[self._vector_indices == vector_index][0]
        first_row = self._edits["first_row"][edit_index]
        edit = next(edit for edit in self._conditions.all_edits if edit.first_row == first_row)
        return f"{edit.path}.vector"


def _find_distinct(
    keys: Array, prompt_indices: Array, is_per_prompt: Callable[[int], bool]
) -> tuple[Array, Array, Array]:
    """The keys and prompts of the distinct (key, prompt) pairs, and each input's index among them.

    The prompt counts as 0 for a key that is the same on every prompt.
    """
    distinct_keys, inverse = np.unique(keys, return_inverse=True)
    per_prompt = np.array(list(map(is_per_prompt, distinct_keys.tolist())), bool)
    if not per_prompt.any():
        return distinct_keys, np.zeros_like(distinct_keys), inverse
    stride = int(prompt_indices.max()) + 1
    pairs = keys * stride + np.where(per_prompt[inverse], prompt_indices, 0)
    distinct_pairs, inverse = np.unique(pairs, return_inverse=True)
    return distinct_pairs // stride, distinct_pairs % stride, inverse


def _concatenate_rows(
    keys: Array, get_rows: Callable[[int], Sequence[tuple[float, ...]]], dtype: np.dtype
) -> tuple[Array, Array]:
    """Each row's index into `keys`, and the rows. Calls `get_rows` once for each distinct key."""
    distinct_keys, inverse = np.unique(keys, return_inverse=True)
    row_lists = list(map(get_rows, distinct_keys.tolist()))
    counts = np.array(list(map(len, row_lists)), np.int64)
    starts = counts.cumsum() - counts
    key_indices, row_indices = expand_ranges(starts[inverse], counts[inverse])
    distinct_rows = np.array([row for rows in row_lists for row in rows], dtype)
    return key_indices, distinct_rows.take(row_indices)
