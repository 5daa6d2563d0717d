"""Generated text."""

from functools import partial

import numpy as np
import pyarrow as pa

from stereotax_schemas.specs.measures import Generate
from stereotax_worker.engine.execution import BatchOutput
from stereotax_worker.engine.input_batch import EOS, FINISH_REASONS
from stereotax_worker.measures.base import (
    Columns,
    MeasureCost,
    MeasureExecutor,
    Reduction,
    build_list_column,
    build_string_column,
    count_positions,
)
from stereotax_worker.measures.requests import CellBatch, ReadRequest, RequestTable
from stereotax_worker.measures.sequence_batch import Branch
from stereotax_worker.models.prompt_table import TokenizedPrompt
from stereotax_worker.tensor_ops.resumable import Resumable


class GenerateExecutor(MeasureExecutor[Generate]):
    def get_reads(self, prompt: TokenizedPrompt) -> list[ReadRequest]:
        spec, last = self.spec, len(prompt.tokens) - 1
        self.check_context_length(prompt, spec.max_new_tokens, "max_new_tokens")
        positions = range(last, last + spec.max_new_tokens)
        return [
            ReadRequest(Branch(generate=spec.table, sample=i), positions)
            for i in range(spec.samples)
        ]

    def estimate_cost(self, reads: list[ReadRequest]) -> MeasureCost:
        return MeasureCost(
            len(reads), self.estimate_state_bytes(len(reads)), count_positions(reads)
        )

    def start(self, batch: CellBatch) -> Reduction:
        # The decoder computes the later positions itself, for as long as each sequence goes on.
        requests = batch.request(
            lambda prompt: [r._replace(positions=r.positions[:1]) for r in self.get_reads(prompt)]
        )
        return partial(self._reduce, requests)

    def _reduce(self, requests: RequestTable, output: BatchOutput) -> Resumable[Columns]:
        yield None
        token_ids, counts, finish_reasons = (
            array[requests.sequences] for array in output.generated
        )
        all_tokens, text_tokens = (
            build_list_column(token_ids[np.arange(token_ids.shape[1]) < lengths[:, None]], lengths)
            for lengths in (counts, counts - (finish_reasons == EOS))
        )
        texts = self.model.tokenizer.decode_continuations(text_tokens.to_pylist())
        samples = np.array([read.branch.sample for read in requests.reads])
        return {
            "cell": requests.cells,
            "sample": samples[requests.read_indices],
            "text": pa.array(
                map(self._cut_at_stop, texts) if self.spec.stop else texts, pa.string()
            ),
            "token_ids": all_tokens,
            "finish": build_string_column(FINISH_REASONS, finish_reasons),
        }

    def _cut_at_stop(self, text: str) -> str:
        return text[
            : min((text.index(stop) for stop in self.spec.stop if stop in text), default=None)
        ]
