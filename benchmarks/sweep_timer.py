"""Times one sweep through every implementation, and checks that their results agree."""

import math
import statistics
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.attention import sdpa_kernel
from transformers import AutoTokenizer

from benchmarks.baselines.batched_hooks import BatchedHooks
from benchmarks.baselines.compiled_blocks import create_compiled_copy
from benchmarks.baselines.nnsight_loop import NnsightLoop
from benchmarks.baselines.prefix_cache import PrefixCachedHooks
from benchmarks.harness import copy_with_shared_weights
from benchmarks.report import time_call
from benchmarks.sweeps import SWEEPS, count_cells
from stereotax_worker.engine.mixers.torch_attention import SDPA_BACKENDS

TOLERANCE = {"float32": 1e-3, "bfloat16": 0.25, "float16": 0.05}
"""In nats; the baselines round their logits by up to 0.06 each in bfloat16. For generations, the
probability that two which agree so far diverge at the next token, as at a tie."""

HOOKS, COMPILED_HOOKS, PREFIX_CACHE = "hooks", "compiled-hooks", "bespoke"
LOOP, TRANSFORMER_LENS = "loop", "transformer-lens"


class SweepTimings(NamedTuple):
    seconds: dict[str, float]
    """By baseline and by lab label. An implementation that raised an error is absent."""
    differences: dict[str, float]
    """The largest from the hand-batched hooks, with the keys of `seconds`."""
    results: np.ndarray
    """Of the hand-batched hooks."""


@torch.inference_mode()
@sdpa_kernel(SDPA_BACKENDS)
def time_inference(function):
    """With the attention kernels that Stereotax allows itself."""
    return time_call(function)


def compute_difference(a, b):
    if a.dtype.kind != "i":
        return abs(a - b).max()
    is_agreeing = np.minimum.accumulate(a == b, axis=1)
    diverged_count = (~is_agreeing[:, -1]).sum()
    return diverged_count / (diverged_count + is_agreeing.sum())


def run_uncached(sweep, lab, model):
    lab._backend._models[model].reference_means.clear()
    return sweep.run(lab, model)


