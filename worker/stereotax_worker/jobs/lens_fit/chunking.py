"""Splits a fit into chunks: a block of the Jacobians' rows, summed over prompts of one half."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stereotax_worker.engine.batching import split_into_batches
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.jobs.steps import SLICE_SECONDS

_FORWARD_WEIGHT = 5
"""The prompts run forward again for each block of rows. That counts this many times in the
batcher's efficiency rule, which keeps it under 3% of a chunk."""
_MAX_STORED_BYTES = 8 * 2**30
"""Each group of prompts stores a whole lens until the end. Past this, the groups get larger."""


class FitChunk(NamedTuple):
    rows: range
    half: int
    prompts: list[int]
    seconds: float


def split_fit(
    model: LanguageModel,
    lengths: dict[int, int],
    text_hashes: dict[int, str],
    skip_first: int,
    layers: Sequence[int],
) -> Iterator[FitChunk]:
    """Both dicts are by usable prompt. The chunks of a block of rows are consecutive."""
    width, layer_count = model.info.width, model.info.n_layers
    halves = _split_halves(text_hashes)
    max_groups = max(_MAX_STORED_BYTES // (2 * 4 * len(layers) * width**2), 1)
    min_prompts = math.ceil(max(map(len, halves)) / max_groups)

    mean_length = round(sum(lengths.values()) / len(lengths))
    forward_seconds = (model.profile.overhead_rows + mean_length) / model.tokens_per_second
    # For one row of the Jacobians at one position.
    token_seconds = (layer_count - 1 - layers[0]) / layer_count / model.tokens_per_second
    position_count = mean_length - 1 - skip_first
    row_seconds, flops = position_count * token_seconds, model.profile.flops
    row_bytes = 4 * width * (position_count + 2 * len(layers))  # its gradient and its results
    row_costs = np.tile([0, row_bytes, row_seconds * flops], (width, 1))

    for rows, _ in split_into_batches(
        model,
        row_costs,
        row_costs,
        max_flops=SLICE_SECONDS / min_prompts * flops,
        overhead_flops=np.full(width, _FORWARD_WEIGHT * forward_seconds * flops),
    ):
        block = range(width)[rows]
        prompt_seconds = forward_seconds + len(block) * row_seconds
        group_size = max(int(SLICE_SECONDS / prompt_seconds), min_prompts)
        for half, members in enumerate(halves):
            for start in range(0, len(members), group_size):
                prompts = members[start : start + group_size]
                positions = sum(lengths[prompt] - 1 - skip_first for prompt in prompts)
                seconds = len(prompts) * forward_seconds + len(block) * positions * token_seconds
                yield FitChunk(block, half, prompts, seconds)


def _split_halves(text_hashes: dict[int, str]) -> list[list[int]]:
    """Distinct texts alternate. A text in both halves would inflate their agreement."""
    half_by_hash: dict[str, int] = {}
    halves: list[list[int]] = [[], []]
    for prompt, text_hash in text_hashes.items():
        halves[half_by_hash.setdefault(text_hash, len(half_by_hash) % 2)].append(prompt)
    return halves
