"""The benchmarks' implementations agree, and their counts hold. No test times them."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import stereotax as sx
from benchmarks import compare, gpu, host_time, service, sweep_timer
from benchmarks.baselines.batched_hooks import BatchedHooks
from benchmarks.baselines.nnsight_loop import NnsightLoop
from benchmarks.cuda_targets import describe_target, get_sweep_target
from benchmarks.flop_count import MinimumFlops
from benchmarks.harness import load_causal_lm
from benchmarks.profiling import classify_kernel
from benchmarks.random_model import SHAPES
from benchmarks.report import FailureLog
from benchmarks.sweep_timer import compute_difference, run_uncached
from benchmarks.sweeps import SWEEPS, count_cells


def create_flop_counter():
    """Operations of matrix products, and of the CPU's fused attention."""
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    formulas = {fused: lambda q, k, *_, **__: 4 * math.prod(q) * k[2]}
    return FlopCounterMode(display=False, custom_mapping=formulas)


@pytest.mark.parametrize("name", SWEEPS)
def test_each_sweep_matches_both_baselines_with_near_minimum_flops(name, model):
    causal_lm = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(model)
    sweep = SWEEPS[name].build(causal_lm.config, tokenizer, 1)
    lab = sx.local("cpu", kernels="torch")
    lab.model(model)
    with create_flop_counter() as counter:
        actual = sweep.run(lab, model)
    minimum_flops = MinimumFlops(causal_lm, tokenizer).count(name, sweep, actual)
    assert 0.5 < minimum_flops / counter.get_total_flops() <= 1
    with torch.inference_mode():
        expected = getattr(BatchedHooks(causal_lm, tokenizer, 37), f"run_{name}")(sweep)
    _, loop_results = NnsightLoop(causal_lm, tokenizer, 12 if actual.ndim == 1 else 6).time_sweep(
        name, sweep
    )
    assert actual.reshape(len(sweep.texts), -1).std(axis=1).min() > 1e-3
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    np.testing.assert_allclose(actual[: len(loop_results)], loop_results, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "scale"),
    [("steer", 400), ("patch", 400), ("heads", 200), ("lens", 400), ("generate", 200)],
)
def test_an_enlarged_sweep_has_no_prompt_twice(name, scale, model):
    config, tokenizer = AutoConfig.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    small, large = (SWEEPS[name].build(config, tokenizer, each).texts for each in (1, scale))
    assert len(set(large)) == len(large) == scale * len(small)


def test_a_timed_run_keeps_no_reference_means_from_the_one_before(model):
    sweep = SWEEPS["heads"]([" the end"], [(0, 0)])
    lab, counts = sx.local("cpu", kernels="torch"), []
    lab.model(model)
    for _ in range(2):
        with create_flop_counter() as counter:
            run_uncached(sweep, lab, model)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


def create_timer(model, *options):
    causal_lm, arguments = load_causal_lm(model, "cpu", "float32"), compare.parse_arguments(options)
    return sweep_timer.SweepTimer(model, causal_lm, {}, None, arguments, FailureLog())


def test_a_sweep_grows_until_the_hooks_take_long_enough_at_their_best_batch(model, monkeypatch):
    options = ["--least-seconds", "5", "--batch-tokens", "1000", "4000", "16000"]
    timer, times = create_timer(model, *options), []

    def simulate_timing(run):
        size, cell_count = run.func.__self__.batch_size, count_cells(run.args[0])
        times.append(cell_count / 1000 + abs(math.log(size / 800)) + 60 * (not times))
        return times[-1], None

    monkeypatch.setattr(sweep_timer, "time_inference", simulate_timing)
    sweep, runners = timer.prepare_sweep("steer")
    assert 5 <= simulate_timing(runners["hooks"])[0] < 8
    assert runners["hooks"].args == (sweep,)
    assert 600 < runners["hooks"].func.__self__.batch_size < 1000


@pytest.mark.parametrize(
    ("name", "scale", "cell_count", "trial_count", "target"),
    [("steer", 1, 480, 2, 1), ("generate", 1, 64, 1, 5), ("generate", 16, 1024, 2, 2)],
)
def test_an_explicit_scale_is_exact_and_runs_the_hooks_once_for_each_batch_size(
    name, scale, cell_count, trial_count, target, model, monkeypatch
):
    options = ["--least-seconds", "5", "--batch-tokens", "1000", "8000", "16000", "--peers"]
    timer, runs = create_timer(model, *options), []
    monkeypatch.setattr(sweep_timer, "time_inference", lambda run: (runs.append(run) or 2, None))
    sweep, _ = timer.prepare_sweep(name, scale)
    assert (count_cells(sweep), len(runs)) == (cell_count, trial_count)
    assert get_sweep_target(name, cell_count) == target


