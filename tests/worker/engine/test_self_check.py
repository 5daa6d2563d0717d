"""The load-time check accepts correct models, and refuses each injected fault."""

from dataclasses import replace

import pytest
import torch
from transformers.models.mistral import modeling_mistral

import stereotax as sx
from stereotax_worker import loader
from stereotax_worker.engine import model_runner, self_check
from stereotax_worker.engine.editor import Editor
from stereotax_worker.engine.mixers.attention import PackedAttention
from stereotax_worker.models.adapter import ModelAdapter
from stereotax_worker.models.architectures import ARCHITECTURES
from stereotax_worker.models.devices import DTYPES
from tests.tiny import FAMILIES, HEADS, LAYERS
from tests.worker.checkpoint_files import copy_checkpoint, update_weights


@pytest.fixture
def load_model(device):
    return lambda name, dtype="bfloat16": loader.load_model(
        str(name), device=device, dtype=dtype, compile=False
    )


@pytest.fixture
def replace_attention(monkeypatch):
    """The engine's attention becomes `function(layer, output)`."""

    def replace_attention(function):
        mix = PackedAttention.mix
        monkeypatch.setattr(
            PackedAttention,
            "mix",
            lambda self, layer, *inputs: function(layer, mix(self, layer, *inputs)),
        )

    return replace_attention


@pytest.mark.parametrize(
    "name", [*FAMILIES, pytest.param("EleutherAI/pythia-70m", marks=pytest.mark.real_weights)]
)
def test_an_engine_that_rounds_differently_passes(name, load_model, tiny_model, monkeypatch):
    """As fused GPU kernels do. Here the engine is in float32 and the reference in bfloat16."""
    references = []
    monkeypatch.setattr(loader, "check_engine", lambda _, reference: references.append(reference))
    model = load_model(tiny_model(name) if name in FAMILIES else name)
    model.adapter._decoder.float()
    model.adapter.dtype, model.adapter.unembedding = (
        torch.float32,
        model.adapter.unembedding.float(),
    )
    with model.in_use():
        comparisons = list(self_check.compare_with_reference(model, references[-1]))
    assert 0.01 < max(error / tolerance for _, error, tolerance in comparisons) < 0.6


@pytest.mark.parametrize("family", ["gemma3", "gpt2"])
def test_decode_passes_of_several_steps_pass(family, load_model, tiny_model, monkeypatch):
    """The schedule that CUDA graphs use."""

    def check_with_graph_capture(model, reference):
        model.kernels = replace(model.kernels, capture_graph=lambda run_step: run_step)
        comparisons.extend(self_check.compare_with_reference(model, reference))

    comparisons = []
    monkeypatch.setattr(loader, "check_engine", torch.inference_mode()(check_with_graph_capture))
    load_model(tiny_model(family), "float32")
    assert max(error / tolerance for _, error, tolerance in comparisons) < 0.1


@pytest.mark.parametrize("faulty_layer", range(LAYERS))
def test_deleted_attention_is_refused_however_little_it_adds(
    faulty_layer, load_model, tiny_model, replace_attention, tmp_path
):
    directory = copy_checkpoint(tiny_model("qwen3"), tmp_path)
    with update_weights(directory) as weights:
        weights[f"model.layers.{faulty_layer}.self_attn.o_proj.weight"] *= 1e-3
    load_model(directory)
    replace_attention(lambda layer, output: output * (layer != faulty_layer))
    with pytest.raises(sx.InvalidSpec, match=f"attn_out of layer {faulty_layer} .* differs"):
        load_model(directory)


@pytest.fixture
def imprecise_checkpoint(tiny_model, tmp_path):
    """In bfloat16, with a large constant in the keys of layer 2, as Pythia has."""
    directory = copy_checkpoint(tiny_model("gpt_neox"), tmp_path, dtype="bfloat16")
    with update_weights(directory) as weights:
        bias = weights["gpt_neox.layers.2.attention.query_key_value.bias"]
        bias.view(HEADS, 3, -1)[:, 1, -1] = 2e4
    return directory


