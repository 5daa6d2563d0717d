"""Listing the served models, tokenizing prompts, and submitting jobs for sentence models."""

from functools import partial

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from stereotax_schemas import limits
from stereotax_schemas.errors import Unavailable
from stereotax_schemas.examples import load_example
from stereotax_schemas.records.jobs import JobStatus
from stereotax_schemas.records.models import ModelInfo
from stereotax_server.completion import wait_for_job
from stereotax_server.dependencies import CurrentUser, StoreDep
from stereotax_server.openapi import TABLE_RESPONSE, describe_spec_body
from stereotax_server.request_bodies import RawBody
from stereotax_server.routes.jobs import Format, create_table_response
from stereotax_server.submission import IdempotencyKey, accept_job
from stereotax_store.redis.jobs import JobRepository
from stereotax_store.redis.workers import WorkerRegistry

router = APIRouter(tags=["models"])

_TOKENIZE_EXAMPLE = {field: load_example("knockout")[field] for field in ("model", "prompts")}
_SENTENCES_EXAMPLE = {
    "model": "sentence-transformers/all-MiniLM-L6-v2",
    "prompts": ["The nurse walks home."],
    "measures": [{"kind": "similarity", "candidates": ["She goes back.", "It is raining."]}],
}


@router.get("/models")
def list_models(store: StoreDep) -> list[ModelInfo]:
    """The served models, with their shapes."""
    return WorkerRegistry(store).list_models()


@router.post(
    "/tokenize",
    responses={200: TABLE_RESPONSE},
    openapi_extra=describe_spec_body(
        "tokenize", {"prompts": ("Prompts with spans", _TOKENIZE_EXAMPLE)}
    ),
)
async def tokenize_prompts(
    request: Request, store: StoreDep, owner: CurrentUser, body: RawBody, format: Format = "json"
) -> Response:
    """Each prompt's tokens, with its spans and answers as tokens."""
    record = await run_in_threadpool(accept_job, store, owner, "tokenize", body, is_temporary=True)
    try:
        get_record = partial(JobRepository(store).get_owned, owner, record.id)
        record = await wait_for_job(request, record.id, limits.WAIT_SECONDS, get_record)
        if record.error:
            raise record.error.to_exception()
        if not record.ended:
            raise Unavailable(f"no worker of {record.model} responded in {limits.WAIT_SECONDS} s")
        return await run_in_threadpool(create_table_response, store, record, "prompts", format)
    finally:
        await run_in_threadpool(JobRepository(store).delete, owner, record.id)


@router.post(
    "/sentences",
    status_code=202,
    openapi_extra=describe_spec_body(
        "sentences", {"nearest": ("The nearer of two texts", _SENTENCES_EXAMPLE)}
    ),
)
def submit_sentences(
    store: StoreDep, owner: CurrentUser, body: RawBody, idempotency_key: IdempotencyKey = None
) -> JobStatus:
    """Accept an experiment on a sentence model. It is a job like any other."""
    return accept_job(store, owner, "sentences", body, idempotency_key).to_status()
