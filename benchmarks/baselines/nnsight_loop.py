"""The sweeps as they are usually written: a loop with one nnsight trace for each cell."""

import time
from itertools import islice, product

import nnsight
import numpy as np
import torch

from benchmarks.baselines.batched_hooks import BatchedHooks
from benchmarks.sweeps import RELATIONS, count_cells


class NnsightLoop:
    """Runs the first `max_cells` cells of a sweep, or with None all of them."""

    def __init__(self, model, tokenizer, max_cells):
        self.model, self.tokenizer, self.max_cells = nnsight.NNsight(model), tokenizer, max_cells
        self.blocks = self.model.model.layers
        self._batched_hooks = BatchedHooks(model, tokenizer, 64)  # computes the means
        self._to_tensor = self._batched_hooks.to_tensor

    def time_sweep(self, name, sweep):
        """The seconds, extrapolated to all cells with the setup counted once, and the results."""
        start = time.perf_counter()
        with torch.inference_mode():
            results = getattr(self, f"run_{name}")(sweep)
        loop_seconds = time.perf_counter() - self._loop_start
        completed_fraction = len(results) / count_cells(sweep)
        return self._loop_start - start + loop_seconds / completed_fraction, results

    def run_steer(self, sweep):
        vector = self._to_tensor(sweep.vector)

        def apply_edit(prompt, strength):
            for layer in sweep.layers:
                self.blocks[layer].output[:, -1] += strength * vector

        return self._score_cells(sweep, apply_edit)

    run_prefix = run_steer

    def run_generate(self, sweep):
        vector = self._to_tensor(sweep.vector)

        def apply_edit(prompt, strength, step):
            for layer in sweep.layers:
                self.blocks[layer].output[:] += strength * vector

        return self._generate_cells(sweep, apply_edit)

    def run_compose(self, sweep):
        composed = self._batched_hooks.compute_composed_states(sweep)

        def apply_edit(prompt, relation, step):
            for i, layer in enumerate(() if step else sweep.layers):
                self.blocks[layer].output[0, -1] = composed[prompt // len(RELATIONS), relation, i]

        return self._generate_cells(sweep, apply_edit)

    def run_lens(self, sweep):
        results, causal_lm = [], self._batched_hooks.model
        for (_, tokens), _ in self._iterate_cells(sweep):
            states = []
            with self.model.trace(self._to_tensor([tokens]), use_cache=False, logits_to_keep=1):
                for block in self.blocks:
                    states.append(block.output[0, -1])
            logits = causal_lm.lm_head(causal_lm.model.norm(torch.stack(states)))
            results.append(logits.float().log_softmax(-1).topk(10)[0].flatten().tolist())
        return np.array(results)

    def run_knockout(self, sweep):
        all_offsets = self.tokenizer(sweep.texts, return_offsets_mapping=True).offset_mapping

        def apply_edit(prompt, window):
            (start, stop), offsets = sweep.spans[prompt], all_offsets[prompt]
            is_visible = self._to_tensor([a >= stop or b <= start for a, b in offsets])
            mask = is_visible.new_ones(1, 1, len(is_visible), len(is_visible)).tril()
            mask[0, 0, -1] = is_visible
            for layer in window:
                args, kwargs = self.blocks[layer].inputs
                self.blocks[layer].inputs = args, kwargs | {"attention_mask": mask}

        return self._score_cells(sweep, apply_edit)

    def run_patch(self, sweep):
        donor_states = []
        ids = self._to_tensor(self.tokenizer(sweep.donors).input_ids)
        with self.model.trace(ids, use_cache=False, logits_to_keep=1):
            for block in self.blocks:
                donor_states.append(block.output)

        def apply_edit(prompt, condition):
            layer, position = condition
            self.blocks[layer].output[0, position] = donor_states[layer][prompt, position]

        return self._score_cells(sweep, apply_edit)

    def run_heads(self, sweep):
        means = self._batched_hooks.compute_reference_means()

        def apply_edit(prompt, condition):
            layer, head = condition
            by_head = self.blocks[layer].self_attn.o_proj.input.unflatten(-1, means.shape[1:])
            by_head[:, :, head] = means[layer, head]

        return self._score_cells(sweep, apply_edit, use_loss=True)

    def _iterate_cells(self, sweep):
        cells = product(enumerate(self.tokenizer(sweep.texts).input_ids), sweep.conditions)
        self._loop_start = time.perf_counter()
        return islice(cells, self.max_cells)

    def _generate_cells(self, sweep, apply_edit):
        results = []
        for (prompt, tokens), condition in self._iterate_cells(sweep):
            ids, cache, new_ids = self._to_tensor([tokens]), None, []
            for step in range(sweep.new_tokens):
                with self.model.trace(ids, cache=cache, use_cache=True, logits_to_keep=1):
                    apply_edit(prompt, condition, step)
                    output = nnsight.save(self.model.output)
                ids, cache = output.logits.argmax(-1), output.cache
                new_ids.append(ids.item())
            results.append(new_ids)
        return np.array(results)

    def _score_cells(self, sweep, apply_edit, use_loss=False):
        results = []
        for (prompt, tokens), condition in self._iterate_cells(sweep):
            ids = self._to_tensor([tokens])
            with self.model.trace(ids, use_cache=False, logits_to_keep=0 if use_loss else 1):
                apply_edit(prompt, condition)
                logits = nnsight.save(self.model.output.logits[0].float())
            if use_loss:
                results.append(torch.nn.functional.cross_entropy(logits[:-1], ids[0, 1:]).item())
            else:
                results.append(logits[-1].log_softmax(-1)[self._batched_hooks.answer_id].item())
        return np.array(results)
