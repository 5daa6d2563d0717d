"""`stereotax doctor`. It checks whichever parts are installed, so it imports them lazily."""

import os
import platform
import shutil
from argparse import Namespace
from collections.abc import Iterator
from importlib.metadata import version
from importlib.util import find_spec

from stereotax.cli.check_result import CheckResult, report_compilation
from stereotax.cli.options import get_redis_url, get_store_url
from stereotax.lab_factory import connect, require_extra
from stereotax_schemas.errors import StereotaxError, Unavailable
from stereotax_schemas.version import VERSION

_EXTRA_MODULES = {
    "server": ("fastapi", "fsspec", "prometheus_client", "redis", "rq", "uvicorn"),
    "worker": ("filelock", "fsspec", "nnsight", "redis", "rq", "torch", "transformers"),
}
_COMPILERS = {"C": ("CC", ["gcc", "clang"]), "C++": ("CXX", ["g++", "clang++"])}
"""For each language, the environment variable that names its compiler, and the defaults."""


def run_checks(arguments: Namespace) -> None:
    printed: set[CheckResult] = set()  # Redis and the server both report on each model
    check = _check_own_worker if arguments.worker else _check_everything
    for result in check(arguments):
        if result not in printed:
            print(result, flush=True)
            printed.add(result)
    if failure_count := sum(result.status == "FAIL" for result in printed):
        raise Unavailable(f"{failure_count} of the checks failed")


def _check_own_worker(arguments: Namespace) -> Iterator[CheckResult]:
    with require_extra("worker"):
        from stereotax.cli.store_checks import check_own_worker
    yield check_own_worker(get_redis_url(arguments), get_store_url(arguments))


def _check_everything(arguments: Namespace) -> Iterator[CheckResult]:
    yield CheckResult("ok", "client", f"stereotax {VERSION} on Python {platform.python_version()}")
    installed = [extra for extra, modules in _EXTRA_MODULES.items() if all(map(find_spec, modules))]
    for extra, modules in _EXTRA_MODULES.items():
        if extra in installed:
            yield CheckResult("ok", extra, ", ".join(f"{name} {version(name)}" for name in modules))
        else:
            yield CheckResult("warn", extra, f'not installed; to run one, pip install ".[{extra}]"')
    if "worker" in installed:
        yield _check_devices()
        yield _check_compilers()
    if installed:
        yield from _check_store(arguments)
    yield from _check_server()


def _check_devices() -> CheckResult:
    from stereotax_worker.models.devices import list_accelerators

    try:
        accelerators = list_accelerators()
    except StereotaxError as error:
        return CheckResult("FAIL", "devices", str(error).removeprefix("device: "))
    if not accelerators and shutil.which("nvidia-smi"):
        fix = "check the driver and CUDA_VISIBLE_DEVICES, and install a CUDA build of torch"
        return CheckResult(
            "warn", "devices", f"nvidia-smi is installed but torch sees no GPU; {fix}"
        )
    return CheckResult("ok", "devices", ", ".join([*accelerators, f"cpu ({os.cpu_count()} cores)"]))


def _check_compilers() -> CheckResult:
    """Triton builds its launchers with a C compiler, and Inductor its CPU kernels with C++."""
    paths = {}
    for language, (variable, defaults) in _COMPILERS.items():
        programs = [os.environ[variable]] if os.environ.get(variable) else defaults
        paths[language] = next(filter(None, map(shutil.which, programs)), "")
    if missing := " or ".join(language for language, path in paths.items() if not path):
        fix = "install gcc and g++, or set CC and CXX"
        text = f"this machine has no {missing} compiler, so `compile` falls back to eager; {fix}"
        return CheckResult("warn", "compiler", text)
    return CheckResult("ok", "compiler", ", ".join(paths.values()))


def _check_store(arguments: Namespace) -> Iterator[CheckResult]:
    from stereotax.cli.store_checks import check_redis_executable, check_service

    try:
        redis = get_redis_url(arguments)
    except Unavailable:
        if not os.environ.get("STEREOTAX_URL"):  # a client of another machine needs no Redis
            yield check_redis_executable()
    else:
        yield from check_service(redis, get_store_url(arguments))


def _check_server() -> list[CheckResult]:
    try:
        lab = connect(retry_seconds=0)
    except StereotaxError as error:
        is_configured = bool(os.environ.get("STEREOTAX_URL"))
        return [CheckResult("FAIL" if is_configured else "warn", "service", str(error))]
    try:
        with lab:
            models = lab.models()
    except StereotaxError as error:
        return [CheckResult("FAIL", "service", str(error))]
    if not models:
        return [CheckResult("FAIL", "service", "it responds but serves no model; start a worker")]
    names = ", ".join(info.name for info in models)
    return [
        CheckResult("ok", "service", f"it accepts your token and serves {names}"),
        *(result for info in models for result in report_compilation(info)),
    ]
