"""Moves a capture's tensors from the partial results into an artifact, and indexes them.

The tensors arrive in the order of the chunks and wait in a scratch file, from which they are
copied to the artifact in the order of the table. Only the index is held in memory.
"""

import json
from collections import Counter
from collections.abc import Generator, Iterator
from itertools import chain
from math import prod
from typing import IO

import numpy as np
import pyarrow as pa

from stereotax_schemas.specs.measures import Capture
from stereotax_schemas.tensor_files import BLOCK_BYTES, TensorLayout, build_header
from stereotax_worker.models.weight_cache import Artifacts
from stereotax_worker.tensor_ops.ragged import Array, iter_groups

_MAX_ARTIFACT_TENSORS = 2**20
"""The header of a safetensors file has room for few more."""
_PARTITION_ROWS = 2**17


class CaptureStore:
    def __init__(
        self,
        file: IO[bytes],
        spec: Capture,
        layers: list[int],
        shape: list[int],
        artifacts: Artifacts,
    ) -> None:
        """`file` is empty scratch space. `shape` is each tensor's, whose first axis is `layers`."""
        self._spec, self._layers, self._shape, self._artifacts = spec, layers, shape, artifacts
        self._file, self._tensor_bytes = file, 4 * prod(shape)
        self._tables: list[pa.Table] = []
        """A row for each tensor in `file`."""
        # With `over="prompts"`: running totals, by condition index.
        self._sums: dict[int, Array] = {}
        self._token_counts = Counter[int]()

    def add(self, table: pa.Table) -> None:
        blocks = [each.flatten().to_numpy() for each in table["tensor"].chunks]
        if self._spec.over == "positions":
            # A copy, since a view would keep the whole partial result in memory.
            self._tables.append(table.drop_columns("tensor").take(np.arange(len(table))))
            self._file.writelines(blocks)
            return
        tensors = chain.from_iterable(block.reshape(-1, *self._shape) for block in blocks)
        conditions, token_counts = table["condition"].to_pylist(), table["n_tokens"].to_pylist()
        for condition, token_count, tensor in zip(conditions, token_counts, tensors, strict=True):
            total = self._sums.setdefault(condition, np.zeros(self._shape))
            total += tensor * np.float64(token_count) if self._spec.reduce == "mean" else tensor
            self._token_counts[condition] += token_count

    def iter_tables(self) -> Iterator[pa.Table | None]:
        """Store the tensors, and yield their index: one row for each layer of each tensor.

        `None` is a point at which the job may suspend.
        """
        table = self._reduce_over_prompts() if self._sums else pa.concat_tables(self._tables)
        # Least significant first, as `np.lexsort` takes them.
        sort_keys = [table["sample"].to_numpy()] if "sample" in table.column_names else []
        sort_keys += [table["condition"].to_numpy(), table["prompt"].fill_null(0).to_numpy()]
        order = np.lexsort(sort_keys)
        # A tensor's key in the artifact is its rank, which does not depend on the chunking.
        artifact_ids = []
        for start in range(0, max(len(order), 1), _MAX_ARTIFACT_TENSORS):
            rows = order[start : start + _MAX_ARTIFACT_TENSORS]
            artifact_ids.append((yield from self._store_tensors(rows, first_rank=start)))

        starts_cell = np.any([np.diff(key[order], prepend=-1) for key in sort_keys], axis=0)
        cell_indices = starts_cell.cumsum()  # [tensors], by rank
        first_ranks = np.flatnonzero(starts_cell)[cell_indices - 1]
        partitions = first_ranks * len(self._layers) // _PARTITION_ROWS
        table = table.combine_chunks()
        for ranks in list(iter_groups(partitions)) or [slice(0, 0)]:
            rows = table.take(order[ranks])
            yield self._build_index(rows, cell_indices[ranks], ranks.start, artifact_ids)

    def _store_tensors(self, rows: Array, first_rank: int) -> Generator[None, None, str]:
        """Copy these `rows` of the scratch file to a new artifact, and return its id."""
        size = self._tensor_bytes
        layouts = (
            TensorLayout(str(first_rank + index), "F32", self._shape, size)
            for index in range(len(rows))
        )
        header = build_header(layouts, {"layers": json.dumps(self._layers)})
        with self._artifacts.create(len(header) + len(rows) * size) as writer:
            writer.write(header)
            for run in iter_groups(rows - np.arange(len(rows))):  # consecutive in the scratch file
                self._file.seek(int(rows[run.start]) * size)
                for remaining in range((run.stop - run.start) * size, 0, -BLOCK_BYTES):
                    writer.write(self._file.read(min(remaining, BLOCK_BYTES)))
                    yield None
        return writer.artifact_id

    def _build_index(
        self, table: pa.Table, cell_indices: Array, first_rank: int, artifact_ids: list[str]
    ) -> pa.Table:
        """`table` has a row for each tensor. The index is sorted by cell, layer and position."""
        rows, layer_indices = np.indices((len(table), len(self._layers))).reshape(2, -1)
        order = np.lexsort([layer_indices, cell_indices[rows]])
        rows, layer_indices = rows[order], layer_indices[order]
        ranks = first_rank + rows
        layers = pa.array(np.array(self._layers)[layer_indices])
        return (
            table.take(rows)
            .add_column(table.num_columns - 1, "layer", layers)
            .append_column("artifact", pa.array(artifact_ids).take(ranks // _MAX_ARTIFACT_TENSORS))
            .append_column("key", pa.array(ranks).cast(pa.string()))
            .append_column("index", pa.array(layer_indices))
        )

    def _reduce_over_prompts(self) -> pa.Table:
        """Write a tensor for each condition to the scratch file, and return their rows."""
        conditions = list(self._sums)
        token_counts = [self._token_counts[condition] for condition in conditions]
        for total, count in zip(self._sums.values(), token_counts, strict=True):
            reduced = total / count if self._spec.reduce == "mean" else total
            self._file.write(reduced.astype(np.float32).data)
        prompts = pa.nulls(len(conditions), pa.int32())
        return pa.table({"prompt": prompts, "condition": conditions, "n_tokens": token_counts})
