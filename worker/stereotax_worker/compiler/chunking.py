"""Splits the ordered cells into chunks that fit the memory budget, and builds their payloads."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stereotax_schemas.specs.experiment import Experiment
from stereotax_worker.compiler.cells import ResolvedCells
from stereotax_worker.compiler.conditions import ConditionResolver
from stereotax_worker.compiler.edit_table_builder import EditTableBuilder
from stereotax_worker.compiler.measure_inputs import MeasureInputs
from stereotax_worker.engine.batching import Cost, split_into_batches
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.measures.capture import CAPTURE_COPIES
from stereotax_worker.measures.payload import CELL, ChunkPayload
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.resumable import Resumable

_MAX_CAPTURE_CHUNK_BYTES = 2**31


class ChunkPlan(NamedTuple):
    """A chunk, except for the values of its vectors."""

    cells: Array
    """`COSTED_CELL`, sorted by prompt."""
    cost: Cost
    prompt_indices: Array
    edit_builder: EditTableBuilder
    capture_bytes: float
    """An upper bound on the tensors in its partial result."""


class ChunkBuilder:
    def __init__(
        self,
        model: LanguageModel,
        experiment: Experiment,
        conditions: ConditionResolver,
        measures: MeasureInputs,
        resolved: ResolvedCells,
    ) -> None:
        self._model, self._experiment = model, experiment
        self._conditions, self._measures, self._resolved = conditions, measures, resolved

    def plan_chunks(self, max_seconds: float) -> Iterator[ChunkPlan]:
        """Lazily, so that the first chunk can run before the others are planned."""
        all_cells, capture_bytes = self._resolved.cells, self._resolved.capture_bytes
        # Captures go to the host, whose memory a GPU's budget does not bound.
        max_bytes = _MAX_CAPTURE_CHUNK_BYTES if capture_bytes > _MAX_CAPTURE_CHUNK_BYTES else np.inf
        for batch, cost in split_into_batches(
            self._model,
            all_cells["marginal_cost"],
            all_cells["standalone_cost"],
            max_flops=max_seconds * self._model.profile.flops,
            max_bytes=max_bytes,
            overhead_flops=all_cells["overhead_flops"],
            is_attached=all_cells["is_duplicate"],
            # CUDA idles while the first chunk is planned. Each covers planning one twice its size.
            first_scale=0.25 if self._model.info.device.startswith("cuda") else 1.0,
        ):
            cells = all_cells[batch].take(all_cells["prompt"][batch].argsort(kind="stable"))
            starts_prompt = np.diff(cells["prompt"], prepend=-1) > 0
            prompt_indices = cells["prompt"][starts_prompt]
            edit_builder = EditTableBuilder(
                self._model.info,
                self._conditions,
                cells["prompt"],
                cells["resolved_condition"],
                cells["is_noop"],
                sorted(self._measures.get_request_indices(prompt_indices.tolist())),
            )
            chunk_capture_bytes = min(cost.bytes / CAPTURE_COPIES, capture_bytes)
            yield ChunkPlan(cells, cost, prompt_indices, edit_builder, chunk_capture_bytes)

    def build_payload(self, plan: ChunkPlan, values: Sequence[Array]) -> Resumable[ChunkPayload]:
        """`values` are those of `plan.edit_builder.request_indices`."""
        measures, prompt_indices = self._measures, plan.prompt_indices.tolist()
        edits = yield from plan.edit_builder.build(values)
        locations = plan.edit_builder.measure_vector_locations
        condition_indices = np.unique(plan.cells["condition"]).tolist()
        return ChunkPayload(
            cells=plan.cells[["prompt", "condition", "is_duplicate"]].astype(CELL),
            condition_names={i: self._experiment.conditions[i].name for i in condition_indices},
            prompts=self._resolved.prompts.take(plan.prompt_indices),
            edits=edits,
            measures=measures.specs,
            tracked_tokens={
                table: {i: by_prompt[i] for i in prompt_indices}
                for table, by_prompt in measures.tracked_tokens.items()
            },
            measure_vectors={
                table: {
                    i: [(label, *locations[request]) for label, request in by_prompt[i].items()]
                    for i in prompt_indices
                }
                for table, by_prompt in measures.vector_requests.items()
            },
            last_hook_index=measures.last_hook_index,
            seed=self._experiment.seed,
            estimated_bytes=plan.cost.bytes,
            estimated_rows=plan.cost.rows,
        )
