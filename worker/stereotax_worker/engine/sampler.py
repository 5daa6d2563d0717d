"""Chooses next tokens on the device.

The best token under Gumbel noise is a sample. Unlike a search of the cumulative distribution, it
changes under rounding only when the two best are nearly tied.
"""

import math

import torch
from torch import Tensor

from stereotax_schemas.specs.measures import Generate
from stereotax_worker.engine.kernels import fusable
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.engine.logits import create_random_logits, get_logit_block_rows
from stereotax_worker.models.adapter import ModelAdapter
from stereotax_worker.tensor_ops.ragged import split_evenly
from stereotax_worker.tensor_ops.rng import create_counters, draw_gumbel

_SMALLEST_OPTION = 1e-30
_NOISE_BLOCKS = 16
"""The noise of a block of logits is drawn in this many parts, since it passes through int64."""


def sample_tokens(
    model: LanguageModel, spec: Generate, states: Tensor, keys: Tensor, may_wait: bool
) -> Tensor:
    """A token for each row of `states`, with the noise of its entry in `keys`.

    `may_wait` lets the host wait for the device, which saves work and changes no result.
    """
    block_rows, token_ids = get_logit_block_rows(model), []
    for block in split_evenly(len(states), block_rows):
        logits = model.adapter.compute_logits(states[block])
        if not spec.temperature:
            token_ids.append(logits.argmax(dim=1))
            continue
        for part in split_evenly(len(logits), -(-block_rows // _NOISE_BLOCKS)):
            token_ids.append(_sample(model, spec, logits[part], keys[block][part], may_wait))
    return torch.cat(token_ids)


def _sample(
    model: LanguageModel, spec: Generate, logits: Tensor, keys: Tensor, may_wait: bool
) -> Tensor:
    vocab_size = logits.shape[1]
    if spec.top_k is not None and spec.top_k < vocab_size:
        threshold = logits.topk(spec.top_k, dim=1).values[:, -1:]
        logits = logits.masked_fill(logits < threshold, -torch.inf)
    temperature = logits.new_full((1,), max(spec.temperature, _SMALLEST_OPTION))
    counters = create_counters(vocab_size, logits.device)
    logits, noisy_logits = model.kernels.get(_add_noise)(logits, keys, counters, temperature)
    token_ids = noisy_logits.argmax(dim=1)
    if spec.top_p == 1:
        return token_ids
    probabilities = logits.softmax(dim=1)
    top_p = logits.new_full((1,), max(spec.top_p, _SMALLEST_OPTION))
    reject = model.kernels.get(_reject_outside_nucleus)
    for _ in range(_count_rejection_rounds(spec.top_p, vocab_size)):
        previous, token_ids = (
            token_ids,
            reject(logits, probabilities, noisy_logits, token_ids, top_p),
        )
        if may_wait and torch.equal(previous, token_ids):
            break
    return token_ids


def _count_rejection_rounds(top_p: float, vocab_size: int) -> int:
    """Enough that a token is left outside the nucleus with a probability under 1e-12.

    A rejection multiplies the remaining probability mass by at most a uniform variable, so the
    number of rejections is at most Poisson distributed.
    """
    mean = -math.log(max(top_p, 1 / vocab_size))
    return math.ceil(mean + 8 * math.sqrt(mean) + 8)


def _create_noise_inputs(adapter: ModelAdapter, size: int) -> list[Tensor]:
    logits, counters = (
        create_random_logits(adapter, size),
        create_counters(adapter.vocab_size, adapter.device),
    )
    return [
        logits,
        create_counters(size, adapter.device) // 3,
        counters,
        logits.new_full((1,), 0.7),
    ]


@fusable("sampler", _create_noise_inputs)
def _add_noise(
    logits: Tensor, keys: Tensor, counters: Tensor, temperature: Tensor
) -> tuple[Tensor, Tensor]:
    """The logits at this temperature, without and with noise."""
    scaled = (logits - logits.amax(dim=1, keepdim=True)) / temperature
    return scaled, draw_gumbel(keys, counters).add_(scaled)


def _create_rejection_inputs(adapter: ModelAdapter, size: int) -> list[Tensor]:
    logits = create_random_logits(adapter, size)
    token_ids = torch.arange(size, device=adapter.device) % adapter.vocab_size
    return [logits, logits.softmax(dim=1), logits.flip(1), token_ids, logits.new_full((1,), 0.8)]


@fusable("sampler", _create_rejection_inputs)
def _reject_outside_nucleus(
    logits: Tensor, probabilities: Tensor, noisy_logits: Tensor, token_ids: Tensor, top_p: Tensor
) -> Tensor:
    """Replace each token outside the nucleus by the best likelier one, with no sort."""
    is_likelier = logits > logits.gather(1, token_ids[:, None])
    is_outside = (probabilities * is_likelier).sum(dim=1) >= top_p
    best_likelier = torch.where(is_likelier, noisy_logits, -torch.inf).argmax(dim=1)
    return torch.where(is_outside, best_likelier, token_ids)