def test_generations_differ_by_their_probability_to_diverge_at_a_token():
    first, second = np.array([[1, 2, 3], [4, 5, 6]]), np.array([[1, 2, 3], [4, 0, 6]])
    assert compute_difference(first, second) == 1 / 5


def test_a_target_is_judged_only_on_cuda_in_bfloat16():
    assert describe_target(6, 6.1, "cuda:0", "bfloat16") == "6x, met"
    assert describe_target(6, 5.9, "cuda:0", "bfloat16") == "6x, MISSED"
    assert describe_target(6, 6.1, "cuda:0", "float32") == "6x"
    assert describe_target(6, 6.1, "cpu", "bfloat16") == "6x"


@pytest.mark.parametrize(
    ("name", "category"),
    [
        ("nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", "Products"),
        ("sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n", "Products"),
        ("aten::mm", "Products"),
        ("_attend_tiles", "Attention"),
        ("fmha_cutlassF_bf16_aligned_64x128_rf_sm80", "Attention"),
        ("triton_red_fused_attend_mm_mul_0", "Other kernels"),
        ("Memcpy HtoD (Pinned -> Device)", "Other kernels"),
    ],
)
def test_kernels_are_classified_by_name(name, category):
    assert classify_kernel(name) == category


def test_later_sweeps_run_after_an_error_or_a_mismatch(model, capsys, monkeypatch):
    monkeypatch.setattr(SWEEPS["steer"], "run", lambda *_: 1 / 0)
    monkeypatch.setattr(SWEEPS["knockout"], "run", lambda self, *_: np.zeros(count_cells(self)))
    options = ["--model", model, "--repeats", "1", "--batch-tokens", "4096", "--peers", "--profile"]
    with pytest.raises(SystemExit, match=r"(?s)steer.*ZeroDivisionError.*knockout: .* differs"):
        compare.main([*options, "--sweeps", "steer", "knockout", "patch"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "same k" in line]
    steer, knockout, patch = [row for row in rows if len(row) > 6]
    assert steer[3] == "failed"
    assert knockout[3].endswith("(WRONG RESULTS)")
    assert patch[4].endswith("x)")


@pytest.fixture
def gpu_options(model, tmp_path, monkeypatch):
    """Options of `benchmarks.gpu` for the small model on a CPU, with its checkpoint saved."""
    monkeypatch.setitem(SHAPES, "small", {})
    monkeypatch.setitem(gpu.SCALES, "small", {"steer": 2, "patch": 1})
    monkeypatch.setitem(gpu.LOWEST_FIT_LAYERS, "small", 2)
    (tmp_path / "small").symlink_to(Path(model))
    return ["--device", "cpu", "--shapes", "small", "--checkpoint-directory", str(tmp_path)]


def test_the_gpu_benchmark_loads_the_model_once_for_all_steps(gpu_options, capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")  # no redis-server
    steps = ["--steps", "sweeps", "fit", "rounding", "service"]
    sweep_options = ["--sweeps", "patch", "--repeats", "1", "--batch-tokens", "4096", "--peers"]
    gpu.main([*gpu_options, *steps, *sweep_options])
    output = capsys.readouterr().out
    assert output.count("loaded the model") == 1
    for start in ("| patch | ", "| 128 | 2–3 | Stereotax", "| bfloat16 | ", "SKIPPED: the service"):
        assert f"\n{start}" in output


@pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")
def test_the_service_is_timed_against_a_local_lab(model, tmp_path, capsys):
    arguments, failures = (
        compare.parse_arguments(["--sweeps", "steer", "--repeats", "1"]),
        FailureLog(),
    )
    with sx.local("cpu") as lab:
        service.compare_service(arguments, model, lab, failures, tmp_path / "service")
    assert not failures.messages
    assert capsys.readouterr().out.splitlines()[-1].startswith("| steer | 480 | ")


@pytest.mark.parametrize("shape", SHAPES)
def test_the_gpu_benchmark_covers_every_sweep_and_selects_by_name(shape):
    assert {name for name, _ in gpu.select_sweeps(shape)} == SWEEPS.keys()
    selected = gpu.select_sweeps(shape, [("generate", None), ("steer", 3)])
    assert selected == [("generate", 1), ("generate", 16), ("steer", 3)]


def test_host_time_separates_the_time_before_and_after_the_launches(tmp_path):
    lab, name = host_time.load_scale_model(tmp_path)
    config, tokenizer = AutoConfig.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    sweep = SWEEPS["steer"].build(config, tokenizer, 1)
    before, after, total = host_time.measure_host_seconds(sweep, lab, name)
    launch_seconds = config.num_hidden_layers * host_time.BLOCK_LAUNCHES * host_time.LAUNCH_SECONDS
    assert min(before, after) > 0 and total - before - after >= launch_seconds
