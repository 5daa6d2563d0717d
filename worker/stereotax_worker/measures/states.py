"""Base classes of the measures that read a state at each of some layers and positions."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from torch import Tensor

from stereotax_schemas.specs.measures import LensMeasure, StateMeasure, ValueMeasure
from stereotax_schemas.validation.measures import get_measure_site
from stereotax_worker.engine.execution import BatchOutput
from stereotax_worker.engine.hooks import get_hook_index, get_hook_slot
from stereotax_worker.measures.base import Columns, MeasureExecutor, Reduction
from stereotax_worker.measures.requests import CellBatch, ReadRequest, RequestTable
from stereotax_worker.models.prompt_table import TokenizedPrompt
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.resumable import Resumable
from stereotax_worker.tensor_ops.transfer import upload

StateSpec = TypeVar("StateSpec", bound=StateMeasure)
ValueSpec = TypeVar("ValueSpec", bound=ValueMeasure)
LensSpec = TypeVar("LensSpec", bound=LensMeasure)


class StateTable(NamedTuple):
    """One entry for each state that was computed: by read request, then layer, then position."""

    requests: RequestTable
    request_indices: Array
    layer_indices: Array
    """Into the measure's layers."""
    rows: Array
    """Of `states`. The rows of one layer are adjacent, and no two layers share one."""
    states: Tensor

    @classmethod
    def build(cls, requests: RequestTable, states: Tensor, indices: Array) -> Self:
        """`indices` is [requests, layers]: rows of `states`, or -1."""
        request_indices, layer_indices = np.nonzero(indices >= 0)
        order = np.lexsort((layer_indices, requests.group_indices[request_indices]))
        request_indices, layer_indices = request_indices[order], layer_indices[order]
        keys = layer_indices * len(states) + indices[request_indices, layer_indices]
        unique_keys, rows = np.unique(keys, return_inverse=True)
        source_rows = unique_keys % max(len(states), 1)
        if not np.array_equal(source_rows, np.arange(len(states))):
            states = states[upload(source_rows, states.device)]
        return cls(requests, request_indices, layer_indices, rows, states)

    def split_by_layer(self, layers: tuple[int, ...]) -> list[tuple[int, slice]]:
        """Each layer with its rows of `states`."""
        row_layers = np.empty(len(self.states), np.int64)
        row_layers[self.rows] = self.layer_indices
        boundaries = row_layers.searchsorted(np.arange(len(layers) + 1)).tolist()
        return [(layer, slice(*boundaries[i : i + 2])) for i, layer in enumerate(layers)]


class StateExecutor(MeasureExecutor[StateSpec]):
    @property
    def hook_indices(self) -> list[int]:
        return [get_hook_index(get_measure_site(self.spec), layer) for layer in self.layers]

    def get_reads(self, prompt: TokenizedPrompt) -> list[ReadRequest]:
        return self.get_continuation_reads(prompt, self.spec.positions, "positions")

    def get_location_columns(self, table: StateTable, entries: Array) -> Columns:
        """The first columns of rows that come from these entries of `table`."""
        request_indices = table.request_indices[entries]
        return self.get_key_columns(table.requests, request_indices) | {
            "layer": np.array(self.layers)[table.layer_indices[entries]],
            "position": table.requests.positions[request_indices],
        }

    def upload_vectors(self, batch: CellBatch) -> Tensor:
        """The chunk's vectors at the measure's site."""
        matrix = batch.payload.edits.vectors[get_hook_slot(get_measure_site(self.spec))]
        return matrix.to_device(self.model.adapter.device)


class ValueExecutor(StateExecutor[ValueSpec]):
    """Reads states, or the spec's `vector` in their place."""

    @property
    def hook_indices(self) -> list[int]:
        return super().hook_indices if self.spec.vector is None else []

    def record_values(
        self, batch: CellBatch, requests: RequestTable
    ) -> Callable[[BatchOutput], tuple[Tensor, Array]]:
        """A function for the values, and for their rows [requests, layers] or -1."""
        if self.spec.vector is not None:
            return lambda output: self._get_vector_values(batch, requests, output)
        recorder = batch.record_states(requests, self.hook_indices)
        return lambda _: (recorder.values, recorder.indices)

    def _get_vector_values(
        self, batch: CellBatch, requests: RequestTable, output: BatchOutput
    ) -> tuple[Tensor, Array]:
        prompts, prompt_indices = batch.group_by_prompt(requests.cells)
        vectors = batch.payload.measure_vectors[self.spec.table]
        layouts = np.array([vectors[prompt][0][1:] for prompt in prompts])[prompt_indices]
        first_entries, per_layer = layouts.T[:, :, None]
        layer_offsets = np.arange(len(self.layers)) * per_layer
        entries = first_entries + layer_offsets + requests.ordinals[:, None] % per_layer
        rows, indices = np.unique(batch.payload.edits.vector_rows[entries], return_inverse=True)
        indices[requests.positions >= output.lengths[requests.sequences]] = -1
        return self.upload_vectors(batch)[upload(rows, self.model.adapter.device)], indices


class LensExecutorBase(ValueExecutor[LensSpec]):
    """Reads through a lens."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.lens = self.lenses.open(self.spec.lens, f"{self.path}.lens")
        self.lens.check_layers(self.layers, f"{self.path}.layers")

    def start(self, batch: CellBatch) -> Reduction:
        requests = batch.request(self.get_reads)
        get_values = self.record_values(batch, requests)
        return lambda output: self.reduce(batch, StateTable.build(requests, *get_values(output)))

    @abstractmethod
    def reduce(self, batch: CellBatch, table: StateTable) -> Resumable[Columns]: ...
