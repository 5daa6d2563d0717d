"""`connect` and `local`, which create a `Lab`. Each imports its backend only when called."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from stereotax_schemas import limits
from stereotax_schemas.errors import InvalidSpec, Unavailable
from stereotax_schemas.limits import parse_size

if TYPE_CHECKING:
    from stereotax.lab import Lab
    from stereotax_schemas.records.models import CompileOption


def connect(
    url: str | None = None, token: str | None = None, retry_seconds: float = limits.RETRY_SECONDS
) -> "Lab":
    """A lab on a running service.

    `url` and `token` default to STEREOTAX_URL and STEREOTAX_TOKEN, and then to those of the
    service that you run on this machine. While it is unreachable, as in a restart, each call
    retries for `retry_seconds`.
    """
    from stereotax.backends.remote import RemoteBackend
    from stereotax.lab import Lab

    return Lab(RemoteBackend(url, token, retry_seconds))


def local(
    device: object = None,
    dtype: object = None,
    memory_budget: float | str | None = None,
    kernels: str = "auto",
    compile: "CompileOption" = "auto",
) -> "Lab":
    """A lab in this process, which loads any model by its hub name or directory.

    `device` defaults to CUDA, MPS or the CPU, whichever is available; `dtype` to float32 on the CPU
    and the checkpoint's on a GPU. `memory_budget` bounds a batch's working memory, as bytes or
    as text such as "8GiB". `device` and `dtype` are names or torch's objects.
    `kernels` is `auto`, `torch` or `onednn`. `compile` is True, False or `auto`, which compiles on
    CUDA; it can add minutes to a model's first load, and is cached for later ones.
    """
    from stereotax.lab import Lab

    if not (isinstance(compile, bool) or (isinstance(compile, str) and compile == "auto")):
        raise InvalidSpec(f'compile: {compile!r} is not supported; choose "auto", True or False')
    try:
        budget = None if memory_budget is None else parse_size(memory_budget)
    except (TypeError, ValueError):
        raise InvalidSpec(
            f'memory_budget: {memory_budget!r} is not a size; give bytes, or text such as "8GiB"'
        ) from None
    with require_extra("worker"):
        from stereotax.backends.local import LocalBackend

    device_name, dtype_name = _to_option_name(device), _to_option_name(dtype)
    return Lab(LocalBackend(device_name, dtype_name, budget, kernels, compile))


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise Unavailable(
            f"{error.name} is not installed; in the stereotax directory, run "
            f'pip install ".[{extra}]"'
        ) from error


def _to_option_name(option: object) -> str | None:
    return None if option is None else str(option).removeprefix("torch.")
