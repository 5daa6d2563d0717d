"""The interface of a measure, and the parts that several measures share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from stereotax_schemas.specs.measures import (
    AnyMeasure,
    Attention,
    Generate,
    MeasureSpec,
    StateMeasure,
)
from stereotax_schemas.specs.selectors import Positions, as_selector
from stereotax_schemas.validation.measures import get_measure_site
from stereotax_worker.engine.execution import BatchOutput
from stereotax_worker.engine.hooks import get_hook_index
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.measures.positions import select_positions
from stereotax_worker.measures.requests import CellBatch, ReadRequest, RequestTable
from stereotax_worker.measures.sequence_batch import Branch
from stereotax_worker.models.prompt_table import TokenizedPrompt
from stereotax_worker.models.weight_cache import LensStore
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.resumable import Resumable

Spec = TypeVar("Spec", bound=MeasureSpec)

Columns = dict[str, Any]
"""Arrays of equal length. `cell` has each row's cell; a cell's rows are in their final order."""
Reduction = Callable[[BatchOutput], Resumable[Columns]]
"""Makes a measure's rows once the batch's passes are queued."""


class MeasureCost(NamedTuple):
    """What a measure costs in one cell."""

    result_rows: int
    """At most."""
    bytes: int
    unembedded_states: int = 0


class MeasureExecutor(ABC, Generic[Spec]):
    def __init__(
        self,
        spec: Spec,
        path: str,
        model: LanguageModel,
        measures: Sequence[AnyMeasure],
        lenses: LensStore,
    ) -> None:
        """`path` locates `spec` among the experiment's `measures`, for error messages."""
        self.spec, self.path, self.model, self.lenses = spec, path, model, lenses
        self._continuation: str | None = getattr(spec, "continuation", None)
        generate_specs = (measure for measure in measures if isinstance(measure, Generate))
        self._generate = next((m for m in generate_specs if m.table == self._continuation), None)

    @cached_property
    def layers(self) -> tuple[int, ...]:
        """Only for the kinds of measure that select layers."""
        assert isinstance(self.spec, Attention | StateMeasure)
        return self.model.info.resolve_layers(
            self.spec.layers, self.path, get_measure_site(self.spec)
        )

    @property
    def hook_indices(self) -> list[int]:
        """Where it reads, ascending."""
        return [get_hook_index("resid", self.model.info.n_layers - 1)]

    @property
    def sample_count(self) -> int:
        generate = self.spec if isinstance(self.spec, Generate) else self._generate
        return generate.samples if generate else 1

    @abstractmethod
    def get_reads(self, prompt: TokenizedPrompt) -> list[ReadRequest]:
        """What it reads in each cell of any prompt with this layout. May raise `InvalidSpec`."""

    @abstractmethod
    def estimate_cost(self, reads: list[ReadRequest]) -> MeasureCost: ...

    @abstractmethod
    def start(self, batch: CellBatch) -> Reduction:
        """Add the measure's requests and recorders to `batch`."""

    def get_continuation_reads(
        self, prompt: TokenizedPrompt, positions: Positions, field: str
    ) -> list[ReadRequest]:
        """A read for each sample of the measure's continuation, with its length as metadata."""
        branches, length = [Branch()], 0
        if self._generate:
            length, samples = self._generate.max_new_tokens, range(self._generate.samples)
            branches = [Branch(generate=self._generate.table, sample=i) for i in samples]
        elif self._continuation:
            answer = prompt.answers[self._continuation]
            branches, length = [Branch(answer)], len(answer)
            self.check_context_length(prompt, length, "continuation")
        selected = select_positions(as_selector(positions), prompt, length, f"{self.path}.{field}")
        return [ReadRequest(branch, selected, metadata=length) for branch in branches]

    def check_context_length(self, prompt: TokenizedPrompt, token_count: int, field: str) -> None:
        """Refuse a continuation of `token_count` tokens that would exceed the model's context."""
        description = f"{prompt.name} with the {token_count} tokens that follow it"
        path = f"{self.path}.{field}".rstrip(".")
        self.model.info.check_length(len(prompt.tokens) + token_count, path, description)

    def get_key_columns(self, requests: RequestTable, indices: Array) -> Columns:
        """The first columns of rows that come from these entries of `requests`."""
        columns = {"cell": requests.cells[indices]}
        if self._generate and self._generate.samples > 1:
            samples = np.array([read.branch.sample for read in requests.reads])
            columns["sample"] = samples[requests.read_indices[indices]]
        return columns

    def estimate_state_bytes(self, count: int, width: int | None = None) -> int:
        """For `count` recorded states, which are copied once, and their indices."""
        state_bytes = (width or self.model.info.width) * self.model.adapter.dtype.itemsize
        return count * (2 * state_bytes + 96)


def count_positions(reads: list[ReadRequest]) -> int:
    return sum(len(read.positions) for read in reads)


def build_list_column(values: Array, lengths: Array) -> pa.Array:
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int32), values)


def build_string_column(strings: Sequence[str], indices: Array) -> pa.Array:
    return pa.array(strings, pa.string()).take(indices)
