"""Starts the whole service on one machine: Redis, each model's workers, and the server."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from stereotax_schemas import limits
from stereotax_server.launcher.address import Address
from stereotax_server.launcher.listener import bind_socket, lock_state_directory, start_listening
from stereotax_server.launcher.redis_process import create_socket_directory, start_redis
from stereotax_server.launcher.supervisor import Supervisor
from stereotax_store.blobs.blob_store import use_private_umask
from stereotax_store.redis.store import Store
from stereotax_store.redis.workers import WorkerRegistry, get_worker_name

# -P keeps the working directory off the path, where a user's queue.py would shadow Python's.
_CLI_COMMAND = (sys.executable, "-P", "-m", "stereotax")


@contextmanager
def launch_service(
    state_directory: Path,
    devices_by_model: Mapping[str, Sequence[str]],
    *,
    host: str,
    port: int,
    files: str,
    redis: str | None = None,
    worker_options: Sequence[str] = (),
    hang_timeout: float = limits.HANG_SECONDS,
) -> Iterator[Address]:
    """Yields once the server and every worker are ready.

    `files` and `redis` are the URLs of the blob store and of Redis; without `redis`, a private one
    is started. A model with no devices gets one worker, on the device of `worker_options`.
    """
    with ExitStack() as stack:
        lock_fd = stack.enter_context(lock_state_directory(state_directory))
        listener = stack.enter_context(bind_socket(host, port))
        socket_path = Path(stack.enter_context(create_socket_directory()), "redis")
        supervisor = stack.enter_context(Supervisor(hang_timeout))
        # Redis holds the lock too, so that no second one opens its files while it runs.
        redis_url = redis or start_redis(
            supervisor, state_directory / "redis", socket_path, pass_fds=[lock_fd]
        )
        with use_private_umask():
            store = Store(redis_url, files)
        registry = WorkerRegistry(store)
        if not redis:
            registry.withdraw_all()

        # In the environment, since other accounts can read a command line.
        environment = os.environ | {"STEREOTAX_REDIS": redis_url, "STEREOTAX_STORE": files}
        placements = [
            (model, device)
            for model, devices in devices_by_model.items()
            for device in devices or [""]
        ]
        workers = [
            supervisor.start(
                f"the worker of {model}" + (f" on {device}" if device else ""),
                [*_CLI_COMMAND, "worker", f"--model={model}", *worker_options]
                + [f"--hang-timeout={hang_timeout}"]
                + ([f"--device={device}"] if device else []),
                env=_get_thread_environment(len(placements)) | environment,
            )
            for model, device in placements
        ]
        names = {get_worker_name(worker.process.pid) for worker in workers}
        supervisor.wait_until(lambda: names <= {each.owner for each in registry.list_alive()})

        # This process keeps the socket, so nobody else can take the port while the server restarts.
        address = stack.enter_context(start_listening(listener, store, redis_url, state_directory))
        command = [*_CLI_COMMAND, "server", f"--listener={listener.fileno()}"]
        supervisor.start("the server", command, env=environment, pass_fds=[listener.fileno()])
        supervisor.wait_until(lambda: _is_server_healthy(address.url))
        supervisor.start_monitoring()
        yield address


def _get_thread_environment(worker_count: int) -> dict[str, str]:
    """OpenMP threads spin while they wait, so workers that each take every core starve."""
    if worker_count == 1:
        return {}
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return {"OMP_NUM_THREADS": str(max(core_count // worker_count, 1))}


def _is_server_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/healthz?workers=false", timeout=1, trust_env=False).is_success
    except httpx.TransportError:
        return False
