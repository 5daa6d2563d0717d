"""A job reserves the storage for its captures when it is prepared."""

import pytest

import stereotax as sx
from stereotax_schemas.records.users import Limits
from stereotax_store.blobs.blob_store import MIN_FREE_BYTES
from stereotax_store.redis.artifacts import ServiceArtifacts
from stereotax_store.redis.jobs import JobRepository
from stereotax_store.redis.quotas import get_stored_bytes, update_limits
from tests.server.specs import SLOW_FLOPS, make_small_spec
from tests.tiny import WIDTH


def start_capture_job(worker, model):
    """Prepare a job of several slices. Returns its id and the bytes of its captures."""
    prompts = [{"token_ids": [5 + index] * 100} for index in range(8)]
    job = worker.submit(
        make_small_spec(model, prompts=prompts, measures=[sx.Capture(positions="all")])
    )
    worker.set_flops(SLOW_FLOPS / 100)
    worker.run_next_task()
    assert worker.get_record(job).state == "running"
    return job, 8 * 100 * worker.model.info.n_layers * WIDTH * 4


@pytest.mark.parametrize("has_artifact_of_same_size", [False, True])
def test_an_upload_cannot_take_the_quota_of_a_running_capture(
    worker, model, has_artifact_of_same_size
):
    job, size = start_capture_job(worker, model)
    artifacts = ServiceArtifacts(worker.store, "ann")
    if has_artifact_of_same_size:  # the upload might then be a duplicate, so is checked at its end
        artifacts.put(bytes(size))
    limit = get_stored_bytes(worker.store, "ann") + size * 3 // 2
    update_limits(worker.store, Limits(stored_bytes=limit))
    with pytest.raises(sx.OverQuota):
        artifacts.put(b"1" * size)
    worker.run_until_idle()
    assert worker.get_record(job).state == "done"
    artifacts.put(b"1" * (size // 8))


def test_an_upload_cannot_take_the_disk_space_of_a_running_capture(worker, model, monkeypatch):
    job, size = start_capture_job(worker, model)
    monkeypatch.setattr(worker.store.blobs, "get_free_bytes", lambda: MIN_FREE_BYTES + 4 * size)
    artifacts = ServiceArtifacts(worker.store, "bob")
    with pytest.raises(OSError, match="is available"):
        artifacts.check_upload(size)
    JobRepository(worker.store).cancel("ann", job)
    artifacts.check_upload(size)


def test_a_capture_replaces_the_reservation_of_its_killed_worker(worker, model):
    capture = sx.Capture(positions="all")
    job = worker.submit(make_small_spec(model, {"token_ids": [5] * 200}, measures=[capture]))
    size = 200 * worker.model.info.n_layers * WIDTH * 4
    update_limits(worker.store, Limits(stored_bytes=size * 3 // 2))
    with ServiceArtifacts(worker.store, "ann", job).create(size + 1) as killed_writer:
        worker.run_until_idle()
        assert worker.get_record(job).state == "done"
        update_limits(worker.store, Limits(stored_bytes=3 * size))
        killed_writer.write(bytes(size + 1))
