"""`CompletionNotifier`, which wakes the requests that wait for a job."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from stereotax_server.completion import CompletionNotifier
from tests.server.harness import TIMEOUT_SECONDS, wait_until
from tests.server.specs import make_small_spec


def test_the_end_of_a_job_wakes_only_its_subscribers(service, remote, model):
    async def cancel_and_wait(job, pool):
        notifier, stopped, redis = CompletionNotifier(), Event(), service.store.redis
        initial_count = redis.pubsub_numsub("sx:ended")
        pool.submit(notifier.listen, service.store, stopped)
        try:
            wait_until(lambda: redis.pubsub_numsub("sx:ended") != initial_count)
            with notifier.subscribe(job.id) as ended, notifier.subscribe("another") as unrelated:
                job.cancel()
                await asyncio.wait_for(ended.wait(), TIMEOUT_SECONDS)
                assert not unrelated.is_set()
        finally:
            stopped.set()

    with service.pause_worker(), ThreadPoolExecutor(1) as pool:
        asyncio.run(cancel_and_wait(remote.submit(make_small_spec(model)), pool))
