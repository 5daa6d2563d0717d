"""`/healthz`, and `/metrics` for Prometheus. The counters are in Redis, so outlive any process."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fastapi import APIRouter, Depends, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from stereotax_schemas.version import VERSION
from stereotax_server.dependencies import StoreDep, authenticate
from stereotax_server.openapi import ERROR_RESPONSES
from stereotax_store.redis.activity import Activity, get_activities
from stereotax_store.redis.quotas import get_total_stored_bytes
from stereotax_store.redis.store import Store
from stereotax_store.redis.workers import WorkerRegistry

router = APIRouter(tags=["health"])

_GAUGES: dict[str, tuple[str, Callable[[Activity], int]]] = {
    "workers": ("Workers that are healthy.", lambda activity: len(activity.healthy_workers)),
    "workers_unhealthy": (
        "Workers that have hung, lost the store or sent no heartbeat, and are not replaced yet.",
        lambda activity: len(activity.unhealthy_workers),
    ),
    "jobs_queued": ("Jobs that have not started.", lambda activity: activity.queued_count),
    "jobs_held": (
        "Jobs that wait for another revision, dtype or release.",
        lambda activity: sum(map(len, activity.held_jobs.values())),
    ),
    "tasks_running": ("Tasks that a worker has leased.", lambda activity: activity.lease_count),
}
_COUNTERS = {
    "cells": ("Cells computed for jobs that have ended.", "cells"),
    "compute_seconds": ("Time that workers have spent on jobs.", "seconds"),
    "faults": ("Tasks whose worker was lost.", "faults"),
    "hangs": ("Workers that exited because they had hung.", "hangs"),
}
"""Each metric's description, and its key in `Activity.counters`."""


@dataclass(eq=False)
class _StoreCollector(Collector):
    store: Store

    def collect(self) -> Iterator[Metric]:
        activities = get_activities(self.store)
        for name, (description, get_value) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"stereotax_{name}", description, labels=["model"])
            for model, activity in activities.items():
                gauge.add_metric([model], get_value(activity))
            yield gauge
        for name, (description, key) in _COUNTERS.items():
            counter = CounterMetricFamily(f"stereotax_{name}", description, labels=["model"])
            for model, activity in activities.items():
                counter.add_metric([model], activity.counters.get(key, 0))
            yield counter
        counter = CounterMetricFamily("stereotax_jobs", "Jobs ended.", labels=["model", "state"])
        for model, activity in activities.items():
            for state in ("done", "failed", "cancelled"):
                counter.add_metric([model, state], activity.counters.get(state, 0))
        yield counter
        stored_bytes = get_total_stored_bytes(self.store)
        yield GaugeMetricFamily("stereotax_stored_bytes", "All jobs and artifacts.", stored_bytes)
        if (free_bytes := self.store.blobs.get_free_bytes()) is not None:
            yield GaugeMetricFamily("stereotax_free_bytes", "Free on the store's disk.", free_bytes)


@router.get("/healthz")
@router.get("/v1/healthz", include_in_schema=False)
def get_health(store: StoreDep, response: Response, workers: bool = True) -> dict[str, str]:
    """Fails with 503 if Redis is unreachable or a worker is unhealthy. Needs no token.

    With `workers=false` it checks only this server, as a liveness probe should.
    """
    store.redis.ping()
    if workers and not all(worker.is_healthy for worker in WorkerRegistry(store).list_workers()):
        response.status_code = 503
        return {"status": "a worker is unhealthy; run stereotax doctor", "version": VERSION}
    return {"status": "ok", "version": VERSION}


@router.get(
    "/metrics",
    dependencies=[Depends(authenticate)],
    responses={200: {"content": {"text/plain": {}}}, **ERROR_RESPONSES},
)
def get_metrics(store: StoreDep) -> Response:
    """Totals for each model, in Prometheus's format. They name no user and no job."""
    return Response(generate_latest(_StoreCollector(store)), media_type=CONTENT_TYPE_PLAIN_0_0_4)
