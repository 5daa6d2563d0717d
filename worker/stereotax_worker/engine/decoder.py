"""Generates tokens for a batch, from state that stays on the device.

A decode pass computes one position of each active sequence. There are two ways to schedule passes:

- Without graph capture, each pass has one step. The planner sees the sampled tokens, so sequences
  share rows for as long as their tokens happen to agree.
- With it, a pass has many steps, and all but the first are replayed. The planner then sees, in
  place of tokens, ids that are equal only where all future tokens must be. The host looks at the
  tokens every few steps, and plans again once half of the sequences have ended.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stereotax_schemas.specs.measures import Generate
from stereotax_worker.engine.forward_context import ForwardContext
from stereotax_worker.engine.input_batch import EOS, LENGTH, STOP, GeneratedTokens, InputBatch
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.engine.model_runner import ModelRunner
from stereotax_worker.engine.planner import ForwardPlan
from stereotax_worker.engine.prefix_tree import TokenBatch
from stereotax_worker.engine.sampler import sample_tokens
from stereotax_worker.models.tokenizer import Tokenizer
from stereotax_worker.tensor_ops.ragged import Array
from stereotax_worker.tensor_ops.resumable import Resumable, run_to_completion
from stereotax_worker.tensor_ops.rng import hash_integers
from stereotax_worker.tensor_ops.transfer import download, to_numpy, upload

STEPS_PER_HOST_CHECK = 8
_MIN_REPLAYS = 3
"""Capturing a step costs the host about as much as running it twice."""
_KEY_STRIDE = 0x2545F4914F6CDD1D
"""Added to a sequence's key for each token."""
_NEVER = 2**62


class _SamplingInputs(NamedTuple):
    """One sampling group in one pass. Sequences with the same row and key share a draw."""

    spec: Generate
    rows: Tensor
    keys: Tensor
    sequences: Tensor
    draw_indices: Tensor


