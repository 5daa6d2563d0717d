"""The prompt's own negative log-likelihood."""

import numpy as np

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.measures import Loss
from stereotax_worker.engine.logits import score_tokens
from stereotax_worker.engine.recorders import StateRecorder
from stereotax_worker.measures.base import (
    Columns,
    MeasureCost,
    MeasureExecutor,
    Reduction,
    count_positions,
)
from stereotax_worker.measures.requests import CellBatch, ReadRequest, RequestTable
from stereotax_worker.measures.sequence_batch import Branch
from stereotax_worker.models.prompt_table import TokenizedPrompt
from stereotax_worker.tensor_ops.resumable import Resumable


class LossExecutor(MeasureExecutor[Loss]):
    def get_reads(self, prompt: TokenizedPrompt) -> list[ReadRequest]:
        if len(prompt.tokens) < 2:
            raise InvalidSpec(
                f"{self.path}: {prompt.name} is one token, so none of it is predicted; lengthen "
                'it, or set its bos to "always"'
            )
        return [ReadRequest(Branch(), range(len(prompt.tokens) - 1))]

    def estimate_cost(self, reads: list[ReadRequest]) -> MeasureCost:
        return MeasureCost(
            1, self.estimate_state_bytes(count_positions(reads)), count_positions(reads)
        )

    def start(self, batch: CellBatch) -> Reduction:
        requests = batch.request(self.get_reads)
        states = batch.record_states(requests, self.hook_indices)
        return lambda _: self._reduce(batch, requests, states)

    def _reduce(
        self, batch: CellBatch, requests: RequestTable, states: StateRecorder
    ) -> Resumable[Columns]:
        targets = batch.get_prompt_tokens(requests.cells, requests.positions + 1)
        scores, _ = yield from score_tokens(
            self.model, states.values, states.indices[:, 0], targets, with_ranks=False
        )
        token_counts = np.bincount(requests.group_indices)
        nll = -np.bincount(requests.group_indices, scores.logprobs) / token_counts
        return {"cell": requests.cells[requests.group_starts], "nll": nll, "n_tokens": token_counts}
