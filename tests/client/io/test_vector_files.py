"""Vectors from the files that steering libraries save."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import stereotax as sx

ROWS = np.arange(64, dtype=np.float32).reshape(2, 32) / 8
TENSORS = torch.tensor(ROWS)


@pytest.fixture(scope="module")
def lab():
    with sx.local(device="cpu") as lab:
        yield lab


def write_gguf(path, tensors):
    writer = gguf.GGUFWriter(path, "controlvector")
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (TENSORS[0], {"mood": ROWS[0]}),
        (torch.nn.Parameter(TENSORS.bfloat16()), {"mood": ROWS}),
        (list(TENSORS[:, None].bfloat16()), {"mood": ROWS}),
        (
            {"a": TENSORS[0], "layer": 3, "model": "m", "b": {"c": TENSORS}},
            {"a": ROWS[0], "b.c": ROWS},
        ),
    ],
    ids=["tensor", "parameter", "list", "dict"],
)
def test_a_torch_file_gives_its_tensors(lab, tmp_path, contents, expected):
    torch.save(contents, tmp_path / "mood.pt")
    np.testing.assert_equal(lab.download(lab.upload(tmp_path / "mood.pt")), expected)


@pytest.mark.parametrize("name", ["mood.pt", "mood.npz", "mood.gguf"])
def test_each_row_reaches_its_layer(lab, tiny_model, tmp_path, name):
    torch.save({3: TENSORS[1:], 1: TENSORS[:1]}, tmp_path / "mood.pt")
    np.savez_compressed(tmp_path / "mood.npz", mood=ROWS, model="m", names=["a", "b"])
    halves = ROWS.astype(np.float16)
    write_gguf(tmp_path / "mood.gguf", {"direction.3": ROWS[1], "direction.1": halves[0]})
    artifact = lab.upload(tmp_path / name, {"mood": [1, 3]} if name == "mood.npz" else None)
    patch = sx.ComposedPatch(layers=[1, 3], vector=sx.Stored(artifact=artifact, key="mood"))
    experiment = sx.Experiment(
        model=tiny_model("llama"),
        prompts=["The cat"],
        conditions=[sx.Condition(name="patched", edits=[patch])],
        measures=[sx.Capture(layers=[1, 3])],
    )
    np.testing.assert_array_equal(lab.run(experiment, progress=False).array(), ROWS)


@pytest.mark.parametrize(
    ("name", "write_file", "message"),
    [
        ("v.pt", lambda path: torch.save({"v": Path("a")}, path), "would run code"),
        ("v.pt", lambda path: torch.save({"layer": 3}, path), "contains no array"),
        ("v.pt", lambda path: torch.save({0: TENSORS, 1: TENSORS}, path), r"one \[width\] vector"),
        ("v.pt", lambda path: torch.save([TENSORS[0], None], path), "have the shapes"),
        ("v.pt", lambda path: path.write_text("text"), "not a file of torch.save"),
        ("v.npz", lambda path: np.savez(path, v=np.array([{}])), "not a .npz file of numbers"),
        ("v.npz", lambda path: path.write_text("text"), "not a .npz file"),
        ("v.gguf", lambda path: write_gguf(path, {"output.weight": ROWS}), "not a control vector"),
        ("v.gguf", lambda path: path.write_bytes(b"GGUF\3\0\0\0"), "not a GGUF file"),
        ("v.gguf", lambda path: path.write_bytes(b""), "not a GGUF file"),
        ("v.gguf", lambda path: None, "No such file"),
    ],
)
def test_a_file_without_vectors_is_refused(lab, tmp_path, name, write_file, message):
    write_file(tmp_path / name)
    with pytest.raises(sx.InvalidSpec, match=message):
        lab.upload(tmp_path / name)
