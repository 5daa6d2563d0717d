"""The home directory, STEREOTAX_HOME, where state is kept on this machine."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stereotax_server.launcher.address import Address

SERVICE_DIRECTORY = "service"


def get_home_directory() -> Path:
    return Path(os.environ.get("STEREOTAX_HOME") or "~/.stereotax").expanduser().absolute()


def create_private_directory(name: str) -> Path:
    """A subdirectory of the home with mode 0700. It may exist already."""
    get_home_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    directory = get_home_directory() / name
    directory.mkdir(mode=0o700, exist_ok=True)
    directory.chmod(0o700)
    return directory


def find_own_service(home_directory: Path | None = None) -> "Address | None":
    """The address of the service that this user runs on this machine, if it is running."""
    from stereotax_server.launcher.address import find_address  # needs fcntl, which Windows lacks

    return find_address((home_directory or get_home_directory()) / SERVICE_DIRECTORY)