def test_a_fault_that_16_bit_rounding_hides_is_refused(
    load_model, imprecise_checkpoint, replace_attention
):
    replace_attention(lambda layer, output: output * (0.7 if layer == 2 else 1))
    with pytest.raises(sx.InvalidSpec, match="attn_out of layer 2"):
        load_model(imprecise_checkpoint)


def test_deleted_attention_is_refused_where_the_tolerance_exceeds_its_norm(
    load_model, imprecise_checkpoint, replace_attention, monkeypatch
):
    monkeypatch.setattr(loader, "_MAX_UPCAST_PARAMETER_COUNT", 0)
    with update_weights(imprecise_checkpoint) as weights:
        weights["gpt_neox.layers.2.attention.dense.bias"] *= 0
    load_model(imprecise_checkpoint)
    replace_attention(lambda layer, output: output * (layer != 2))
    with pytest.raises(sx.InvalidSpec, match=r"attn_out of layer 2 .* rounding allows [1-9]"):
        load_model(imprecise_checkpoint)


def test_an_inaccurate_default_dtype_is_replaced_by_float32(
    load_model, imprecise_checkpoint, tiny_model, monkeypatch, tmp_path
):
    monkeypatch.setattr(loader, "select_dtype", lambda name, _: DTYPES.get(name, "auto"))  # a GPU's
    accurate_checkpoint = copy_checkpoint(tiny_model("gpt_neox"), tmp_path / "a", dtype="bfloat16")
    assert load_model(accurate_checkpoint, None).info.dtype == "bfloat16"
    assert load_model(imprecise_checkpoint, None).info.dtype == "float32"
    assert load_model(imprecise_checkpoint, "bfloat16").info.dtype == "bfloat16"


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.001), ("bfloat16", 1.1)])
def test_the_tolerance_follows_the_dtype(dtype, factor, load_model, tiny_model, replace_attention):
    replace_attention(lambda layer, output: output * factor)
    with pytest.raises(sx.InvalidSpec, match="attn_out of layer 0"):
        load_model(tiny_model("qwen3"), dtype)


def test_attention_across_packed_sequences_is_refused(load_model, tiny_model, monkeypatch):
    def attend_as_one_sequence(self, layer, *inputs):
        by_head = (tensor.transpose(0, 1)[None] for tensor in inputs)
        output = torch.nn.functional.scaled_dot_product_attention(
            *by_head, is_causal=True, enable_gqa=True
        )
        return output[0].transpose(0, 1).contiguous()

    monkeypatch.setattr(PackedAttention, "mix", attend_as_one_sequence)
    with pytest.raises(sx.InvalidSpec, match=r"attn_out of layer 0 in the (first|second) sequence"):
        load_model(tiny_model("qwen3"))


def test_a_wrong_position_in_the_second_decode_step_is_refused(load_model, tiny_model, monkeypatch):
    get_rotary_tables = ModelAdapter.get_rotary_tables

    def reset_last_position(self, length, *arguments):
        tables = get_rotary_tables(self, length, *arguments)
        for table in tables[0]:
            table[-1] = table[0]
        return tables

    monkeypatch.setattr(ModelAdapter, "get_rotary_tables", reset_last_position)
    with pytest.raises(sx.InvalidSpec, match="attn_out of layer 0 in decode step 2"):
        load_model(tiny_model("qwen3"))


def test_an_edit_that_is_not_applied_is_refused(load_model, tiny_model, monkeypatch):
    monkeypatch.setattr(Editor, "install", lambda self, context: None)
    with pytest.raises(sx.InvalidSpec, match="attn_out of layer 2 in the edited sequence"):
        load_model(tiny_model("llama"))


def test_an_edit_that_reaches_unedited_sequences_is_refused(load_model, tiny_model, monkeypatch):
    def edit_every_sequence(model, batch, *arguments):
        return original(model, replace(batch, cell_indices=batch.cell_indices * 0), *arguments)

    original = model_runner.ModelRunner
    monkeypatch.setattr("stereotax_worker.engine.execution.ModelRunner", edit_every_sequence)
    with pytest.raises(sx.InvalidSpec, match="attn_out of layer 2 in the first sequence"):
        load_model(tiny_model("llama"))


