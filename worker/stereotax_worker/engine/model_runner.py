"""The only loops over the model's blocks: forward, for prefill and decode, and backward."""

from collections.abc import Callable, Container, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from stereotax_schemas.specs.selectors import Site
from stereotax_worker.engine.backward import prepare_block_backward, recompute_block
from stereotax_worker.engine.editor import Editor
from stereotax_worker.engine.forward_context import ForwardContext, StepCounter
from stereotax_worker.engine.hooks import HOOKS_PER_LAYER, get_hook_index
from stereotax_worker.engine.input_batch import InputBatch
from stereotax_worker.engine.language_model import LanguageModel
from stereotax_worker.engine.mixers.attention import PackedAttention
from stereotax_worker.engine.mixers.base import Mixer
from stereotax_worker.engine.mixers.torch_attention import SDPA_BACKENDS
from stereotax_worker.engine.overflow import OverflowDetector
from stereotax_worker.engine.planner import Planner
from stereotax_worker.engine.prefix_tree import TokenBatch
from stereotax_worker.engine.recorders import Recorder
from stereotax_worker.engine.reference_sequences import ReferenceSequences
from stereotax_worker.tensor_ops.ragged import Array, iter_groups
from stereotax_worker.tensor_ops.resumable import Resumable
from stereotax_worker.tensor_ops.transfer import upload

MIXERS: dict[str, Callable[[LanguageModel, Array], Mixer]] = {"attention": PackedAttention}
"""By the names in `ModelAdapter.mixer_kinds`."""

YIELD_SECONDS = 0.25
"""A forward pass yields to the scheduler between layers, after about this much work."""


