"""Unembeds states in blocks, and reduces each block of logits on the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stereotax_worker.engine.kernels import fusable
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.engine.overflow import StateOverflowError
from stereotax_worker.models.adapter import ModelAdapter
from stereotax_worker.tensor_ops.ragged import Array, split_evenly
from stereotax_worker.tensor_ops.resumable import Resumable
from stereotax_worker.tensor_ops.transfer import download, upload

_SEGMENT_SIZE = 128
_MIN_RANKS_TO_SORT = 300
"""With more ranks than this to find in each row, sorting the row is faster than a scan for each."""


class Scores(NamedTuple):
    token_ids: Array
    logits: Array
    logprobs: Array
    ranks: Array
    """One plus the number of strictly larger logits; 0 if ranks were not requested."""


def get_logit_block_rows(model: LanguageModel) -> int:
    """How many rows of float32 logits fit into one scratch tensor."""
    return max(model.scratch_bytes // (4 * model.info.vocab_size), 1)


def score_tokens(
    model: LanguageModel,
    states: Tensor,
    rows: Array,
    token_ids: Array,
    *,
    with_ranks: bool = True,
    top_k: int = 0,
    soft_cap: bool = True,
) -> Resumable[tuple[Scores, Scores]]:
    """Score each token at its row of `states`, and each row's `top_k` best tokens [rows, top_k]."""
    vocab_size, block_rows = model.info.vocab_size, get_logit_block_rows(model)
    unique_pairs, pair_indices = np.unique(rows * vocab_size + token_ids, return_inverse=True)
    pair_rows, pair_tokens = np.divmod(unique_pairs, vocab_size)
    device_pairs = upload(np.stack([pair_rows, pair_tokens]), states.device)
    pair_scores = states.new_zeros((3, len(unique_pairs)), dtype=torch.float32)
    top_scores = states.new_zeros((2, len(states), top_k), dtype=torch.float32)
    top_tokens = states.new_zeros((len(states), top_k), dtype=torch.int64)
    gather_logprobs = model.kernels.get(_gather_logprobs)

    for block in split_evenly(len(states), block_rows):
        yield None
        logits = model.adapter.compute_logits(states[block], soft_cap)
        pairs = slice(*pair_rows.searchsorted([block.start, block.stop]))
        scored_rows, scored_tokens = device_pairs[0, pairs] - block.start, device_pairs[1, pairs]
        pair_scores[0, pairs] = pair_logits = logits[scored_rows, scored_tokens]
        if with_ranks:
            pair_scores[2, pairs] = _count_larger(
                model, logits, scored_rows, scored_tokens, pair_logits
            )
        if top_k:
            top_scores[0, block], top_tokens[block] = find_top_k(logits, top_k)
            top_rows = torch.arange(len(logits) * top_k, device=states.device) // top_k
            scored_rows = torch.cat([scored_rows, top_rows])
            scored_tokens = torch.cat([scored_tokens, top_tokens[block].flatten()])
        logprobs = gather_logprobs(logits, scored_rows, scored_tokens)
        pair_scores[1, pairs] = logprobs[: len(pair_logits)]
        top_scores[1, block] = logprobs[len(pair_logits) :].view(len(logits), top_k)
        del logits

    *scores, best_tokens = yield from download(pair_scores, top_scores, top_tokens)
    (logit, logprob, larger_counts), (top_logit, top_logprob) = map(_check_finite, scores)
    ranks = larger_counts.astype(np.int64) + with_ranks
    is_new_rank = np.ones(top_logit.shape, bool)
    is_new_rank[:, 1:] = top_logit[:, 1:] < top_logit[:, :-1]
    top_ranks = np.maximum.accumulate(is_new_rank * np.arange(1, top_k + 1), axis=1)
    return (
        Scores(token_ids, logit[pair_indices], logprob[pair_indices], ranks[pair_indices]),
        Scores(best_tokens, top_logit, top_logprob, top_ranks),
    )


