"""A worker process under failing jobs, heavy users and device faults."""

import os
import signal
import subprocess
import time

import pandas as pd
import pytest

import stereotax as sx
from stereotax_store.redis.scheduler import MAX_FAULTS, Scheduler
from tests.server.harness import STEREOTAX, TIMEOUT_SECONDS, wait_until
from tests.server.specs import make_marked_spec, make_small_spec

WORKER_COMMAND = "stereotax worker"


def test_a_bug_fails_only_its_job(service, remote, model):
    worker_pid = service.find_child(WORKER_COMMAND)
    with (
        service.inject_fault("bug"),
        pytest.raises(sx.JobFailed, match="ZeroDivisionError: injected"),
    ):
        remote.run(make_marked_spec(model))
    assert len(remote.run(make_marked_spec(model))["loss"]) == 1
    assert service.find_child(WORKER_COMMAND) == worker_pid


def test_one_job_behind_another_users_200_does_not_wait_for_them(service, remote, model):
    with service.connect_lab(service.create_user_token()) as heavy_user:
        with service.pause_worker():
            backlog = [heavy_user.submit(make_small_spec(model)) for _ in range(200)]
            single_job = remote.submit(make_small_spec(model))
        single_job.wait(TIMEOUT_SECONDS)
        started = single_job.status().started
        start_times = [status.started for status in heavy_user.jobs(200) if status.started]
        assert sum(start_time < started for start_time in start_times) <= 2
        for job in backlog:
            job.cancel()


@pytest.mark.parametrize("stop", ["cancel", "delete"])
def test_a_job_stopped_during_a_slice_stays_stopped_and_leaves_no_work_files(
    service, remote, model, stop
):
    with service.inject_fault("hang") as wait_for_fault:
        job = remote.submit(make_marked_spec(model))
        wait_for_fault()
        with pytest.raises(sx.StillRunning, match="running"):
            job.wait(timeout=0)
        getattr(job, stop)()
    remote.run(make_small_spec(model))  # returns only after the stopped slice has ended
    with pytest.raises(sx.JobCancelled if stop == "cancel" else sx.NotFound):
        job.wait()
    assert service.list_job_files(job.id) == (["spec.json"] if stop == "cancel" else [])


def test_a_finished_job_keeps_only_its_spec_and_tables(service, remote, model):
    job = remote.run(make_small_spec(model)).id
    wait_until(lambda: not any("work" in name for name in service.list_job_files(job)))
    assert [name.split("/")[0] for name in service.list_job_files(job)] == [
        "spec.json",
        "tables",
        "tables",
    ]


def test_an_idle_worker_outlasts_the_redis_socket_timeout(service, remote, model):
    remote.run(make_small_spec(model))
    for _ in range(2):  # past redis-py's socket timeout of 5 s, whichever connection is in use
        time.sleep(5.5)
        remote.run(make_small_spec(model))
    assert "Timeout reading" not in service.read_log()


def test_an_rq_job_cannot_name_a_function_to_run(service, remote, model, tmp_path):
    marker_path = tmp_path / "marker"
    queue = Scheduler(service.store, model).wakeup_queue
    rq_job = queue.enqueue("os.mkdir", str(marker_path), result_ttl=60)
    wait_until(lambda: rq_job.get_status() == "finished")
    assert not marker_path.exists()


def test_a_second_worker_in_another_dtype_is_refused(service, model):
    command = [*STEREOTAX, "worker", "--model", model, "--device", "cpu", "--dtype", "bfloat16"]
    second_worker = subprocess.run(
        command, env=service.environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert second_worker.returncode == 1
    assert "in float32" in second_worker.stderr and "in bfloat16" in second_worker.stderr


def test_after_a_device_fault_the_worker_restarts_and_others_finish(service, remote, local, model):
    worker_pid = service.find_child(WORKER_COMMAND)
    with (
        service.inject_fault("assert") as wait_for_fault,
        service.connect_lab(service.create_user_token()) as other_user,
    ):
        faulting_job = remote.submit(make_marked_spec(model))
        wait_for_fault()
        other_result = other_user.submit(make_small_spec(model)).wait(TIMEOUT_SECONDS)
        with pytest.raises(sx.JobFailed, match=f"{MAX_FAULTS} times.*device-side assert"):
            faulting_job.wait(TIMEOUT_SECONDS)
    assert service.find_child(WORKER_COMMAND) != worker_pid
    pd.testing.assert_frame_equal(other_result["loss"], local.run(make_small_spec(model))["loss"])


def test_a_job_completes_after_every_process_is_killed_during_a_slice(
    service, remote, local, model
):
    with service.inject_fault("hang") as wait_for_fault:
        job = remote.submit(make_marked_spec(model))
        wait_for_fault()
        for command in (WORKER_COMMAND, "stereotax server", "-server "):
            os.kill(service.find_child(command), signal.SIGKILL)

    def get_status_if_available():
        try:
            return job.status()
        except sx.Unavailable:
            return None

    wait_until(get_status_if_available)
    pd.testing.assert_frame_equal(
        job.wait(TIMEOUT_SECONDS)["loss"], local.run(make_marked_spec(model))["loss"]
    )