class ModelRunner:
    """Runs the passes of one batch. It shares no mutable tensor with any other batch.

    Arrays by sequence include the reference sequences, which `parents` maps to requested ones.
    """

    def __init__(
        self,
        model: LanguageModel,
        batch: InputBatch,
        recorders: Sequence[Recorder],
        overflow: OverflowDetector,
    ) -> None:
        self._model, self._recorders, self._overflow = model, recorders, overflow
        self._last_hook_index = batch.last_hook_index
        edit_set_ids = np.append(batch.edits.edit_set_ids, -1)[batch.cell_indices]
        references = ReferenceSequences(edit_set_ids, batch.edits.rows)
        self.parents = references.parents
        self.planner = Planner(references.edit_set_ids, batch.edits, batch.last_hook_index)
        self._editor = Editor(model, batch.edits, references)

        max_lengths = batch.get_required_lengths(batch.max_new_tokens)
        decode_steps = (max_lengths - batch.known_lengths).clip(min=0)[self.parents]
        kinds = model.adapter.mixer_kinds
        self._mixers = {kind: MIXERS[kind](model, decode_steps) for kind in dict.fromkeys(kinds)}
        self._rotary_tables = model.adapter.get_rotary_tables(int(max_lengths.max()))

    def prepare_pass(
        self, tokens: TokenBatch, start: Array, stop: Array, step_count: int = 1
    ) -> ForwardContext:
        """Plan a pass, install its hooks and upload its inputs. See `Planner.plan_forward`."""
        plan = self.planner.plan_forward(tokens, start, stop, step_count)
        self._context = context = ForwardContext(
            plan, StepCounter(step_count, self._model.adapter.device)
        )
        self._editor.install(context)
        for recorder in self._recorders:
            recorder.install(context)
        for mixer in self._mixers.values():
            mixer.prepare(context)
        self._check_output = self._overflow.install(context, self.parents)
        self._positions, self._row_sources = upload(
            np.stack([plan.positions[plan.row_nodes], plan.row_sources]), context.device
        )
        self._hooks = {
            hook_index: [hook for _, hook in sorted(entries, key=lambda entry: entry[0])]
            for hook_index, entries in context.hooks.items()
        }
        return context

    def run_forward(self, token_ids: Tensor) -> Resumable[Tensor]:
        """Run one step of the prepared pass, from the `token_ids` of its first layer's rows.

        Returns the residual stream after the last layer that is needed, [rows, width].
        """
        model, context, positions = self._model, self._context, self._positions
        if context.counter.limit > 1:
            positions = positions + context.counter.index
            for callback in context.step_callbacks:
                callback()
        distinct_tables = {id(tables): tables for tables in self._rotary_tables}
        rotary = {
            key: [table.index_select(0, positions)[None] for table in tables]
            for key, tables in distinct_tables.items()
        }
        self._hidden_states = model.adapter.embed(token_ids, positions[: len(token_ids)])
        rows_per_yield = YIELD_SECONDS * model.tokens_per_second * model.adapter.layer_count
        for group in iter_groups(np.cumsum(context.plan.row_counts) // rows_per_yield):
            yield None
            layers = range(group.start, group.stop)
            hooks = {i: self._hooks[i] for i in self._hooks if i // HOOKS_PER_LAYER in layers}
            with sdpa_kernel(SDPA_BACKENDS):
                model.hook_installer.trace(partial(self._run_layers, layers, rotary), hooks)
        output = self._hidden_states[0]
        del self._hidden_states
        self._check_output(output)
        return output

    def _run_layers(self, layers: range, rotary: dict[int, list[Tensor]]) -> None:
        model, adapter = self._model, self._model.adapter
        for layer in layers:
            row_count, previous_count = (
                self._context.plan.row_counts[layer],
                self._hidden_states.shape[1],
            )
            if row_count > previous_count:
                sources = self._row_sources[previous_count:row_count]
                forked = self._hidden_states.index_select(1, sources)
                self._hidden_states = torch.cat([self._hidden_states, forked], dim=1)
            if (hook_index := layer * HOOKS_PER_LAYER) in self._hooks:
                model.hook_installer.modules[hook_index](self._hidden_states[0])
            if hook_index == self._last_hook_index:
                break
            device = adapter.block_devices[layer]
            layer_rotary = [
                t[:, :row_count].to(device) for t in rotary[id(self._rotary_tables[layer])]
            ]
            blocks = model.kernels.blocks
            run_block = blocks[layer] if blocks else partial(adapter.run_block, layer)
            callbacks = _LayerCallbacks(
                model, layer, self._mixers[adapter.mixer_kinds[layer]], self._hooks
            )
            output = run_block(self._hidden_states.to(device), layer_rotary, callbacks)
            self._hidden_states = output.to(adapter.device)


class _LayerCallbacks:
    """Connects one call of a block to the pass's hooks and mixer, on the engine's device."""

    def __init__(
        self, model: LanguageModel, layer: int, mixer: Mixer, hook_indices: Container[int]
    ) -> None:
        self._model, self._layer, self._mixer, self._hook_indices = (
            model,
            layer,
            mixer,
            hook_indices,
        )

    def run_hook(self, site: Site, activation: Tensor) -> None:
        if (hook_index := get_hook_index(site, self._layer)) not in self._hook_indices:
            return
        original = self._model.adapter.select_site(site, activation)
        packed = original.to(self._model.adapter.device).contiguous()
        self._model.hook_installer.modules[hook_index](packed.flatten(1))
        if packed is not original:
            original.copy_(packed)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        inputs = (tensor.to(self._model.adapter.device) for tensor in (query, key, value))
        return self._mixer.mix(self._layer, *inputs).to(query.device)


def run_upcast_forward(model: LanguageModel, token_ids: Array) -> Resumable[Tensor]:
    """Every block's input [blocks, length, width] in float32, for one unedited sequence."""
    adapter, positions = model.adapter, np.arange(len(token_ids))
    rotary_tables = adapter.get_rotary_tables(len(token_ids), torch.float32)
    embedded = adapter.embed(*upload(np.stack([token_ids, positions]), adapter.device))
    block_inputs = [embedded[0].float()]
    for layer in range(adapter.layer_count - 1):
        yield None
        block_inputs.append(recompute_block(adapter, layer, block_inputs[-1], rotary_tables[layer]))
    return torch.stack(block_inputs)


def run_backward(
    model: LanguageModel,
    block_inputs: Tensor,
    gradients: list[Tensor],
    receive: Callable[[int, Sequence[Tensor]], None],
) -> Resumable[None]:
    """Backpropagate many gradients on the last block's output, for one unedited sequence.

    `block_inputs` [blocks, length, width] are those of the last blocks, which are recomputed.
    Each of `gradients` is [count, n, width], on the last n positions, and is replaced block by
    block; `receive(layer, gradients)` then sees those on the input of that layer's block.
    """
    adapter = model.adapter
    rotary_tables = adapter.get_rotary_tables(block_inputs.shape[1], block_inputs.dtype)
    for offset in range(1, len(block_inputs) + 1):
        layer = adapter.layer_count - offset
        backpropagate = prepare_block_backward(
            model, layer, block_inputs[-offset], rotary_tables[layer], gradients[0].shape[1]
        )
        for index, gradient in enumerate(gradients):
            yield None
            gradients[index] = backpropagate(gradient)
        receive(layer, gradients)