class Decoder:
    def __init__(self, model: LanguageModel, batch: InputBatch) -> None:
        self._model, self._batch, device = model, batch, model.adapter.device
        self._is_multi_step = model.kernels.capture_graph is not None
        sequence_count = len(batch.known_lengths)
        # One row more, for the token of a step that only runs for the recorders.
        shape = (int(batch.max_new_tokens.max()) + 1, sequence_count)

        self._token_ids = torch.zeros(shape, dtype=torch.int64, device=device)
        self._last_token_ids = self._token_ids.new_zeros(sequence_count)
        self._token_count = self._token_ids.new_zeros(1)
        self._eos_counts = self._token_ids.new_full((sequence_count,), _NEVER)
        """How many tokens each sequence has up to its first end-of-text token."""
        self._eos_ids = upload(np.array(sorted(model.tokenizer.eos_token_ids), np.int64), device)

        self._queued_count = self._checked_count = 0
        self._host_token_ids = np.zeros(shape, np.int64)
        self._counts = batch.max_new_tokens.copy()
        """An upper bound on each sequence's tokens, which the host checks lower."""
        self._finish_reasons = np.full(sequence_count, LENGTH)
        self._draw_ids = np.zeros(sequence_count, np.int64)
        """Equal for sequences whose latest tokens came from the same draw."""

    def generate(
        self, runner: ModelRunner, prefill: ForwardPlan, states: Tensor
    ) -> Resumable[None]:
        """Queue all decode passes, after a `prefill` whose final states are `states`."""
        self._sample(self._prepare_sampling(prefill), states)
        del states
        self._count_step()
        computed = prefill.stop
        while (remaining := self._get_required_lengths(runner) - computed).max() > 0:
            context = self._prepare_pass(runner, computed, remaining)
            yield from self._run_pass(runner, context)
            computed = computed + (remaining > 0) * context.counter.completed

    def finish(self) -> Resumable[GeneratedTokens]:
        """Wait for the queued passes."""
        self._check_tokens(*(yield from download(*self._get_unchecked())))
        return GeneratedTokens(self._host_token_ids.T, self._counts, self._finish_reasons)

    def _get_required_lengths(self, runner: ModelRunner) -> Array:
        lengths: Array = self._batch.get_required_lengths(self._counts)[runner.parents]
        return lengths

    def _prepare_pass(self, runner: ModelRunner, start: Array, remaining: Array) -> ForwardContext:
        is_active, step_count = remaining > 0, 1
        token_ids = self._host_token_ids[self._queued_count - 1]
        if self._is_multi_step:
            limit = int(remaining[is_active].min())
            step_count = runner.planner.finder.count_uniform_steps(start, is_active, limit)
            edit_hashes = runner.planner.finder.hash_next_edits(start)[: len(self._draw_ids)]
            token_ids = hash_integers(self._draw_ids) + edit_hashes
        tokens = TokenBatch(token_ids[:, None], self._batch.token_sources[runner.parents])
        return runner.prepare_pass(tokens, start, start + is_active, step_count)

    def _run_pass(self, runner: ModelRunner, context: ForwardContext) -> Resumable[None]:
        plan, counter, profile = context.plan, context.counter, self._model.profile
        input_owners = plan.tree.owners[plan.row_nodes[: plan.row_counts[0]]]
        sources = upload(self._batch.token_sources[runner.parents[input_owners]], context.device)
        run_step = partial(self._run_step, runner, context, sources, self._prepare_sampling(plan))
        # With many rows, the host launches a step faster than the device computes it.
        is_launch_bound = plan.row_counts[-1] <= 4 * profile.overhead_rows
        capture_graph = self._model.kernels.capture_graph if is_launch_bound else None
        active_count, replay = int((plan.stop > plan.start).sum()), None

        while counter.completed < counter.limit:
            if capture_graph and counter.completed == 1 and counter.limit > _MIN_REPLAYS:
                replay = capture_graph(lambda: run_to_completion(run_step()))
            if replay:
                yield None
                replay()
            else:
                yield from run_step()
            counter.completed += 1
            if self._count_step():
                is_unfinished = self._get_required_lengths(runner) > plan.start + counter.completed
                unfinished_count = int(is_unfinished.sum())
                min_ended = max(unfinished_count, profile.overhead_rows // 4)
                if not unfinished_count or active_count - unfinished_count >= min_ended:
                    return

    def _run_step(
        self,
        runner: ModelRunner,
        context: ForwardContext,
        sources: Tensor,
        sampling: list[_SamplingInputs],
    ) -> Resumable[None]:
        """Reads and writes only tensors that exist before it, so that it can be replayed."""
        states = yield from runner.run_forward(self._last_token_ids.index_select(0, sources))
        self._sample(sampling, states)
        context.counter.index.add_(1)

    def _prepare_sampling(self, plan: ForwardPlan) -> list[_SamplingInputs]:
        inputs, device = [], self._model.adapter.device
        for spec, all_sequences, all_keys in self._batch.sampling_groups:
            is_sampling = self._counts[all_sequences] > self._queued_count
            sequences, keys = all_sequences[is_sampling], all_keys[is_sampling]
            if not len(sequences):
                continue
            rows = plan.rows[-1, plan.tree.leaf_indices[sequences]]
            key_ids = np.unique(keys, return_inverse=True)[1] if spec.temperature else 0
            _, first, draws = np.unique(
                rows * len(keys) + key_ids, return_index=True, return_inverse=True
            )
            self._draw_ids[sequences] = self._draw_ids.max() + 1 + draws
            arrays = rows[first], keys[first], sequences, draws
            inputs.append(_SamplingInputs(spec, *(upload(array, device) for array in arrays)))
        return inputs

    def _sample(self, sampling: list[_SamplingInputs], states: Tensor) -> None:
        for spec, rows, keys, sequences, draw_indices in sampling:
            step_keys = keys + self._token_count * _KEY_STRIDE if spec.temperature else keys
            group_states, may_wait = states.index_select(0, rows), not self._is_multi_step
            token_ids = sample_tokens(self._model, spec, group_states, step_keys, may_wait)
            self._last_token_ids.index_copy_(0, sequences, token_ids.index_select(0, draw_indices))
        self._token_ids.index_copy_(0, self._token_count, self._last_token_ids[None])
        self._token_count.add_(1)
        is_eos = (self._last_token_ids[:, None] == self._eos_ids).any(dim=1)
        self._eos_counts.clamp_(max=torch.where(is_eos, self._token_count, _NEVER))

    def _count_step(self) -> bool:
        """Count a queued step. If a host check is due, wait for the tokens and return True."""
        self._queued_count += 1
        if self._is_multi_step and self._queued_count % STEPS_PER_HOST_CHECK:
            return False
        if self._is_multi_step and self._queued_count >= self._counts.max():
            return False  # `finish` checks these without blocking
        self._check_tokens(*map(to_numpy, self._get_unchecked()))
        return True

    def _get_unchecked(self) -> tuple[Tensor, Tensor]:
        return self._token_ids[self._checked_count : self._queued_count], self._eos_counts

    def _check_tokens(self, new_token_ids: Array, eos_counts: Array) -> None:
        """End each sequence at its first stop string or end-of-text token."""
        self._host_token_ids[self._checked_count : self._queued_count] = new_token_ids
        for spec, sequences, _ in self._batch.sampling_groups:
            for count in (
                range(self._checked_count + 1, self._queued_count + 1) if spec.stop else ()
            ):
                running = sequences[self._counts[sequences] >= count]
                token_ids = self._host_token_ids[:count, running].T
                stopped = running[_find_stopped(self._model.tokenizer, spec.stop, token_ids)]
                self._counts[stopped], self._finish_reasons[stopped] = count, STOP
            if not spec.ignore_eos:
                ended = sequences[eos_counts[sequences] <= self._counts[sequences]]
                self._counts[ended], self._finish_reasons[ended] = eos_counts[ended], EOS
        self._checked_count = self._queued_count


def _find_stopped(tokenizer: Tokenizer, stop_strings: Sequence[str], token_ids: Array) -> Array:
    """The rows of `token_ids` whose last token completes a stop string."""
    # It ends in the last token, or in a character of which that token has only some bytes.
    endings = {"\ufffd", *(text[-1] for text in stop_strings)}
    last_ids = np.unique(token_ids[:, -1]).tolist()
    candidates = [
        token for token in last_ids if not endings.isdisjoint(tokenizer.decode_token(token))
    ]
    rows = np.flatnonzero(np.isin(token_ids[:, -1], candidates))
    texts = tokenizer.decode_continuations(token_ids[rows].tolist())
    is_stopped = [any(stop in text for stop in stop_strings) for text in texts]
    return np.compress(is_stopped, rows)
