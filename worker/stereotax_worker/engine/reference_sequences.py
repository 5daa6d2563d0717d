"""Extra sequences on another sequence's tokens, from which its edits take a norm or a state.

A `match` needs the matched condition and a `clamp` needs the unedited model. They are numbered
after the requested sequences, and share states like any others.
"""

import numpy as np

from stereotax_worker.tensor_ops.ragged import Array, expand_ranges


class ReferenceSequences:
    def __init__(self, edit_set_ids: Array, edit_rows: Array) -> None:
        """`edit_set_ids` is by requested sequence; -1 for none."""
        is_active = ~edit_rows["is_noop"]
        matching = edit_rows[is_active & (edit_rows["matched_set_id"] >= 0)]
        self._stride = int(edit_rows["matched_set_id"].max(initial=0)) + 1
        pairs = np.unique(self._encode(matching["edit_set_id"], matching["matched_set_id"]))
        start, stop = (pairs.searchsorted(self._encode(edit_set_ids + i, 0)) for i in (0, 1))
        sequences, pair_indices = expand_ranges(start, stop - start)
        matched_set_ids = pairs[pair_indices] % self._stride
        self._matched_keys = self._encode(sequences, matched_set_ids)
        self._matched_offset = len(edit_set_ids)
        parents = np.append(np.arange(len(edit_set_ids)), sequences)
        edit_set_ids = np.append(edit_set_ids, matched_set_ids)

        clamping_sets = edit_rows["edit_set_id"][is_active & edit_rows["clamp"]]
        self._clamped_parents = np.unique(parents[np.isin(edit_set_ids, clamping_sets)])
        self._clean_offset = len(edit_set_ids)
        self.parents = np.append(parents, self._clamped_parents)
        """By sequence: the requested sequence whose tokens it has."""
        self.edit_set_ids = np.append(edit_set_ids, np.full(len(self._clamped_parents), -1))

    def get_matched(self, sequences: Array, matched_set_ids: Array) -> Array:
        """The sequences with the tokens of `sequences` and the edits of `matched_set_ids`."""
        keys = self._encode(sequences, matched_set_ids)
        return self._matched_offset + self._matched_keys.searchsorted(keys)

    def get_clean(self, sequences: Array) -> Array:
        """The unedited sequences with the tokens of `sequences`."""
        return self._clean_offset + self._clamped_parents.searchsorted(self.parents[sequences])

    def _encode(self, major: Array, minor: Array | int) -> Array:
        keys: Array = major.astype(np.int64) * self._stride + minor
        return keys
