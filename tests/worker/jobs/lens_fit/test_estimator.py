"""A fit equals the estimator, however it is chunked and on any device."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch
from safetensors.numpy import load

from stereotax_schemas.errors import InvalidSpec, JobFailed
from stereotax_schemas.records.lenses import LensInfo, get_matrix_key
from stereotax_schemas.specs.lens_fit import LensFit
from stereotax_worker.engine import model_runner
from stereotax_worker.engine.backward import prepare_block_backward
from stereotax_worker.jobs.lens_fit import chunking
from stereotax_worker.loader import load_model
from stereotax_worker.models.devices import DTYPES
from stereotax_worker.models.onednn import ONEDNN_OFFERED
from stereotax_worker.tensor_ops.serialization import deserialize
from tests.reference.model import PlainModel
from tests.tiny import BOS, FAMILIES, HEADS, INSPECTED_TYPES, LAYERS, WIDTH
from tests.worker.checkpoint_files import copy_checkpoint, update_weights
from tests.worker.job_steps import PreparedJob, open_local_artifacts
from tests.worker.jobs.lens_fit import brute_force

LONG = "The cat sat on the mat and the dog ran to the river in Rome"
TEXTS = [LONG, "The red spider has legs in Spain", "What city is the capital of Japan"]
TOKEN_RANGE = {"max_tokens": 11, "skip_first": 3}
"""Seven valid positions of `LONG`, which is one more than the sliding window."""


@pytest.fixture(scope="module")
def get_model(tiny_model, device):
    @cache
    def get_model(family, kernels="torch", dtype="float32", devices=device):
        if kernels == "onednn" and not (device == "cpu" and ONEDNN_OFFERED):
            pytest.skip("oneDNN is offered only on a CPU with AVX-512")
        path = tiny_model(family)
        return load_model(path, device=devices, dtype=dtype, kernels=kernels, compile=False)

    return get_model


@pytest.fixture(scope="module")
def get_expected(tiny_model):
    get_plain_model = cache(lambda family: PlainModel(tiny_model(family)))

    @cache
    def get_expected(family, text=LONG, max_tokens=11, skip_first=3):
        return brute_force.compute_jacobians(get_plain_model(family), text, max_tokens, skip_first)

    return get_expected


class FitResult:
    def __init__(self, job, partial_results):
        self.partial_results, self.tables = partial_results, job.finish(partial_results)
        with job.artifacts.open_existing(self.tables["lens"][0]["artifact"]) as stream:
            file = stream.read()
        self.info, arrays = LensInfo.from_header(file, "lens"), load(file)
        self.matrices = np.stack([arrays[get_matrix_key(layer)] for layer in self.info.layers])

    def get_column(self, name, table="lens"):
        return [row[name] for row in self.tables[table]]


@pytest.fixture
def prepare_fit(home):
    def prepare_fit(model, texts=(LONG,), **fields):
        request = LensFit(model="m", texts=list(texts), **TOKEN_RANGE | fields)
        return PreparedJob(model, "lens_fit", request, open_local_artifacts(home))

    return prepare_fit


@pytest.fixture
def fit_lens(prepare_fit):
    def fit_lens(*arguments, **fields):
        job = prepare_fit(*arguments, **fields)
        return FitResult(job, job.run())

    return fit_lens


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max(), rtol=0)


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("kernels", ["torch", "onednn"])
@pytest.mark.parametrize("family", [*FAMILIES, *INSPECTED_TYPES])
def test_a_fit_equals_brute_force(family, kernels, fit_lens, get_model, get_expected):
    assert_close(fit_lens(get_model(family, kernels)).matrices, get_expected(family))


@pytest.mark.parametrize("kernels", ["torch", "onednn"])
@pytest.mark.parametrize(("max_tokens", "skip_first"), [(2, 0), (4, 0), (9, 7)])
def test_a_fit_is_correct_with_no_skipped_position_or_a_single_valid_one(
    max_tokens, skip_first, kernels, fit_lens, get_model, get_expected
):
    result = fit_lens(get_model("gemma2", kernels), max_tokens=max_tokens, skip_first=skip_first)
    assert_close(result.matrices, get_expected("gemma2", LONG, max_tokens, skip_first))


def test_usable_prompts_have_equal_weight_and_alternate_between_the_halves(
    fit_lens, get_model, get_expected
):
    model = get_model("gpt2")
    result = fit_lens(model, [TEXTS[0], "The cat sat on", *TEXTS[1:]])
    first, second, third = (get_expected("gpt2", text) for text in TEXTS)
    assert_close(result.matrices, (first + second + third) / 3)
    assert result.matrices.dtype == np.float32
    assert result.tables["prompts"] == [
        {"prompt": "0", "n_tokens": 11, "n_positions": 7, "used": True},
        {"prompt": "1", "n_tokens": 4, "n_positions": 0, "used": False},
        {"prompt": "2", "n_tokens": 7, "n_positions": 3, "used": True},
        {"prompt": "3", "n_tokens": 7, "n_positions": 3, "used": True},
    ]
    agreements = list(map(brute_force.compute_agreement, first + third, second))
    assert result.get_column("agreement") == pytest.approx(agreements, abs=1e-5)
    assert result.get_column("n_prompts") == [3] * 3
    assert result.info == LensInfo(
        layers=(0, 1, 2),
        width=WIDTH,
        n_prompts=3,
        model=model.info.name,
        revision=model.info.revision,
        agreement=dict(enumerate(result.get_column("agreement"))),
        **TOKEN_RANGE,
        bos="never",
        dtype="float32",
        text_hashes=result.info.text_hashes,
    )
    assert len(result.info.text_hashes) == result.info.n_prompts


def test_repeated_texts_do_not_change_the_agreement(fit_lens, get_model):
    model, repeated_texts = get_model("llama"), [text for text in TEXTS for _ in range(2)]
    expected = fit_lens(model, TEXTS).get_column("agreement")
    assert max(expected) < 0.99
    assert fit_lens(model, repeated_texts).get_column("agreement") == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("repeat_count", [1, 2])
def test_agreement_is_null_for_one_distinct_text(repeat_count, fit_lens, get_model):
    result = fit_lens(get_model("llama"), [LONG] * repeat_count)
    assert result.get_column("agreement") == [None] * 3 and result.info.agreement == {}


@pytest.mark.parametrize("layers", [[2], [1], [2, 0]])
def test_a_subset_of_layers_gets_the_matrices_of_the_full_fit(
    layers, fit_lens, get_model, get_expected
):
    result = fit_lens(get_model("llama"), layers=layers)
    assert result.get_column("layer") == sorted(layers)
    assert_close(result.matrices, get_expected("llama")[sorted(layers)])


def test_an_explicit_bos_token_is_not_duplicated(fit_lens, get_model, get_expected):
    assert_close(fit_lens(get_model("llama"), [f"<bos>{LONG}"]).matrices, get_expected("llama"))


def use_slow_profile(model):
    return replace(model, profile=replace(model.profile, flops=1e6, overhead_rows=1))


@pytest.mark.parametrize("memory_budget", [1, 120_000])
def test_chunking_and_the_memory_budget_do_not_change_the_lens(
    memory_budget, fit_lens, get_model, monkeypatch
):
    """GPT-2's configuration enables dropout. The budgets fit one gradient in a batch, and a few."""
    model = get_model("gpt2")
    expected = fit_lens(model, TEXTS)
    monkeypatch.setattr(chunking, "_FORWARD_WEIGHT", 0.25)
    chunked = fit_lens(replace(use_slow_profile(model), memory_budget=memory_budget), TEXTS)
    assert len(expected.partial_results) == 2 and len(chunked.partial_results) > 10
    assert_close(chunked.matrices, expected.matrices)
    assert chunked.info.agreement == pytest.approx(expected.info.agreement, abs=1e-5)


