"""`stereotax doctor`"""

import re
import sys

import pytest

import stereotax as sx
from stereotax.cli.main import main
from stereotax_store.redis.store import Store, connect_redis
from stereotax_store.redis.workers import WorkerRegistry
from tests.server.harness import find_free_port


@pytest.fixture
def run_doctor(capsys):
    def run(*options):
        exit_code = main(["doctor", *options])
        return exit_code, "".join(capsys.readouterr())

    return run


def get_failures(report):
    return "\n".join(line for line in report.splitlines() if line.startswith("FAIL"))


def test_a_running_service_passes(run_doctor, service, model, monkeypatch):
    monkeypatch.setenv("STEREOTAX_HOME", str(service.home))
    exit_code, report = run_doctor()
    assert exit_code == 0, report
    assert all(text in report for text in ("appendfsync always", "GiB free", f"serves {model}"))
    assert report.count(f"{model} runs on cpu in float32, with nothing compiled") == 1
    assert service.address.token not in report
    assert run_doctor("--worker")[0] == 0


def test_with_no_service_it_says_how_to_start_one(run_doctor, needs_redis, monkeypatch):
    exit_code, report = run_doctor()
    assert (exit_code, "stereotax serve --model" in report) == (0, True)
    monkeypatch.setenv("PATH", "")
    exit_code, report = run_doctor()
    assert (exit_code, "install redis-server" in get_failures(report)) == (1, True)


def test_it_shows_what_a_worker_compiled_and_each_fallback(run_doctor, worker, redis_url, tmp_path):
    fields = {"compiled": ("blocks", "logits"), "compile_fallbacks": {"edits": "they differ"}}
    WorkerRegistry(worker.store).send_heartbeat(worker.model.info.model_copy(update=fields))
    _, report = run_doctor("--redis", redis_url, "--store", str(tmp_path / "files"))
    assert "runs on cpu in float32, with compiled blocks, logits\n" in report
    assert re.search(r"warn  compile   .* on cpu: edits runs eagerly: they differ\n", report)


def test_a_missing_compiler_is_a_warning(run_doctor, needs_redis, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    exit_code, report = run_doctor()
    assert (exit_code, "warn  compiler  this machine has no C++ compiler" in report) == (0, True)


def test_a_redis_without_fsync_and_a_missing_worker_fail(run_doctor, redis_url, tmp_path):
    options = ["--redis", redis_url, "--store", str(tmp_path / "files")]
    Store(*options[1::2]).redis.config_set("appendfsync", "everysec")
    exit_code, report = run_doctor(*options)
    assert exit_code == 1
    assert "configure appendfsync always" in get_failures(report)
    assert "none is alive" in get_failures(report)
    assert run_doctor("--worker", *options)[0] == 1


def test_it_leaves_an_unused_redis_empty(run_doctor, redis_url):
    assert "start the server" in get_failures(run_doctor("--redis", redis_url)[1])
    assert connect_redis(redis_url).dbsize() == 0


@pytest.mark.parametrize("store", ["{}/other", "no-such-kind://me:hunter2@127.0.0.1/files"])
def test_a_wrong_store_fails(run_doctor, service, tmp_path, store):
    exit_code, report = run_doctor(
        "--redis", service.address.redis, "--store", store.format(tmp_path)
    )
    assert (exit_code, "--store: " in get_failures(report), "hunter2" in report) == (1, True, False)


@pytest.mark.parametrize("password", ["hunter2", "hunter2/x"])
def test_an_unreachable_redis_fails_without_showing_its_password(run_doctor, password):
    exit_code, report = run_doctor("--redis", f"redis://:{password}@127.0.0.1:{find_free_port()}")
    assert (exit_code, "--redis" in get_failures(report), "hunter2" in report) == (1, True, False)


def test_a_wrong_token_fails(run_doctor, service, monkeypatch):
    monkeypatch.setenv("STEREOTAX_URL", service.address.url)
    monkeypatch.setenv("STEREOTAX_TOKEN", "wrong")
    exit_code, report = run_doctor()
    assert (exit_code, "token" in get_failures(report)) == (1, True)


def test_a_driver_that_is_too_old_is_named(run_doctor, model, monkeypatch):
    def raise_driver_error():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040). ...")

    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.init", raise_driver_error)
    assert "too old (found version 12040)); update the NVIDIA driver" in get_failures(
        run_doctor()[1]
    )
    with pytest.raises(sx.InvalidSpec, match=r"^device: .*too old"):
        sx.local().model(model)
