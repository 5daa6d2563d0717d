"""A private Redis, on a Unix socket that only the service's owner can open."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdirb
from urllib.parse import quote

import redis

from stereotax_server.launcher.supervisor import Supervisor
from stereotax_store.redis.store import RedisNotInstalled

DURABILITY_SETTINGS = {
    "appendonly": "yes",
    "appendfsync": "always",
    "maxmemory-policy": "noeviction",
}
"""The settings that any Redis needs so that a crash loses no accepted job."""
_MAX_TEMPORARY_PATH_BYTES = 70
_SETTINGS = DURABILITY_SETTINGS | {
    "port": "0",
    "unixsocketperm": "600",
    "save": "",
    "logfile": "redis.log",
}


def find_redis_executable() -> str:
    executable = shutil.which("redis-server") or shutil.which("valkey-server")
    if executable is None:
        raise RedisNotInstalled(
            "neither redis-server nor valkey-server is on PATH; install one (apt install "
            "redis-server, dnf install valkey, brew install redis, conda install -c conda-forge "
            "redis-server), or give `stereotax serve` a --redis URL"
        )
    return executable


def create_socket_directory() -> TemporaryDirectory[str]:
    """A private directory with a short path, since a socket path may have only about 100 bytes."""
    is_short = len(gettempdirb()) <= _MAX_TEMPORARY_PATH_BYTES
    return TemporaryDirectory(prefix="stereotax-", dir=None if is_short else "/tmp")


def start_redis(
    supervisor: Supervisor, data_directory: Path, socket_path: Path, pass_fds: Sequence[int] = ()
) -> str:
    """Return its URL once it responds. It inherits the file descriptors `pass_fds`."""
    data_directory.mkdir(mode=0o700, exist_ok=True)
    command = [find_redis_executable(), "--unixsocket", str(socket_path)]
    for name, value in _SETTINGS.items():
        command += [f"--{name}", value]
    name = f"Redis (log: {data_directory / _SETTINGS['logfile']})"
    supervisor.start(name, command, cwd=data_directory, umask=0o077, pass_fds=pass_fds)
    url = f"unix://{quote(str(socket_path))}"
    supervisor.wait_until(lambda: _is_responding(url))
    return url


def _is_responding(url: str) -> bool:
    try:
        with redis.Redis.from_url(url) as client:
            return bool(client.ping())
    except redis.ConnectionError:
        return False
