"""The client loads lenses one layer at a time, and a download costs only its arrays."""

import json
import tracemalloc
import zipfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import stereotax as sx

MIB = 2**20
WIDTH, LAYER_COUNT = 1024, 33
LENS_BYTES = (LAYER_COUNT - 1) * WIDTH**2 * 4

pytestmark = pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs /proc")


def read_peak_rss():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


@contextmanager
def assert_peak_memory_below(byte_count):
    """The RSS includes torch's tensors and mapped files; tracemalloc includes reused heap."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    initial_rss = read_peak_rss()
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < byte_count
        assert read_peak_rss() - initial_rss < byte_count
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def wide_model(tiny_model, tmp_path_factory):
    """A model whose lens is large, although its weights are small."""
    directory = tmp_path_factory.mktemp("wide")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model("llama"))
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        num_hidden_layers=LAYER_COUNT,
        num_attention_heads=1,
        head_dim=8,
        intermediate_size=8,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def wide_lab(wide_model):
    with sx.local(device="cpu", kernels="torch") as lab:
        lab.model(wide_model)
        yield lab


def create_matrices(dtype=torch.float32, count=LAYER_COUNT - 1):
    return {layer: torch.full((WIDTH, WIDTH), layer + 1, dtype=dtype) for layer in range(count)}


def write_published(path, matrices, **options):
    torch.save({"J": matrices, "n_prompts": 1, "d_model": WIDTH}, path, **options)


def write_checkpoint(path, model):
    torch.save({"jacobian_sum": create_matrices(), "n_done": 2}, path)


def write_tuned(path, model):
    weights = create_matrices(count=LAYER_COUNT)
    torch.save({f"{index}.weight": weight for index, weight in weights.items()}, path)
    config = {"d_model": WIDTH, "num_hidden_layers": LAYER_COUNT, "bias": False}
    path.with_name("config.json").write_text(
        json.dumps(config | {"base_model_name_or_path": model})
    )


def write_safetensors(path, model):
    tensors = {f"J/{layer}": matrix for layer, matrix in create_matrices().items()}
    info = {"layers": list(range(LAYER_COUNT - 1)), "width": WIDTH}
    safetensors.torch.save_file(tensors, path, {"lens": json.dumps(info)})


@pytest.mark.parametrize(
    ("filename", "write_lens", "expected_diagonal"),
    [
        ("bf16.pt", lambda path, _: write_published(path, create_matrices(torch.bfloat16)), 12),
        ("checkpoint.pt", write_checkpoint, 6),
        ("params.pt", write_tuned, 14),
        ("lens.safetensors", write_safetensors, 12),
    ],
)
def test_a_lens_file_is_loaded_one_layer_at_a_time(
    wide_lab, wide_model, tmp_path, filename, write_lens, expected_diagonal
):
    write_lens(tmp_path / filename, wide_model)
    with assert_peak_memory_below(LENS_BYTES / 3):
        lens = wide_lab.load_lens(tmp_path / filename, wide_model)
    (tmp_path / filename).unlink()
    assert set(lens.matrices()[11].diagonal()) == {expected_diagonal}
    wide_lab.delete_artifact(lens.artifact)


def test_lenses_are_merged_one_layer_at_a_time(wide_lab, wide_model, tmp_path):
    lenses = []
    for scale in (1, 3):
        matrices = {layer: scale * matrix for layer, matrix in create_matrices(torch.half).items()}
        write_published(tmp_path / "lens.pt", matrices)
        lenses.append(wide_lab.load_lens(tmp_path / "lens.pt", wide_model))
    with assert_peak_memory_below(LENS_BYTES / 2):
        merged = lenses[0].merge(lenses[1])
    assert set(merged.matrices()[11].diagonal()) == {24}


def test_torch_files_that_cannot_be_mapped_give_the_same_lens(wide_lab, wide_model, tmp_path):
    path, matrices = tmp_path / "lens.pt", create_matrices(count=2)
    write_published(path, matrices)
    expected = wide_lab.load_lens(path, wide_model)
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    assert wide_lab.load_lens(path, wide_model) == expected
    write_published(path, matrices, _use_new_zipfile_serialization=False)
    assert wide_lab.load_lens(path, wide_model) == expected


@pytest.mark.parametrize("to", ["torch", "copy.npy", "copy.safetensors"])
def test_a_download_is_fetched_once_and_held_once(remote, tmp_path, monkeypatch, to):
    tensor = torch.arange(32 * MIB).remainder(251).bfloat16()  # 128 MiB as float32
    safetensors.torch.save_file({"v": tensor}, tmp_path / "source")
    artifact = remote.upload(tmp_path / "source")
    response_sizes, send = [], httpx.Client.send

    def send_and_record_size(*arguments, **options):
        response = send(*arguments, **options)
        response_sizes.append(len(response.content))
        return response

    monkeypatch.setattr(httpx.Client, "send", send_and_record_size)
    monkeypatch.chdir(tmp_path)
    with assert_peak_memory_below((128 + 56) * MIB):
        array = remote.download(artifact, to)["v"]
    assert sum(response_sizes) == (tmp_path / "source").stat().st_size
    assert np.array_equal(array, tensor.float())
    remote.delete_artifact(artifact)


def test_the_default_limits_admit_a_million_captured_tokens_at_width_4096(http):
    limits = http.get("/limits").json()
    assert min(limits["capture_bytes"], limits["stored_bytes"]) > 10**6 * 4096 * 4
