"""What the web page reads: a small experiment's result, the queue, and a page of a table."""

import asyncio
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import pyarrow as pa
import pyarrow.parquet as pq
from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict
from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from stereotax_schemas import limits
from stereotax_schemas.errors import JobCancelled, TooLarge, Unavailable
from stereotax_schemas.examples import TITLES, load_example
from stereotax_schemas.table_formats import convert_table
from stereotax_server.completion import wait_for_job
from stereotax_server.dependencies import CurrentUser, StoreDep
from stereotax_server.openapi import describe_spec_body
from stereotax_server.request_bodies import RawBody
from stereotax_server.submission import accept_job
from stereotax_store.records import JobRecord
from stereotax_store.redis.activity import count_running_jobs, get_activities
from stereotax_store.redis.jobs import JobRepository
from stereotax_store.redis.workers import WorkerRegistry

router = APIRouter(tags=["previews"])

_MAX_STORED_BYTES = 2**22
_MAX_JSON_BYTES = 2**26
_MAX_PAGE_ROWS = 1000
_FIX = "submit it to /v1/jobs"
_EXAMPLES = {"lens": (TITLES["lens"], load_example("lens"))}


class TablePage(BaseModel):
    """Consecutive rows of a table."""

    model_config = ConfigDict(use_attribute_docstrings=True, ser_json_inf_nan="strings")

    total: int
    """The number of rows in the whole table."""
    columns: list[str]
    rows: list[list[Any]]


class Worker(BaseModel):
    """A healthy process that serves a model."""

    device: str
    dtype: str
    kernels: str


class ModelQueue(BaseModel):
    """A model's workers, and all users' unfinished jobs."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    model: str
    workers: list[Worker]
    running: int
    queued: int
    """Jobs that have not started."""


@router.post("/run", openapi_extra=describe_spec_body("experiment", _EXAMPLES))
async def run_experiment(
    request: Request, store: StoreDep, owner: CurrentUser, body: RawBody
) -> Response:
    """Run a small experiment, and return each table's rows under its name.

    Its job is then deleted. Disconnecting stops the job and deletes it too.
    """
    jobs = JobRepository(store)
    record = await run_in_threadpool(
        accept_job, store, owner, "experiment", body, is_temporary=True
    )
    get_record = partial(jobs.get_owned, owner, record.id)
    job_end = asyncio.create_task(wait_for_job(request, record.id, limits.WAIT_SECONDS, get_record))
    # The body has been read, so the only message left is the disconnect.
    disconnect = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((job_end, disconnect), return_when=asyncio.FIRST_COMPLETED)
        if not job_end.done():
            raise ClientDisconnect
        _check_result(record := job_end.result())
        content = await run_in_threadpool(_join_within_limit, _iter_tables_json(jobs, record))
        return Response(content, media_type="application/json")
    finally:
        job_end.cancel()
        disconnect.cancel()
        await run_in_threadpool(jobs.delete, owner, record.id)


@router.get("/queue")
def get_queues(store: StoreDep) -> list[ModelQueue]:
    """Each model's workers, and how many jobs they have. It names no user and no job."""
    served_models = {info.name for info in WorkerRegistry(store).list_models()}
    queues = [
        ModelQueue(
            model=model,
            workers=[Worker(**dict(worker.info)) for worker in activity.healthy_workers],
            running=count_running_jobs(store, model),
            queued=activity.queued_count,
        )
        for model, activity in get_activities(store).items()
    ]
    return [
        queue for queue in queues if queue.model in served_models or queue.running or queue.queued
    ]


@router.get("/jobs/{id}/tables/{name}/rows", response_model=TablePage)
def get_table_page(
    store: StoreDep,
    user: CurrentUser,
    id: str,
    name: str,
    limit: Annotated[int, Query(ge=1, le=_MAX_PAGE_ROWS)] = 100,
    offset: Annotated[int, Query(ge=0, lt=2**31)] = 0,
) -> Response:
    """Up to `limit` rows of a table from `offset`, each as a list in the order of `columns`."""
    jobs = JobRepository(store)
    parquet = jobs.get_files(id).read_table(jobs.get_readable(user, id), name)
    file = pq.ParquetFile(pa.BufferReader(parquet))
    rows: list[list[Any]] = []
    for batch in file.iter_batches(_MAX_PAGE_ROWS):
        selected = batch.slice(min(offset, len(batch)), limit - len(rows))
        rows += (list(row.values()) for row in selected.to_pylist(maps_as_pydicts="strict"))
        offset = max(offset - len(batch), 0)
        if len(rows) == limit:
            break
    page = TablePage(total=file.metadata.num_rows, columns=file.schema_arrow.names, rows=rows)
    return Response(page.model_dump_json(), media_type="application/json")


def _check_result(record: JobRecord) -> None:
    if record.error:
        raise record.error.to_exception()
    if record.state == "cancelled":
        raise JobCancelled("the run was cancelled")
    if not record.ended:
        raise Unavailable(f"the run did not end in {limits.WAIT_SECONDS} s; {_FIX}")
    if record.stored_bytes > _MAX_STORED_BYTES:
        limit = limits.format_size(_MAX_STORED_BYTES)
        raise TooLarge(f"the result is larger than the limit of {limit}; {_FIX}")


def _join_within_limit(blocks: Iterator[bytes]) -> bytes:
    """A table can be many times as large in JSON as in Parquet."""
    content = bytearray()
    for block in blocks:
        content += block
        if len(content) > _MAX_JSON_BYTES:
            limit = limits.format_size(_MAX_JSON_BYTES)
            raise TooLarge(f"the result exceeds {limit} as JSON; {_FIX}")
    return bytes(content)


def _iter_tables_json(jobs: JobRepository, record: JobRecord) -> Iterator[bytes]:
    yield b"{"
    for index, name in enumerate(record.tables):
        yield b"," * (index > 0) + to_json(name) + b":"
        yield from convert_table(jobs.get_files(record.id).read_table(record, name), "json")
    yield b"}"
