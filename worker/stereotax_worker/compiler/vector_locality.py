"""Moves prompts that read the same per-prompt vectors together, where that saves time.

A chunk holds a copy of every vector that it reads. If "The capital of Peru is" and "The currency of
Peru is" both read a mean for Peru, sorting by tokens puts them in different chunks, and the host
copies that mean twice. Making them adjacent saves a copy, but separates common prefixes.
"""

from collections.abc import Sequence

import numpy as np

from stereotax_worker.compiler.cell_templates import CellTemplate
from stereotax_worker.compiler.prefix_sort import sort_by_prefix
from stereotax_worker.engine.batching import get_available_bytes
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.tensor_ops.ragged import Array, RaggedArray
from stereotax_worker.tensor_ops.resumable import Resumable

_HOST_SECONDS_PER_BYTE = 1e-9
"""To gather, serialize, deserialize and upload a vector, by its `estimate_bytes`. Nominal."""


def cluster_prompts_by_vectors(
    model: LanguageModel,
    templates: Sequence[CellTemplate],
    template_indices: Array,
    tokens: RaggedArray,
    shared_lengths: Array,
    vector_set_ids: Array,
    vector_bytes: Array,
) -> Resumable[tuple[Array, Array]]:
    """A permutation of the prompts, possibly the identity, and their new `shared_lengths`.

    The arrays are [prompts], sorted by `tokens`. Prompts with the same per-prompt vectors, which
    take `vector_bytes`, have the same `vector_set_ids`, numbered in order of first occurrence.
    """
    order, new_shared_lengths = yield from sort_by_prefix(tokens, vector_set_ids)

    # Two prompts are in different chunks with a probability that grows with their distance.
    costs = np.array([template.cells["marginal_cost"].sum(axis=0) for template in templates])
    rows, byte_counts, _ = costs[template_indices].mean(axis=0)  # of one prompt
    chunks_per_prompt = max(
        rows / model.max_batch_rows, byte_counts / max(get_available_bytes(model), 1)
    )
    is_repeat = np.diff(vector_set_ids[order]) == 0  # [prompts - 1]
    old_copies = np.minimum(np.diff(order) * chunks_per_prompt, 1)
    saved_copies = is_repeat * (old_copies - min(chunks_per_prompt, 1))
    saved_seconds = _HOST_SECONDS_PER_BYTE * (saved_copies * vector_bytes[order[1:]]).sum()

    # A prefix that is no longer shared is computed again, also by each cell that may edit it.
    row_flops = np.array([each.cost_model.estimate_row_cost(0).flops for each in templates])
    cell_counts = np.array([len(each.cells) for each in templates])
    first_forks = np.array([each.cells["fork_position"].min() for each in templates])
    edits_prefix = first_forks[template_indices] < shared_lengths
    sequence_counts = 1 + edits_prefix * cell_counts[template_indices]
    position_flops = (sequence_counts * row_flops[template_indices])[order]
    lost_positions = (shared_lengths[order] - new_shared_lengths).clip(0)
    lost_seconds = (lost_positions * position_flops).sum() / model.profile.flops

    if saved_seconds > lost_seconds:
        return order, new_shared_lengths
    return np.arange(len(order)), shared_lengths
