"""Quotas, retention, and a full disk."""

import errno
import os

import numpy as np
import pytest
import safetensors.numpy
from fastapi.testclient import TestClient

import stereotax as sx
from stereotax_server.app import create_app
from stereotax_store.redis.jobs import JobRepository
from tests.server.harness import TIMEOUT_SECONDS, wait_until
from tests.server.service_user import VECTORS
from tests.server.specs import make_small_spec


def test_unfinished_jobs_are_limited_for_each_user(service, create_user, model):
    admin, user = create_user(admin=True), create_user()
    assert "10,000 for each user" in user.run_cli("limits")
    admin.run_cli("limits", "--jobs", "2")
    with service.pause_worker():
        first, _ = (user.lab.submit(make_small_spec(model)) for _ in range(2))
        with pytest.raises(sx.OverQuota, match="limit of 2 unfinished"):
            user.lab.submit(make_small_spec(model))
        assert user.http.post("/jobs", json=make_small_spec(model)).status_code == 429
        admin.lab.submit(make_small_spec(model))
        first.cancel()
        last = user.lab.submit(make_small_spec(model))
    assert len(last.wait(TIMEOUT_SECONDS)["loss"]) == 1


def test_storage_counts_each_job_and_artifact_once_until_it_is_deleted(create_user, model):
    user = create_user()
    for _ in range(2):
        user.lab.upload(VECTORS)
        user.lab.run(make_small_spec(model, measures=[{"kind": "capture"}]))
    jobs, artifacts = user.lab.jobs(), user.lab.artifacts()
    assert len(artifacts) == 2
    assert user.get_stored_bytes() == sum(item.stored_bytes for item in (*jobs, *artifacts))
    for job, artifact in zip(jobs, artifacts, strict=True):
        user.lab.job(job.id).delete()
        user.lab.delete_artifact(artifact.id)
    assert user.get_stored_bytes() == 0


def test_an_exhausted_quota_refuses_new_data_but_not_duplicates(create_user, model):
    admin, user = create_user(admin=True), create_user()
    request = {"json": make_small_spec(model), "headers": {"Idempotency-Key": "k"}}
    job = user.lab.job(user.http.post("/jobs", **request).json()["id"])
    job.wait(TIMEOUT_SECONDS)
    large_arrays = {"v": np.ones(2**18, np.float32)}
    artifact = user.lab.upload(large_arrays)
    admin.run_cli("limits", "--storage", "1MiB")
    for attempt in (
        lambda: user.lab.upload(VECTORS),
        lambda: user.lab.submit(make_small_spec(model)),
    ):
        with pytest.raises(sx.OverQuota, match="limit of 1 MiB"):
            attempt()
    assert user.lab.upload(large_arrays) == artifact
    assert user.http.post("/jobs", **request).json()["id"] == job.id
    user.lab.delete_artifact(artifact)
    assert len(user.lab.run(make_small_spec(model))["loss"]) == 1


def test_changing_a_limit_keeps_the_others_and_validates_the_value(create_user):
    admin = create_user(admin=True)
    admin.run_cli("limits", "--jobs", "7", "--retention", "30")
    assert "30 days" in admin.run_cli("limits", "--storage", "1TiB")
    admin.run_cli("limits", "--retention", "off")
    for invalid_options in (["--jobs", "0"], ["--retention", "0"], ["--retention", "nan"]):
        assert "input should be" in admin.run_cli("limits", *invalid_options, exit_code=1)
    limits = {"unfinished_jobs": 7, "stored_bytes": 2**40, "retention_days": None}
    limits |= dict.fromkeys(("artifact_bytes", "capture_bytes"), 32 * 2**30)
    assert admin.http.get("/limits").json() == limits


def test_retention_is_off_by_default_and_deletes_only_jobs_that_ended_long_ago(
    service, create_user, model
):
    admin, user = create_user(admin=True), create_user()
    assert admin.http.get("/limits").json()["retention_days"] is None
    old_job, recent_job = (user.lab.run(make_small_spec(model)).id for _ in range(2))
    artifact = user.lab.upload(VECTORS)
    with service.pause_worker():
        queued_job = user.lab.submit(make_small_spec(model)).id
        service.store.redis.zadd(
            f"sx:jobs:{user.name}", dict.fromkeys((old_job, recent_job, queued_job), 1)
        )
        service.store.redis.hset(f"sx:job:{old_job}", "ended", 2)
        admin.run_cli("limits", "--retention", "30")
        wait_until(lambda: service.list_job_files(old_job) == [])
        assert list(JobRepository(service.store).delete_older_than(30)) == []
        assert {job.id for job in user.lab.jobs()} == {recent_job, queued_job}
    assert [info.id for info in user.lab.artifacts()] == [artifact]


def test_a_full_disk_refuses_uploads_and_jobs_and_corrupts_nothing(
    service, create_user, model, monkeypatch
):
    user = create_user()
    artifact, stored_bytes = user.lab.upload(VECTORS), user.get_stored_bytes()
    job_directories = set((service.state_directory / "files/jobs").glob("*"))

    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with TestClient(create_app(service.store), headers=dict(user.http.headers)) as server:
        for response in (
            server.post("/v1/jobs", json=make_small_spec(model)),
            server.post("/v1/artifacts", content=safetensors.numpy.save({"w": np.ones(3)})),
            server.post("/v1/artifacts", content=safetensors.numpy.save(VECTORS)),
        ):
            assert (response.status_code, "disk is full" in response.text) == (507, True)
    assert (user.lab.jobs(), user.get_stored_bytes()) == ([], stored_bytes)
    assert set((service.state_directory / "files/jobs").glob("*")) <= job_directories
    assert len(list(service.state_directory.glob(f"files/artifacts/*/{user.name}/*"))) == 1
    np.testing.assert_array_equal(user.lab.download(artifact)["v"], VECTORS["v"])
