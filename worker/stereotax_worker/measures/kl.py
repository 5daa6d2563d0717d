"""How far the edits move the next-token distribution."""

import numpy as np

from stereotax_schemas.specs.measures import KL
from stereotax_worker.engine.logits import compute_kl
from stereotax_worker.engine.recorders import StateRecorder
from stereotax_worker.measures.base import (
    Columns,
    MeasureCost,
    MeasureExecutor,
    Reduction,
    count_positions,
)
from stereotax_worker.measures.requests import CellBatch, ReadRequest, RequestTable
from stereotax_worker.models.prompt_table import TokenizedPrompt
from stereotax_worker.tensor_ops.resumable import Resumable


class KLExecutor(MeasureExecutor[KL]):
    def get_reads(self, prompt: TokenizedPrompt) -> list[ReadRequest]:
        edited = self.get_continuation_reads(prompt, self.spec.positions, "positions")
        return edited + [read._replace(branch=read.branch._replace(clean=True)) for read in edited]

    def estimate_cost(self, reads: list[ReadRequest]) -> MeasureCost:
        count = count_positions(reads)
        return MeasureCost(count // 2, self.estimate_state_bytes(count), count // 2)

    def start(self, batch: CellBatch) -> Reduction:
        requests = batch.request(self.get_reads)
        states = batch.record_states(requests, self.hook_indices)
        return lambda _: self._reduce(requests, states)

    def _reduce(self, requests: RequestTable, states: StateRecorder) -> Resumable[Columns]:
        rows = states.indices[:, 0]
        is_clean = np.array([read.branch.clean for read in requests.reads])[requests.read_indices]
        clean, edited = (np.flatnonzero((rows >= 0) & side) for side in (is_clean, ~is_clean))
        kl = yield from compute_kl(self.model, states.values, rows[clean], rows[edited])
        return self.get_key_columns(requests, edited) | {
            "position": requests.positions[edited],
            "kl": kl,
        }
