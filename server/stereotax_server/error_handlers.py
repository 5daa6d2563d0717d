"""Errors as HTTP responses, which the client turns back into the same exceptions."""

import re

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from redis import RedisError
from starlette.datastructures import URL
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from stereotax_schemas import errors
from stereotax_schemas.records.jobs import ErrorBody, Failure
from stereotax_store.blobs.blob_store import StoreError, is_disk_full

_TRAILING_SLASH = re.compile(r"/\w.*/")
_STATUS_CODES: dict[type[Exception], int] = {
    errors.VersionMismatch: 400,
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.JobCancelled: 409,
    errors.TooLarge: 413,
    errors.InvalidSpec: 422,
    errors.OverQuota: 429,
    errors.Unavailable: 503,
}


def add_error_handlers(app: FastAPI) -> None:
    for error_type in (
        errors.StereotaxError,
        RequestValidationError,
        HTTPException,
        RedisError,
        OSError,
        ClientDisconnect,
    ):
        app.add_exception_handler(error_type, _handle_error)


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and _TRAILING_SLASH.fullmatch(request.url.path):
        # Relative, since behind a proxy the server knows neither its scheme nor its host.
        return RedirectResponse(
            str(URL(path=request.url.path.rstrip("/"), query=request.url.query))
        )
    converted = _convert_error(request, error)
    status = _STATUS_CODES.get(type(converted), 500)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    if isinstance(error, HTTPException):
        status, headers = error.status_code, dict(error.headers or {})
    elif isinstance(error, RedisError | StoreError):
        headers = {"Retry-After": "1"}  # clients retry only if this is set
    elif is_disk_full(error):
        status = 507
    elif isinstance(error, errors.JobFailed) and error.is_user_error:
        status = 422
    failure = Failure.from_exception(converted)
    # A message may quote a request, whose JSON can hold half of a surrogate pair.
    failure.message = failure.message.encode(errors="backslashreplace").decode()
    return JSONResponse(ErrorBody(error=failure).model_dump(), status, headers)


def _convert_error(request: Request, error: Exception) -> Exception:
    match error:
        case RequestValidationError():
            lines = (f"{detail['loc'][-1]}: {detail['msg']}" for detail in error.errors())
            return errors.InvalidSpec("\n".join(lines))
        case HTTPException():
            return errors.NotFound(f"no route {request.method} {request.url.path}; see /docs")
        case RedisError():
            return errors.Unavailable(f"the service cannot use its Redis: {error}")
        case OSError() if is_disk_full(error):
            return errors.Unavailable(
                f"the service's disk is full ({error.strerror}), so nothing was stored; delete "
                "jobs or artifacts, or tell its admin"
            )
        case OSError():
            return errors.Unavailable(f"the service cannot use its files: {error.strerror}")
    return error
