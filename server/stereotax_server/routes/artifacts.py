"""Uploading, downloading and sharing safetensors files."""

import os
import re
from collections.abc import Iterator
from typing import IO, Annotated

from fastapi import APIRouter, Header, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool

from stereotax_schemas.records.artifacts import ArtifactInfo
from stereotax_schemas.tensor_files import BLOCK_BYTES
from stereotax_server.dependencies import CurrentUser, StoreDep
from stereotax_server.openapi import BINARY_BODY
from stereotax_server.request_bodies import get_content_length, iter_body_blocks
from stereotax_store.blobs.artifacts import send_block
from stereotax_store.redis.artifacts import ServiceArtifacts

_BYTE_RANGE = re.compile(r"bytes=(\d{1,18})-(\d{0,18})")

Lifetime = Annotated[
    int | None,
    Query(
        ge=1, lt=2**31, description="Seconds after which it is deleted once no job refers to it."
    ),
]

router = APIRouter(prefix="/artifacts", tags=["artifacts"])


class UploadedArtifact(BaseModel):
    """An artifact's id is the SHA-256 of its file."""

    id: str


@router.post("", status_code=201, openapi_extra={"requestBody": {"required": True, **BINARY_BODY}})
async def upload_artifact(
    request: Request, store: StoreDep, owner: CurrentUser, lifetime: Lifetime = None
) -> UploadedArtifact:
    """Store a safetensors file, for `stored` vectors."""
    artifacts = ServiceArtifacts(store, owner)
    await run_in_threadpool(artifacts.check_upload_size, get_content_length(request))
    upload = artifacts.start_upload(lifetime)
    try:
        async for block in iter_body_blocks(request):
            await run_in_threadpool(send_block, upload, block)
        return UploadedArtifact(id=str(await run_in_threadpool(send_block, upload, b"")))
    finally:
        await run_in_threadpool(upload.close)


@router.post("/check", status_code=204)
def check_upload(
    store: StoreDep, owner: CurrentUser, size: Annotated[int, Query(ge=0, lt=2**62)]
) -> None:
    """Fail as an upload of `size` bytes would, without sending it."""
    ServiceArtifacts(store, owner).check_upload(size)


@router.get("")
def list_artifacts(store: StoreDep, user: CurrentUser) -> list[ArtifactInfo]:
    """Yours, newest first, and then those shared with you."""
    return ServiceArtifacts(store, user).list_infos()


@router.get(
    "/{id}", response_class=StreamingResponse, responses={200: BINARY_BODY, 206: BINARY_BODY}
)
def download_artifact(
    store: StoreDep,
    user: CurrentUser,
    id: str,
    byte_range: Annotated[str, Header(alias="Range", description="`bytes=FIRST-LAST`")] = "",
) -> StreamingResponse:
    """A file that you uploaded or captured, or that is shared with you."""
    file = ServiceArtifacts(store, user).open_existing(id)
    size = file.seek(0, os.SEEK_END)
    offsets, status, headers = range(size), 200, {"Accept-Ranges": "bytes"}
    # HTTP lets a server ignore any range that it does not support.
    if (match := _BYTE_RANGE.fullmatch(byte_range)) and (
        selected := offsets[int(match[1]) : int(match[2] or size) + 1]
    ):
        offsets, status = selected, 206
        headers["Content-Range"] = f"bytes {offsets[0]}-{offsets[-1]}/{size}"
    headers["Content-Length"] = str(len(offsets))
    return StreamingResponse(
        _read_range(file, offsets), status, headers, "application/octet-stream"
    )


def _read_range(file: IO[bytes], offsets: range) -> Iterator[bytes]:
    with file:
        file.seek(offsets.start)
        for remaining in range(len(offsets), 0, -BLOCK_BYTES):
            yield file.read(min(remaining, BLOCK_BYTES))


@router.delete("/{id}", status_code=204)
def delete_artifact(store: StoreDep, owner: CurrentUser, id: str) -> None:
    """Remove the file, for those you shared it with too."""
    ServiceArtifacts(store, owner).delete(id)


@router.put("/{id}/shares/{user}", status_code=204)
def share_artifact(store: StoreDep, owner: CurrentUser, id: str, user: str) -> None:
    """Let a user download the artifact and use it in their specs."""
    ServiceArtifacts(store, owner).share(id, user)


@router.delete("/{id}/shares/{user}", status_code=204)
def unshare_artifact(store: StoreDep, owner: CurrentUser, id: str, user: str) -> None:
    """Revoke a user's access. Refused while the job that created it is shared with them."""
    ServiceArtifacts(store, owner).unshare(id, user)
