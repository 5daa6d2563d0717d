"""Attention weights between selected positions."""

from functools import partial

import numpy as np

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.measures import Attention
from stereotax_schemas.specs.selectors import as_selector
from stereotax_worker.engine.execution import BatchOutput
from stereotax_worker.engine.hooks import get_attention_hook_index
from stereotax_worker.engine.recorders import AttentionRecorder
from stereotax_worker.measures.base import (
    Columns,
    MeasureCost,
    MeasureExecutor,
    Reduction,
    count_positions,
)
from stereotax_worker.measures.positions import select_positions
from stereotax_worker.measures.requests import CellBatch, ReadRequest, RequestTable
from stereotax_worker.models.prompt_table import TokenizedPrompt
from stereotax_worker.tensor_ops.ragged import RaggedArray
from stereotax_worker.tensor_ops.resumable import Resumable
from stereotax_worker.tensor_ops.transfer import download


class AttentionExecutor(MeasureExecutor[Attention]):
    """A read's positions are the queries, and its metadata the keys."""

    @property
    def hook_indices(self) -> list[int]:
        return [get_attention_hook_index(layer) for layer in self.layers]

    def get_reads(self, prompt: TokenizedPrompt) -> list[ReadRequest]:
        reads = self.get_continuation_reads(prompt, self.spec.queries, "queries")
        keys = select_positions(
            as_selector(self.spec.keys), prompt, reads[0].metadata, f"{self.path}.keys"
        )
        if not keys or keys[0] > reads[0].positions[-1]:
            raise InvalidSpec(
                f"{self.path}.keys: in {prompt.name} they all come after the queries, which "
                "cannot see them; choose earlier keys or later queries"
            )
        return [read._replace(metadata=keys) for read in reads]

    def estimate_cost(self, reads: list[ReadRequest]) -> MeasureCost:
        head_count = len(self.layers) * self.model.info.n_heads
        return MeasureCost(
            len(reads) * head_count, head_count * (8 * count_positions(reads) + 64 * len(reads))
        )

    def start(self, batch: CellBatch) -> Reduction:
        requests = batch.request(self.get_reads)
        keys = RaggedArray.from_lists([read.metadata for read in requests.reads])
        recorder = AttentionRecorder(
            requests.sequences, requests.positions, self.layers, requests.read_indices, keys
        )
        batch.sequences.recorders.append(recorder)
        return partial(self._reduce, requests, recorder)

    def _reduce(
        self, requests: RequestTable, recorder: AttentionRecorder, output: BatchOutput
    ) -> Resumable[Columns]:
        (weights,) = yield from download(recorder.values)
        groups, starts = requests.group_indices, requests.group_starts
        sums = np.zeros((len(starts), len(self.layers), self.model.info.n_heads))
        exists = requests.positions < output.lengths[requests.sequences]
        for column, rows in enumerate(recorder.indices[exists].T):
            np.add.at(sums[:, column], groups[exists], weights[rows].astype(np.float64))
        query_counts = np.bincount(groups, exists)
        group_indices, layer_indices, heads = np.indices(sums.shape).reshape(3, -1)
        return self.get_key_columns(requests, starts[group_indices]) | {
            "layer": np.array(self.layers)[layer_indices],
            "head": heads,
            "weight": (sums / query_counts[:, None, None]).reshape(-1),
        }
