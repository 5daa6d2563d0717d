"""Sorts a table by prompt and condition, with only one partition of it in memory at a time."""

from collections import defaultdict
from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa

from stereotax_worker.tensor_ops.ragged import Array, iter_groups

_PARTITION_ROWS = 2**17


class ExternalSorter:
    """A distribution sort. Each partition is a range of cells, with about `_PARTITION_ROWS` rows.

    It is stable, so the rows of one cell stay in the order in which they were added.
    """

    def __init__(
        self, file: IO[bytes], prompt_count: int, condition_count: int, estimated_rows: int
    ) -> None:
        """`file` is empty scratch space."""
        self._file, self._condition_count = file, condition_count
        partition_share = _PARTITION_ROWS / max(estimated_rows, _PARTITION_ROWS)
        self._cells_per_partition = max(int(prompt_count * condition_count * partition_share), 1)
        self._extents: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        """By partition, the offset and length in `file` of each of its record batches."""
        self._schema: pa.Schema = None

    def add(self, table: pa.Table) -> None:
        self._schema = table.schema
        partitions = self._get_cell_indices(table) // self._cells_per_partition
        table, partitions = _sort_by_key(table, partitions)
        for rows in iter_groups(partitions):
            for batch in table[rows].to_batches():
                offset = self._file.tell()
                length = self._file.write(batch.serialize())
                self._extents[partitions[rows.start]].append((offset, length))

    def iter_tables(self) -> Iterator[pa.Table]:
        """The sorted partitions in order, or one empty table if there are no rows."""
        if not self._extents:
            yield self._schema.empty_table()
        for _, extents in sorted(self._extents.items()):
            table = pa.Table.from_batches(self._read_batch(*extent) for extent in extents)
            yield _sort_by_key(table, self._get_cell_indices(table))[0]

    def _read_batch(self, offset: int, length: int) -> pa.RecordBatch:
        self._file.seek(offset)
        return pa.ipc.read_record_batch(pa.py_buffer(self._file.read(length)), self._schema)

    def _get_cell_indices(self, table: pa.Table) -> Array:
        prompts, conditions = (table[name].to_numpy() for name in ("prompt", "condition"))
        cell_indices: Array = prompts.astype(np.int64) * self._condition_count + conditions
        return cell_indices


def _sort_by_key(table: pa.Table, keys: Array) -> tuple[pa.Table, Array]:
    """`table` and `keys`, both in stable ascending order of `keys`."""
    if np.all(keys[:-1] <= keys[1:]):
        return table, keys
    order = np.argsort(keys, kind="stable")
    return table.take(order), keys[order]
