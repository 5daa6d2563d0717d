"""The prefix cache and the compiled blocks give the results of the hand-batched hooks."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.baselines.batched_hooks import BatchedHooks
from benchmarks.baselines.compiled_blocks import create_compiled_copy
from benchmarks.baselines.prefix_cache import PrefixCachedHooks
from benchmarks.sweeps import SWEEPS


@pytest.fixture(scope="module")
def model_and_tokenizer(model):
    causal_lm = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    return causal_lm, AutoTokenizer.from_pretrained(model)


def run_and_count_tokens(baseline, name, sweep):
    counts = []
    embedding = baseline.model.get_input_embeddings()
    handle = embedding.register_forward_pre_hook(lambda _, args: counts.append(args[0].numel()))
    with handle, torch.inference_mode():
        return getattr(baseline, f"run_{name}")(sweep), sum(counts)


@pytest.mark.parametrize("name", PrefixCachedHooks.SWEEPS)
def test_the_prefix_cache_gives_the_same_results_from_fewer_tokens(name, model_and_tokenizer):
    causal_lm, tokenizer = model_and_tokenizer
    sweep = SWEEPS[name].build(causal_lm.config, tokenizer, 3 if name == "patch" else 1)
    if name != "patch":  # so that lengths differ, and prompts are not run in their order
        sweep.texts[:] = [text + " not" * (i % 3) for i, text in enumerate(sweep.texts)]
    expected, all_tokens = run_and_count_tokens(BatchedHooks(causal_lm, tokenizer, 64), name, sweep)
    actual, cached_tokens = run_and_count_tokens(
        PrefixCachedHooks(causal_lm, tokenizer, 13), name, sweep
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert cached_tokens < 0.7 * all_tokens


def test_the_prefix_cache_lists_the_sweeps_that_it_overrides():
    assert set(PrefixCachedHooks.SWEEPS) == {
        name for name in SWEEPS if f"run_{name}" in vars(PrefixCachedHooks)
    }


@pytest.fixture(scope="module")
def compiled_lm(model_and_tokenizer):
    return create_compiled_copy(model_and_tokenizer[0])


@pytest.mark.parametrize("name", SWEEPS)
def test_compiled_blocks_give_the_same_results_without_recompiling(
    name, model_and_tokenizer, compiled_lm, monkeypatch
):
    causal_lm, tokenizer = model_and_tokenizer
    sweep = SWEEPS[name].build(causal_lm.config, tokenizer, 1)
    if name == "generate":
        sweep.new_tokens = 4
    with torch.inference_mode(), torch.compiler.set_stance("fail_on_recompile"):
        expected = getattr(BatchedHooks(causal_lm, tokenizer, 64), f"run_{name}")(sweep)
        monkeypatch.delattr(type(causal_lm.model.layers[0]), "forward")  # no block may run eagerly
        actual = getattr(BatchedHooks(compiled_lm, tokenizer, 32), f"run_{name}")(sweep)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_block_with_a_hook_inside_its_graphs_runs_eagerly(model_and_tokenizer, compiled_lm):
    logits = []
    for causal_lm in (compiled_lm, model_and_tokenizer[0]):
        hook = causal_lm.model.layers[1].mlp.register_forward_hook(lambda *args: -args[-1])
        with hook, torch.inference_mode():
            logits.append(causal_lm(torch.tensor([[5, 6, 7], [8, 9, 10]])).logits)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
