"""Saving and loading a result, its arrays, and its HTML in a notebook."""

import csv
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch

import stereotax as sx
from tests.client.result.conftest import PROMPTS


def test_a_saved_result_loads_completely_without_its_lab(run, lab, tmp_path):
    result = run(measures=[sx.Answers(), sx.Capture(layers=[0, 2])])
    states = result.array()
    result.save(tmp_path, "csv")
    lab.delete_artifact(result["capture"]["artifact"][0])
    loaded = sx.load_result(tmp_path)
    assert loaded.provenance == result.provenance and list(loaded) == list(result)
    assert all(loaded[name].equals(result[name]) for name in result)
    assert np.array_equal(loaded.array(), states)
    with (tmp_path / "tables/answers.csv").open(newline="") as file:
        assert next(csv.DictReader(file))["prompt"] == "'=one"


def test_saving_again_leaves_no_table_of_the_previous_result(run, tmp_path):
    run().save(tmp_path, "json")
    (tmp_path / "tables/notes.txt").write_text("mine")
    run(measures=[sx.Loss()]).save(tmp_path)
    names = {path.name for path in (tmp_path / "tables").iterdir()}
    assert names == {"loss.parquet", "prompts.parquet", "notes.txt"}


def test_saving_keeps_a_foreign_job_json_and_accepts_any_label(run, tmp_path):
    result = run(prompts=[PROMPTS[0] | {"labels": {"artifact": "no", "key": "a"}}])
    (tmp_path / "job.json").write_text('{"model": "mine"}')
    with pytest.raises(sx.InvalidSpec, match="choose another directory"):
        result.save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"model": "mine"}']
    result.save(tmp_path / "other")
    assert set(sx.load_result(tmp_path / "other")["answers"]["artifact"]) == {"no"}


def test_labels_that_every_row_would_repeat_have_a_limit():
    with pytest.raises(sx.InvalidSpec, match="20,000 characters"):
        sx.Prompt(text="a", labels={"a": "x" * 15_000, "b": "x" * 15_000})


def test_a_changed_or_missing_result_is_refused(run, tmp_path):
    with pytest.raises(sx.InvalidSpec, match=r"job\.json"):
        sx.load_result(tmp_path)
    result = run()
    result.save(tmp_path)
    result["answers"].head(1).to_parquet(tmp_path / "tables/answers.parquet")
    with pytest.raises(sx.InvalidSpec, match="SHA-256 differs"):
        sx.load_result(tmp_path)


def test_vectors_round_trip_through_every_format(run, lab, tmp_path):
    vector = np.arange(32, dtype=np.float32) / 8
    np.save(tmp_path / "v.npy", vector.astype(">f4"))
    safetensors.numpy.save_file({"v": vector}, tmp_path / "v.safetensors")
    tensor = torch.tensor(vector, dtype=torch.bfloat16, requires_grad=True)
    sources = [{"v": vector}, {"v": tensor}, tmp_path / "v.npy", tmp_path / "v.safetensors"]
    vectors = [sx.Stored(artifact=lab.upload(source), key="v") for source in sources]
    vectors += [sx.Values(values=vector), sx.Values(values=tensor)]
    patches = sx.sweep(lambda i: sx.ComposedPatch(layers=1, vector=vectors[i]), i=range(6))
    result = run(patches, [sx.Capture(layers=1)])
    rows, expected = result["capture"].dropna(), np.tile(vector, (12, 1))

    assert torch.equal(result.array(rows, to="torch"), torch.tensor(expected))
    result.array(rows, to=tmp_path / "out.npy")
    result.array(rows, to=tmp_path / "out.safetensors")
    assert np.array_equal(np.load(tmp_path / "out.npy"), expected)
    assert np.array_equal(
        safetensors.numpy.load_file(tmp_path / "out.safetensors")["states"], expected
    )
    assert torch.equal(lab.download(vectors[2].artifact, to="torch")["v"], torch.tensor(vector))


