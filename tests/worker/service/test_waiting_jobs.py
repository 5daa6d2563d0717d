"""After a wrong restart or in an outage of the store, jobs wait, say why, and then resume."""

import subprocess
from collections import Counter

import pandas as pd
import pytest

import stereotax as sx
from stereotax_store.blobs.blob_store import StoreError
from stereotax_store.redis.activity import get_activities
from stereotax_store.redis.jobs import JobRepository
from stereotax_store.redis.scheduler import MAX_FAULTS, Scheduler
from stereotax_store.redis.workers import WorkerRegistry
from tests.server.harness import STEREOTAX, TIMEOUT_SECONDS, Service, find_free_port, wait_until
from tests.server.specs import SLOW_FLOPS, make_small_spec, make_sweep_spec
from tests.server.stepped_worker import SteppedWorker, on_each_forward_pass


@pytest.fixture(scope="module")
def service(needs_redis, model, tmp_path_factory):
    home, port = tmp_path_factory.mktemp("home"), f"--port={find_free_port()}"
    service = Service(home, f"{model}/", port, flops=SLOW_FLOPS)
    service.environment["TMPDIR"] = str(tmp_path_factory.mktemp("long" * 30))
    with service:
        yield service


def assert_no_slice_repeats(service, job, in_flight):
    attempts = Counter(index for _, index in service.list_started_slices(job.id))
    assert attempts.pop(in_flight) <= 2
    assert len(attempts) > 6
    assert set(attempts.values()) == {1}


def test_jobs_survive_a_restart_in_another_dtype(service, remote, local, model):
    with service.inject_fault("hang") as wait_for_fault:
        started_job = remote.submit(make_sweep_spec(model))
        wait_for_fault()
        queued_job = remote.submit(make_small_spec(f"{model}/"))
        cells_done = started_job.status().cells_done
        _, in_flight = service.list_started_slices(started_job.id)[-1]
        service.kill("all")
    service.start("--dtype=bfloat16")
    wait_until(lambda: sum(map(len, get_activities(service.store)[model].held_jobs.values())) == 2)
    assert remote.run(make_small_spec(model)).model_info.dtype == "bfloat16"
    for job, expected in ((started_job, ("running", cells_done)), (queued_job, ("queued", 0))):
        assert (job.status().state, job.status().cells_done) == expected
        with pytest.raises(sx.StillRunning, match=r"in float32, but .* is served as .* bfloat16"):
            job.wait(timeout=0)
    with service.create_http_client() as http:
        (queue,) = http.get("/queue").json()
    assert (queue["running"], queue["queued"]) == (1, 1)
    doctor = subprocess.run(
        [*STEREOTAX, "doctor"], env=service.environment, capture_output=True, text=True
    )
    assert "2 wait, since the job was accepted for" in doctor.stdout

    service.stop()
    service.start()
    for job, spec in ((started_job, make_sweep_spec(model)), (queued_job, make_small_spec(model))):
        table = job.wait(TIMEOUT_SECONDS)["loss"]
        pd.testing.assert_frame_equal(table, local.run(spec)["loss"], atol=1e-4)
    assert cells_done > 0
    assert_no_slice_repeats(service, started_job, in_flight)


def test_jobs_survive_an_outage_of_the_store(service, remote, local, model):
    with service.inject_fault("hang") as wait_for_fault:
        started_job = remote.submit(make_sweep_spec(model))
        wait_for_fault()
        queued_job = remote.submit(make_small_spec(model))
        _, in_flight = service.list_started_slices(started_job.id)[-1]
        outage = service.unmount_store()
        outage.__enter__()
    try:
        wait_until(lambda: queued_job.status().waiting_reason)
        assert "cannot use the store" in started_job.status().waiting_reason
        with service.create_http_client() as http:
            assert http.get("/healthz").status_code == 503
            response = http.post("/jobs", json=make_small_spec(model))
        assert (response.status_code, "Retry-After" in response.headers) == (503, True)
        assert not any((service.state_directory / "files").iterdir())
    finally:
        outage.__exit__(None, None, None)
    for job, spec in ((started_job, make_sweep_spec(model)), (queued_job, make_small_spec(model))):
        table = job.wait(TIMEOUT_SECONDS)["loss"]
        pd.testing.assert_frame_equal(table, local.run(spec)["loss"], atol=1e-4)
    assert_no_slice_repeats(service, started_job, in_flight)


def test_a_store_error_of_one_job_fails_only_that_job(worker, model):
    job = worker.submit(make_small_spec(model))

    def raise_store_error(_):
        raise StoreError(13, "Permission denied")

    with on_each_forward_pass(raise_store_error):
        assert worker.run_until_idle() == MAX_FAULTS
    assert "the store failed: Permission denied" in worker.get_record(job).error.message


def test_a_job_waits_if_its_scratch_file_meets_an_outage(worker, model, tmp_path, monkeypatch):
    monkeypatch.setattr("stereotax_store.blobs.blob_store._MAX_SPOOLED_BYTES", 1)
    job = worker.submit(make_small_spec(model, measures=[sx.Capture()]))
    with on_each_forward_pass(lambda _: (tmp_path / "files").rename(tmp_path / "unmounted")):
        worker.run_until_idle()
    assert worker.get_record(job).state == "queued"
    (tmp_path / "unmounted").rename(tmp_path / "files")
    worker.run_until_idle()
    assert worker.get_record(job).state == "done"


def test_a_job_of_a_newer_release_waits_for_the_upgrade(worker, model):
    job, cancelled_job = (
        worker.submit(make_small_spec(model)),
        worker.submit(make_small_spec(model)),
    )
    for each in (job, cancelled_job):
        worker.store.redis.hset(f"sx:job:{each}", "version", '"9.4.1"')
    worker.scheduler.release_held_jobs(worker.model.info)
    assert worker.run_until_idle() == 2
    reason = JobRepository(worker.store).get_owned("ann", job).waiting_reason
    assert "9.4.1" in reason and sx.__version__ in reason
    JobRepository(worker.store).cancel("ann", cancelled_job)

    worker.model.info = worker.model.info.model_copy(update={"versions": {"stereotax": "9.4.0"}})
    worker.scheduler.release_held_jobs(worker.model.info)
    worker.run_until_idle()
    assert [worker.get_record(each).state for each in (job, cancelled_job)] == ["done", "cancelled"]
    assert worker.store.redis.keys("*held*") == []


def test_jobs_stored_under_a_name_with_a_trailing_slash_resume(worker, local, model, monkeypatch):
    # Format 1 did not normalize a request's model name.
    monkeypatch.setattr(WorkerRegistry, "get_model_info", lambda *_: old_worker.model.info)
    old_worker = SteppedWorker(worker.store, f"{model}/")
    WorkerRegistry(worker.store).withdraw_all()
    WorkerRegistry(worker.store).send_heartbeat(old_worker.model.info)
    old_worker.set_flops(SLOW_FLOPS)
    started_job = old_worker.submit(make_sweep_spec(model))
    for _ in range(3):
        old_worker.run_next_task()
    assert Scheduler(
        worker.store, f"{model}/"
    ).lease_next_task()  # in flight when that worker stopped
    queued_job = old_worker.submit(make_small_spec(model))

    worker.scheduler.migrate_unnormalized_model_names()
    worker.run_until_idle()
    for job, spec in ((started_job, make_sweep_spec(model)), (queued_job, make_small_spec(model))):
        pd.testing.assert_frame_equal(worker.read_table(job), local.run(spec)["loss"], atol=1e-4)
