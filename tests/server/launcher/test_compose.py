"""docker-compose.yml's commands, environments and health checks, run as plain processes."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pandas as pd
import pytest
import yaml

import stereotax as sx
from stereotax_server.launcher.supervisor import Supervisor
from stereotax_store.redis.store import connect_redis
from tests.server.harness import TIMEOUT_SECONDS, find_free_port, list_processes, wait_until
from tests.server.specs import make_small_spec

COMPOSE_FILE = Path(__file__).parents[3] / "docker-compose.yml"
PASSWORD = "0f3a9c51d7e2b864"


def get_compose_config(profile, **settings):
    """Needs no Docker engine."""
    for program in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(program[0]) and not run_command([*program, "version"]).returncode:
            options = ["-f", COMPOSE_FILE, "--env-file", os.devnull, "--profile", profile]
            return run_command(
                [*program, *options, "config", "--format=json"], os.environ | settings
            )
    pytest.skip("needs Docker Compose")


def run_command(command, environment=None):
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )


@pytest.mark.parametrize(("profile", "worker"), [("gpu", "worker"), ("cpu", "worker-cpu")])
def test_compose_accepts_the_file_and_publishes_only_the_server(profile, worker):
    config = get_compose_config(profile, REDIS_PASSWORD=PASSWORD, STEREOTAX_MODEL="m")
    assert config.returncode == 0, config.stderr
    services = json.loads(config.stdout)["services"]
    assert services.keys() == {"redis", "server", worker}
    published = [(name, p["host_ip"]) for name, s in services.items() for p in s.get("ports", [])]
    assert published == [("server", "127.0.0.1")]
    assert all(s["healthcheck"]["test"] and s["restart"] for s in services.values())


def test_compose_refuses_an_empty_password():
    config = get_compose_config("cpu", REDIS_PASSWORD="", STEREOTAX_MODEL="m")
    assert (config.returncode != 0, "REDIS_PASSWORD" in config.stderr) == (True, True)


def test_the_build_context_has_every_file_of_the_wheel():
    root = COMPOSE_FILE.resolve().parent
    lines = (root / ".dockerignore").read_text().splitlines()
    context = {line[1:] for line in lines if line.startswith("!")}
    project = tomllib.loads((root / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    files = [path.resolve() for package in packages for path in (root / package).rglob("*")]
    required = {path.relative_to(root).parts[0] for path in files}  # some are links
    required |= {project["project"]["readme"], *project["project"]["license-files"]}
    assert required | {"pyproject.toml", "constraints.txt"} == context


def load_services_for_loopback(volume, **settings):
    """The services, with only their addresses and their volume's path changed."""
    replacements = {"0.0.0.0": "127.0.0.1", "@redis": "@127.0.0.1", "/data": str(volume)}
    replacements |= {"6379": str(find_free_port()), "8470": str(find_free_port()), "$$": "$"}
    pattern = "|".join([*map(re.escape, replacements), r"\$\{(\w+)[^}]*\}"])
    text = re.sub(
        pattern,
        lambda m: replacements.get(m[0]) or settings.get(m[1], ""),
        COMPOSE_FILE.read_text(),
    )
    return yaml.safe_load(text)["services"]


@pytest.mark.skipif(not shutil.which("redis-cli"), reason="needs redis-server and redis-cli")
def test_the_services_run_a_job_and_log_its_id_but_no_secret(local, model, tmp_path):
    services = load_services_for_loopback(tmp_path, REDIS_PASSWORD=PASSWORD, STEREOTAX_MODEL=model)
    path = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}

    def get_environment(name):
        return os.environ | path | services[name]["environment"]

    def is_healthy(name):
        return not run_command(
            services[name]["healthcheck"]["test"][1:], get_environment(name)
        ).returncode

    with (tmp_path / "log").open("w") as log, Supervisor() as supervisor:
        children = {}
        for name in ("redis", "server", "worker-cpu"):
            assert not is_healthy(name)
            options = {"env": get_environment(name), "stdout": log, "stderr": log}
            children[name] = supervisor.start(name, services[name]["command"], **options)
            supervisor.wait_until(lambda name=name: is_healthy(name))
        supervisor.start_monitoring()

        token = (tmp_path / "service/token").read_text().strip()
        url = f"http://127.0.0.1:{services['server']['command'][-1]}"
        with sx.connect(url, token) as lab:
            result = lab.run(make_small_spec(model))
            with pytest.raises(sx.InvalidSpec):
                (failing := lab.submit(make_small_spec(model, " cat" * 300))).wait(TIMEOUT_SECONDS)
            with pytest.raises(sx.Unauthorized):
                sx.connect(url, token + "x").jobs()
            doctor = run_command(["stereotax", "doctor"], get_environment("server"))
            assert doctor.returncode == 0, doctor.stdout

            redis = services["server"]["environment"]["STEREOTAX_REDIS"]
            with pytest.raises(sx.Unavailable, match=r"(?i)auth"):
                connect_redis(redis.replace(f":{PASSWORD}@", ""))
            assert PASSWORD not in str(list_processes())

            children["redis"].process.kill()  # so the logs have connection errors too
            wait_until(lambda: is_healthy("redis"))
            reloaded = lab.job(result.id).wait(TIMEOUT_SECONDS)
    pd.testing.assert_frame_equal(
        reloaded["loss"], local.run(make_small_spec(model))["loss"], atol=1e-4
    )
    logs = (tmp_path / "log").read_text() + doctor.stdout
    assert result.id in logs and failing.id in logs
    assert token not in logs and PASSWORD not in logs