def test_partial_results_stay_within_their_size_limit_for_any_prompt_count(
    fit_lens, get_model, monkeypatch
):
    expected = fit_lens(get_model("llama"), TEXTS).matrices
    monkeypatch.setattr(chunking, "_MAX_STORED_BYTES", 4 * expected.nbytes)
    result = fit_lens(use_slow_profile(get_model("llama")), TEXTS * 3)
    stored_bytes = sum(deserialize(data)[1]["sum"].nbytes for data in result.partial_results)
    assert stored_bytes == 3 * expected.nbytes  # halves of 6 and 3 texts, in groups of 3
    assert_close(result.matrices, expected)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_moe"])
def test_a_model_on_two_devices_gives_the_same_lens(
    family, fit_lens, get_model, get_expected, device
):
    model = get_model(family, devices=f"{device},cpu:1")
    assert len(set(model.adapter.block_devices)) == 2
    assert_close(fit_lens(model).matrices, get_expected(family))


def test_a_bfloat16_fit_is_close_and_accumulates_in_float32(fit_lens, get_model, get_expected):
    model, expected = get_model("qwen3", dtype="bfloat16"), get_expected("qwen3")
    matrices = fit_lens(model).matrices
    assert model.fit_dtype == "bfloat16"
    assert np.linalg.norm(matrices - expected) < 0.05 * np.linalg.norm(expected)
    assert_close(fit_lens(model, [LONG] * 5).matrices, matrices)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_float32_fit_of_a_float16_model_equals_that_of_its_upcast_weights(
    family, fit_lens, tiny_model, device, tmp_path
):
    directory = copy_checkpoint(tiny_model(family), tmp_path)
    with update_weights(directory) as weights:
        weights |= {name: weight.half().float() for name, weight in weights.items()}
    narrow, wide = (
        load_model(str(directory), device=device, dtype=dtype, kernels="torch", compile=False)
        for dtype in ("float16", "float32")
    )
    narrow.fit_dtype = "float32"
    actual, expected = (fit_lens(model, layers=[1, 2]).matrices for model in (narrow, wide))
    # The embeddings of these families are rounded to float16 after a sum or a product.
    tolerance = 2e-3 if family.startswith(("gpt2", "gemma")) else 1e-5
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_fit_that_is_inaccurate_in_16_bits_runs_in_float32(
    dtype, fit_lens, tiny_model, device, tmp_path
):
    directory = copy_checkpoint(tiny_model("gpt_neox"), tmp_path)
    with update_weights(directory) as weights:
        # A large constant in the keys, as in Pythia. Rotary embeddings leave this coordinate alone.
        bias = weights["gpt_neox.layers.2.attention.query_key_value.bias"]
        bias.view(HEADS, 3, -1)[:, 1, -1] = 2e4
        weights |= {name: weight.to(DTYPES[dtype]).float() for name, weight in weights.items()}
    expected = brute_force.compute_jacobians(PlainModel(str(directory)), LONG, **TOKEN_RANGE)
    model = load_model(str(directory), device=device, dtype=dtype, compile=False)

    result = fit_lens(model)
    assert result.info.dtype == "float32"
    assert np.linalg.norm(result.matrices - expected) < 5e-3 * np.linalg.norm(expected)
    model.fit_dtype = dtype
    assert np.linalg.norm(fit_lens(model).matrices - expected) > 0.1 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("family", "bos", "recorded"),
    [
        ("gpt2", "auto", "never"),
        ("gpt2", "always", "always"),
        ("llama", "auto", "always"),
        ("llama", "always", "always"),
        ("llama", "never", "never"),
    ],
)
def test_bos_is_applied_and_recorded(family, bos, recorded, fit_lens, get_model, tiny_model):
    plain = PlainModel(tiny_model(family))
    plain.tokenizer = partial(plain.tokenizer, add_special_tokens=False)
    text = BOS + LONG if recorded == "always" else LONG
    result = fit_lens(get_model(family), bos=bos, max_tokens=5)
    assert result.info.bos == recorded
    assert_close(result.matrices, brute_force.compute_jacobians(plain, text, 5, 3))


