"""The hand-batched hooks, with every prompt cached up to a cell's first edited position.

A prompt's keys and values are computed once. Each cell then runs only its suffix, through all
layers of the model's own forward pass. `--peers bespoke` selects this baseline.
"""

from dataclasses import replace
from functools import partial
from itertools import product
from operator import itemgetter

import torch
from transformers import DynamicCache

from benchmarks.baselines.batched_hooks import (
    BatchedHooks,
    fork_cache,
    group_indices,
    split_into_batches,
)


class PrefixCachedHooks(BatchedHooks):
    SWEEPS = ("steer", "knockout", "patch", "compose", "prefix")
    """The other sweeps edit the first position or none, and are inherited."""

    def run_steer(self, sweep):
        hooks = self._create_steer_hooks(sweep, slice(-1, None))
        return self._run_sweep(sweep, hooks, self._score_answer, self._iterate_suffixes(sweep))

    def run_knockout(self, sweep):
        hooks = self._create_knockout_hooks(sweep)
        return self._run_sweep(sweep, hooks, self._score_answer, self._iterate_suffixes(sweep))

    def run_patch(self, sweep):
        # A negative position is the same in a prompt and in its suffix.
        length = len(self.tokenizer(sweep.texts[0]).input_ids)
        conditions = [(layer, position - length) for layer, position in sweep.conditions]
        sweep = replace(sweep, conditions=conditions)
        batches = self._iterate_suffixes(sweep, starts=[position for _, position in conditions])
        return self._run_sweep(sweep, self._create_patch_hooks(sweep), self._score_answer, batches)

    def run_compose(self, sweep):
        # The clean pass that gives the means also fills the caches.
        caches = list(self._iterate_empty_caches(sweep))
        states = [self._compute_last_states(sweep.layers, ids, cache) for _, ids, cache in caches]
        order = self.to_tensor([prompt for prompts, _, _ in caches for prompt in prompts]).argsort()
        hooks = self._create_compose_hooks(sweep, self._compose_means(torch.cat(states)[order]))
        measure = partial(self._generate, sweep.new_tokens)
        return self._run_sweep(sweep, hooks, measure, self._iterate_suffixes(sweep, caches=caches))

    def run_prefix(self, sweep):
        tokens, conditions = self.tokenizer(sweep.texts).input_ids, range(len(sweep.conditions))
        prefix_length, prefix_cache = self._cache_common_prefix(tokens)
        prompts_per_batch = max(self.batch_size // len(conditions), 1)

        def iterate_batches():
            for prompts in split_into_batches(range(len(tokens)), prompts_per_batch):
                middles = [tokens[prompt][prefix_length:-1] for prompt in prompts]
                shape = len(prompts), prefix_length
                prefix_mask = torch.ones(shape, dtype=torch.bool, device=self.model.device)
                cache = self._run_packed(middles, prefix_cache, prefix_mask).cache
                owners = self.to_tensor([i for i in prompts for _ in tokens[i][prefix_length:-1]])
                mask = torch.cat([prefix_mask, self.to_tensor(prompts)[:, None] == owners], dim=1)
                cells = list(product(prompts, conditions))
                last_ids = [tokens[prompt][-1:] for prompt, _ in cells]
                yield cells, None, last_ids, cache, mask.repeat_interleave(len(conditions), dim=0)

        def measure(*inputs):
            states = self._run_packed(*inputs).last_hidden_state.transpose(0, 1)
            return self._compute_answer_logprob(states)

        hooks = self._create_steer_hooks(sweep, slice(-1, None))
        return self._run_sweep(sweep, hooks, measure, iterate_batches())

    def _iterate_empty_caches(self, sweep):
        """Yields batches of equally long prompts: their indices, token ids and an empty cache."""
        tokens = self.tokenizer(sweep.texts).input_ids
        for bucket in group_indices(map(len, tokens)).values():
            for prompts in split_into_batches(bucket, self.batch_size):
                yield prompts, [tokens[i] for i in prompts], DynamicCache(config=self.model.config)

    def _iterate_filled_caches(self, sweep):
        for prompts, ids, cache in self._iterate_empty_caches(sweep):
            self._run_forward([row[:-1] for row in ids], cache)
            yield prompts, ids, cache

    def _iterate_suffixes(self, sweep, starts=None, caches=None):
        """Yields batches of cells, with their suffixes' token ids and their prefixes' cache.

        `starts` has each condition's first edited position, as a negative index; by default, −1.
        """
        conditions_by_start = group_indices(starts or [-1] * len(sweep.conditions))
        for prompts, ids, cache in caches or self._iterate_filled_caches(sweep):
            length = len(ids[0])
            for start, conditions in conditions_by_start.items():
                bucket = product(range(len(prompts)), conditions)
                for batch in split_into_batches(bucket, self.batch_size):
                    rows = self.to_tensor([row for row, _ in batch])
                    select_prefixes = itemgetter((rows, slice(None), slice(length + start)))
                    yield (
                        [(prompts[row], condition) for row, condition in batch],
                        length,
                        [ids[row][start:] for row, _ in batch],
                        fork_cache(cache, select_prefixes) if length + start else None,
                    )
