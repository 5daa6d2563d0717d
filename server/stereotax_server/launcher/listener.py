"""A service's lock file, its listening socket, and its owner's token."""

import fcntl
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

from stereotax_schemas.errors import Conflict, Unavailable
from stereotax_schemas.records.users import OWNER
from stereotax_server.launcher.address import Address, publish_address
from stereotax_store.redis.store import Store
from stereotax_store.redis.users import UserRepository, generate_token

TOKEN_FILE = "token"
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_MAX_LOCK_ATTEMPTS = 20


@contextmanager
def lock_state_directory(state_directory: Path) -> Iterator[int]:
    """Hold an exclusive lock, so that no second service starts there. Yields its descriptor."""
    path = state_directory / "serve.lock"
    path.touch(0o600)
    with path.open("w") as file:
        for _ in range(_MAX_LOCK_ATTEMPTS):  # a killed service takes a moment to release it
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.05)
        else:
            raise Conflict(
                f"a service is already running on {state_directory}; stop it, or set another "
                "STEREOTAX_HOME"
            )
        yield file.fileno()


def bind_socket(host: str, port: int) -> socket.socket:
    """The socket refuses connections until `start_listening`."""
    # Naming the protocol makes asyncio disable Nagle's algorithm on the connections.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise Unavailable(f"cannot listen on {host}:{port} ({error}); try another --port") from None
    return listener


@contextmanager
def start_listening(
    listener: socket.socket, store: Store, redis_url: str, state_directory: Path
) -> Iterator[Address]:
    """Listen, register the owner's token, and publish the address for the owner's clients."""
    listener.listen()
    host, port = listener.getsockname()[:2]
    host = _LOOPBACK_BY_WILDCARD.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    address = Address(url=url, token=_read_or_create_token(state_directory), redis=redis_url)
    UserRepository(store).set_token(OWNER, address.token)
    with publish_address(state_directory, address):
        yield address


def _read_or_create_token(state_directory: Path) -> str:
    path = state_directory / TOKEN_FILE
    if not path.exists():
        with NamedTemporaryFile("w", dir=state_directory, delete=False) as file:
            file.write(generate_token() + "\n")
        Path(file.name).replace(path)
    return path.read_text().strip()
