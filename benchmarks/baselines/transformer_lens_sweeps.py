"""The sweeps as a user of TransformerLens 4 would write them: a forward pass for each condition.

Prompts are sorted by length, and padded on the left into even batches. `transformer_lens_client`
runs this script, which answers each line of JSON with one and does not import Stereotax.
"""

import json
import math
import random
import sys
import time
from copy import copy
from functools import partial
from itertools import product
from os.path import commonprefix
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.patching import generic_activation_patch, layer_pos_patch_setter
from transformer_lens.tools.analysis.logit_lens import logit_readout
from transformer_lens.utilities import get_act_name
from transformers import AutoTokenizer


class TransformerLensSweeps:
    """`prepare_NAME` returns a sweep's batches, and a function to run one under a condition."""

    def __init__(self, model, device, dtype, answer, reference_texts, relation_count):
        options = {"device": device, "dtype": getattr(torch, dtype)}
        self.model = TransformerBridge.boot_transformers(model, **options).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(model)  # the bridge's own adds a BOS
        self.answer_id = self.tokenizer(answer, add_special_tokens=False).input_ids[0]
        self.reference_texts, self.relation_count = reference_texts, relation_count
        self.layers = range(self.model.cfg.n_layers)
        self.to_tensor = partial(torch.tensor, device=device)
        self.is_cuda = device.startswith("cuda")
        self.batch_tokens, self.logit_rows = (8192, 2048) if self.is_cuda else (512, 128)

    def prepare_steer(self, sweep):
        create_hooks = self._create_steer_hooks(sweep, slice(-1, None))
        return self._batch_texts(sweep.texts), lambda batch, s: self._score_answer(
            batch, create_hooks(s)
        )

    def prepare_generate(self, sweep):
        create_hooks = self._create_steer_hooks(sweep, slice(None))
        return self._batch_texts(sweep.texts), lambda batch, s: self._generate(
            sweep, batch, create_hooks(s)
        )

    def prepare_prefix(self, sweep):
        create_hooks = self._create_steer_hooks(sweep, slice(-1, None))
        tokens = self.tokenizer(sweep.texts).input_ids
        prefix = commonprefix(tokens)  # noqa: RUF071
        options = {"return_type": "logits_and_cache", "use_cache": True, "logits_to_keep": 1}
        _, prefix_cache = self.model(self.to_tensor([prefix]), **options)

        def run_batch(batch, strength):
            cache = copy(prefix_cache)
            cache.layers = [copy(layer) for layer in prefix_cache.layers]
            for layer in cache.layers:
                layer.keys = layer.keys.expand(len(batch.ids), -1, -1, -1)
                layer.values = layer.values.expand(len(batch.ids), -1, -1, -1)
            return self._score_answer(batch, create_hooks(strength), past_key_values=cache)

        return self._batch_tokens(tokens, cached_length=len(prefix)), run_batch

    def prepare_knockout(self, sweep):
        encoded = self.tokenizer(sweep.texts, return_offsets_mapping=True)
        keys = [
            [a < stop and b > start for a, b in offsets]
            for offsets, (start, stop) in zip(encoded.offset_mapping, sweep.spans, strict=True)
        ]
        batches = self._batch_tokens(encoded.input_ids)
        for batch in batches:
            batch.keys = self._pad_left([keys[i] for i in batch.prompts]).bool()

        def run_batch(batch, window):
            def mask_keys(scores, hook):
                scores[:, :, -1].masked_fill_(batch.keys[:, None], -torch.inf)
                return scores

            return self._score_answer(
                batch, [(get_act_name("attn_scores", i), mask_keys) for i in window]
            )

        return batches, run_batch

    def prepare_patch(self, sweep):
        batches, donors = self._batch_texts(sweep.texts), self.tokenizer(sweep.donors).input_ids
        for batch in batches:
            ids = self.to_tensor([donors[i] for i in batch.prompts])
            batch.donors = self._record_activations("resid_post", self.layers, ids)

        def run_batch(batch, *conditions):
            # The helper takes no arguments for the forward pass, so a hook drops unused logits.
            with self.model.hooks([("unembed.hook_in", lambda states, hook: states[:, -1:])]):
                return generic_activation_patch(
                    self.model,
                    batch.ids,
                    batch.donors,
                    self._compute_answer_logprob,
                    layer_pos_patch_setter,
                    "resid_post",
                    index_df=pd.DataFrame(conditions, columns=["layer", "pos"]),
                    reduce="none",
                ).values.flatten()

        return batches, run_batch

    def prepare_heads(self, sweep):
        sums, token_count = 0, 0
        for batch in self._batch_texts(self.reference_texts):
            cache = self._record_activations("z", self.layers, batch.ids, attention_mask=batch.mask)
            is_token = batch.mask.bool()
            sums += torch.stack([cache["z", i][is_token].float().sum(0) for i in self.layers])
            token_count += is_token.sum()
        means = sums / token_count

        def run_batch(batch, condition):
            layer, head = condition

            def lesion(z, hook):
                z[:, :, head] = means[layer, head]
                return z

            options = {"attention_mask": batch.mask, "return_type": "loss", "loss_per_token": True}
            hooks = [(get_act_name("z", layer), lesion)]
            losses = self.model.run_with_hooks(batch.ids, hooks, use_cache=False, **options)
            return losses.float().sum(1) / (batch.mask.sum(1) - 1)

        return self._batch_texts(sweep.texts), run_batch

    def prepare_compose(self, sweep):
        batches = self._batch_texts(sweep.texts)
        states = torch.cat([self._compute_last_states(sweep.layers, batch) for batch in batches])
        order = self.to_tensor([prompt for batch in batches for prompt in batch.prompts]).argsort()
        grid = states[order].float().unflatten(0, (-1, self.relation_count))
        composed = grid.mean(1, True) + grid.mean(0, True) - grid.mean((0, 1))

        def run_batch(batch, relation):
            patch_states = composed[self.to_tensor(batch.prompts) // self.relation_count, relation]

            def patch(index, states, hook):
                if states.shape[1] > 1:  # the prefill, not a decode step
                    states[:, -1] = patch_states[:, index]
                return states

            names = [get_act_name("resid_post", layer) for layer in sweep.layers]
            return self._generate(
                sweep, batch, [(n, partial(patch, i)) for i, n in enumerate(names)]
            )

        return batches, run_batch

    def prepare_lens(self, sweep):
        options = {"top_k": 10, "return_type": "log_probs", "chunk_size": self.logit_rows}

        def run_batch(batch, _):
            states = self._compute_last_states(self.layers, batch)
            return logit_readout(self.model, states, **options).values.flatten(1)

        return self._batch_texts(sweep.texts), run_batch

    @torch.inference_mode()
    def time_sweep(self, name, sweep, max_seconds):
        sweep, results_by_cell, completed_tokens = SimpleNamespace(**sweep), {}, 0
        count = len(sweep.conditions)
        self._score_answer(self._batch_tokens([[1] * 8] * 4)[0], []).tolist()  # warm-up
        start = time.perf_counter()
        batches, run_batch = getattr(self, f"prepare_{name}")(sweep)
        if self.is_cuda:
            torch.cuda.synchronize()
        loop_start = time.perf_counter()
        # Shuffled, so that a partial run is a fair sample. The patching helper takes a group.
        shuffled = random.Random(0).sample(range(count), count)
        groups = np.array_split(shuffled, math.ceil(count / 8) if name == "patch" else count)
        for group, batch in product(groups, batches):
            results = run_batch(batch, *(sweep.conditions[i] for i in group)).tolist()
            cells = [prompt * count + i for i in group.tolist() for prompt in batch.prompts]
            results_by_cell.update(zip(cells, results, strict=True))
            completed_tokens += len(group) * batch.ids.numel()
            loop_seconds = time.perf_counter() - loop_start
            if max_seconds is not None and loop_seconds > max_seconds:
                break
        completed_fraction = completed_tokens / (
            count * sum(batch.ids.numel() for batch in batches)
        )
        cells, results = zip(*sorted(results_by_cell.items()), strict=True)
        seconds = loop_start - start + loop_seconds / completed_fraction
        return {"seconds": seconds, "cells": cells, "results": results}

    def _batch_texts(self, texts):
        return self._batch_tokens(self.tokenizer(texts).input_ids)

    def _batch_tokens(self, tokens, cached_length=0):
        """Longest first, so that extrapolation by token count errs in the library's favour."""
        rows = [each[cached_length:] for each in tokens]
        order = sorted(range(len(rows)), key=lambda i: -len(rows[i]))
        token_count = sum(
            len(row) + cached_length / 10 for row in rows
        )  # each row gets a copy of the cache
        batches = []
        for prompts in np.array_split(
            order, min(math.ceil(token_count / self.batch_tokens), len(rows))
        ):
            ids = self._pad_left([rows[i] for i in prompts])
            mask = self._pad_left([[1] * len(rows[i]) for i in prompts])
            mask = torch.nn.functional.pad(mask, (cached_length, 0), value=1)
            batches.append(SimpleNamespace(prompts=prompts.tolist(), ids=ids, mask=mask))
        return batches

    def _pad_left(self, rows):
        length = max(map(len, rows))
        return self.to_tensor([[0] * (length - len(row)) + row for row in rows])

    def _create_steer_hooks(self, sweep, positions):
        vector = self.to_tensor(sweep.vector)

        def create_hooks(strength):
            delta = strength * vector

            def steer(states, hook):
                states[:, positions] += delta
                return states

            return [(get_act_name("resid_post", layer), steer) for layer in sweep.layers]

        return create_hooks

    def _record_activations(self, activation, layers, ids, **options):
        """The pass stops after the last of `layers`, and so computes no logits."""
        options |= {"names_filter": [get_act_name(activation, layer) for layer in layers]}
        options |= {"stop_at_layer": layers[-1] + 1, "use_cache": False}
        return self.model.run_with_cache(ids, **options)[1]

    def _compute_last_states(self, layers, batch):
        """[prompts, layers, width]"""
        cache = self._record_activations("resid_post", layers, batch.ids, attention_mask=batch.mask)
        return torch.stack([cache["resid_post", layer][:, -1] for layer in layers], dim=1)

    def _compute_answer_logprob(self, logits):
        return logits[:, -1].float().log_softmax(-1)[:, self.answer_id]

    def _score_answer(self, batch, hooks, **options):
        options |= {"attention_mask": batch.mask, "logits_to_keep": 1, "use_cache": False}
        return self._compute_answer_logprob(self.model.run_with_hooks(batch.ids, hooks, **options))

    def _generate(self, sweep, batch, hooks):
        options = {"do_sample": False, "stop_at_eos": False, "verbose": False}
        options |= {"attention_mask": batch.mask, "logits_to_keep": 1}
        with self.model.hooks(hooks):
            tokens = self.model.generate(batch.ids, sweep.new_tokens, **options)
        return tokens[:, -sweep.new_tokens :]


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    sweeps = TransformerLensSweeps(**json.loads(sys.stdin.readline()))
    print("{}", file=replies, flush=True)
    for line in sys.stdin:
        reply = sweeps.time_sweep(**json.loads(line))
        torch.cuda.empty_cache()  # the other implementations share the device
        print(json.dumps(reply), file=replies, flush=True)
