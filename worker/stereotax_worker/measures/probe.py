"""A state's inner product and cosine with given vectors."""

import numpy as np
import torch

from stereotax_schemas.specs.measures import Probe
from stereotax_worker.measures.base import (
    Columns,
    MeasureCost,
    Reduction,
    build_string_column,
    count_positions,
)
from stereotax_worker.measures.requests import CellBatch, ReadRequest
from stereotax_worker.measures.states import StateExecutor, StateTable
from stereotax_worker.tensor_ops.ragged import expand_ranges, split_evenly
from stereotax_worker.tensor_ops.resumable import Resumable
from stereotax_worker.tensor_ops.transfer import download, get_widest_float, upload


class ProbeExecutor(StateExecutor[Probe]):
    def estimate_cost(self, reads: list[ReadRequest]) -> MeasureCost:
        """Without the table, whose size depends on the prompt's vectors."""
        state_count = count_positions(reads) * len(self.layers)
        return MeasureCost(
            0,
            self.estimate_state_bytes(state_count, self.model.info.get_site_width(self.spec.site)),
        )

    def estimate_table_cost(self, reads: list[ReadRequest], vector_count: int) -> MeasureCost:
        row_count = count_positions(reads) * len(self.layers) * vector_count
        return MeasureCost(row_count, 256 * row_count)

    def start(self, batch: CellBatch) -> Reduction:
        requests = batch.request(self.get_reads)
        states = batch.record_states(requests, self.hook_indices)
        return lambda _: self._reduce(
            batch, StateTable.build(requests, states.values, states.indices)
        )

    def _reduce(self, batch: CellBatch, table: StateTable) -> Resumable[Columns]:
        payload, device = batch.payload, self.model.adapter.device
        prompts, prompt_indices = batch.group_by_prompt(table.requests.cells[table.request_indices])
        by_prompt = [payload.measure_vectors[self.spec.table][prompt] for prompt in prompts]
        vectors = [vector for prompt_vectors in by_prompt for vector in prompt_vectors]
        counts = np.array([len(prompt_vectors) for prompt_vectors in by_prompt], int)
        entries, vector_indices = expand_ranges(
            (counts.cumsum() - counts)[prompt_indices], counts[prompt_indices]
        )
        layouts = np.array([vector[1:] for vector in vectors], int).reshape(-1, 2)
        first_entries, per_layer = layouts[vector_indices].T
        ordinals = table.requests.ordinals[table.request_indices[entries]]
        vector_entries = (
            first_entries + table.layer_indices[entries] * per_layer + ordinals % per_layer
        )
        state_rows, vector_rows = upload(
            np.stack([table.rows[entries], payload.edits.vector_rows[vector_entries]]), device
        )

        matrix, dtype = self.upload_vectors(batch), get_widest_float(device)
        dots, norm_products = torch.zeros((2, len(entries)), dtype=dtype, device=device)
        for block in split_evenly(
            len(entries), max(self.model.scratch_bytes // (8 * matrix.shape[1]), 1)
        ):
            states, probes = (
                table.states[state_rows[block]].to(dtype),
                matrix[vector_rows[block]].to(dtype),
            )
            dots[block] = torch.linalg.vecdot(states, probes)
            norm_products[block] = states.norm(dim=1) * probes.norm(dim=1)
        dot, cosine = yield from download(dots, (dots / norm_products).clamp_(-1, 1))
        return self.get_location_columns(table, entries) | {
            "vector": build_string_column([vector[0] for vector in vectors], vector_indices),
            "dot": dot.astype(np.float64),
            "cosine": cosine.astype(np.float64),
        }
