"""kill -9 of each process, and a restore from backup, in the middle of a job of many slices."""

import shutil
from collections import Counter

import pandas as pd
import pytest

import stereotax as sx
from tests.server.harness import PROCESS_COMMANDS, TIMEOUT_SECONDS, Service, find_free_port
from tests.server.specs import SLOW_FLOPS, make_small_spec, make_sweep_spec


@pytest.fixture(scope="module")
def service(needs_redis, model, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with Service(home, model, f"--port={find_free_port()}", flops=SLOW_FLOPS) as service:
        yield service


@pytest.mark.parametrize("process", [*PROCESS_COMMANDS, "all"])
def test_after_a_kill_each_row_comes_once_and_only_the_slice_in_flight_is_redone(
    service, local, model, process
):
    with service.connect_lab() as lab:
        with service.inject_fault("hang") as wait_for_fault:
            job = lab.submit(make_sweep_spec(model))
            wait_for_fault()
            slices_before_kill = [index for _, index in service.list_started_slices(job.id)]
            service.kill(process)
        if process == "all":
            service.start()
        table = job.wait(TIMEOUT_SECONDS)["loss"]
    pd.testing.assert_frame_equal(table, local.run(make_sweep_spec(model))["loss"], atol=1e-4)
    attempts = Counter(index for _, index in service.list_started_slices(job.id))
    assert 3 < len(slices_before_kill) < len(attempts) - 3
    # A worker that outlives Redis may or may not find it back in time to commit.
    expected_attempt_counts = {"server": [1], "redis": [1, 2]}.get(process, [2])
    assert attempts.pop(slices_before_kill[-1]) in expected_attempt_counts
    assert set(attempts.values()) == {1}


def test_a_copy_of_a_stopped_service_restores_its_users_results_and_queue(
    needs_redis, home, local, model, tmp_path
):
    with (
        Service(home, model) as original,
        original.connect_lab(token := original.create_user_token()) as lab,
    ):
        done_result = lab.run(make_small_spec(model))
        with original.pause_worker():
            queued_job = lab.submit(make_sweep_spec(model))
            original.kill("all")  # what a snapshot of the disk holds
    shutil.copytree(home / "service", tmp_path / "service")
    shutil.rmtree(home / "service")
    with Service(tmp_path, model) as restored, sx.connect(restored.address.url, token) as lab:
        pd.testing.assert_frame_equal(
            lab.job(done_result.id).wait(TIMEOUT_SECONDS)["loss"], done_result["loss"]
        )
        table = lab.job(queued_job.id).wait(TIMEOUT_SECONDS)["loss"]
    pd.testing.assert_frame_equal(table, local.run(make_sweep_spec(model))["loss"], atol=1e-4)