def test_a_missing_soft_cap_on_the_logits_is_refused(load_model, tiny_model, monkeypatch):
    monkeypatch.setattr(ModelAdapter.compute_logits, "__defaults__", (False,))
    with pytest.raises(sx.InvalidSpec, match="logits differs"):
        load_model(tiny_model("gemma2"))


@pytest.mark.parametrize("engine_window", [None, 4095])
def test_a_window_is_checked_past_the_length_of_the_sequences(
    engine_window, load_model, tiny_model, tmp_path, monkeypatch
):
    directory = copy_checkpoint(
        tiny_model("mistral"), tmp_path, sliding_window=4096, max_position_embeddings=32768
    )
    assert load_model(directory).adapter.attention_options[0].window == 4096
    read_options = ModelAdapter._read_attention

    def read_wrong_window(self, layer):
        options, shape = read_options(self, layer)
        return options._replace(window=engine_window), shape

    monkeypatch.setattr(ModelAdapter, "_read_attention", read_wrong_window)
    with pytest.raises(sx.InvalidSpec, match=f"4096 positions, .* to {engine_window or 32768};"):
        load_model(directory)


def test_a_window_that_the_models_mask_lacks_is_refused(
    load_model, tiny_model, tmp_path, monkeypatch
):
    directory = copy_checkpoint(tiny_model("mistral"), tmp_path, sliding_window=100)
    create_mask = modeling_mistral.create_causal_mask
    monkeypatch.setattr(modeling_mistral, "create_sliding_window_causal_mask", create_mask)
    with pytest.raises(sx.InvalidSpec, match=r"256 positions, .* would attend to 100"):
        load_model(directory)


@pytest.mark.parametrize(
    ("family", "fault", "message"),
    [
        ("gemma2", {"attn_out": "self_attn.o_proj"}, r"input \+ attn_out \+ mlp_out of layer 0"),
        ("gemma2", {"mlp_out": "mlp"}, r"input \+ attn_out \+ mlp_out of layer 0"),
    ],
)
def test_a_site_at_the_wrong_module_is_refused(
    family, fault, message, load_model, tiny_model, monkeypatch
):
    monkeypatch.setitem(ARCHITECTURES, family, replace(ARCHITECTURES[family], **fault))
    with pytest.raises(sx.InvalidSpec, match=message):
        load_model(tiny_model(family))


@pytest.mark.parametrize(
    ("family", "fault", "missing_sites"),
    [
        ("llama", {"k": "self_attn.v_proj", "v": "self_attn.k_proj"}, ("k", "v")),
        ("gpt_neox", {"fused": "by_site"}, ("q", "k", "v")),
        ("gpt_neox", {"heads": "attention.query_key_value"}, ("heads",)),
        ("llama", {"neurons": "mlp.up_proj"}, ("neurons",)),
    ],
)
def test_a_site_that_fails_its_check_is_refused_and_the_others_work(
    family, fault, missing_sites, tiny_model, monkeypatch, device
):
    monkeypatch.setitem(ARCHITECTURES, family, replace(ARCHITECTURES[family], **fault))
    lab, name = sx.local(device, compile=False), tiny_model(family)
    assert lab.model(name).missing_sites == missing_sites

    def capture(site):
        measures = [sx.Capture(layers=1, site=site)]
        return lab.run(sx.Experiment(model=name, prompts=["The cat"], measures=measures)).array()

    assert capture("attn_out").any()
    for site in missing_sites:
        with pytest.raises(sx.InvalidSpec, match=f'has no site "{site}"'):
            capture(site)


def test_a_model_that_is_not_causal_is_refused(load_model, tiny_model, tmp_path):
    with pytest.raises(sx.InvalidSpec, match="attn_out of layer 0 in the shared prefix"):
        load_model(copy_checkpoint(tiny_model("llama"), tmp_path, is_causal=False))


def test_a_model_that_overflows_is_refused(load_model, tiny_model, tmp_path):
    directory = copy_checkpoint(tiny_model("llama"), tmp_path)
    with update_weights(directory) as weights:
        weights["model.layers.1.mlp.down_proj.weight"] *= 1e5
    load_model(directory, "float32")
    with pytest.raises(sx.InvalidSpec, match="overflows in float16 on plain text; use float32"):
        load_model(directory, "float16")
