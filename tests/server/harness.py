"""A real `stereotax serve`, with its own STEREOTAX_HOME."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import httpx

import stereotax as sx
from stereotax_server.launcher.address import find_address
from stereotax_store.redis.store import Store
from stereotax_store.redis.users import UserRepository, generate_token

STEREOTAX = [sys.executable, "-m", "stereotax"]
MARKED_TOKEN = 200
PROCESS_COMMANDS = {"worker": "stereotax worker", "server": "stereotax server", "redis": "-server "}
"""A substring of the command line of each of the service's processes."""
TIMEOUT_SECONDS = 120
"""Only bounds a failing test. No test depends on how long anything takes."""


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, (
            f"the condition is still false after {TIMEOUT_SECONDS} s"
        )
        time.sleep(0.02)
    return value


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def list_processes():
    """The parent and command line of each live process, by its id."""
    columns = ["-o", "pid=", "-o", "ppid=", "-o", "stat=", "-o", "args="]
    listing = subprocess.run(["ps", "-Aww", *columns], capture_output=True, text=True, check=True)
    rows = (line.split(maxsplit=3) for line in listing.stdout.splitlines())
    return {int(row[0]): (int(row[1]), row[-1]) for row in rows if not row[2].startswith("Z")}


class Service:
    def __init__(self, home, model, *options, flops=0):
        """With `flops`, workers plan for so slow a device that tiny models have many slices."""
        self.home, self.model = home, model
        self.state_directory = home / "service"
        self._log_path = home / "serve.log"
        self._fault_path = home / "fault"
        path = [str(Path(__file__).parent / "faults"), os.environ.get("PYTHONPATH")]
        self.environment = os.environ | {
            "STEREOTAX_HOME": str(home),
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "FAULT_FILE": str(self._fault_path),
            "FAULT_FLOPS": str(flops),
            "FAULT_TOKEN": str(MARKED_TOKEN),
        }
        command = [*STEREOTAX, "serve", "--model", model, "--port", "0", "--device", "cpu"]
        # Tests pause workers with `inject_fault` and `pause_worker`. `options` may override this.
        self._command = [*command, f"--hang-timeout={10 * TIMEOUT_SECONDS}", *options]

    def __enter__(self):
        self.start()
        return self

    def start(self, *options):
        """`options` apply to this start alone."""
        with self._log_path.open("a") as log:
            log_offset = len(self.read_log())
            self.process = subprocess.Popen(
                [*self._command, *options], env=self.environment, stdout=log, stderr=log
            )
        try:
            wait_until(
                lambda: (
                    "is ready" in self.read_log()[log_offset:] or self.process.poll() is not None
                )
            )
            self.address = find_address(self.state_directory)
            assert self.address, self.read_log()
        except BaseException:
            self.process.kill()
            raise
        files = self.environment.get("STEREOTAX_STORE", str(self.state_directory / "files"))
        self.store = Store(self.address.redis, files)

    def __exit__(self, *exception):
        self.stop()

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(TIMEOUT_SECONDS)

    def read_log(self):
        return self._log_path.read_text()

    def list_children(self):
        own_pid = self.process.pid
        return {
            pid: command for pid, (parent, command) in list_processes().items() if parent == own_pid
        }

    def find_child(self, substring):
        """Wait for a child whose command line contains `substring`, and return its pid."""
        return wait_until(
            lambda: next((p for p, c in self.list_children().items() if substring in c), None)
        )

    def kill(self, process):
        """kill -9 one of `PROCESS_COMMANDS`, or `all` of them and `serve` (then call `start`)."""
        pids = (
            [self.process.pid, *self.list_children()]
            if process == "all"
            else [self.find_child(PROCESS_COMMANDS[process])]
        )
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not list_processes().keys() & pids)
        if process == "all":
            self.process.wait()
            if socket_file := self.store.redis.get_connection_kwargs().get("path"):
                shutil.rmtree(Path(socket_file).parent)  # `serve` could not remove it

    def list_started_slices(self, job):
        """The worker's pid and the slice's index for each attempt so far."""
        log_path = self._fault_path.with_suffix(".slices")
        rows = map(str.split, log_path.read_text().splitlines() if log_path.exists() else [])
        return [(int(worker), int(index)) for id, worker, index in rows if id == job]

    def create_user_token(self):
        """Add a user, and return their token."""
        token = generate_token()
        UserRepository(self.store).set_token(uuid4().hex, token)
        return token

    def connect_lab(self, token=None):
        return sx.connect(self.address.url, token or self.address.token)

    def create_http_client(self, token=None):
        headers = {"Authorization": f"Bearer {token or self.address.token}"}
        return httpx.Client(
            base_url=f"{self.address.url}/v1",
            headers=headers,
            timeout=TIMEOUT_SECONDS,
            trust_env=False,
        )

    def list_job_files(self, job):
        directory = self.state_directory / "files" / "jobs" / job
        return sorted(str(path.relative_to(directory)) for path in directory.rglob("*.*"))

    @contextmanager
    def pause_worker(self):
        worker = self.find_child(PROCESS_COMMANDS["worker"])
        os.kill(worker, signal.SIGSTOP)
        try:
            yield
        finally:
            if worker in self.list_children():
                os.kill(worker, signal.SIGCONT)

    @contextmanager
    def unmount_store(self):
        """While open, the store is an empty directory, as a mount point without its disk is."""
        files, moved_files = self.state_directory / "files", self.state_directory / "unmounted"
        files.rename(moved_files)
        files.mkdir(exist_ok=True)
        try:
            yield
        finally:
            shutil.rmtree(files)
            moved_files.rename(files)

    @contextmanager
    def inject_fault(self, kind):
        """While open, a job with `MARKED_TOKEN` triggers a fault of `faults/sitecustomize.py`.

        Yields a function that waits until the fault has been triggered.
        """
        reached_path = self._fault_path.with_suffix(".reached")
        reached_path.unlink(missing_ok=True)
        self._fault_path.write_text(kind)
        try:
            yield lambda: wait_until(reached_path.exists)
        finally:
            self._fault_path.unlink()
