"""Request bodies, read only after the token is checked and only up to a limit."""

import asyncio
from collections.abc import AsyncIterator
from io import BytesIO
from typing import Annotated

from fastapi import Depends, Request
from starlette.requests import ClientDisconnect

from stereotax_schemas import limits
from stereotax_schemas.errors import TooLarge

_MIN_BLOCK_BYTES = 2**20
_READ_TIMEOUT_SECONDS = 100


async def _read_body(request: Request) -> bytes:
    error = TooLarge(
        f"body: larger than the limit of {limits.SPEC_BYTES // 2**20} MiB; split the job, or "
        "upload vectors as artifacts"
    )
    if get_content_length(request) > limits.SPEC_BYTES:
        raise error
    body = BytesIO()  # `getvalue` does not copy it
    async for chunk in request.stream():
        body.write(chunk)
        if body.tell() > limits.SPEC_BYTES:
            raise error
    return body.getvalue()


def get_content_length(request: Request) -> int:
    """0 for a chunked body."""
    return int(request.headers.get("Content-Length", 0))


async def iter_body_blocks(request: Request) -> AsyncIterator[bytes]:
    """Non-empty blocks of the body. A client that stalls is treated as disconnected."""
    block, chunks = BytesIO(), request.stream()
    try:
        while chunk := await asyncio.wait_for(anext(chunks), _READ_TIMEOUT_SECONDS):
            block.write(chunk)
            if block.tell() >= _MIN_BLOCK_BYTES:
                yield block.getvalue()
                block = BytesIO()
    except TimeoutError:
        raise ClientDisconnect from None
    if block.tell():
        yield block.getvalue()


RawBody = Annotated[bytes, Depends(_read_body)]