def compute_kl(
    model: LanguageModel, states: Tensor, clean_rows: Array, edited_rows: Array
) -> Resumable[Array]:
    """KL(clean ‖ edited) between the next-token distributions of pairs of rows of `states`."""
    unique_pairs, pair_indices = np.unique(
        clean_rows * len(states) + edited_rows, return_inverse=True
    )
    pair_rows = np.stack(np.divmod(unique_pairs, len(states)))
    differing = np.flatnonzero(pair_rows[0] != pair_rows[1])
    results = states.new_zeros(len(differing), dtype=torch.float32)
    for block in split_evenly(len(differing), max(get_logit_block_rows(model) // 3, 1)):
        yield None
        rows, inverse = np.unique(pair_rows[:, differing[block]], return_inverse=True)
        logits = model.adapter.compute_logits(states[upload(rows, states.device)])
        results[block] = model.kernels.get(_compute_pair_kl)(
            logits, *upload(inverse, states.device)
        )
        del logits
    divergences = np.zeros(len(unique_pairs))
    divergences[differing] = _check_finite(*(yield from download(results))).clip(min=0)
    return divergences[pair_indices]


def find_top_k(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, among only the segments with the largest maxima, which are much faster to find."""
    vocab_size = logits.shape[1]
    if vocab_size < 4 * count * _SEGMENT_SIZE:
        return logits.topk(count)
    maxima = logits.unfold(1, _SEGMENT_SIZE, _SEGMENT_SIZE).amax(dim=2)
    segment_starts = maxima.topk(count, sorted=False).indices * _SEGMENT_SIZE
    token_ids = torch.arange(vocab_size, device=logits.device)
    in_segments = (segment_starts[:, :, None] + token_ids[:_SEGMENT_SIZE]).flatten(1)
    after_segments = token_ids[maxima.shape[1] * _SEGMENT_SIZE :].expand(len(logits), -1)
    candidates = torch.cat([in_segments, after_segments], dim=1)
    values, indices = logits.gather(1, candidates).topk(count)
    return values, candidates.gather(1, indices)


def _count_larger(
    model: LanguageModel, logits: Tensor, rows: Tensor, token_ids: Tensor, thresholds: Tensor
) -> Tensor:
    if len(rows) > _MIN_RANKS_TO_SORT * len(logits):
        not_larger = torch.searchsorted(logits.sort(dim=1).values, logits, right=True)
        return logits.shape[1] - not_larger[rows, token_ids]
    count_above, block_rows = model.kernels.get(_count_above), get_logit_block_rows(model)
    if count_above is _count_above:  # eager code copies the rows, which should stay in the cache
        block_rows = -(-block_rows // 8)
    counts = logits.new_empty(len(rows))
    for block in split_evenly(len(rows), block_rows):
        counts[block] = count_above(logits, rows[block], thresholds[block])
    return counts


def _check_finite(values: Array) -> Array:
    if not np.isfinite(values).all():
        raise StateOverflowError
    return values.astype(np.float64)


def create_random_logits(adapter: ModelAdapter, row_count: int) -> Tensor:
    return adapter.create_random(row_count, adapter.vocab_size, dtype=torch.float32)


def _create_pair_inputs(adapter: ModelAdapter, size: int) -> list[Tensor]:
    """Logits, and two arrays of indices that are valid as rows and as tokens."""
    indices = torch.arange(2 * size - (size == 1), device=adapter.device)
    limit = min(size, adapter.vocab_size)
    return [create_random_logits(adapter, size), indices % limit, indices // 2 % limit]


def _create_threshold_inputs(adapter: ModelAdapter, size: int) -> list[Tensor]:
    logits, rows, token_ids = _create_pair_inputs(adapter, size)
    return [logits, rows, logits[rows, token_ids]]


@fusable("logits", _create_pair_inputs)
def _gather_logprobs(logits: Tensor, rows: Tensor, token_ids: Tensor) -> Tensor:
    return logits.log_softmax(dim=1)[rows, token_ids]


@fusable("logits", _create_threshold_inputs)
def _count_above(logits: Tensor, rows: Tensor, thresholds: Tensor) -> Tensor:
    return logits.index_select(0, rows).gt_(thresholds[:, None]).sum(dim=1)


@fusable("logits", _create_pair_inputs)
def _compute_pair_kl(logits: Tensor, clean_rows: Tensor, edited_rows: Tensor) -> Tensor:
    logprobs = logits.log_softmax(dim=1)
    log_p, log_q = logprobs.index_select(0, clean_rows), logprobs.index_select(0, edited_rows)
    del logprobs
    log_ratio = log_p - log_q
    p, q = log_p.exp_(), log_q.exp_()
    # q − p sums to zero. It cancels the rounding of both normalisers, which would swamp a small KL.
    return q.sub_(p).addcmul_(p, log_ratio).sum(dim=1)
