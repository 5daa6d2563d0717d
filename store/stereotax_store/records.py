"""A job's record and its state machine, which the service and the local backend share.

    queued --start--> running --end(outcome)--> done, failed or cancelled

A queued job can end too, and the first outcome is final. The local backend calls `JobRecord.start`
and `JobRecord.end`. The service has several writers, so `scheduler.lua` applies the same
transitions atomically in Redis, from the same `JobOutcome`.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, Self
from uuid import uuid4

from pydantic import BaseModel, model_validator

from stereotax_schemas.errors import JobCancelled, NotFound
from stereotax_schemas.records.jobs import Failure, JobStatus
from stereotax_schemas.records.models import ModelInfo, PinnedModel
from stereotax_schemas.version import FORMAT, VERSION, check_format, is_newer_release

LEASE_SECONDS = 10.0
"""How long a lease, or a worker's registration, lasts without a heartbeat."""


def describe_pinned(pins: PinnedModel) -> str:
    """What must not change between a job's acceptance and its end."""
    return f"revision {pins.revision} in {pins.dtype}"


class Requirement(NamedTuple):
    """What a worker must serve to compute a job."""

    model: str
    revision: str
    dtype: str
    version: str
    """The release that accepted the job. The worker's must not be older."""

    def find_mismatch(self, info: ModelInfo) -> str | None:
        """Why a worker that serves `info` cannot compute the job, or None if it can."""
        if not info.matches(self):
            return (
                f"the job was accepted for {describe_pinned(self)}, but {self.model} is served as "
                f"{describe_pinned(info)}"
            )
        if is_newer_release(self.version, worker_version := info.versions["stereotax"]):
            return (
                f"the job was accepted by stereotax {self.version}, but the worker of "
                f"{self.model} has {worker_version}"
            )
        return None


class JobOutcome(NamedTuple):
    """A final state, with the record's fields that change with it."""

    state: Literal["done", "failed", "cancelled"]
    fields: Mapping[str, Any]
    table_bytes: int = 0

    @classmethod
    def from_tables(
        cls, attempt: str, table_sizes: Mapping[str, int], info: ModelInfo, cell_count: int
    ) -> Self:
        """`attempt` wrote the tables, and `info` describes the model that computed them."""
        fields = {
            "finished_by": attempt,
            "tables": list(table_sizes),
            "model_info": info,
            "cells": cell_count,
            "cells_done": cell_count,
        }
        return cls("done", fields, sum(table_sizes.values()))

    @classmethod
    def from_exception(cls, error: BaseException) -> Self:
        """`JobCancelled` or an interrupt cancels the job, and any other error fails it."""
        if isinstance(error, JobCancelled) or not isinstance(error, Exception):
            return cls("cancelled", {})
        return cls("failed", {"error": Failure.from_exception(error)})


class Record(BaseModel):
    format: int = FORMAT
    owner: str

    @model_validator(mode="before")
    @classmethod
    def _check_format(cls, fields: dict[str, Any]) -> dict[str, Any]:
        check_format(fields.get("format", FORMAT), f"a {cls.__name__}")
        return fields


class JobRecord(Record, JobStatus):
    version: str = VERSION
    """The release that accepted it."""
    prepared_by: str = ""
    """The attempt that committed its slices."""
    finished_by: str = ""
    """The attempt that committed its tables."""
    tokens: int = 0
    """An estimate of its size from the spec alone, by which the scheduler finds small jobs."""
    prepared: datetime | None = None
    forecast: float = 0.0
    forecast_done: float = 0.0
    """The forecast seconds of all its slices, and of those that are done."""

    @classmethod
    def create(cls, owner: str, kind: str, info: ModelInfo) -> Self:
        return cls(
            id=uuid4().hex,
            owner=owner,
            kind=kind,
            model=info.name,
            model_info=info,
            created=datetime.now(UTC),
        )

    @property
    def requirement(self) -> Requirement:
        return Requirement(
            self.model, self.model_info.revision, self.model_info.dtype, self.version
        )

    def start(self) -> None:
        if self.state == "queued":
            self.state, self.started = "running", datetime.now(UTC)

    def end(self, outcome: JobOutcome) -> None:
        if not self.ended:
            for name, value in outcome.fields.items():
                setattr(self, name, value)
            self.state, self.ended = outcome.state, datetime.now(UTC)

    def to_status(self) -> JobStatus:
        fields = {name: getattr(self, name) for name in JobStatus.model_fields}
        return JobStatus(**fields | {"seconds_left": self._estimate_seconds_left()})

    def _estimate_seconds_left(self) -> float | None:
        """Extrapolates the rate so far, which reflects other users and the number of workers."""
        if self.ended or self.waiting_reason or not self.prepared:
            return None
        elapsed = max((datetime.now(UTC) - self.prepared).total_seconds(), 0)
        slowdown = elapsed / self.forecast_done if self.forecast_done else 1.0
        return max(self.forecast - self.forecast_done, 0) * slowdown


class Slice(NamedTuple):
    """The unit of work that a worker leases."""

    cells: int
    seconds: float
    """A rough forecast."""


def make_job_not_found_error(job_id: str) -> NotFound:
    return NotFound(f'you have no job "{job_id:.80}"')
