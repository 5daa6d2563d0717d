"""Several models, and several workers of one model, under one `serve`."""

import os
from pathlib import Path

import pandas as pd
import pytest

from stereotax.cli.main import main
from tests.server.harness import PROCESS_COMMANDS, TIMEOUT_SECONDS, Service, wait_until
from tests.server.specs import SLOW_FLOPS, make_small_spec, make_sweep_spec


@pytest.fixture(scope="module")
def service(needs_redis, model, tiny_model, tmp_path_factory):
    options = ["--on", "cpu", "cpu", "--model", tiny_model("gpt2")]
    service = Service(tmp_path_factory.mktemp("home"), model, *options, flops=SLOW_FLOPS)
    service.environment.pop("OMP_NUM_THREADS", None)
    with service:
        yield service


def test_each_of_two_models_gives_its_own_results(service, local, model, tiny_model):
    specs = [make_small_spec(model), make_small_spec(tiny_model("gpt2"))]
    with service.connect_lab() as lab:
        tables = [job.wait(TIMEOUT_SECONDS)["loss"] for job in list(map(lab.submit, specs))]
    for spec, table in zip(specs, tables, strict=True):
        pd.testing.assert_frame_equal(table, local.run(spec)["loss"], atol=1e-4)
    assert tables[0]["nll"][0] != pytest.approx(tables[1]["nll"][0])


def test_two_workers_run_slices_of_one_job(service, local, model):
    with service.connect_lab() as lab:
        with service.inject_fault("hang"):  # holds whichever worker comes to the marked slice
            job = lab.submit(make_sweep_spec(model))
            wait_until(
                lambda: len({worker for worker, _ in service.list_started_slices(job.id)}) == 2
            )
        table = job.wait(TIMEOUT_SECONDS)["loss"]
    slices = sorted(index for _, index in service.list_started_slices(job.id))
    assert slices == list(range(len(slices)))
    pd.testing.assert_frame_equal(table, local.run(make_sweep_spec(model))["loss"], atol=1e-4)


@pytest.mark.skipif(not Path("/proc").exists(), reason="reads /proc")
def test_the_cores_are_divided_among_the_workers(service):
    workers = [
        pid
        for pid, command in service.list_children().items()
        if PROCESS_COMMANDS["worker"] in command
    ]
    expected_setting = f"OMP_NUM_THREADS={max(len(os.sched_getaffinity(0)) // 3, 1)}"
    has_setting = [
        expected_setting in Path(f"/proc/{pid}/environ").read_text().split("\0") for pid in workers
    ]
    assert has_setting == [True] * 3


def test_devices_before_any_model_are_refused(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--on", "cpu", "--model", "m"])
    assert "after the --model" in capsys.readouterr().err


def test_a_missing_device_aborts_startup(needs_redis, home, model):
    with pytest.raises(AssertionError, match='"cuda:99" is not available'):
        Service(home, model, "--on", "cuda:99").start()
