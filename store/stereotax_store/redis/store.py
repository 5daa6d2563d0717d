"""The service's store: a Redis client, and the blob store that belongs to that Redis."""

import json
import re
from importlib.resources import files
from typing import Any
from uuid import uuid4

from redis import Redis, RedisError

from stereotax_schemas.errors import Conflict, Unavailable
from stereotax_schemas.version import FORMAT, check_format
from stereotax_store.blobs.blob_store import MARKER_DIRECTORY, BlobStore
from stereotax_store.redis import keys

_MIN_REDIS_VERSION = (6, 2)


class RedisNotInstalled(Unavailable):
    """Redis is missing or too old."""


def connect_redis(url: str) -> Any:
    """Return a client, after checking that the server responds and is recent enough."""
    try:
        redis: Any = Redis.from_url(url)
    except ValueError:  # its message can quote the password
        raise Unavailable(
            "--redis: not a URL such as redis://:PASSWORD@HOST:6379; percent-encode any "
            "punctuation in the password"
        ) from None
    try:
        version = str(redis.info("server")["redis_version"])
    except RedisError as error:
        raise Unavailable(
            f"cannot use Redis ({error}); check that it is running, and the address and password "
            "in --redis or STEREOTAX_REDIS"
        ) from None
    if tuple(map(int, version.split(".")[:2])) < _MIN_REDIS_VERSION:
        raise RedisNotInstalled(
            f"Redis {version} is too old; install Redis 6.2 or Valkey 7.2, or later"
        )
    return redis


class Store:
    redis: Any

    def __init__(self, redis_url: str, blobs_url: str) -> None:
        self.redis = connect_redis(redis_url)
        self.redis.set(keys.FORMAT, FORMAT, nx=True)
        check_format(int(self.redis.get(keys.FORMAT)), "the data in this Redis")
        self._redis_url = redis_url
        redacted_url = re.sub("://.*@", "://", blobs_url)
        try:
            self.blobs = BlobStore(blobs_url, durable=True)
            self._check_marker(redacted_url)
        except (OSError, ImportError, ValueError) as error:
            raise Unavailable(f"--store: cannot use {redacted_url}: {error}") from None
        script = (files(__package__) / "scheduler.lua").read_text()
        self._script = self.redis.register_script(keys.format_as_lua() + script)

    def create_redis_client(self) -> Redis:
        """Return a client that shares no connection or setting with `self.redis`."""
        return Redis.from_url(self._redis_url)

    def get_time(self) -> float:
        """Return Redis's Unix time, the one clock for the deadlines of every host."""
        seconds, microseconds = self.redis.time()
        return float(seconds + microseconds / 1e6)

    def run_operation(self, operation: str, **arguments: Any) -> Any:
        """Run one of the operations of `scheduler.lua` atomically."""
        return self._script(args=[operation, json.dumps(arguments)])

    def _check_marker(self, blobs_url: str) -> None:
        """A process with another blob store than the rest would fail every job that it ran."""
        if not self.redis.exists(keys.STORE_MARKER):
            name = uuid4().hex
            self.blobs.write(f"{MARKER_DIRECTORY}/{name}", b"")
            if not self.redis.set(keys.STORE_MARKER, name, nx=True):  # another process was first
                self.blobs.remove(f"{MARKER_DIRECTORY}/{name}")
        marker_path = f"{MARKER_DIRECTORY}/{self.redis.get(keys.STORE_MARKER).decode()}"
        if not self.blobs.exists(marker_path):
            raise Conflict(
                f"--store: {blobs_url} does not hold the files of the jobs in this Redis; give the "
                "server and every worker the same store, or start with an empty Redis"
            )
        self.blobs.marker_path = marker_path