def test_capture_rows_may_repeat_and_span_artifacts_in_any_order(run, lab, monkeypatch):
    monkeypatch.setattr("stereotax.io.captures.BLOCK_BYTES", 300)  # not a multiple of a state
    sites = ("resid", "mlp_out")
    result = run(measures=[sx.Capture(name=name, positions="all", site=name) for name in sites])
    rows = pd.concat([result[name] for name in sites]).sample(300, replace=True, random_state=0)
    files = {artifact: lab.download(artifact) for artifact in set(rows["artifact"])}
    expected = [files[a][key][index] for a, key, index in rows[["artifact", "key", "index"]].values]
    np.testing.assert_array_equal(result.array(rows), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"index": 2}, "index 2 is out of range"),
        ({"index": -1}, "index -1 is out of range"),
        ({"key": "absent"}, "'absent' is not a captured tensor"),
        ({"key": None}, "expected a capture's table"),
    ],
)
def test_capture_rows_that_refer_to_no_state_are_refused(run, changes, message):
    result = run(measures=[sx.Capture(layers=[0, 2])])
    with pytest.raises(sx.InvalidSpec, match=message):
        result.array(result["capture"].assign(**changes))


def test_a_single_row_applies_to_every_layer(run, lab):
    vector = np.arange(32, dtype=np.float32) / 8
    arrays = [vector[None], vector[None, None]]
    vectors = [sx.Stored(artifact=lab.upload({"v": array}), key="v") for array in arrays]
    vectors += [sx.Values(values=array) for array in arrays]
    patches = sx.sweep(lambda i: sx.ComposedPatch(layers=[1, 2], vector=vectors[i]), i=range(4))
    result = run(patches, [sx.Capture(layers=[1, 2])])
    assert np.array_equal(result.array(result["capture"].dropna()), np.tile(vector, (16, 1)))


def test_integer_labels_stay_integers_beside_a_condition_without_them(run, tmp_path):
    large = 2**53 + 1  # no float64 holds it
    steer = sx.Steer(layers=1, vector=sx.Random())
    result = run(sx.sweep(lambda draw: steer, draw=[3, large]), [sx.Loss()])
    result.save(tmp_path / "saved")
    for table in (result["loss"], sx.load_result(tmp_path / "saved")["loss"]):
        assert table["draw"].dtype == "Int64"
        assert set(table["draw"].dropna().tolist()) == {3, large}
        assert list(table["draw"].isna()) == list(table["condition"] == "clean")
        assert set(table[table["draw"] == 3]["condition"]) == {"draw=3"}


def test_rows_may_be_tensors_but_names_must_be_strings(lab):
    rows = [torch.ones(3, requires_grad=True)] * 2
    assert np.array_equal(lab.download(lab.upload({"v": rows}))["v"], np.ones((2, 3)))
    with pytest.raises(sx.InvalidSpec, match="layers="):
        lab.upload({0: rows[0]})


@pytest.mark.parametrize("array", [np.array([{}]), np.array(["1"]), np.array([1j])])
def test_a_npy_file_must_contain_real_numbers(lab, tmp_path, array):
    np.save(tmp_path / "v.npy", array)
    with pytest.raises(sx.InvalidSpec, match="numbers"):
        lab.upload(tmp_path / "v.npy")


def test_a_dataframe_is_never_read_as_its_column_names(run, lab, tiny_model):
    table = pd.DataFrame({"text": ["the cat"], "id": ["x"]})
    for attempt in (
        lambda: run(prompts=table),
        lambda: lab.tokenize(tiny_model("llama"), table),
        lambda: sx.Values(values=pd.DataFrame(np.ones((1, 32)))),
        lambda: sx.LesionSet(reference=table),
    ):
        with pytest.raises(sx.InvalidSpec, match="read_prompts"):
            attempt()
    assert list(run(measures=[sx.Loss()], prompts=sx.read_prompts(table))["loss"]["prompt"]) == [
        "x"
    ]


class ParsedHtml(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_notebook_html_escapes_user_text(run, lab, tiny_model):
    result = run()
    spec = {"model": tiny_model("llama"), "prompts": PROMPTS[1:]}
    failed = lab.submit(spec | {"measures": [sx.KL(positions=99)]})
    with pytest.raises(sx.InvalidSpec):
        failed.wait(progress=False)
    for displayed in (result, result["prompts"], lab.tokenize(**spec), failed):
        page = ParsedHtml(displayed._repr_html_())
        assert "<img src=x> $a$" in page.text and "img" not in page.tags
    assert "␣the" in run(measures=[sx.LensReadout(top_k=0, tokens=["the"])])._repr_html_()
    assert "2 of 2 cells" in ParsedHtml(lab.job(result.id)._repr_html_()).text
    failed.delete()
    assert failed._repr_html_() is None
