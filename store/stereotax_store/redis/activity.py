"""Each model's workers, queue and counters, summed over all users."""

import json
from typing import NamedTuple

from stereotax_store.records import Requirement
from stereotax_store.redis import keys
from stereotax_store.redis.jobs import JobRepository
from stereotax_store.redis.scheduler import list_scheduled_models
from stereotax_store.redis.store import Store
from stereotax_store.redis.workers import Registration, WorkerRegistry


class Activity(NamedTuple):
    healthy_workers: list[Registration]
    unhealthy_workers: list[Registration]
    """Those that have hung, lost the store or sent no heartbeat, and are not replaced yet."""
    queued_count: int
    """Jobs that have not started."""
    lease_count: int
    held_jobs: dict[Requirement, list[bytes]]
    """The ids of the jobs that wait for a worker with another revision, dtype or release."""
    counters: dict[str, float]
    """See `keys.MODEL_COUNTERS`."""


def get_activities(store: Store) -> dict[str, Activity]:
    """By name, for each model that is served or has ever had a job."""
    redis, registry = store.redis, WorkerRegistry(store)
    all_workers = registry.list_workers()
    models = {info.name for info in registry.list_models()}.union(list_scheduled_models(store))
    activities = {}
    for model in sorted(models):
        workers = [worker for worker in all_workers if worker.info.name == model]
        counters = redis.hgetall(keys.MODEL_COUNTERS.format(model=model))
        activities[model] = Activity(
            healthy_workers=[worker for worker in workers if worker.is_healthy],
            unhealthy_workers=[worker for worker in workers if not worker.is_healthy],
            queued_count=redis.zcard(keys.QUEUED_JOBS.format(model=model)),
            lease_count=redis.zcard(keys.LEASES.format(model=model)),
            held_jobs=_get_held_jobs(store, model),
            counters={name.decode(): float(value) for name, value in counters.items()},
        )
    return activities


def count_running_jobs(store: Store, model: str) -> int:
    """An unfinished job is held, ready or leased. It is running unless it is also queued."""
    owners = store.redis.zrange(keys.OWNER_SECONDS.format(model=model), 0, -1)
    held_ids = _get_held_jobs(store, model).values()
    with store.redis.pipeline() as pipeline:
        pipeline.zrange(keys.QUEUED_JOBS.format(model=model), 0, -1)
        pipeline.zrange(keys.LEASES.format(model=model), 0, -1)
        for owner in owners:
            pipeline.lrange(keys.READY_JOBS.format(owner=owner.decode(), model=model), 0, -1)
        queued_ids, leases, *ready_ids = pipeline.execute()
    jobs = JobRepository(store)
    leased_ids = {
        job_id
        for job_id in {lease.split()[0] for lease in leases}
        if (record := jobs.find(job_id.decode())) and not record.ended  # a lease outlasts a cancel
    }
    return len(leased_ids.union(*ready_ids, *held_ids).difference(queued_ids))


def _get_held_jobs(store: Store, model: str) -> dict[Requirement, list[bytes]]:
    held_jobs = {}
    for requirement in store.redis.smembers(keys.UNMET_REQUIREMENTS.format(model=model)):
        key = keys.HELD_JOBS.format(model=model, requirement=requirement.decode())
        if job_ids := store.redis.smembers(key):
            held_jobs[Requirement(*json.loads(requirement))] = list(job_ids)
    return held_jobs
