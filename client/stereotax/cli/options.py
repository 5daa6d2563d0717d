"""Interprets the parsed options that several commands share."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from stereotax.home import SERVICE_DIRECTORY, create_private_directory, find_own_service
from stereotax.lab_factory import connect, local
from stereotax_schemas.errors import InvalidSpec, Unavailable

if TYPE_CHECKING:
    from stereotax.lab import Lab

_ENGINE_OPTIONS = ("device", "dtype", "memory_budget", "kernels", "compile")


def get_engine_options(arguments: Namespace) -> dict[str, Any]:
    """Return the engine options that were given, as keywords of `stereotax.local`."""
    options = {name: getattr(arguments, name) for name in _ENGINE_OPTIONS}
    return {name: value for name, value in options.items() if value is not None}


def get_engine_flags(arguments: Namespace) -> list[str]:
    """Return the engine options that were given, as command-line flags for a worker."""
    options = get_engine_options(arguments)
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def open_lab(arguments: Namespace) -> "Lab":
    if arguments.local:
        return local(**get_engine_options(arguments))
    if flags := get_engine_flags(arguments):
        raise InvalidSpec(f"{flags[0]}: applies only with --local; a service has its own settings")
    return connect(arguments.url)


def get_store_url(arguments: Namespace) -> str:
    return str(arguments.store or create_private_directory(SERVICE_DIRECTORY) / "files")


def get_redis_url(arguments: Namespace) -> str:
    if arguments.redis:
        return str(arguments.redis)
    if address := find_own_service():
        return address.redis
    raise Unavailable("--redis: give Redis's URL, or start every process with `stereotax serve`")
