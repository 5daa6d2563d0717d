"""A share gives one user read access to one job or artifact."""

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import stereotax as sx
from tests.server.service_user import VECTORS, make_stored_vector_spec
from tests.server.specs import make_small_spec


def make_capture_spec(model):
    return make_small_spec(
        model, measures=[{"kind": "capture", "name": "states"}, {"kind": "loss"}]
    )


def test_a_shared_job_is_read_with_its_captures_until_unshared(service, create_user, model):
    owner, reader, other_user = create_user(), create_user(), create_user()
    with service.pause_worker():
        job = owner.lab.submit(make_capture_spec(model))
        job.share(reader.name)
    owners_view, readers_view = job.wait(), reader.lab.job(job.id).wait()
    pd.testing.assert_frame_equal(owners_view["loss"], readers_view["loss"])
    np.testing.assert_array_equal(owners_view.array(), readers_view.array())
    assert readers_view.provenance == owners_view.provenance
    assert (job.shared_with(), reader.lab.jobs()) == ([reader.name], [])
    assert [(s.id, s.owner) for s in reader.lab.jobs(shared=True)] == [(job.id, owner.name)]
    assert job.id in reader.run_cli("jobs", "--shared")
    artifact, key = owners_view["states"].iloc[0][["artifact", "key"]]
    assert len(reader.lab.run(make_stored_vector_spec(model, artifact, key))["loss"]) == 1

    job.unshare(reader.name)
    for user in (reader, other_user):
        assert user.lab.jobs(shared=True) == []
        for route in ("", "/result", "/spec", "/tables/loss"):
            assert user.http.get(f"/jobs/{job.id}{route}").status_code == 404
        with pytest.raises(sx.NotFound):
            user.lab.download(artifact)


def test_a_shared_job_gives_access_to_no_other_artifact(create_user, model):
    owner, reader = create_user(), create_user()
    private_artifact = owner.lab.upload(VECTORS)
    spec = make_stored_vector_spec(model, private_artifact) | {
        "prompts": [{"text": "A cat", "labels": {"artifact": private_artifact}}]
    }
    owner.lab.job(owner.lab.run(spec).id).share(reader.name)
    with pytest.raises(sx.NotFound):
        reader.lab.download(private_artifact)


def test_a_reader_cannot_modify_or_reshare(create_user, model):
    owner, reader, third_user = create_user(), create_user(), create_user()
    job, artifact = owner.lab.submit(make_small_spec(model)), owner.lab.upload(VECTORS)
    job.share(reader.name)
    owner.lab.share(artifact, reader.name)
    readers_view = reader.lab.job(job.id)
    for attempt in (
        readers_view.cancel,
        readers_view.delete,
        readers_view.shared_with,
        lambda: readers_view.share(third_user.name),
        lambda: reader.lab.share(artifact, third_user.name),
        lambda: reader.lab.delete_artifact(artifact),
    ):
        with pytest.raises(sx.Forbidden, match="shared with you only"):
            attempt()
    assert len(job.wait()["loss"]) == 1
    job.delete()
    assert reader.lab.jobs(shared=True) == []


def test_a_shared_artifact_is_used_until_unshared_or_deleted(create_user, model):
    owner, reader = create_user(), create_user()
    artifact = owner.lab.upload(VECTORS)
    spec = make_stored_vector_spec(model, artifact)

    def delete_and_upload_again():
        owner.lab.delete_artifact(artifact)
        owner.lab.upload(VECTORS)

    for revoke_access in (
        lambda: owner.lab.unshare(artifact, reader.name),
        delete_and_upload_again,
    ):
        owner.lab.share(artifact, reader.name)
        (owners_view,), (readers_view,) = owner.lab.artifacts(), reader.lab.artifacts()
        assert (owners_view.shared_with, readers_view.shared_with) == ([reader.name], [])
        assert (readers_view.id, readers_view.owner) == (artifact, owner.name)
        np.testing.assert_array_equal(reader.lab.download(artifact)["v"], VECTORS["v"])
        pd.testing.assert_frame_equal(reader.lab.run(spec)["loss"], owner.lab.run(spec)["loss"])
        revoke_access()
        assert reader.lab.artifacts() == []
        with pytest.raises(sx.InvalidSpec, match="no artifact"):
            reader.lab.run(spec)


def test_sharing_needs_a_user_who_exists(lab):
    artifact = lab.upload(VECTORS)
    for change in (lab.share, lab.unshare):
        with pytest.raises(sx.NotFound, match="no user 'nobody'"):
            change(artifact, "nobody")


def test_artifacts_are_listed_and_deleted(lab, model):
    uploaded = lab.upload(VECTORS)
    captured = lab.run(make_capture_spec(model))["states"]["artifact"][0]
    assert {info.id for info in lab.artifacts()} == {captured, uploaded}
    lab.delete_artifact(uploaded)
    assert [info.id for info in lab.artifacts()] == [captured]
    for missing in (uploaded, "nonsense", "..", ""):
        with pytest.raises(sx.NotFound):
            lab.delete_artifact(missing)


def test_an_uploaded_file_round_trips_in_any_dtype(lab, tmp_path):
    values = torch.tensor([[1.5, -3e30, 0.0]])
    tensors = {"half": values.bfloat16(), "whole": torch.tensor(-7), "flags": values > 0}
    safetensors.torch.save_file(tensors, tmp_path / "file")
    arrays = lab.download(lab.upload(tmp_path / "file"))
    assert {k: v.tolist() for k, v in arrays.items()} == {k: v.tolist() for k, v in tensors.items()}
    with pytest.raises(sx.InvalidSpec, match=r"cannot read .*missing"):
        lab.upload(tmp_path / "missing")