def test_bos_always_needs_a_bos_token(fit_lens, get_model):
    with pytest.raises(InvalidSpec, match=r"bos: .* has no BOS token"):
        fit_lens(get_model("qwen3"), bos="always")


def test_running_out_of_memory_retries_with_fewer_rows(
    fit_lens, get_model, get_expected, monkeypatch
):
    batch_sizes = []

    def prepare_limited_backward(*arguments):
        backpropagate = prepare_block_backward(*arguments)

        def backpropagate_or_fail(gradient):
            batch_sizes.append(len(gradient))
            if len(gradient) > max_batch_size:
                raise torch.OutOfMemoryError
            return backpropagate(gradient)

        return backpropagate_or_fail

    monkeypatch.setattr(model_runner, "prepare_block_backward", prepare_limited_backward)
    max_batch_size = 8
    assert_close(fit_lens(get_model("llama")).matrices, get_expected("llama"))
    assert set(batch_sizes) == {32, 16, 8}
    max_batch_size = 0
    with pytest.raises(JobFailed, match=r"texts\[0\]: it does not fit .* lower max_tokens"):
        fit_lens(get_model("llama"))


def test_a_suspended_fit_leaves_a_mixture_of_experts_unchanged_for_other_fits(
    prepare_fit, fit_lens, get_model, monkeypatch
):
    monkeypatch.setattr(model_runner, "YIELD_SECONDS", 1e-15)
    model = get_model("qwen3_moe")
    experts_implementation = model.adapter.config._experts_implementation
    expected_outer, expected_inner = fit_lens(model).matrices, fit_lens(model, TEXTS[1:2]).matrices

    job = prepare_fit(model)
    execution, yield_count = job.start(), 0
    while not execution.resume(0):
        assert model.adapter.config._experts_implementation == experts_implementation
        np.testing.assert_array_equal(fit_lens(model, TEXTS[1:2]).matrices, expected_inner)
        yield_count += 1

    np.testing.assert_array_equal(FitResult(job, execution.result).matrices, expected_outer)
    assert yield_count >= LAYERS + (LAYERS - 1)  # before each block, forward and backward


@pytest.mark.parametrize("value", [float("nan"), 1e30])
def test_an_overflow_fails_the_job_and_names_its_text(value, fit_lens, tiny_model, device):
    model = load_model(tiny_model("llama"), device=device, dtype="float32", compile=False)
    (token_id,) = model.tokenizer.encode_continuation(" spider")
    model.adapter._decoder.get_input_embeddings().weight[token_id] = value
    with pytest.raises(JobFailed, match=r"texts\[1\]: .* overflow in float32"):
        fit_lens(model, TEXTS)


def test_texts_that_are_all_too_short_are_refused(fit_lens, get_model):
    with pytest.raises(InvalidSpec, match=r"the longest has 4 tokens, .* a text needs 5"):
        fit_lens(get_model("llama"), ["The cat sat", "The"])
