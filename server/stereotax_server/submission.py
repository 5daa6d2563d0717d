"""Validates and stores a job of any kind."""

from typing import Annotated

from fastapi import Header

from stereotax_schemas import limits
from stereotax_schemas.gc_pause import pause_gc
from stereotax_schemas.job_kinds import JOB_KINDS, validate_request
from stereotax_schemas.specs.serialization import dump_stored_json
from stereotax_server.precheck import precheck_spec
from stereotax_store.records import JobRecord
from stereotax_store.redis.artifacts import ServiceArtifacts
from stereotax_store.redis.jobs import JobRepository
from stereotax_store.redis.scheduler import Scheduler
from stereotax_store.redis.store import Store
from stereotax_store.redis.temporary import mark_temporary_job
from stereotax_store.redis.workers import WorkerRegistry

IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        description="A repeat with the same key and spec returns the first job.",
    ),
]


@pause_gc()
def accept_job(
    store: Store,
    owner: str,
    kind: str,
    body: bytes,
    idempotency_key: str | None = None,
    is_temporary: bool = False,
) -> JobRecord:
    """A temporary job lasts for one request. It is deleted later if the server stops first."""
    check_capture_size = ServiceArtifacts(store, owner).check_capture_size
    precheck_spec(
        JOB_KINDS[kind].request_type, body, WorkerRegistry(store).get_model_info, check_capture_size
    )
    request = JOB_KINDS[kind].request_type.parse_json(body)
    info = WorkerRegistry(store).get_model_info(request.model)
    token_count = validate_request(request, info)
    spec = dump_stored_json(request)
    record = JobRecord.create(owner, kind, info)
    record.tokens = token_count
    if is_temporary:
        mark_temporary_job(store, record.id, 2 * limits.WAIT_SECONDS)
    record = JobRepository(store).submit(record, spec, idempotency_key)
    Scheduler(store, info.name).wake_worker()
    return record
