"""The three interfaces that run a job: in process, over HTTP, and the command line."""

import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import stereotax as sx
from benchmarks.harness import start_service

INTERFACE_TITLES = {"python": "Python", "http": "HTTP", "cli": "CLI"}


@contextmanager
def open_interfaces(model, interfaces, state_directory):
    """Yields the labs by interface, and a function that runs a CLI command on the service."""
    os.environ["STEREOTAX_HOME"] = str(state_directory / "home")
    if set(interfaces) == {"python"}:
        with sx.local() as local_lab:
            yield {"python": local_lab}, None
        return
    with (
        start_service(state_directory, model) as address,
        sx.connect(address.url, address.token) as remote_lab,
        sx.local(kernels=remote_lab.model(model).kernels) as local_lab,  # so both round alike
    ):
        labs = {"python": local_lab} if "python" in interfaces else {}
        yield labs | {"http": remote_lab}, partial(_run_command, address)


def _run_command(address, *arguments):
    command = [sys.executable, "-m", "stereotax", *map(str, arguments)]
    environment = os.environ | {"STEREOTAX_URL": address.url, "STEREOTAX_TOKEN": address.token}
    process = subprocess.run(command, env=environment, capture_output=True)
    if process.returncode:
        raise RuntimeError(process.stderr.decode())
