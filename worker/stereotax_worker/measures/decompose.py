"""A state as a non-negative sum of a few tokens' directions."""

import numpy as np

from stereotax_schemas.specs.measures import Decompose
from stereotax_worker.engine.logits import get_logit_block_rows
from stereotax_worker.measures.base import Columns, MeasureCost, count_positions
from stereotax_worker.measures.requests import CellBatch, ReadRequest
from stereotax_worker.measures.sparse_decomposition import decompose_states
from stereotax_worker.measures.states import LensExecutorBase, StateTable
from stereotax_worker.tensor_ops.ragged import split_evenly
from stereotax_worker.tensor_ops.resumable import Resumable
from stereotax_worker.tensor_ops.transfer import download, to_numpy


class DecomposeExecutor(LensExecutorBase[Decompose]):
    def estimate_cost(self, reads: list[ReadRequest]) -> MeasureCost:
        state_count = count_positions(reads) * len(self.layers)
        row_count = state_count * self.spec.k
        return MeasureCost(
            row_count, self.estimate_state_bytes(state_count) + 256 * row_count, row_count
        )

    def reduce(self, batch: CellBatch, table: StateTable) -> Resumable[Columns]:
        # The solver needs finite states, and the batch's overflow check precedes this wait's end.
        yield from download(table.states[:0].float())
        model, count, k = (
            self.model,
            len(table.states),
            min(self.spec.k, self.model.info.vocab_size),
        )
        results = np.zeros((count, k), np.int64), np.zeros((count, k)), np.zeros(count)
        solver_bytes = 8 * k * (model.info.width + 2 * k)  # a state's atoms and normal equations
        block_rows = min(get_logit_block_rows(model), max(model.scratch_bytes // solver_bytes, 1))
        for layer, rows in table.split_by_layer(self.layers):
            for block in split_evenly(rows.stop - rows.start, block_rows):
                tensors = yield from decompose_states(
                    model, self.lens, layer, table.states[rows][block], k
                )
                for result, tensor in zip(results, tensors, strict=True):
                    result[rows][block] = to_numpy(tensor)
        logit_indices, coefficients, explained = (result[table.rows] for result in results)
        entries, steps = np.nonzero(coefficients > 0)
        token_ids = self.lens.to_token_ids(logit_indices[entries, steps])
        return self.get_location_columns(table, entries) | {
            "token": model.tokenizer.decode_tokens(token_ids),
            "token_id": token_ids,
            "coefficient": coefficients[entries, steps],
            "explained": explained[entries],
        }
