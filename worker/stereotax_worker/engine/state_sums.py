"""Weighted sums of the states of donor prompts."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stereotax_schemas.specs.selectors import Site
from stereotax_worker.engine.edit_table import EditTable
from stereotax_worker.engine.execution import run_batch
from stereotax_worker.engine.forward_context import ForwardContext
from stereotax_worker.engine.hooks import get_hook_index
from stereotax_worker.engine.input_batch import InputBatch
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.engine.overflow import OverflowDetector
from stereotax_worker.engine.prefix_tree import TokenBatch
from stereotax_worker.tensor_ops.ragged import Array, RaggedArray, split_evenly
from stereotax_worker.tensor_ops.resumable import Resumable
from stereotax_worker.tensor_ops.transfer import get_widest_float, upload

SiteLayers = tuple[Site, tuple[int, ...]]

SUM_TERM = np.dtype([("sum", "i8"), ("text", "i8"), ("position", "i8"), ("weight", "f8")])
"""Adds `weight` times the state of a text at `position` to the sum with this index."""


def sum_states(
    model: LanguageModel, texts: RaggedArray, terms: Mapping[SiteLayers, Array], edits: EditTable
) -> Resumable[dict[SiteLayers, tuple[Array, Tensor]]]:
    """Run `texts` (token ids) in one batch, and evaluate the `SUM_TERM` arrays in `terms`.

    Text i is cell i of `edits`, unless `edits` is empty. For each key, returns the ascending
    indices of the sums that have terms, and their values on the device in its widest float type,
    [layers, sums, site_width]. Raises `StateOverflowError`.
    """
    lengths = texts.lengths
    sequences, read_lengths = np.arange(len(lengths)), np.zeros_like(lengths)
    for site_terms in terms.values():
        np.maximum.at(read_lengths, site_terms["text"], site_terms["position"] + 1)
    batch = InputBatch(
        tokens=TokenBatch(texts.to_padded(sequences, int(lengths.max())), sequences),
        known_lengths=lengths,
        read_lengths=read_lengths,
        cell_indices=sequences if len(edits.edit_set_ids) else np.full_like(sequences, -1),
        edits=edits,
        last_hook_index=max(get_hook_index(site, max(layers)) for site, layers in terms),
    )
    recorders = {key: _SumRecorder(model, *key, site_terms) for key, site_terms in terms.items()}
    yield from run_batch(model, batch, list(recorders.values()))
    return {key: (recorder.sum_indices, recorder.sums) for key, recorder in recorders.items()}


class _SumRecorder:
    def __init__(
        self, model: LanguageModel, site: Site, layers: tuple[int, ...], terms: Array
    ) -> None:
        device, dtype = model.adapter.device, get_widest_float(model.adapter.device)
        width = model.info.get_site_width(site)
        self._hook_indices = [get_hook_index(site, layer) for layer in layers]
        self._terms, self._block_size = terms, max(model.scratch_bytes // (32 * width), 1)
        self.sum_indices, targets = np.unique(terms["sum"], return_inverse=True)
        self._targets = upload(targets, device)
        weights = terms["weight"].astype(np.float64 if dtype == torch.float64 else np.float32)
        self._weights = upload(weights, device)
        self.sums = self._weights.new_zeros((len(layers), len(self.sum_indices), width))

    def install(self, context: ForwardContext) -> None:
        nodes = context.plan.get_nodes(self._terms["text"], self._terms["position"])
        all_rows = context.plan.get_rows(np.array(self._hook_indices)[:, None], nodes)
        for hook_index, sums, rows in zip(
            self._hook_indices, self.sums, upload(all_rows, context.device), strict=True
        ):
            context.add_hook(hook_index, partial(self._add_terms, sums, rows))

    def finish(self, lengths: Array, overflow: OverflowDetector) -> None:
        pass

    def _add_terms(self, sums: Tensor, rows: Tensor, activation: Tensor) -> None:
        for block in split_evenly(len(rows), self._block_size):
            states = activation.index_select(0, rows[block]).to(sums.dtype)
            sums.index_add_(0, self._targets[block], states.mul_(self._weights[block, None]))
