"""Fixtures for every test package that needs a Redis or a running service."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

import stereotax as sx
from stereotax_server.launcher.redis_process import create_socket_directory, start_redis
from stereotax_server.launcher.supervisor import Supervisor
from stereotax_store.redis import keys
from stereotax_store.redis.store import Store
from tests.server.harness import Service
from tests.server.service_user import ServiceUser
from tests.server.stepped_worker import SteppedWorker


@pytest.fixture(scope="session")
def needs_redis():
    if not (shutil.which("redis-server") or shutil.which("valkey-server")):
        pytest.skip("needs redis-server or valkey-server on PATH")


@pytest.fixture(scope="session")
def model(tiny_model):
    return tiny_model("llama")


@pytest.fixture
def redis_url(needs_redis, tmp_path):
    with create_socket_directory() as socket_directory, Supervisor() as supervisor:
        yield start_redis(supervisor, tmp_path / "redis", Path(socket_directory, "redis"))


@pytest.fixture
def store(redis_url, tmp_path):
    return Store(redis_url, str(tmp_path / "files"))


@pytest.fixture
def worker(store, model, monkeypatch):
    """It suspends nothing and fills whole batches, however slow this machine is."""
    monkeypatch.setattr("stereotax_worker.service.dispatch.SLICE_SECONDS", 100.0)
    return SteppedWorker(store, model)


@pytest.fixture(scope="package")
def service(needs_redis, model, tmp_path_factory):
    with Service(tmp_path_factory.mktemp("home"), model) as service:
        yield service


@pytest.fixture
def http(service):
    """An HTTP client of a new user."""
    with service.create_http_client(service.create_user_token()) as client:
        yield client


@pytest.fixture
def remote(service):
    with service.connect_lab(service.create_user_token()) as lab:
        yield lab


@pytest.fixture
def local():
    with sx.local(device="cpu") as lab:
        yield lab


@pytest.fixture(params=["local", "remote"])
def lab(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def create_user(service, monkeypatch, capsys):
    """Creates a `ServiceUser`. Teardown restores the service's default limits."""
    with ExitStack() as stack:
        yield lambda admin=False: ServiceUser(service, admin, stack, monkeypatch, capsys)
    service.store.redis.delete(keys.LIMITS)
