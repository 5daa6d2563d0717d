"""The compiled paths give the reference's results, compile only at load, and fall back safely."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import stereotax as sx
from stereotax_worker.engine import acceleration
from stereotax_worker.engine.compilation import compile_function
from tests.tiny import FAMILIES
from tests.worker.comparison import assert_matches, get_tables
from tests.worker.random_experiments import RandomExperiment
from tests.worker.specs import EVERY_MEASURE, ITALY, LONG, PROMPTS, knockout, patch, steer

PATHS = {"blocks", "edits", "kv_cache", "logits", "sampler", "backward"}
CUDA_PATHS = {"triton_attention", "cuda_graphs"}
# Each expert's rows depend on the data, except in the grouped product of bfloat16 on CUDA.
MOE_FALLBACKS = {"blocks", "backward", "cuda_graphs"}


@pytest.fixture(scope="module")
def compiled_lab(device):
    with sx.local(device, "float32", compile=True) as lab:
        yield lab


@pytest.mark.parametrize("family", [*FAMILIES, "granite", "opt"])
def test_random_experiments_match_the_reference(
    family, compiled_lab, tiny_model, reference_model, device, request
):
    info = compiled_lab.model(tiny_model(family))
    assert set(info.compile_fallbacks) <= (MOE_FALLBACKS if family == "qwen3_moe" else set())
    expected_paths = PATHS | (CUDA_PATHS if device == "cuda" else set())
    assert {*info.compiled, *info.compile_fallbacks} == expected_paths

    for seed in range((request.config.getoption("--seeds") + 5) // 6):
        experiment = RandomExperiment(
            reference_model(family), f"{family} {seed}", compiled_lab.upload
        )
        result = compiled_lab.run(experiment.spec, progress=False)
        actual = get_tables(result)
        assert_matches(actual, experiment.expected(actual))
        assert result.provenance["compiled"] == list(info.compiled)


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt2"])
def test_a_compiled_fit_gives_the_eager_lens(family, compiled_lab, lab, tiny_model):
    texts = [LONG["text"], "The cat sat on the mat", "The dog ran"]
    compiled, eager = (
        fitting_lab.fit_lens(tiny_model(family), texts, max_tokens=24, skip_first=1, progress=False)
        for fitting_lab in (compiled_lab, lab)
    )
    for layer, matrix in eager.matrices().items():
        np.testing.assert_allclose(compiled.matrices()[layer], matrix, atol=2e-5)


def test_compiled_sampling_draws_the_eager_tokens(compiled_lab, run):
    generate = {"kind": "generate", "max_new_tokens": 12, "temperature": 0.9, "top_p": 0.7}
    arguments = "llama", PROMPTS, [generate | {"samples": 5}], {"steered": [steer()]}
    assert run(*arguments, lab=compiled_lab)["generate"].equals(run(*arguments)["generate"])


def test_a_sweep_compiles_nothing_and_runs_no_eager_block(
    compiled_lab, run, tiny_model, monkeypatch
):
    compiled_lab.model(tiny_model("qwen3"))
    monkeypatch.delattr("torch._inductor.compile_fx.compile_fx")
    monkeypatch.delattr("stereotax_worker.models.adapter.ModelAdapter.run_block")
    if torch.cuda.is_available():
        monkeypatch.delattr("triton.runtime.jit.JITFunction._do_compile")
    conditions = {
        "inside": [patch(site="mlp_out"), {"kind": "lesion", "heads": [[2, 1]], "fill": "zero"}],
        "knockout": [knockout()],
        **{str(layer): [steer(layers=layer, positions="last")] for layer in range(4)},
    }
    sampled = {"kind": "generate", "name": "sampled", "max_new_tokens": 9, "temperature": 1}
    for prompts in ([ITALY], PROMPTS):
        run("qwen3", prompts, [*EVERY_MEASURE, sampled], conditions, lab=compiled_lab)
    run("qwen3", [{"token_ids": [5]}], [sampled], lab=compiled_lab)  # a single row


def test_a_path_that_disagrees_with_the_eager_one_is_not_used(
    create_lab, run_and_compare, tiny_model, monkeypatch, caplog
):
    def compile_wrongly(function, *_):
        def run_wrongly(*inputs):
            result = function(*inputs)
            for tensor in inputs[:1] if result is None else tree_leaves(result):
                tensor.mul_(2)
            return result

        return run_wrongly

    monkeypatch.setattr(acceleration, "compile_function", compile_wrongly)
    monkeypatch.setattr("stereotax_worker.engine.compiled_blocks.compile_function", compile_wrongly)
    lab = create_lab(compile=True)
    result = run_and_compare("llama", PROMPTS, EVERY_MEASURE, {"steered": [steer()]}, lab=lab)

    fallbacks = result.provenance["compile_fallbacks"]
    assert set(fallbacks) == PATHS
    assert all("differs from the eager result" in reason for reason in fallbacks.values())
    assert "blocks runs eagerly" in caplog.text


def test_without_a_compiler_the_model_runs_eagerly_and_says_why(tiny_model, tmp_path):
    script = (
        "import sys, stereotax as sx\n"
        "spec = {'model': sys.argv[1], 'prompts': ['The cat'], 'measures': [{'kind': 'loss'}]}\n"
        "provenance = sx.local('cpu', compile=True).run(spec, progress=False).provenance\n"
        "print(provenance['compiled'], provenance['compile_fallbacks']['blocks'])"
    )
    environment = os.environ | {"CXX": "/missing/c++", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", script, tiny_model("llama")]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert process.stdout.startswith("[] ") and "C++ compiler" in process.stdout
    assert "blocks runs eagerly" in process.stderr


def test_a_size_that_breaks_a_traced_assumption_runs_eagerly():
    def scale(values):
        return values * (2 if values.shape[0] < 100 else 3)

    compiled = compile_function(scale, lambda size: [torch.ones(size)], 50)
    assert [compiled(torch.ones(size))[0] for size in (1, 99, 100)] == [2, 2, 3]


def test_a_graph_that_holds_for_one_size_only_is_refused():
    with pytest.raises(ValueError, match="depends on the size"):
        compile_function(lambda values: values / len(values), lambda size: [torch.ones(size)], 50)
