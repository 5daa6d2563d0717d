"""Finds which edit rows apply at which positions of a pass, and hashes them.

Sequences with the same edit set, start and stop form a *class*, and have the same applications. A
sweep has far fewer classes than sequences, so the work for each layer of an edit is done by class.
"""

from dataclasses import dataclass

import numpy as np

from stereotax_worker.engine.edit_ops import IDENTITY_COLUMNS
from stereotax_worker.engine.edit_table import EditTable
from stereotax_worker.engine.prefix_tree import EditHashes
from stereotax_worker.tensor_ops.ragged import Array, RaggedArray, expand_ranges
from stereotax_worker.tensor_ops.rng import hash_integers

_POSITION_LIMIT = 2**32


@dataclass(frozen=True)
class EditApplications:
    """One entry for each class, edit row and position."""

    edit_rows: Array
    classes: Array
    positions: Array
    depths: Array
    """From the start of the pass."""
    vector_entries: Array
    hashes: Array
    """uint64: equal for applications with the same effect, and zero for none."""

    sequence_classes: Array
    class_members: RaggedArray
    class_lengths: Array
    """How many positions each class has in the pass."""

    def expand(self, indices: Array) -> tuple[Array, Array]:
        """Pairs of an index into `indices` and a sequence of that application's class."""
        classes, members = self.classes[indices], self.class_members
        repeated, items = expand_ranges(members.offsets[classes], members.lengths[classes])
        return repeated, members.items[items]

    def sum_by_position(self) -> EditHashes:
        """The total hash at each edited position of each sequence."""
        stride = int(self.class_lengths.max())
        keys, inverse = np.unique(self.classes * stride + self.depths, return_inverse=True)
        sums = np.zeros(len(keys), np.uint64)
        np.add.at(sums, inverse, self.hashes)
        (classes, depths), sums = np.divmod(keys[sums != 0], stride), sums[sums != 0]
        offsets = classes.searchsorted(np.arange(len(self.class_lengths) + 1))
        sequences, items = expand_ranges(
            offsets[self.sequence_classes], np.diff(offsets)[self.sequence_classes]
        )
        _, hash_ids = np.unique(sums, return_inverse=True)
        return EditHashes(sequences, depths[items], hash_ids[items])


class ApplicationFinder:
    def __init__(self, edit_set_ids: Array, edits: EditTable, last_hook_index: int) -> None:
        """`edit_set_ids` is by sequence; -1 for none. Rows past `last_hook_index` are ignored."""
        self._edit_set_ids, self._edits, rows = edit_set_ids, edits, edits.rows
        self._reached_rows = np.flatnonzero(rows["hook_index"] <= last_hook_index)
        self._reached_set_ids = rows["edit_set_id"][self._reached_rows]
        self._row_hashes = np.zeros(len(rows), np.uint64)
        for name in IDENTITY_COLUMNS:
            bits = np.ascontiguousarray(rows[name]).view(f"u{rows.dtype[name].itemsize}")
            self._row_hashes = hash_integers(self._row_hashes + bits)
        # All sets as one ascending array, so that one search finds each set's part of a pass.
        set_indices, _ = expand_ranges(edits.sets.offsets[:-1], edits.sets.lengths)
        self._set_members = set_indices * _POSITION_LIMIT + edits.sets.items

    def find(self, start: Array, stop: Array, is_multi_step: bool = False) -> EditApplications:
        """With `is_multi_step`, equal hashes also hold for the later steps of the pass."""
        rows, sets = self._edits.rows, self._edits.sets
        examples, sequence_classes = self._classify(start, stop)
        class_starts, class_stops = start[examples], stop[examples]
        pair_classes, pair_rows, set_keys = self._pair_with_rows(examples)
        first, last = (
            self._set_members.searchsorted(set_keys + bound[pair_classes])
            for bound in (class_starts, class_stops)
        )
        pairs, members = expand_ranges(first, last - first)
        edit_rows, classes, positions = pair_rows[pairs], pair_classes[pairs], sets.items[members]
        depths, by_position = positions - class_starts[classes], rows["by_position"][edit_rows]
        ordinals = members - sets.offsets[rows["position_set"][edit_rows]]
        entries = rows["vector_entry"][edit_rows] + by_position * ordinals

        vector_ids = self._edits.get_vector_rows(edit_rows, entries)
        if is_multi_step:  # vectors that are equal at this position may differ at the next
            vector_ids = np.where(by_position, ~entries, vector_ids)
        operands = (vector_ids * _POSITION_LIMIT + depths).view(np.uint64)
        hashes = hash_integers(self._row_hashes[edit_rows] + operands)
        hashes[rows["is_noop"][edit_rows]] = 0

        offsets = np.append(0, np.bincount(sequence_classes).cumsum())
        class_members = RaggedArray(sequence_classes.argsort(kind="stable"), offsets)
        columns = edit_rows, classes, positions, depths, entries, hashes
        return EditApplications(
            *columns, sequence_classes, class_members, class_stops - class_starts
        )

    def hash_next_edits(self, start: Array) -> Array:
        """By sequence: equal where the edits are equal in all uniform steps from `start`."""
        applications = self.find(start, start + 1, is_multi_step=True)
        sums = np.zeros(len(applications.class_lengths), np.uint64)
        np.add.at(sums, applications.classes, applications.hashes)
        return sums.take(applications.sequence_classes)

    def count_uniform_steps(self, start: Array, is_active: Array, limit: int) -> int:
        """A number of positions from `start`, up to `limit`, at which the same edit rows apply."""
        examples, _ = self._classify(start, start + is_active)
        examples = examples[is_active[examples]]
        pair_classes, _, set_keys = self._pair_with_rows(examples)
        keys, step_count = set_keys + start[examples][pair_classes], limit
        first = self._set_members.searchsorted(keys)
        while ((self._set_members.searchsorted(keys + step_count) - first) % step_count).any():
            step_count //= 2
        return step_count

    def _classify(self, start: Array, stop: Array) -> tuple[Array, Array]:
        """One sequence of each class, and each sequence's class."""
        stride = int(stop.max()) + 1
        keys = (self._edit_set_ids.astype(np.int64) * stride + start) * stride + stop
        _, examples, classes = np.unique(keys, return_index=True, return_inverse=True)
        return examples, classes

    def _pair_with_rows(self, sequences: Array) -> tuple[Array, Array, Array]:
        """Each edit row of `sequences`: an index into those, the row, and its set's key."""
        set_ids = self._edit_set_ids[sequences]
        start, stop = (self._reached_set_ids.searchsorted(set_ids + i) for i in (0, 1))
        indices, items = expand_ranges(start, stop - start)
        rows = self._reached_rows[items]
        set_keys = self._edits.rows["position_set"][rows].astype(np.int64) * _POSITION_LIMIT
        return indices, rows, set_keys
