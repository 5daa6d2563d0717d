"""The main baseline: the sweeps batched by hand, with forward hooks on a Llama-like model.

Cells are bucketed by length, so there is no padding. Each row of a batch has its own edit, only
the required logits are computed, and results stay on the device until the end. Generation, and a
prefix that all prompts share, use a KV cache.

A sweep is two functions. `register_hooks(prompts, conditions, length)` takes each row's prompt
index and condition index, and returns hook handles. `measure(token_ids, ...)` runs the batch.
"""

from collections import defaultdict
from contextlib import ExitStack
from copy import copy
from functools import partial
from itertools import product
from os.path import commonprefix
from types import SimpleNamespace

import torch

from benchmarks.sweeps import ANSWER, REFERENCE_TEXTS, RELATIONS


def group_indices(keys):
    """The indices of each distinct key."""
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return groups


def split_into_batches(items, batch_size):
    items = list(items)
    return [items[start : start + batch_size] for start in range(0, len(items), batch_size)]


def fork_cache(cache, select=lambda states: states):
    """A copy of `cache` that can grow independently, with `select` of its keys and values."""
    forked = copy(cache)
    forked.layers = [copy(layer) for layer in cache.layers]
    for layer in forked.layers:
        layer.keys, layer.values = select(layer.keys), select(layer.values)
    return forked


def _register_no_hooks(*_):
    return []


