"""How far each edit moved the state."""

import numpy as np

from stereotax_schemas.specs.measures import EditSize
from stereotax_worker.engine.edit_table import EditTable
from stereotax_worker.engine.hooks import get_site
from stereotax_worker.engine.recorders import EditNormRecorder
from stereotax_worker.measures.base import (
    Columns,
    MeasureCost,
    MeasureExecutor,
    Reduction,
    build_string_column,
)
from stereotax_worker.measures.requests import CellBatch, ReadRequest, RequestTable
from stereotax_worker.models.prompt_table import TokenizedPrompt
from stereotax_worker.tensor_ops.resumable import Resumable
from stereotax_worker.tensor_ops.transfer import download


class EditSizeExecutor(MeasureExecutor[EditSize]):
    """It reads wherever the edits are, so its hooks and its rows are counted with the edits."""

    @property
    def hook_indices(self) -> list[int]:
        return []

    def get_reads(self, prompt: TokenizedPrompt) -> list[ReadRequest]:
        return self.get_continuation_reads(prompt, "all", "continuation")

    def estimate_cost(self, reads: list[ReadRequest]) -> MeasureCost:
        return MeasureCost(0, 0)

    def start(self, batch: CellBatch) -> Reduction:
        # Computing the last position computes all, with no request for each.
        requests = batch.request(
            lambda prompt: [r._replace(positions=r.positions[-1:]) for r in self.get_reads(prompt)]
        )
        recorder = EditNormRecorder(requests.sequences, batch.sequences.edits)
        batch.sequences.recorders.append(recorder)
        return lambda _: self._reduce(requests, recorder, batch.sequences.edits)

    def _reduce(
        self, requests: RequestTable, recorder: EditNormRecorder, edits: EditTable
    ) -> Resumable[Columns]:
        (norms,) = yield from download(recorder.norms)
        request_indices, edit_rows, positions = recorder.applications
        rows = edits.rows.take(edit_rows)
        order = np.lexsort((positions, rows["hook_index"], rows["edit_index"], request_indices))
        rows, (change_norms, state_norms) = rows.take(order), norms[:, order].astype(np.float64)
        hook_indices, site_indices = np.unique(rows["hook_index"], return_inverse=True)
        return self.get_key_columns(requests, request_indices[order]) | {
            "edit": rows["edit_index"].astype(np.int64),
            "site": build_string_column([get_site(i) for i in hook_indices.tolist()], site_indices),
            "layer": rows["layer"].astype(np.int64),
            "position": positions[order],
            "delta_norm": np.where(rows["is_noop"], 0.0, change_norms),
            "state_norm": state_norms,
        }
