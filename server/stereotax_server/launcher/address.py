"""The file through which the owner's clients find the service. A base install imports it."""

import fcntl
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

from pydantic import BaseModel, Field

_ADDRESS_FILE = "address.json"


class Address(BaseModel):
    url: str
    token: str = Field(repr=False)
    redis: str = Field(repr=False)
    host: str = Field(default_factory=socket.gethostname)
    """A home directory may be shared by machines, and on another the port is someone else's."""


@contextmanager
def publish_address(state_directory: Path, address: Address) -> Iterator[None]:
    """The address is valid while its file is locked, so never after this process has ended.

    The caller must keep the port bound for at least as long.
    """
    with NamedTemporaryFile("w", dir=state_directory, delete=False) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(address.model_dump_json())
        file.flush()
        Path(file.name).replace(state_directory / _ADDRESS_FILE)
        yield


def find_address(state_directory: Path) -> Address | None:
    """Return None unless a service with this state directory is running on this host."""
    try:
        with (state_directory / _ADDRESS_FILE).open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                address = Address.model_validate_json(file.read())
                return address if address.host == socket.gethostname() else None
    except FileNotFoundError:
        pass
    return None
