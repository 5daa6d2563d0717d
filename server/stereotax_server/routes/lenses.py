"""Fitting lenses, and listing those that are stored."""

from fastapi import APIRouter

from stereotax_schemas.examples import load_example
from stereotax_schemas.records.jobs import JobStatus
from stereotax_schemas.records.lenses import LensInfo, ListedLens
from stereotax_server.dependencies import CurrentUser, StoreDep
from stereotax_server.openapi import describe_spec_body
from stereotax_server.request_bodies import RawBody
from stereotax_server.submission import IdempotencyKey, accept_job
from stereotax_store.redis.artifacts import ServiceArtifacts

router = APIRouter(prefix="/lenses", tags=["lenses"])

_EXAMPLE = {
    "model": load_example("lens")["model"],
    "texts": [
        "The ferry left the harbour at dawn and reached the island before the market opened.",
        "Bread rises because yeast turns the sugars in the dough into bubbles of gas.",
    ],
    "layers": [27, 28],
    "skip_first": 4,
}


@router.post(
    "",
    status_code=202,
    openapi_extra=describe_spec_body(
        "lens_fit", {"fit": ("Two layers, from two sentences", _EXAMPLE)}
    ),
)
def fit_lens(
    store: StoreDep, owner: CurrentUser, body: RawBody, idempotency_key: IdempotencyKey = None
) -> JobStatus:
    """Accept a fit as a job. Once it is done, its table `lens` names the lens's artifact."""
    return accept_job(store, owner, "lens_fit", body, idempotency_key).to_status()


@router.get("")
def list_lenses(store: StoreDep, user: CurrentUser, shared: bool = False) -> list[ListedLens]:
    """Your lenses, or those shared with you, newest first."""
    artifacts = ServiceArtifacts(store, user)
    return artifacts.list_shared_lenses() if shared else artifacts.list_lenses()


@router.get("/{artifact}")
def get_lens(store: StoreDep, user: CurrentUser, artifact: str) -> LensInfo:
    """A lens's metadata. Its matrices are at `/v1/artifacts/{id}`."""
    return ServiceArtifacts(store, user).read_lens_info(artifact)
