"""A layer's residual stream, read through a lens, the final norm and the unembedding."""

from functools import partial
from typing import Any

import numpy as np
import torch

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.measures import LensReadout
from stereotax_worker.engine.logits import score_tokens
from stereotax_worker.measures.base import Columns, MeasureCost, count_positions
from stereotax_worker.measures.requests import CellBatch, ReadRequest
from stereotax_worker.measures.states import LensExecutorBase, StateTable
from stereotax_worker.tensor_ops.ragged import Array, RaggedArray
from stereotax_worker.tensor_ops.resumable import Resumable


class LensExecutor(LensExecutorBase[LensReadout]):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._transport = self.lens.transport
        if draw := self.spec.control_draw:
            if not self.lens.info or self.lens.info.control != "random":
                raise InvalidSpec(
                    f"{self.path}.control_draw: {draw} needs a random control lens; give "
                    "lens=lens.random_control(), or leave control_draw out"
                )
            self._transport = partial(self.lens.transport_redrawn, draw=draw)

    def estimate_cost(self, reads: list[ReadRequest]) -> MeasureCost:
        state_count = count_positions(reads) * len(self.layers)
        row_count = state_count * (self.spec.top_k + len(self.spec.tokens))
        return MeasureCost(
            row_count, self.estimate_state_bytes(state_count) + 256 * row_count, state_count
        )

    def reduce(self, batch: CellBatch, table: StateTable) -> Resumable[Columns]:
        lens, spec, states = self.lens, self.spec, table.states
        if lens.info and len(states):
            by_layer = table.split_by_layer(self.layers)
            states = torch.cat([self._transport(states[rows], layer) for layer, rows in by_layer])
        tracked_entries, tracked_ids = self._get_tracked_tokens(batch, table)
        tracked, top = yield from score_tokens(
            self.model,
            states.to(self.model.adapter.dtype),
            table.rows[tracked_entries],
            lens.to_logit_indices(tracked_ids),
            top_k=spec.top_k,
            soft_cap=spec.soft_cap,
        )

        entries = np.append(tracked_entries, np.repeat(np.arange(len(table.rows)), spec.top_k))
        logit_indices, logits, logprobs, ranks = (
            np.append(tracked_column, top_column.take(table.rows, axis=0))
            for tracked_column, top_column in zip(tracked, top, strict=True)
        )
        token_ids, vocab_size = lens.to_token_ids(logit_indices), self.model.info.vocab_size
        # Tracked rows come first, so they are the ones kept where a top token is also tracked.
        sort_keys = (entries * vocab_size + ranks - 1) * vocab_size + token_ids
        order = np.argsort(sort_keys, kind="stable")
        kept = order[np.diff(sort_keys[order], prepend=-1) > 0]
        token_ids = token_ids[kept]
        return self.get_location_columns(table, entries[kept]) | {
            "rank": ranks[kept],
            "token": self.model.tokenizer.decode_tokens(token_ids),
            "token_id": token_ids,
            "logit": logits[kept],
            "logprob": logprobs[kept],
            "tracked": kept < len(tracked_entries),
        }

    def _get_tracked_tokens(self, batch: CellBatch, table: StateTable) -> tuple[Array, Array]:
        """Each pair of an entry of `table` and a token that its prompt tracks."""
        prompts, prompt_indices = batch.group_by_prompt(table.requests.cells)
        by_prompt = batch.payload.tracked_tokens[self.spec.table]
        token_ids = RaggedArray.from_lists([by_prompt[prompt] for prompt in prompts])
        by_entry = token_ids.take(prompt_indices[table.request_indices])
        return np.repeat(np.arange(len(table.rows)), by_entry.lengths), by_entry.items
