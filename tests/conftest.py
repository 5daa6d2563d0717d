"""Fixtures and options for every test."""

import os
from functools import cache

import pytest


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the engine's tests run: cpu, cuda, mps")
    parser.addoption(
        "--seeds", type=int, default=12, help="draws for each tiny model and each route"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "real_weights: needs a pretrained model from the hub")
    if config.getoption("--device") == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported


@pytest.fixture(scope="session", autouse=True)
def _isolate_session_fixtures(tmp_path_factory):
    """Keeps fixtures that outlive one test out of the user's own state."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEREOTAX_HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("STEREOTAX_URL", raising=False)
        patch.delenv("STEREOTAX_TOKEN", raising=False)
        yield


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """This test's own empty STEREOTAX_HOME."""
    directory = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("STEREOTAX_HOME", str(directory))
    return directory


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(family)` is the directory of that family's tiny random model."""
    from tests.tiny import save_tiny_model

    return cache(lambda family: save_tiny_model(family, tmp_path_factory.mktemp(family)))
