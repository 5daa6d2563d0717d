"""Submitting, polling, reading and sharing jobs."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from stereotax_schemas import limits
from stereotax_schemas.examples import TITLES, load_example
from stereotax_schemas.records.jobs import JobResult, JobStatus
from stereotax_schemas.table_formats import MEDIA_TYPES, TableFormat, convert_table
from stereotax_server.completion import wait_for_job
from stereotax_server.dependencies import CurrentUser, StoreDep, check_admin
from stereotax_server.openapi import TABLE_RESPONSE, describe_spec_body
from stereotax_server.request_bodies import RawBody
from stereotax_server.submission import IdempotencyKey, accept_job
from stereotax_store.records import JobRecord
from stereotax_store.redis.jobs import JobRepository
from stereotax_store.redis.store import Store

router = APIRouter(prefix="/jobs", tags=["jobs"])

_EXAMPLES = {name: (title, load_example(name)) for name, title in TITLES.items()}
_MAX_INLINE_RESULT_BYTES = 2**20

WaitSeconds = Annotated[
    float, Query(ge=0, le=limits.WAIT_SECONDS, description="Seconds to wait for it to end.")
]
Format = Annotated[TableFormat, Query(description="JSON is a list of rows.")]


def create_table_response(
    store: Store, record: JobRecord, name: str, format: TableFormat
) -> StreamingResponse:
    parquet = JobRepository(store).get_files(record.id).read_table(record, name)
    return StreamingResponse(convert_table(parquet, format), media_type=MEDIA_TYPES[format])


@router.post("", status_code=202, openapi_extra=describe_spec_body("experiment", _EXAMPLES))
def submit_experiment(
    store: StoreDep, owner: CurrentUser, body: RawBody, idempotency_key: IdempotencyKey = None
) -> JobStatus:
    """Accept an experiment. Errors that need the tokenizer fail the job, not this request."""
    return accept_job(store, owner, "experiment", body, idempotency_key).to_status()


@router.get("")
def list_jobs(
    store: StoreDep,
    user: CurrentUser,
    limit: Annotated[int, Query(ge=1, le=limits.LISTED_JOBS)] = 100,
    offset: Annotated[int, Query(ge=0, lt=2**31)] = 0,
    whose: Literal["mine", "shared", "all"] = "mine",
) -> list[JobStatus]:
    """Your jobs, or those shared with you, newest first.

    For admins, `all` is the queue: everyone's unfinished jobs, oldest first.
    """
    jobs = JobRepository(store)
    if whose == "all":
        check_admin(store, user)
        records = jobs.list_unfinished(limit, offset)
    elif whose == "shared":
        records = jobs.list_shared(user)[offset:][:limit]
    else:
        records = jobs.list_owned(user, limit, offset)
    return [record.to_status() for record in records]


@router.get("/{id}")
async def get_job(
    request: Request, store: StoreDep, user: CurrentUser, id: str, wait: WaitSeconds = 0
) -> JobStatus:
    """A job's state, progress, queue position and error."""
    return await wait_for_job(
        request, id, wait, lambda: JobRepository(store).get_readable(user, id).to_status()
    )


@router.get("/{id}/result")
async def get_result(
    request: Request, store: StoreDep, user: CurrentUser, id: str, wait: WaitSeconds = 0
) -> JobResult:
    """A job's status, with its spec and tables if it is done and stores at most 1 MiB."""

    def load_result() -> JobResult:
        jobs = JobRepository(store)
        record, files = jobs.get_readable(user, id), jobs.get_files(id)
        result = JobResult(**dict(record.to_status()))
        if record.state == "done" and record.stored_bytes <= _MAX_INLINE_RESULT_BYTES:
            result.spec = files.read_spec()
            result.parquet = {name: files.read_table(record, name) for name in record.tables}
        return result

    return await wait_for_job(request, id, wait, load_result)


@router.get("/{id}/spec")
def get_spec(store: StoreDep, user: CurrentUser, id: str) -> Response:
    """The job's spec, with every default filled in."""
    jobs = JobRepository(store)
    spec = jobs.get_files(jobs.get_readable(user, id).id).read_spec()
    return Response(spec, media_type="application/json")


@router.get("/{id}/tables/{name}", responses={200: TABLE_RESPONSE})
def get_table(
    store: StoreDep, user: CurrentUser, id: str, name: str, format: Format = "json"
) -> Response:
    """A table of a job that is done."""
    return create_table_response(store, JobRepository(store).get_readable(user, id), name, format)


@router.post("/{id}/cancel")
def cancel_job(store: StoreDep, user: CurrentUser, id: str) -> JobStatus:
    """Stop a job of yours, or as an admin anyone's. One that has ended stays as it is."""
    return JobRepository(store).cancel(user, id).to_status()


@router.delete("/{id}", status_code=204)
def delete_job(store: StoreDep, owner: CurrentUser, id: str) -> None:
    """Stop a job, and remove its record and tables. Artifacts stay."""
    JobRepository(store).delete(owner, id)


@router.get("/{id}/shares")
def list_job_shares(store: StoreDep, owner: CurrentUser, id: str) -> list[str]:
    """The users with whom you share the job."""
    jobs = JobRepository(store)
    return jobs.shares.list_readers(owner)[jobs.get_owned(owner, id).id]


@router.put("/{id}/shares/{user}", status_code=204)
def share_job(store: StoreDep, owner: CurrentUser, id: str, user: str) -> None:
    """Let a user read the job's status, spec, tables and captures."""
    jobs = JobRepository(store)
    jobs.shares.add(owner, jobs.get_owned(owner, id).id, user)


@router.delete("/{id}/shares/{user}", status_code=204)
def unshare_job(store: StoreDep, owner: CurrentUser, id: str, user: str) -> None:
    """Revoke a user's access to the job."""
    jobs = JobRepository(store)
    jobs.shares.remove(owner, jobs.get_owned(owner, id).id, user)
