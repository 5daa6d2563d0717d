"""`stereotax serve`: startup, discovery and shutdown."""

import os
import shutil
import socket
import stat
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pandas as pd
import pytest

import stereotax as sx
from stereotax.cli.main import main
from stereotax_server.launcher.address import Address, publish_address
from tests.server.harness import STEREOTAX, TIMEOUT_SECONDS, Service, list_processes, wait_until
from tests.server.specs import make_small_spec


@pytest.fixture
def owners_home(service, monkeypatch):
    monkeypatch.setenv("STEREOTAX_HOME", str(service.home))


def run_serve(*options, **environment):
    return subprocess.run(
        [*STEREOTAX, "serve", *options],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )


def test_connect_finds_the_owners_service(service, owners_home, model, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        proxy.close()  # so going through it would fail
        for lab in (sx.connect(), sx.connect(f"{service.address.url}/")):
            assert [info.name for info in lab.models()] == [model]
            assert service.address.token not in repr(lab)


def test_connect_reads_the_environment(service, model, monkeypatch):
    monkeypatch.setenv("STEREOTAX_URL", service.address.url)
    monkeypatch.setenv("STEREOTAX_TOKEN", service.create_user_token())
    assert sx.connect().jobs() == []
    with pytest.raises(sx.Unauthorized):
        sx.connect(token="wrong").jobs()


def test_the_owners_token_goes_to_no_other_url(owners_home):
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(sx.Unauthorized):
        sx.connect(f"http://127.0.0.1:{other.getsockname()[1]}")


def test_an_address_from_another_machine_is_not_used(home):
    (home / "service").mkdir()
    address = Address(url="http://127.0.0.1:0", token="t", redis="", host="another-machine")
    with (
        publish_address(home / "service", address),
        pytest.raises(sx.Unavailable, match="no service"),
    ):
        sx.connect()


def test_run_prints_and_saves_tables_from_the_service(owners_home, model, tmp_path, capsys):
    spec = tmp_path / "spec.yaml"
    spec.write_text("model: other\nprompts: [The cat sat]\nmeasures:\n- kind: loss\n")
    assert main(["run", str(spec), "--model", model, "--out", str(tmp_path), "--format=csv"]) == 0
    assert "loss (1 rows)" in capsys.readouterr().out
    assert pd.read_csv(tmp_path / "tables/loss.csv")["n_tokens"].tolist() == [3]


def test_state_is_private_and_redis_is_durable(service, remote, model):
    job = remote.run(make_small_spec(model)).id
    wait_until(lambda: not list(service.state_directory.glob("files/jobs/*/work")))
    paths = [service.state_directory, *service.state_directory.rglob("*")]
    assert service.state_directory / "files/jobs" / job / "spec.json" in paths
    for path in paths:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
    expected = {"port": "0", "appendonly": "yes", "appendfsync": "always"}
    assert expected.items() <= service.store.redis.config_get().items()
    assert service.address.token not in service.read_log() + "".join(
        service.list_children().values()
    )


def test_a_second_service_on_the_same_home_is_refused(owners_home, model):
    second = run_serve("--model", model, "--port", "0")
    assert (second.returncode, "already running" in second.stderr) == (1, True)


def test_a_port_in_use_is_refused(model):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = run_serve("--model", model, "--port", str(listener.getsockname()[1]))
    assert (process.returncode, "another --port" in process.stderr) == (1, True)


def test_without_redis_the_error_says_how_to_install_it(model):
    process = run_serve("--model", model, "--port", "0", PATH="")
    assert (process.returncode, "install redis-server" in process.stderr) == (1, True)


def test_a_model_that_cannot_load_aborts_startup(needs_redis, tmp_path):
    process = run_serve("--model", str(tmp_path), "--port", "0")
    assert (process.returncode, "stereotax: model: " in process.stderr) == (1, True)
    assert "Traceback" not in process.stderr


def test_stopping_leaves_no_process_loses_no_job_and_leaks_no_token(needs_redis, home, model):
    with Service(home, model) as first:
        lab, children = sx.connect(retry_seconds=0), first.list_children()
        with first.pause_worker():
            job = lab.submit(make_small_spec(model))
            first.process.kill()
            wait_until(lambda: not children.keys() & list_processes().keys())

    shutil.rmtree(Path(urlsplit(first.address.redis).path).parent)  # `serve` could not

    with socket.create_server(("127.0.0.1", urlsplit(first.address.url).port)) as other_listener:
        with pytest.raises(sx.Unavailable, match="no service"):
            sx.connect()
        with pytest.raises(sx.Unauthorized):
            sx.connect(first.address.url)
        with pytest.raises(sx.Unavailable, match="has stopped"):
            lab.models()
        with other_listener.accept()[0] as connection:
            assert connection.recv(1) == b""

    with Service(home, model) as second:
        children = second.list_children()
        assert second.address.token == first.address.token
        assert len(sx.connect().job(job.id).wait(TIMEOUT_SECONDS)["loss"]) == 1
    assert (second.process.returncode, len(children)) == (0, 4)
    assert not children.keys() & list_processes().keys()
    assert "Traceback" not in second.read_log()
