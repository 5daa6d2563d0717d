"""A worker that has hung or is stopped is replaced, and every health check shows it."""

import os
import signal
import subprocess
import time

import httpx
import pandas as pd
import pytest

from stereotax_store.redis.activity import get_activities
from stereotax_store.redis.workers import WorkerRegistry
from tests.server.harness import PROCESS_COMMANDS, STEREOTAX, TIMEOUT_SECONDS, Service, wait_until
from tests.server.service_user import VECTORS, make_stored_vector_spec
from tests.server.specs import make_marked_spec, make_small_spec

HANG_TIMEOUT = 2


@pytest.fixture(scope="module")
def service(needs_redis, model, tmp_path_factory):
    with Service(
        tmp_path_factory.mktemp("home"), model, f"--hang-timeout={HANG_TIMEOUT}"
    ) as service:
        yield service


def get_worker_pid(service):
    return service.find_child(PROCESS_COMMANDS["worker"])


def get_health_status(service, **query):
    return httpx.get(f"{service.address.url}/healthz", params=query, trust_env=False).status_code


def run_doctor(service, *options):
    command = [*STEREOTAX, "doctor", *options]
    return subprocess.run(command, env=service.environment, capture_output=True, text=True)


def test_a_hang_shows_in_every_health_check_until_the_worker_is_replaced(
    service, remote, local, model
):
    assert get_health_status(service) == 200
    hung_pid = get_worker_pid(service)
    os.kill(service.process.pid, signal.SIGSTOP)  # delays the replacement
    try:
        with service.inject_fault("hang"):
            job = remote.submit(make_marked_spec(model))
            wait_until(lambda: hung_pid not in service.list_children())
        assert (get_health_status(service), get_health_status(service, workers=False)) == (503, 200)
        assert job.status().waiting_reason == f"the worker of {model} has hung"
        with service.create_http_client() as http:
            metrics = http.get(f"{service.address.url}/metrics").text
        for name, value in {"workers": 0, "workers_unhealthy": 1, "hangs_total": 1}.items():
            assert f'stereotax_{name}{{model="{model}"}} {value}.0' in metrics
        for options in ([], ["--worker"]):
            doctor = run_doctor(service, *options)
            assert doctor.returncode == 1
            assert f":{hung_pid}, of {model}, has hung" in doctor.stdout
    finally:
        os.kill(service.process.pid, signal.SIGCONT)
    table = job.wait(TIMEOUT_SECONDS)["loss"]
    pd.testing.assert_frame_equal(table, local.run(make_marked_spec(model))["loss"])
    assert get_health_status(service) == 200
    assert "in inject_fault" in service.read_log()  # the stack at which it hung


@pytest.mark.parametrize("fault", ["spin", "gil"])
def test_a_cancelled_job_that_has_hung_does_not_block_others(service, remote, model, fault):
    hung_pid = get_worker_pid(service)
    with service.inject_fault(fault) as wait_for_fault:
        job = remote.submit(make_marked_spec(model))
        wait_for_fault()
        job.cancel()
        assert len(remote.submit(make_small_spec(model)).wait(TIMEOUT_SECONDS)["loss"]) == 1
    assert get_worker_pid(service) != hung_pid


def test_a_stopped_worker_is_replaced(service, remote, model):
    stopped_pid = get_worker_pid(service)
    with service.pause_worker():
        assert len(remote.submit(make_small_spec(model)).wait(TIMEOUT_SECONDS)["loss"]) == 1
        assert stopped_pid not in service.list_children()
    wait_until(lambda: len(WorkerRegistry(service.store).list_workers()) == 1)


def test_waiting_for_a_compiler_is_not_a_hang(service, remote, model):
    pid, counters = get_worker_pid(service), get_activities(service.store)[model].counters
    with service.inject_fault("compile") as wait_for_fault:
        job = remote.submit(make_marked_spec(model))
        wait_for_fault()
        time.sleep(2 * HANG_TIMEOUT)
    job.wait(TIMEOUT_SECONDS)
    assert get_worker_pid(service) == pid
    assert get_activities(service.store)[model].counters.get("hangs") == counters.get("hangs")


def test_a_read_that_blocks_in_a_working_store_is_a_fault_of_its_task(service, remote, model):
    """Without a fault its timeout would never grow, and it would replace workers for ever."""
    artifact = remote.upload(VECTORS)
    (path,) = (service.state_directory / "files").rglob(f"{artifact}.safetensors")
    path.unlink()
    os.mkfifo(path)
    counters = get_activities(service.store)[model].counters
    job = remote.submit(make_stored_vector_spec(model, artifact))
    wait_until(
        lambda: (
            get_activities(service.store)[model].counters.get("faults") != counters.get("faults")
        )
    )
    job.cancel()
    assert get_activities(service.store)[model].counters["hangs"] == counters.get("hangs", 0) + 1
