"""The server's background threads: completion notifications and periodic cleanup."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from threading import Event, Thread

from fastapi import FastAPI
from redis import RedisError

from stereotax_schemas.errors import StereotaxError
from stereotax_server.completion import CompletionNotifier
from stereotax_store.redis.cleanup import ORPHAN_AGE_SECONDS, delete_expired, delete_orphaned_files
from stereotax_store.redis.jobs import JobRepository
from stereotax_store.redis.quotas import load_limits
from stereotax_store.redis.store import Store

log = logging.getLogger("stereotax.server")

_EXPIRY_INTERVAL_SECONDS = 2
_RETRY_DELAY_SECONDS = 60


@asynccontextmanager
async def run_background_threads(app: FastAPI) -> AsyncIterator[None]:
    app.state.notifier, stop_requested = CompletionNotifier(), Event()
    for target in (
        app.state.notifier.listen,
        partial(_repeat_cleanup, _apply_retention, _EXPIRY_INTERVAL_SECONDS),
        partial(_repeat_cleanup, delete_expired, _EXPIRY_INTERVAL_SECONDS),
        partial(_repeat_cleanup, delete_orphaned_files, ORPHAN_AGE_SECONDS),
    ):
        Thread(target=target, args=(app.state.store, stop_requested), daemon=True).start()
    yield
    stop_requested.set()


def _repeat_cleanup(
    clean_up: Callable[[Store], None], interval: float, store: Store, stop_requested: Event
) -> None:
    delay = 0.0
    while not stop_requested.wait(delay):
        delay = interval
        try:
            clean_up(store)
        except RedisError:
            pass  # requests report the outage
        except (OSError, StereotaxError) as error:
            log.warning("cannot delete old jobs or files: %s", error)
            delay = _RETRY_DELAY_SECONDS


def _apply_retention(store: Store) -> None:
    if days := load_limits(store).retention_days:
        for job_id in JobRepository(store).delete_older_than(days):
            log.info("job %s was deleted, %g days after it ended", job_id, days)
