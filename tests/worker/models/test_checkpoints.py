"""A checkpoint runs as transformers runs it, under its own revision, or is refused by name."""

import os
import shutil
from http.server import BaseHTTPRequestHandler

import pytest
import torch
from safetensors.torch import load
from transformers import AutoModelForCausalLM

import stereotax as sx
from stereotax_worker import loader
from tests.hub_server import serve_hub
from tests.tiny import WIDTH
from tests.worker.checkpoint_files import copy_checkpoint, negate_matrices, update_weights

TOKEN_IDS = list(range(10, 110))


def run_loss(lab, directory):
    spec = {"prompts": [{"token_ids": TOKEN_IDS}], "measures": [{"kind": "loss"}]}
    result = lab.run({"model": str(directory), **spec}, progress=False)
    return result["loss"].nll[0], result.provenance["revision"]


def compute_expected_loss(directory):
    token_ids = torch.tensor([TOKEN_IDS])
    loss = AutoModelForCausalLM.from_pretrained(directory)(token_ids, labels=token_ids).loss
    return pytest.approx(loss.item(), abs=1e-4)


@pytest.fixture
def directory(tiny_model, tmp_path):
    return copy_checkpoint(tiny_model("llama"), tmp_path)


def test_only_the_models_own_files_decide_its_revision(directory):
    def load_revision():
        with sx.local("cpu") as lab:
            return lab.model(directory).revision

    revision = load_revision()
    for name in ("eval_results.json", "eval_config.json", "training_args.bin"):
        (directory / name).write_text("{}")
    assert load_revision() == revision
    (directory / "generation_config.json").write_text("{}")
    assert load_revision() != revision


@pytest.mark.parametrize("file_name", ["model.safetensors", "pytorch_model.bin"])
def test_loaded_weights_do_not_change_with_their_file(file_name, directory):
    weights_file = directory / file_name
    if not weights_file.exists():
        torch.save(load((directory / "model.safetensors").read_bytes()), weights_file)
        (directory / "model.safetensors").unlink()
    adapter = loader.load_model(str(directory), device="cpu", kernels="torch").adapter
    weights = [adapter.unembedding, *adapter._decoder.parameters()]
    expected = [weight.clone() for weight in weights]
    weights_file.write_bytes(bytes(weights_file.stat().st_size))
    assert all(map(torch.equal, weights, expected))


def test_a_local_lab_reloads_a_directory_only_if_it_has_changed(lab, directory):
    old_loss, old_revision = run_loss(lab, directory)
    info = lab.model(str(directory))
    (directory / "train.log").write_text("step 1")
    assert lab.model(str(directory)) is info

    stat = (directory / "model.safetensors").stat()
    negate_matrices(directory)
    os.utime(directory / "model.safetensors", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    loss, revision = run_loss(lab, directory)
    assert loss == compute_expected_loss(directory) != old_loss
    assert revision != old_revision

    shutil.rmtree(directory)
    assert run_loss(lab, directory) == (loss, revision)


def test_a_directory_that_changes_during_the_load_is_refused(lab, directory, monkeypatch):
    monkeypatch.setattr(loader, "copy_mapped_weights", lambda _: negate_matrices(directory))
    with pytest.raises(sx.InvalidSpec, match="changed while it was loading"):
        lab.model(str(directory))


@pytest.mark.parametrize("model_type", ["mistral", "ministral"])
def test_mistral_with_layer_types_has_each_layers_window(model_type, lab, tiny_model, tmp_path):
    layer_types = ["full_attention", "sliding_attention"] * 2
    directory = copy_checkpoint(
        tiny_model("mistral"), tmp_path, model_type=model_type, layer_types=layer_types
    )
    assert run_loss(lab, directory)[0] == compute_expected_loss(directory)


@pytest.mark.parametrize("max_position_embeddings", [32, 40, 128])
def test_yarn_extends_the_context(max_position_embeddings, lab, tiny_model, tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    directory = copy_checkpoint(
        tiny_model("qwen3"),
        tmp_path,
        max_position_embeddings=max_position_embeddings,
        rope_parameters=rope | {"rope_theta": 1e4},
    )
    assert lab.model(str(directory)).context == 128
    assert run_loss(lab, directory)[0] == compute_expected_loss(directory)


@pytest.mark.parametrize("has_base_model", [True, False])
def test_a_directory_with_an_adapter_is_refused(has_base_model, lab, directory):
    (directory / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    if not has_base_model:
        (directory / "config.json").unlink()
    with pytest.raises(sx.InvalidSpec, match=r"has a PEFT adapter .* merge_and_unload"):
        lab.model(str(directory))


@pytest.mark.parametrize(
    ("config_changes", "message"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, r"quantised \(bitsandbytes\)"),
        ({"text_config": {"quantization_config": {"quant_method": "awq"}}}, r"quantised \(awq\)"),
        ({"quantization": {"bits": 4}}, "is quantised"),
        ({"intermediate_size": 40}, r"down_proj.weight has shape \[32, 48\], .* gives \[32, 40\]"),
        ({"num_hidden_layers": 3}, r"does not match its weights: model.layers.3.* be ignored"),
        ({"attention_bias": False}, r"layers.0.self_attn.k_proj.bias would be ignored"),
        ({"num_hidden_layers": 5}, "lacks weights such as model.layers.4"),
        ({"num_attention_heads": "four"}, "cannot load .*num_attention_heads"),
    ],
)
def test_an_unsupported_config_is_refused(config_changes, message, lab, tiny_model, tmp_path):
    with pytest.raises(sx.InvalidSpec, match=message):
        lab.model(str(copy_checkpoint(tiny_model("llama"), tmp_path, **config_changes)))


def test_another_head_and_obsolete_buffers_are_ignored(lab, directory):
    expected = compute_expected_loss(directory)
    with update_weights(directory) as weights:
        weights["v_head.summary.weight"] = torch.ones(1, WIDTH)
        weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(6)
    assert run_loss(lab, directory)[0] == expected


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("config.json", None, "a directory that has a config.json"),
        ("config.json", "[]", "not a JSON object"),
        ("model.safetensors", "<html>", "cannot load .*header"),
    ],
)
def test_a_missing_or_damaged_file_is_refused(file_name, content, message, lab, directory):
    (directory / file_name).unlink()
    if content:
        (directory / file_name).write_text(content)
    with pytest.raises(sx.InvalidSpec, match=message):
        lab.model(str(directory))


class GatedHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", 0)
        self.end_headers()

    do_HEAD = do_GET


def test_a_gated_repository_is_refused_with_the_way_to_get_access(lab, tmp_path):
    with (
        serve_hub(GatedHub, tmp_path),
        pytest.raises(sx.InvalidSpec, match=r"maker/gated is a gated repository; .* HF_TOKEN"),
    ):
        lab.model("maker/gated")
