"""`connect()` and `local()` have the same methods, tables and errors."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import stereotax as sx
from tests.server.specs import make_full_spec, make_small_spec, make_steered_spec
from tests.tiny import LAYERS, WIDTH


def test_tables_are_the_same(local, remote, model):
    local_result, remote_result = (
        local.run(make_full_spec(model)),
        remote.run(make_full_spec(model)),
    )
    assert list(local_result) == list(remote_result)
    assert set(local_result) == {"prompts", *(m["kind"] for m in make_full_spec(model)["measures"])}
    for name in local_result:
        # An artifact's id is a hash, which a difference in the last bit would change.
        local_table, remote_table = (
            r[name].drop(columns="artifact", errors="ignore") for r in (local_result, remote_result)
        )
        pd.testing.assert_frame_equal(local_table, remote_table, atol=1e-5)
    np.testing.assert_allclose(local_result.array(), remote_result.array(), atol=1e-5)
    assert local_result.provenance["spec"] == remote_result.provenance["spec"]


def test_list_and_map_cells_are_python_lists_and_dicts(lab, model):
    row = lab.run(make_full_spec(model))["prompts"].iloc[0]
    assert row["tokens"] == ["<bos>", "The", " capital", " of", " Italy", " is"]
    assert row["spans"] == {"entity": [4]}
    assert set(row["answers"]) == {"source", "target"}


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"measure": []}, "measure"),
        ({"measures": [{"kind": "lens", "layers": 99}]}, "measures[0].layers"),
        ({"measures": [{"kind": "lens", "positions": 40}]}, "measures[0].positions"),
        ({"prompts": [{"token_ids": [1, 10**6]}]}, "prompts[0].token_ids"),
        ({"prompts": ["cat " * 400]}, "prompts[0]"),
        ({"prompts": [{"text": "a cat", "spans": {"x": "dog"}}]}, "prompts[0].spans.x"),
    ],
)
def test_errors_are_the_same_and_the_next_job_runs(local, remote, model, change, field):
    messages = []
    for lab in (local, remote):
        with pytest.raises(sx.InvalidSpec) as error:
            lab.run(make_small_spec(model, **change))
        messages.append(str(error.value))
        assert len(lab.run(make_small_spec(model))["loss"]) == 1
    assert messages[0] == messages[1]
    assert messages[0].startswith(field)


def test_an_unknown_model_is_refused(lab, tmp_path):
    with pytest.raises(sx.InvalidSpec, match=r"^model: "):
        lab.run(make_small_spec(str(tmp_path / "absent")))


def test_submit_raises_errors_that_need_no_tokenizer(lab, model):
    with pytest.raises(sx.InvalidSpec, match="layer 99"):
        lab.submit(make_small_spec(model, measures=[{"kind": "lens", "layers": 99}]))
    assert lab.jobs() == []


def test_wait_raises_errors_that_need_the_tokenizer(lab, model):
    job = lab.submit(make_small_spec(model, measures=[{"kind": "lens", "positions": 40}]))
    with pytest.raises(sx.InvalidSpec, match="40"):
        job.wait()
    assert job.status().state == "failed"


def test_jobs_are_listed_found_and_deleted(lab, model):
    first, second = lab.submit(make_small_spec(model)), lab.submit(make_full_spec(model))
    result = second.wait()
    first.wait()
    assert [job.id for job in lab.jobs()] == [second.id, first.id]
    assert [job.id for job in lab.jobs(limit=1, offset=1)] == [first.id]
    status = second.cancel()
    assert (status.state, status.cells_done, status.tables) == ("done", status.cells, list(result))
    pd.testing.assert_frame_equal(lab.job(second.id).wait()["lens"], result["lens"])
    second.delete()
    assert [job.id for job in lab.jobs()] == [first.id]
    for invalid_id in (second.id, "nonsense", "../jobs", "", "."):
        with pytest.raises(sx.NotFound):
            lab.job(invalid_id)


def test_provenance_reruns_the_experiment(lab, model):
    result = lab.run(make_full_spec(model))
    provenance = json.loads(json.dumps(result.provenance))
    (info,) = lab.models()
    assert (provenance["model"], provenance["revision"]) == (model, info.revision)
    assert (provenance["dtype"], provenance["device"]) == ("float32", "cpu")
    assert provenance["versions"]["stereotax"] == sx.__version__
    assert set(provenance["timings"]) == {"queued", "prepare", "run", "finish", "total"}
    assert sx.Experiment.parse(provenance["spec"]) == sx.Experiment.parse(make_full_spec(model))


def test_tokenize_gives_the_prompts_table_and_leaves_no_job(lab, model):
    table = lab.tokenize(model, make_full_spec(model)["prompts"])
    assert lab.jobs() == []
    pd.testing.assert_frame_equal(table, lab.run(make_full_spec(model))["prompts"])
    assert lab.tokenize(model, "The cat")["tokens"].tolist() == [["<bos>", "The", " cat"]]
    with pytest.raises(sx.InvalidSpec, match="context"):
        lab.tokenize(model, "cat " * 400)


def test_progress_in_a_log_file_has_no_carriage_returns(lab, model, capsys, monkeypatch, service):
    monkeypatch.setattr("stereotax.progress._LOG_INTERVAL_SECONDS", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    job = lab.run(make_small_spec(model)).id
    log = capsys.readouterr().err
    assert f"job {job}: " in log
    assert "\r" not in log
    assert b"\r" not in (service.home / "serve.log").read_bytes()


def test_progress_is_shown_unless_turned_off(lab, model, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    lab.run(make_small_spec(model))
    assert "cell" in capsys.readouterr().err
    lab.run(make_small_spec(model), progress=False)
    assert capsys.readouterr() == ("", "")


def test_an_upload_steers_like_its_values(lab, model):
    rows = torch.randn(WIDTH, 2, generator=torch.Generator().manual_seed(0)).T  # not contiguous
    artifact = lab.upload({"v": rows.requires_grad_()}, layers={"v": [3, 1]})
    np.testing.assert_array_equal(lab.download(artifact)["v"], rows.detach())
    stored = lab.run(make_steered_spec(model, {"kind": "stored", "artifact": artifact, "key": "v"}))
    inline = lab.run(make_steered_spec(model, {"kind": "values", "values": rows[1]}))
    pd.testing.assert_frame_equal(stored["loss"], inline["loss"])


def test_bad_artifacts_are_refused(lab, tmp_path):
    (tmp_path / "vector.pkl").write_bytes(b"\x80\x04 a pickle")
    with pytest.raises(sx.InvalidSpec, match="not a safetensors file"):
        lab.upload(tmp_path / "vector.pkl")
    with pytest.raises(sx.InvalidSpec, match=r"shape \[3, width\]"):
        lab.upload({"v": np.ones((2, 4))}, layers={"v": [0, 1, 2]})
    with pytest.raises(sx.NotFound):
        lab.download("0" * 64)


def test_a_captures_array_has_the_order_of_the_given_rows(lab, model):
    spec = make_full_spec(model) | {"measures": [{"kind": "capture", "positions": "prompt"}]}
    result = lab.run(spec)
    rows = result["capture"].sample(frac=1, random_state=0)
    files = {artifact: lab.download(artifact) for artifact in set(rows["artifact"])}
    expected = [files[row["artifact"]][row["key"]][row["index"]] for _, row in rows.iterrows()]
    np.testing.assert_array_equal(result.array(rows), expected)
    np.testing.assert_array_equal(result.array()[rows.index], expected)


def test_a_results_arrays_are_readable_after_its_lab_is_closed(lab, model, tmp_path):
    with lab:
        result = lab.run(make_small_spec(model, measures=[{"kind": "capture", "layers": 1}]))
    result.save(tmp_path)
    assert sx.load_result(tmp_path).array().shape == (1, WIDTH)


def test_a_submitted_job_is_unaffected_by_mutating_its_spec(lab, model):
    spec = sx.Experiment.parse(make_small_spec(model, prompts=[{"token_ids": [5, 6, 7]}]))
    jobs = [lab.submit(spec) for _ in range(2)]
    spec.prompts[0].token_ids.append(8)
    assert jobs[1].wait()["prompts"]["token_ids"].tolist() == [[5, 6, 7]]


def test_a_large_spec_without_values_is_still_validated(remote, model):
    spec = make_small_spec(
        model, prompts=["cat " * 100] * 3000, measures=[{"kind": "lens", "layers": 99}]
    )
    with pytest.raises(sx.InvalidSpec, match=r"^measures\[0\].layers: layer 99"):
        remote.submit(spec)


def test_large_values_are_uploaded_as_an_artifact_with_the_same_result(local, remote, model):
    rng = np.random.default_rng(0)

    def create_vector(index):
        if index % 2:
            return sx.Values(values=rng.normal(size=WIDTH))
        per_layer = {layer: rng.normal(size=WIDTH) for layer in (-1, 0, 2)}
        return sx.Values(values=per_layer, from_layer=LAYERS - 1)

    conditions = sx.sweep(
        lambda draw: sx.Steer(layers=1, vector=create_vector(draw)), draw=range(900)
    )
    spec = make_small_spec(model, conditions=conditions)
    local_result, remote_result = local.run(spec), remote.run(spec)
    assert (
        remote_result.provenance["spec"]["conditions"][0]["edits"][0]["vector"]["kind"] == "stored"
    )
    pd.testing.assert_frame_equal(local_result["loss"], remote_result["loss"], atol=1e-5)

    invalid_condition = sx.Condition(
        name="wrong", edits=[sx.Steer(layers=1, vector=sx.Values(values=[1.0]))]
    )
    with pytest.raises(sx.InvalidSpec, match=r"conditions\[900\].edits\[0\].vector.values"):
        remote.run(make_small_spec(model, conditions=[*conditions, invalid_condition]))
