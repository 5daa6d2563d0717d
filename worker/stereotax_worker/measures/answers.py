"""Teacher-forced scores of each prompt's answers."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from stereotax_schemas.specs.measures import Answers
from stereotax_worker.engine.logits import score_tokens
from stereotax_worker.engine.recorders import StateRecorder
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
from stereotax_worker.models.words import find_first_word_token, is_whitespace_token
from stereotax_worker.tensor_ops.resumable import Resumable


class _AnswerMetadata(NamedTuple):
    name: str
    word_ordinal: int
    """The index, among the read's positions, of the first token that is not whitespace."""


class AnswersExecutor(MeasureExecutor[Answers]):
    def get_reads(self, prompt: TokenizedPrompt) -> list[ReadRequest]:
        reads, last = [], len(prompt.tokens) - 1
        for name, tokens in prompt.answers.items():
            first = find_first_word_token(self.model.tokenizer, tokens)
            start, stop = (first, first + 1) if self.spec.tokens == "first" else (0, len(tokens))
            self.check_context_length(prompt, stop, "")
            branch, positions = Branch(tokens[: stop - 1]), range(last + start, last + stop)
            metadata = _AnswerMetadata(name, first - start)
            reads.append(ReadRequest(branch, positions, tokens[start:stop], metadata))
        return reads

    def estimate_cost(self, reads: list[ReadRequest]) -> MeasureCost:
        distinct_states = count_positions(reads) - max(len(reads) - 1, 0)  # all share the first
        return MeasureCost(
            len(reads), self.estimate_state_bytes(count_positions(reads)), distinct_states
        )

    def start(self, batch: CellBatch) -> Reduction:
        requests = batch.request(self.get_reads)
        states = batch.record_states(requests, self.hook_indices)
        return lambda _: self._reduce(requests, states)

    def _reduce(self, requests: RequestTable, states: StateRecorder) -> Resumable[Columns]:
        scores, _ = yield from score_tokens(
            self.model, states.values, states.indices[:, 0], requests.targets
        )
        starts, token_counts = requests.group_starts, np.bincount(requests.group_indices)
        reads, answers = requests.read_indices[starts], [read.metadata for read in requests.reads]
        first_words = starts + np.array([answer.word_ordinal for answer in answers], int)[reads]
        tokens, token_indices = np.unique(requests.targets, return_inverse=True)
        is_space = np.array(
            [is_whitespace_token(self.model.tokenizer, t) for t in tokens.tolist()], bool
        )
        columns = {
            "cell": requests.cells[starts],
            "answer": build_string_column([answer.name for answer in answers], reads),
            "token_ids": build_list_column(requests.targets, token_counts),
            "token_logprobs": build_list_column(scores.logprobs, token_counts),
            "logprob": np.bincount(requests.group_indices, scores.logprobs).astype(np.float64),
            "logit": scores.logits[first_words],
            "rank": scores.ranks[first_words],
            "token_is_space": build_list_column(is_space[token_indices], token_counts),
        }
        if self.spec.tokens == "first":
            forced = [read.branch.forced for read in requests.reads]
            columns["forced_ids"] = pa.array(forced, pa.list_(pa.int64())).take(reads)
        return columns
