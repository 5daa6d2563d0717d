"""Edits as plain arrays: one row for each edit set, edit and layer.

An *edit set* is the edits of one cell, or of all cells that are edited in exactly the same way.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from stereotax_worker.engine.edit_ops import EDIT_ROW
from stereotax_worker.engine.hooks import HOOKS_PER_LAYER
from stereotax_worker.engine.vector_matrix import VectorMatrix
from stereotax_worker.tensor_ops.ragged import Array, RaggedArray


@dataclass(frozen=True)
class EditTable:
    rows: Array = field(default_factory=lambda: np.zeros(0, EDIT_ROW))
    """`EDIT_ROW`, sorted by `edit_set_id`."""
    sets: RaggedArray = field(default_factory=lambda: RaggedArray.from_lists([]))
    """The sets that `position_set`, `unit_set` and `key_set` refer to."""
    vector_rows: Array = field(default_factory=lambda: np.zeros(1, np.int64))
    """For each vector entry, its row of `vectors`. Equal vectors have the same row."""
    vectors: dict[int, VectorMatrix] = field(default_factory=dict)
    """By hook slot."""
    edit_set_ids: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    """By cell."""

    def get_vector_rows(self, edit_rows: Array, vector_entries: Array) -> Array:
        """The row of `vectors` for each of these entries, which belong to these edit rows."""
        rows: Array = self.vector_rows[vector_entries] + self.rows["row_offset"][edit_rows]
        return rows

    def to_arrays(self) -> dict[str, Array]:
        arrays = {
            "edit_rows": self.rows,
            "set_items": self.sets.items,
            "set_offsets": self.sets.offsets,
            "vector_rows": self.vector_rows,
            "edit_set_ids": self.edit_set_ids,
        }
        for slot, matrix in self.vectors.items():
            arrays |= {f"vectors/{slot}/{key}": value for key, value in matrix.to_arrays().items()}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        by_slot: defaultdict[int, dict[str, Array]] = defaultdict(dict)
        for name, array in arrays.items():
            if name.startswith("vectors/"):
                _, slot, key = name.split("/", 2)
                by_slot[int(slot)][key] = array
        return cls(
            rows=arrays["edit_rows"],
            sets=RaggedArray(arrays["set_items"], arrays["set_offsets"]),
            vector_rows=arrays["vector_rows"],
            vectors={slot: VectorMatrix.from_arrays(fields) for slot, fields in by_slot.items()},
            edit_set_ids=arrays["edit_set_ids"],
        )

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        """Join the tables of several chunks, numbering their cells consecutively."""
        if len(tables) == 1:
            return tables[0]
        all_rows, edit_set_ids = [], []
        set_count = entry_count = edit_set_count = 0
        matrices: defaultdict[int, list[VectorMatrix]] = defaultdict(list)
        for table in tables:
            rows = table.rows.copy()
            rows["edit_set_id"] += edit_set_count
            rows["matched_set_id"] += np.where(rows["matched_set_id"] >= 0, edit_set_count, 0)
            rows["vector_entry"] += entry_count
            for name in ("position_set", "unit_set", "key_set"):
                rows[name] += np.where(rows[name] >= 0, set_count, 0)
            for slot, matrix in table.vectors.items():
                at_slot = rows["hook_index"] % HOOKS_PER_LAYER == slot
                rows["row_offset"][at_slot] = sum(map(len, matrices[slot]))
                matrices[slot].append(matrix)
            all_rows.append(rows)
            edit_set_ids.append(table.edit_set_ids + edit_set_count)
            set_count += len(table.sets.offsets) - 1
            entry_count += len(table.vector_rows)
            used_ids = (edit_set_ids[-1], rows["edit_set_id"], rows["matched_set_id"])
            edit_set_count = 1 + max(ids.max(initial=0) for ids in used_ids)
        return cls(
            np.concatenate(all_rows),
            RaggedArray.concatenate([table.sets for table in tables]),
            np.concatenate([table.vector_rows for table in tables]),
            {slot: VectorMatrix.concatenate(parts) for slot, parts in matrices.items()},
            np.concatenate(edit_set_ids),
        )