class SweepTimer:
    def __init__(self, model, causal_lm, labs, transformer_lens, arguments, failures):
        self._model, self._labs, self._arguments = model, labs, arguments
        self._transformer_lens, self._failures = transformer_lens, failures
        self._causal_lm, self.tokenizer = causal_lm, AutoTokenizer.from_pretrained(model)
        self._batched_baselines = {HOOKS: partial(BatchedHooks, causal_lm)}
        if PREFIX_CACHE in arguments.baselines:
            self._batched_baselines[PREFIX_CACHE] = partial(PrefixCachedHooks, causal_lm)
        if COMPILED_HOOKS in arguments.baselines:
            with failures.catch_errors(COMPILED_HOOKS):
                seconds, compiled_lm = time_call(partial(create_compiled_copy, causal_lm))
                print(f"The hooks' blocks compiled in {seconds:.1f} s.", flush=True)
                self._batched_baselines[COMPILED_HOOKS] = partial(BatchedHooks, compiled_lm)
        self._loop = None
        if LOOP in arguments.baselines:
            with failures.catch_errors(LOOP):
                # Wrapping a model in nnsight slows its plain forward pass a little.
                traced_lm = copy_with_shared_weights(causal_lm)
                self._loop = NnsightLoop(traced_lm, self.tokenizer, arguments.loop_cells)
        # Initializes the device's libraries, which would otherwise slow the first batch-size trial.
        time_inference(self._create_runner(HOOKS, "steer", self._build_sweep("steer", 1, 2), 1024))

    def prepare_sweep(self, name, scale=None):
        """The sweep, and for each batched baseline a warmed-up runner at its best batch size.

        Without `scale`, the sweep is enlarged until the hooks take `--least-seconds`.
        """
        min_seconds = 0 if scale else self._arguments.least_seconds
        scale, candidates = scale or 1, self._arguments.batch_tokens
        baselines = [
            p
            for p in self._batched_baselines
            if p != PREFIX_CACHE or name in PrefixCachedHooks.SWEEPS
        ]
        median_tokens = statistics.median_high(candidates)
        if min_seconds:  # a slow first run would end the enlargement early
            time_inference(
                self._create_runner(HOOKS, name, self._build_sweep(name, scale), median_tokens)
            )
        # Batch sizes are compared on a smaller sweep, if that fills the largest batch.
        for seconds in (min_seconds / 6, min_seconds):
            sweep, scale = self._enlarge_sweep(name, scale, median_tokens, seconds)
            sizes = [
                self._get_batch_size(baseline, name, sweep, max(candidates))
                for baseline in baselines
            ]
            if max(sizes) < count_cells(sweep):
                break
        best_tokens = {HOOKS: self._find_best_tokens(HOOKS, name, sweep)}
        for baseline in baselines[1:]:
            with self._failures.catch_errors(f"{name}, {baseline}"):
                best_tokens[baseline] = self._find_best_tokens(baseline, name, sweep)
        sweep, _ = self._enlarge_sweep(name, scale, best_tokens[HOOKS], min_seconds)
        return sweep, {p: self._create_runner(p, name, sweep, n) for p, n in best_tokens.items()}

    def time_sweep(self, name, sweep, runners):
        """Time `runners`, the labs and the other baselines. Logs each mismatch as a failure."""
        runners = dict(runners)
        for label, lab in self._labs.items():
            with self._failures.catch_errors(f"{name}, Stereotax ({label})"):
                runner = partial(run_uncached, sweep, lab, self._model)
                time_inference(runner)  # warm-up
                runners[label] = runner
        times, results = self._run_rounds(runners)
        seconds = {key: statistics.median(each) for key, each in times.items()}
        expected = results[HOOKS][0]
        differences = {
            key: np.max([compute_difference(actual, expected) for actual in each])
            for key, each in results.items()
        }
        if self._loop:
            with self._failures.catch_errors(f"{name}, {LOOP}"):
                runs = [
                    time_inference(partial(self._loop.time_sweep, name, sweep))[1] for _ in range(2)
                ]
                loop_seconds, actual = min(runs, key=lambda run: run[0])
                differences[LOOP] = compute_difference(actual, expected[: len(actual)])
                seconds[LOOP] = loop_seconds
        if baseline := self._transformer_lens:
            with self._failures.catch_errors(f"{name}, {TRANSFORMER_LENS}"):
                max_seconds = self._arguments.transformer_lens_seconds
                baseline_seconds, cells, actual = baseline.time_sweep(name, sweep, max_seconds)
                differences[TRANSFORMER_LENS] = compute_difference(actual, expected[cells])
                seconds[TRANSFORMER_LENS] = baseline_seconds
        for key, difference in differences.items():
            if not difference <= TOLERANCE[self._arguments.dtype]:
                self._failures.add(f"{name}: {key} differs from the hooks by {difference:.2g}")
        return SweepTimings(seconds, differences, expected)

    def _run_rounds(self, runners):
        """Each runner's times and results. They alternate, so that machine load affects all."""
        times, results = defaultdict(list), defaultdict(list)
        for _ in range(self._arguments.repeats):
            for key, runner in runners.items():
                if not times[key] or sum(times[key]) < self._arguments.repeat_seconds:
                    seconds, result = time_inference(runner)
                    times[key].append(seconds)
                    results[key].append(result)
        return times, results

    def _build_sweep(self, name, scale, max_prompts=None):
        sweep = SWEEPS[name].build(self._causal_lm.config, self.tokenizer, scale)
        sweep.texts = sweep.texts[:max_prompts]
        return sweep

    def _enlarge_sweep(self, name, scale, batch_tokens, min_seconds):
        sweep = self._build_sweep(name, scale)
        while min_seconds:
            seconds, _ = time_inference(self._create_runner(HOOKS, name, sweep, batch_tokens))
            if seconds >= min_seconds:
                break
            prompt_count = len(sweep.texts)
            scale = math.ceil(scale * min(1.25 * min_seconds / seconds, 16))
            sweep = self._build_sweep(name, scale)
            if len(sweep.texts) == prompt_count:
                raise ValueError(f"{name} cannot be enlarged to take {min_seconds} s")
        return sweep, scale

    def _find_best_tokens(self, baseline, name, sweep):
        """The baseline's fastest batch size, in tokens."""
        descending = sorted(self._arguments.batch_tokens, reverse=True)
        distinct = {self._get_batch_size(baseline, name, sweep, n): n for n in descending}
        # The trials end once the time has clearly passed its minimum. A CPU's times vary more.
        trials, max_ratio = [], 1.5 if self._arguments.device == "cpu" else 1.25
        for tokens in sorted(distinct.values()):
            runner = self._create_runner(baseline, name, sweep, tokens)
            try:
                seconds, _ = time_inference(runner)
                if seconds < 0.25:  # the first use of each shape would dominate so short a trial
                    seconds = min(seconds, time_inference(runner)[0])
                trials.append((seconds, tokens))
            except torch.OutOfMemoryError:
                if not trials:
                    raise
                break
            if trials[-1][0] > max_ratio * min(trials)[0]:
                break
        return min(trials)[1]

    def _create_runner(self, baseline, name, sweep, batch_tokens):
        batch_size = self._get_batch_size(baseline, name, sweep, batch_tokens)
        implementation = self._batched_baselines[baseline](self.tokenizer, batch_size)
        return partial(getattr(implementation, f"run_{name}"), sweep)

    def _get_batch_size(self, baseline, name, sweep, batch_tokens):
        length = np.mean([len(ids) for ids in self.tokenizer(sweep.texts[:200]).input_ids])
        length -= getattr(sweep, "prefix_length", 0)
        if baseline == PREFIX_CACHE:
            length = length / 2 if name == "patch" else 2
        return min(math.ceil(batch_tokens / length), count_cells(sweep))
