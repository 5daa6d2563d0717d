"""The checks of `stereotax doctor` that need Redis: its settings, the blob store and workers."""

import socket
from collections.abc import Iterator

from redis import ResponseError

from stereotax.cli.check_result import CheckResult, report_compilation
from stereotax_schemas.errors import StereotaxError, Unavailable
from stereotax_server.launcher.redis_process import DURABILITY_SETTINGS, find_redis_executable
from stereotax_store.blobs.blob_store import MIN_FREE_BYTES, BlobStore
from stereotax_store.redis import keys
from stereotax_store.redis.activity import Activity, get_activities
from stereotax_store.redis.store import Store, connect_redis
from stereotax_store.redis.workers import Registration, WorkerRegistry, get_waiting_reason

_LOW_DISK_BYTES = 5 * 2**30


def check_redis_executable() -> CheckResult:
    try:
        return CheckResult(
            "ok", "redis", f"not running; `stereotax serve` starts {find_redis_executable()}"
        )
    except Unavailable as error:
        return CheckResult("FAIL", "redis", str(error))


def check_service(redis_url: str, files_url: str) -> Iterator[CheckResult]:
    try:
        store = _open_store(redis_url, files_url)
    except StereotaxError as error:
        yield CheckResult("FAIL", "store", str(error))
        return
    yield _check_durability(store)
    yield _check_files(store.blobs)
    activities = get_activities(store)
    for model, activity in activities.items():
        yield from _check_workers(model, activity)
    if not any(activity.healthy_workers for activity in activities.values()):
        yield CheckResult("FAIL", "workers", "none is alive; start one, or read its log")


def _check_workers(model: str, activity: Activity) -> Iterator[CheckResult]:
    if count := len(activity.healthy_workers):
        yield CheckResult(
            "ok", "workers", f"{count} of {model}; {activity.queued_count} jobs queued"
        )
    elif activity.queued_count or activity.lease_count:
        fix = f"start `stereotax worker --model {model}`"
        yield CheckResult("FAIL", "workers", f"jobs wait for {model}, which has none; {fix}")
    yield from map(_report_unhealthy_worker, activity.unhealthy_workers)
    for requirement, job_ids in activity.held_jobs.items():
        if reason := get_waiting_reason(requirement, activity.healthy_workers):
            fix = "restart the worker as it was, or cancel them"
            yield CheckResult("FAIL", "jobs", f"{len(job_ids)} wait, since {reason}; {fix}")
    for worker in activity.healthy_workers:
        yield from report_compilation(worker.info)


def check_own_worker(redis_url: str, files_url: str) -> CheckResult:
    host = socket.gethostname()
    workers = WorkerRegistry(_open_store(redis_url, files_url)).list_workers()
    own_workers = [worker for worker in workers if worker.owner.startswith(f"{host}:")]
    if unhealthy := [worker for worker in own_workers if not worker.is_healthy]:
        return _report_unhealthy_worker(unhealthy[-1])
    if own_workers:
        names = ", ".join(worker.info.name for worker in own_workers)
        return CheckResult("ok", "workers", f"{host} serves {names}")
    return CheckResult("FAIL", "workers", f"none on {host} is alive; it may be loading its model")


def _report_unhealthy_worker(worker: Registration) -> CheckResult:
    text = f"{worker.owner}, of {worker.info.name}, {worker.describe_problem()}; read its log"
    return CheckResult("FAIL", "workers", text)


def _open_store(redis_url: str, files_url: str) -> Store:
    if not connect_redis(redis_url).exists(keys.STORE_MARKER):  # `Store` would initialize it
        raise Unavailable("Redis responds, but no service has used it yet; start the server")
    return Store(redis_url, files_url)


def _check_durability(store: Store) -> CheckResult:
    try:
        incorrect = {
            n: v for n, v in DURABILITY_SETTINGS.items() if store.redis.config_get(n) != {n: v}
        }
    except ResponseError:
        text = f"it does not allow CONFIG GET; check that it has {_format_settings()}"
        return CheckResult("warn", "redis", text)
    if incorrect:
        return CheckResult(
            "FAIL", "redis", f"a crash can lose jobs; configure {_format_settings(incorrect)}"
        )
    return CheckResult("ok", "redis", _format_settings())


def _format_settings(settings: dict[str, str] = DURABILITY_SETTINGS) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items())


def _check_files(blobs: BlobStore) -> CheckResult:
    try:
        blobs.check_writable()
    except OSError as error:
        fix = f"it needs permission, and more than {MIN_FREE_BYTES >> 20} MiB free"
        return CheckResult("FAIL", "files", f"cannot write to the store ({error.strerror}); {fix}")
    free_bytes = blobs.get_free_bytes()
    if free_bytes is None:
        return CheckResult("ok", "files", "writable")
    text = f"writable, {free_bytes / 2**30:.1f} GiB free"
    if free_bytes < _LOW_DISK_BYTES:
        return CheckResult("warn", "files", f"{text}; delete jobs, or free some space")
    return CheckResult("ok", "files", text)
