"""Long polling: a request waits for a job to end, and is woken through Redis pub/sub."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Event
from typing import TypeVar

from fastapi import Request
from redis import RedisError
from starlette.concurrency import run_in_threadpool

from stereotax_schemas.records.jobs import JobStatus
from stereotax_store.redis import keys
from stereotax_store.redis.store import Store

_LISTEN_TIMEOUT_SECONDS = 0.5
_POLL_INTERVAL_SECONDS = 1.0
"""Messages are lost while Redis restarts, so a waiting request also polls."""

Status = TypeVar("Status", bound=JobStatus)


class CompletionNotifier:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events_by_job: dict[str, set[asyncio.Event]] = {}

    @contextmanager
    def subscribe(self, job_id: str) -> Iterator[asyncio.Event]:
        """Yields an event that is set when the job ends."""
        event = asyncio.Event()
        self._events_by_job.setdefault(job_id, set()).add(event)
        try:
            yield event
        finally:
            self._events_by_job[job_id].remove(event)
            if not self._events_by_job[job_id]:
                del self._events_by_job[job_id]

    def listen(self, store: Store, stop_requested: Event) -> None:
        """Blocks, so needs its own thread. Reconnects after an error."""
        while not stop_requested.is_set():
            with suppress(RedisError, OSError), store.redis.pubsub() as pubsub:
                pubsub.subscribe(keys.JOB_ENDED_CHANNEL)
                while not stop_requested.is_set():
                    message = pubsub.get_message(True, timeout=_LISTEN_TIMEOUT_SECONDS)
                    if message and (job_id := message["data"].decode()) in self._events_by_job:
                        self._loop.call_soon_threadsafe(self._notify, job_id)
            stop_requested.wait(_LISTEN_TIMEOUT_SECONDS)

    def _notify(self, job_id: str) -> None:
        for event in self._events_by_job.get(job_id, ()):
            event.set()


async def wait_for_job(
    request: Request, job_id: str, timeout: float, get_status: Callable[[], Status]
) -> Status:
    """Return `get_status()` once the job has ended or after `timeout`, holding no thread."""
    deadline = time.monotonic() + timeout
    notifier: CompletionNotifier = request.app.state.notifier
    with notifier.subscribe(job_id) as job_ended:
        while True:
            status = await run_in_threadpool(get_status)
            remaining = deadline - time.monotonic()
            if status.ended or remaining <= 0:
                return status
            with suppress(TimeoutError):
                await asyncio.wait_for(job_ended.wait(), min(remaining, _POLL_INTERVAL_SECONDS))
            job_ended.clear()