class BatchedHooks:
    """Has a method `run_NAME` for each sweep."""

    def __init__(self, model, tokenizer, batch_size):
        self.model, self.tokenizer, self.batch_size = model, tokenizer, batch_size
        self.blocks = model.model.layers
        self.answer_id = tokenizer(ANSWER, add_special_tokens=False).input_ids[0]
        self.to_tensor = partial(torch.tensor, device=model.device)
        # On a CPU, logits in small blocks stay in the processor's cache and are much faster.
        self._logit_rows = 8192 if model.device.type == "cuda" else 128

    def run_steer(self, sweep):
        hooks = self._create_steer_hooks(sweep, slice(-1, None))
        return self._run_sweep(sweep, hooks, self._score_answer)

    def run_generate(self, sweep):
        hooks = self._create_steer_hooks(sweep, slice(None))
        return self._run_sweep(sweep, hooks, partial(self._generate, sweep.new_tokens))

    def run_prefix(self, sweep):
        tokens = self.tokenizer(sweep.texts).input_ids
        prefix_length, prefix_cache = self._cache_common_prefix(tokens)

        def measure(ids):
            mask = torch.ones(len(ids), prefix_length, dtype=torch.bool, device=self.model.device)
            output = self._run_packed([row[prefix_length:] for row in ids], prefix_cache, mask)
            states = output.last_hidden_state[0].unflatten(0, (len(ids), -1))
            return self._compute_answer_logprob(states)

        hooks = self._create_steer_hooks(sweep, slice(-1, None))
        return self._run_sweep(sweep, hooks, measure, self._iterate_batches(sweep, tokens))

    def run_compose(self, sweep):
        hooks = self._create_compose_hooks(sweep, self.compute_composed_states(sweep))
        return self._run_sweep(sweep, hooks, partial(self._generate, sweep.new_tokens))

    def run_knockout(self, sweep):
        return self._run_sweep(sweep, self._create_knockout_hooks(sweep), self._score_answer)

    def run_patch(self, sweep):
        return self._run_sweep(sweep, self._create_patch_hooks(sweep), self._score_answer)

    def run_lens(self, sweep):
        def measure(ids):
            states = self._compute_last_states(range(len(self.blocks)), ids).flatten(0, 1)
            top_logprobs = [
                self.model.lm_head(self.model.model.norm(rows)).float().log_softmax(-1).topk(10)[0]
                for rows in states.split(self._logit_rows)
            ]
            return torch.cat(top_logprobs).view(len(ids), -1)

        return self._run_sweep(sweep, _register_no_hooks, measure)

    def run_heads(self, sweep):
        means = self.compute_reference_means()

        def lesion(layer, rows, prompts, heads, module, args):
            by_head = args[0].unflatten(-1, means.shape[1:])
            by_head[rows, :, heads] = means[layer, heads, None]

        def register_hooks(prompts, conditions, length):
            return [
                self.blocks[layer].self_attn.o_proj.register_forward_pre_hook(
                    partial(lesion, layer, *indices)
                )
                for layer, indices in self._group_by_layer(sweep, prompts, conditions)
            ]

        return self._run_sweep(sweep, register_hooks, self._compute_loss)

    def compute_composed_states(self, sweep):
        """[operands, relations, layers, width]"""
        clean_sweep = SimpleNamespace(texts=sweep.texts, conditions=[None])
        measure = partial(self._compute_last_states, sweep.layers)
        return self._compose_means(self._run_cells(clean_sweep, _register_no_hooks, measure))

    def compute_reference_means(self):
        """[layers, heads, head_dim]. Right padding is harmless under a causal mask."""
        passages = sorted(self.tokenizer(list(REFERENCE_TEXTS)).input_ids, key=len)
        sums = [0] * len(self.blocks)

        def accumulate(layer, is_token, module, args):
            sums[layer] += (args[0] * is_token[..., None]).sum((0, 1), dtype=torch.float32)

        for batch in split_into_batches(passages, 24 if self.model.device.type == "cuda" else 4):
            length = len(batch[-1])
            is_token = self.to_tensor([[i < len(ids) for i in range(length)] for ids in batch])
            with ExitStack() as stack:
                for layer, block in enumerate(self.blocks):
                    hook = partial(accumulate, layer, is_token)
                    stack.enter_context(block.self_attn.o_proj.register_forward_pre_hook(hook))
                self._run_forward([ids + [0] * (length - len(ids)) for ids in batch])
        means = torch.stack(sums) / sum(map(len, passages))
        return means.unflatten(1, (self.model.config.num_attention_heads, -1)).to(self.model.dtype)

    def _compose_means(self, states):
        grid = states.float().unflatten(0, (-1, len(RELATIONS)))
        return (grid.mean(1, True) + grid.mean(0, True) - grid.mean((0, 1))).to(self.model.dtype)

    def _create_compose_hooks(self, sweep, composed_states):
        def register_hooks(prompts, conditions, length):
            operands = self.to_tensor(prompts) // len(RELATIONS)
            states = composed_states[operands, self.to_tensor(conditions)]
            pending = dict(zip(sweep.layers, states.unbind(1), strict=True))

            def patch(layer, module, args, output):
                if layer in pending:  # the prefill, not a decode step
                    output[:, -1] = pending.pop(layer)

            return [self.blocks[i].register_forward_hook(partial(patch, i)) for i in sweep.layers]

        return register_hooks

    def _create_knockout_hooks(self, sweep):
        all_offsets = self.tokenizer(sweep.texts, return_offsets_mapping=True).offset_mapping
        is_key = [
            [a < stop and b > start for a, b in offsets]
            for offsets, (start, stop) in zip(all_offsets, sweep.spans, strict=True)
        ]
        layers = range(len(self.blocks))
        in_window = self.to_tensor([[i in window for window in sweep.conditions] for i in layers])

        def register_hooks(prompts, conditions, length):
            shape = (len(layers), len(prompts), 1, length, length)
            masks = torch.ones(shape, dtype=torch.bool, device=self.model.device).tril()
            is_active = in_window[:, self.to_tensor(conditions), None]  # [layers, rows, 1]
            masks[:, :, 0, -1] = ~(is_active & self.to_tensor([is_key[i] for i in prompts]))

            def set_mask(layer, module, args, kwargs):
                return args, kwargs | {"attention_mask": masks[layer, :, :, -args[0].shape[1] :]}

            return [
                self.blocks[i].register_forward_pre_hook(partial(set_mask, i), with_kwargs=True)
                for i in {layer for index in set(conditions) for layer in sweep.conditions[index]}
            ]

        return register_hooks

    def _create_patch_hooks(self, sweep):
        donor_states = []
        with ExitStack() as stack:
            for block in self.blocks:
                handle = block.register_forward_hook(lambda m, a, out: donor_states.append(out))
                stack.enter_context(handle)
            self._run_forward(self.tokenizer(sweep.donors).input_ids)

        def patch(layer, rows, prompts, positions, module, args, output):
            output[rows, positions] = donor_states[layer][prompts, positions]

        def register_hooks(prompts, conditions, length):
            return [
                self.blocks[layer].register_forward_hook(partial(patch, layer, *indices))
                for layer, indices in self._group_by_layer(sweep, prompts, conditions)
            ]

        return register_hooks

    def _create_steer_hooks(self, sweep, positions):
        vector, strengths = self.to_tensor(sweep.vector), self.to_tensor(sweep.conditions)

        def register_hooks(prompts, conditions, length):
            delta = strengths[self.to_tensor(conditions), None, None] * vector

            def steer(module, args, output):
                output.view(len(delta), -1, len(vector))[:, positions] += delta

            return [self.blocks[layer].register_forward_hook(steer) for layer in sweep.layers]

        return register_hooks

    def _run_sweep(self, sweep, register_hooks, measure, batches=None):
        return self._run_cells(sweep, register_hooks, measure, batches).cpu().numpy()

    def _run_cells(self, sweep, register_hooks, measure, batches=None):
        cell_indices, results = [], []
        for cells, length, *inputs in batches or self._iterate_batches(sweep):
            with ExitStack() as stack:
                for handle in register_hooks(*zip(*cells, strict=True), length):
                    stack.enter_context(handle)
                results.append(measure(*inputs))
            cell_indices += [prompt * len(sweep.conditions) + index for prompt, index in cells]
        return torch.cat(results)[self.to_tensor(cell_indices).argsort()]

    def _iterate_batches(self, sweep, tokens=None):
        """Yields each batch's (prompt, condition) pairs, its prompts' length, and its token ids."""
        tokens = tokens or self.tokenizer(sweep.texts).input_ids
        for length, prompts in group_indices(map(len, tokens)).items():
            bucket = product(prompts, range(len(sweep.conditions)))
            for cells in split_into_batches(bucket, self.batch_size):
                yield cells, length, [tokens[prompt] for prompt, _ in cells]

    def _group_by_layer(self, sweep, prompts, conditions):
        """For conditions that are (layer, index): each layer with its rows, prompts and indices."""
        groups = defaultdict(list)
        for row, (prompt, condition) in enumerate(zip(prompts, conditions, strict=True)):
            layer, index = sweep.conditions[condition]
            groups[layer].append((row, prompt, index))
        return [(layer, self.to_tensor(entries).T) for layer, entries in groups.items()]

    def _run_forward(self, ids, cache=None):
        options = {"cache": cache, "use_cache": cache is not None}
        return self.model.model(self.to_tensor(ids), **options).last_hidden_state

    def _cache_common_prefix(self, tokens):
        """The length of the prefix that all prompts share, and its KV cache."""
        prefix = commonprefix(tokens)  # noqa: RUF071
        return len(prefix), self.model.model(self.to_tensor([prefix]), use_cache=True).cache

    def _run_packed(self, rows, cache, cache_mask):
        """Runs `rows` packed into one sequence, so that no row needs a copy of a long cache.

        Each row attends to itself, and to the cache under `cache_mask` [rows, cached tokens].
        """
        token_rows = self.to_tensor([i for i, row in enumerate(rows) for _ in row])
        own_mask = (token_rows[:, None] == token_rows).tril()
        mask = torch.cat([cache_mask[token_rows], own_mask], dim=1)[None]
        ids = self.to_tensor([[token for row in rows for token in row]])
        options = {"attention_mask": mask[None], "position_ids": mask.sum(-1) - 1}
        return self.model.model(ids, cache=fork_cache(cache), use_cache=True, **options)

    def _compute_last_states(self, layers, ids, cache=None):
        """[prompts, layers, width]"""
        states = []
        with ExitStack() as stack:
            for block in (self.blocks[layer] for layer in layers):
                handle = block.register_forward_hook(lambda m, a, out: states.append(out[:, -1]))
                stack.enter_context(handle)
            self._run_forward(ids, cache)
        return torch.stack(states, dim=1)

    def _score_answer(self, ids, cache=None):
        return self._compute_answer_logprob(self._run_forward(ids, cache))

    def _compute_answer_logprob(self, states):
        logprobs = self.model.lm_head(states[:, -1]).float().log_softmax(-1)
        return logprobs[:, self.answer_id].clone()  # a view would keep the whole tensor alive

    def _generate(self, token_count, ids, cache=None):
        tokens = [self.to_tensor(ids)]
        for _ in range(token_count):
            output = self.model(tokens[-1], cache=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = [*tokens, output.logits.argmax(-1)], output.cache
        return torch.cat(tokens[1:], dim=1)

    def _compute_loss(self, ids):
        states, rows = self._run_forward(ids), self._logit_rows
        inputs, targets = states[:, :-1].flatten(0, 1), self.to_tensor(ids)[:, 1:].flatten()
        losses = [
            torch.nn.functional.cross_entropy(self.model.lm_head(x).float(), y, reduction="none")
            for x, y in zip(inputs.split(rows), targets.split(rows), strict=True)
        ]
        return torch.cat(losses).view(len(ids), -1).mean(1)
