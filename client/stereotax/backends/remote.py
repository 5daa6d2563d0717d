"""The backend that sends jobs to a service over HTTP."""

from contextlib import suppress
from functools import partial
from typing import IO
from uuid import uuid4

from stereotax.backends.http import Connection, build_path
from stereotax.backends.interface import ProgressCallback, Shareable, poll_until_ended
from stereotax.backends.large_values import upload_values
from stereotax.backends.remote_file import open_remote_file
from stereotax.io.files import FileContent
from stereotax_schemas.errors import StereotaxError
from stereotax_schemas.job_kinds import (
    JOB_KINDS,
    find_served_model,
    get_kind_name,
    validate_request,
)
from stereotax_schemas.records.artifacts import ArtifactInfo
from stereotax_schemas.records.jobs import JobResult, JobStatus
from stereotax_schemas.records.lenses import LensInfo, ListedLens
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.experiment import Request, Tokenize
from stereotax_schemas.specs.serialization import dump_compact_json

_JSON_HEADERS = {"Content-Type": "application/json"}
_PARQUET_QUERY = {"format": "parquet"}
_LARGE_SPEC_BYTES = 2**20
_LARGE_UPLOAD_BYTES = 2**24
_VALUES_LIFETIME_SECONDS = 600
_VALUES_MARKER = '"kind":"values"'
"""No string in a spec can contain this, since its quotes would be escaped."""
_RESPONSE_GRACE_SECONDS = 30
"""A long poll whose response is this late has lost its connection, as when the host reboots."""
_CANCEL_RETRY_SECONDS = 2.0
"""How long an interrupt retries its cancellation while the service is unreachable."""


class RemoteBackend:
    def __init__(self, url: str | None, token: str | None, retry_seconds: float) -> None:
        self._connection = Connection(url, token, retry_seconds)
        self._request = self._connection.request

    def __repr__(self) -> str:
        return f"at {self._connection.url}"

    def run_job(self, request: Request, on_progress: ProgressCallback) -> JobStatus:
        status = self.submit_job(request)
        try:
            on_progress(status)
            return poll_until_ended(self, status.id, on_progress)
        except KeyboardInterrupt:
            with suppress(StereotaxError):
                self._request(
                    "POST", build_path("jobs", status.id, "cancel"), _CANCEL_RETRY_SECONDS
                )
            raise

    def submit_job(self, request: Request) -> JobStatus:
        spec = dump_compact_json(request)
        if len(spec) > _LARGE_SPEC_BYTES and _VALUES_MARKER in spec:
            for info in self.list_models():
                if info.name == request.model:
                    validate_request(request, info)  # so that errors name the original fields
            upload = partial(self.upload_artifact, lifetime=_VALUES_LIFETIME_SECONDS)
            spec = dump_compact_json(upload_values(request, upload))
        headers = _JSON_HEADERS | {"Idempotency-Key": uuid4().hex}
        route = JOB_KINDS[get_kind_name(request)].route
        assert route
        return JobStatus(**self._request("POST", route, content=spec, headers=headers).json())

    def get_status(self, job_id: str) -> JobStatus:
        return JobStatus(**self._request("GET", build_path("jobs", job_id)).json())

    def wait_for_job(self, job_id: str, timeout: float, retry_timeout: float) -> JobStatus:
        path = build_path("jobs", job_id, "result")
        response = self._request(
            "GET",
            path,
            retry_timeout,
            params={"wait": timeout},
            timeout=timeout + _RESPONSE_GRACE_SECONDS,
        )
        return JobResult.model_validate_json(response.content)

    def list_jobs(self, limit: int, offset: int, shared: bool) -> list[JobStatus]:
        query = {"limit": limit, "offset": offset, "whose": "shared" if shared else "mine"}
        response = self._request("GET", "/jobs", params=query)
        return [JobStatus(**fields) for fields in response.json()]

    def cancel_job(self, job_id: str) -> JobStatus:
        return JobStatus(**self._request("POST", build_path("jobs", job_id, "cancel")).json())

    def delete_job(self, job_id: str) -> None:
        self._request("DELETE", build_path("jobs", job_id), is_deletion=True)

    def read_spec(self, job_id: str) -> bytes:
        return self._request("GET", build_path("jobs", job_id, "spec")).content

    def read_table(self, job_id: str, name: str) -> bytes:
        return self._request(
            "GET", build_path("jobs", job_id, "tables", name), params=_PARQUET_QUERY
        ).content

    def list_models(self) -> list[ModelInfo]:
        return [ModelInfo(**fields) for fields in self._request("GET", "/models").json()]

    def get_model(self, name: str) -> ModelInfo:
        return find_served_model(name, self.list_models())

    def tokenize(self, request: Tokenize) -> bytes:
        body = request.model_dump_json()
        return self._request(
            "POST", "/tokenize", content=body, headers=_JSON_HEADERS, params=_PARQUET_QUERY
        ).content

    def upload_artifact(self, content: FileContent, lifetime: int | None = None) -> str:
        if (size := content.size) > _LARGE_UPLOAD_BYTES:  # httpx reads an error only after sending
            self._request("POST", "/artifacts/check", params={"size": size})
        response = self._request(
            "POST",
            "/artifacts",
            content=content,
            headers={"Content-Length": str(size)},
            params={"lifetime": lifetime} if lifetime else {},
        )
        return str(response.json()["id"])

    def open_artifact(self, artifact: str) -> IO[bytes]:
        return open_remote_file(self._connection, build_path("artifacts", artifact))

    def list_artifacts(self) -> list[ArtifactInfo]:
        return [ArtifactInfo(**fields) for fields in self._request("GET", "/artifacts").json()]

    def delete_artifact(self, artifact: str) -> None:
        self._request("DELETE", build_path("artifacts", artifact), is_deletion=True)

    def get_lens_info(self, artifact: str) -> LensInfo:
        return LensInfo(**self._request("GET", build_path("lenses", artifact)).json())

    def list_lenses(self, shared: bool) -> list[ListedLens]:
        response = self._request("GET", "/lenses", params={"shared": shared})
        return [ListedLens(**fields) for fields in response.json()]

    def set_shared(self, kind: Shareable, id: str, user: str, is_shared: bool) -> None:
        self._request("PUT" if is_shared else "DELETE", build_path(kind, id, "shares", user))

    def list_readers(self, job_id: str) -> list[str]:
        return list(self._request("GET", build_path("jobs", job_id, "shares")).json())

    def close(self) -> None:
        self._connection.close()
