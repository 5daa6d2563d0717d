"""Runs an experiment's chunks: small ones in one batch, and one that is too large in several."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from stereotax_schemas.errors import JobFailed
from stereotax_worker.engine.batching import (
    get_available_bytes,
    retry_with_split_batch,
    split_into_batches,
)
from stereotax_worker.engine.execution import run_batch
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.measures.base import Columns, MeasureExecutor
from stereotax_worker.measures.payload import ChunkPayload
from stereotax_worker.measures.registry import create_executors
from stereotax_worker.measures.requests import CellBatch
from stereotax_worker.measures.sequence_batch import SequenceBatch
from stereotax_worker.models.weight_cache import Artifacts, LensStore
from stereotax_worker.tensor_ops.resumable import Resumable, run_pipelined
from stereotax_worker.tensor_ops.serialization import serialize

_Executors = Mapping[ChunkPayload, Sequence[MeasureExecutor[Any]]]


class _TablePart(NamedTuple):
    payload: ChunkPayload
    name: str
    table: pa.Table


def run_chunks(
    model: LanguageModel, chunks: Sequence[bytes], artifacts: Sequence[Artifacts]
) -> Resumable[list[bytes]]:
    lenses = {owner: LensStore(model, owner) for owner in artifacts}
    payloads = [ChunkPayload.from_bytes(chunk) for chunk in chunks]
    executors = {
        payload: create_executors(model, payload.measures, lenses[owner])
        for payload, owner in zip(payloads, artifacts, strict=True)
    }
    tables = {payload: defaultdict[str, list[pa.Table]](list) for payload in payloads}

    def collect(results: list[list[_TablePart]]) -> None:
        for payload, name, table in (part for parts in results for part in parts):
            tables[payload][name].append(table)

    batches = (
        _Batch(model, executors, group, samples).run()
        for group in _group_payloads(model, payloads)
        for samples in _split_samples(model, group)
    )
    yield from run_pipelined(batches, collect)
    return [
        serialize({}, {name: pa.concat_tables(parts) for name, parts in by_name.items()})
        for by_name in tables.values()
    ]


def _group_payloads(
    model: LanguageModel, payloads: Sequence[ChunkPayload]
) -> Iterator[list[ChunkPayload]]:
    """Yield groups of payloads that may share a batch: either all generate, or none does."""
    for generates in (False, True):
        similar = [payload for payload in payloads if bool(payload.generate_specs) == generates]
        costs = np.array([(p.estimated_rows, p.estimated_bytes, 1) for p in similar]).reshape(-1, 3)
        for batch, _ in split_into_batches(model, costs, costs):
            yield similar[batch]


def _split_samples(model: LanguageModel, payloads: Sequence[ChunkPayload]) -> list[range]:
    """Where one chunk exceeds the memory budget, its samples run a few at a time."""
    count = max(getattr(spec, "samples", 1) for payload in payloads for spec in payload.measures)
    estimated_bytes = max(sum(payload.estimated_bytes for payload in payloads), 1)
    step = min(max(int(count * get_available_bytes(model) / estimated_bytes), 1), count)
    return [range(start, start + step) for start in range(0, count, step)]


class _Batch:
    """Cells that run together. It splits between units: a unit is a cell and its duplicates."""

    def __init__(
        self,
        model: LanguageModel,
        executors: _Executors,
        payloads: Sequence[ChunkPayload],
        samples: range,
    ) -> None:
        self._model, self._executors, self._samples = model, executors, samples
        self._unit_boundaries = {
            payload: np.append(np.flatnonzero(~payload.cells["is_duplicate"]), len(payload.cells))
            for payload in payloads
        }

    def run(self) -> Resumable[list[list[_TablePart]]]:
        unit_count = sum(len(boundaries) - 1 for boundaries in self._unit_boundaries.values())
        return retry_with_split_batch(self._run_units, 0, unit_count, self._make_error)

    def _run_units(self, start: int, stop: int) -> Resumable[list[_TablePart]]:
        cell_ranges = self._get_cell_ranges(start, stop)
        sequences, measures = SequenceBatch(list(cell_ranges)), []
        for payload, cells in cell_ranges.items():
            batch = CellBatch(sequences, payload, cells, self._samples)
            measures += [
                (payload, executor.spec.table, executor.start(batch))
                for executor in self._executors[payload]
                if self._samples.start < executor.sample_count
            ]
        results = yield from run_batch(
            self._model,
            sequences.build_input(),
            sequences.recorders,
            lambda output: [reduce(output) for _, _, reduce in measures],
        )
        return [
            _TablePart(payload, name, _build_table(payload, columns))
            for (payload, name, _), columns in zip(measures, results, strict=True)
        ]

    def _get_cell_ranges(self, start: int, stop: int) -> dict[ChunkPayload, range]:
        cell_ranges, offset = {}, 0
        for payload, boundaries in self._unit_boundaries.items():
            first, last = np.clip([start - offset, stop - offset], 0, len(boundaries) - 1)
            if first < last:
                cell_ranges[payload] = range(boundaries[first], boundaries[last])
            offset += len(boundaries) - 1
        return cell_ranges

    def _make_error(self, unit: int, reason: str) -> JobFailed:
        ((payload, cells),) = self._get_cell_ranges(unit, unit + 1).items()
        prompt, condition, _ = payload.cells[cells.start].tolist()
        name = payload.condition_names[condition]
        message = f'{payload.prompts[prompt].name} under condition "{name}" {reason}'
        return JobFailed(message, is_user_error=True)


def _build_table(payload: ChunkPayload, columns: Columns) -> pa.Table:
    cells = columns.pop("cell")
    return pa.table(
        {name: payload.cells[name][cells] for name in ("prompt", "condition")} | columns
    )
