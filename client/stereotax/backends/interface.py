"""The interface that `Lab` and `Job` call, and that the local and remote backends implement."""

import math
import time
from collections.abc import Callable
from typing import IO, Literal, Protocol

from stereotax.io.files import FileContent
from stereotax_schemas.errors import StillRunning
from stereotax_schemas.records.artifacts import ArtifactInfo
from stereotax_schemas.records.jobs import JobStatus
from stereotax_schemas.records.lenses import LensInfo, ListedLens
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.experiment import Request, Tokenize

ProgressCallback = Callable[[JobStatus], None]
Shareable = Literal["jobs", "artifacts"]

TEMPORARY_SECONDS = 86_400
"""The lifetime of an artifact that is uploaded with `temporary=True`."""
_POLL_TIMEOUT_SECONDS = 0.5


class Backend(Protocol):
    def run_job(self, request: Request, on_progress: ProgressCallback) -> JobStatus:
        """Submit the job and block until it ends. An interrupt cancels it."""

    def submit_job(self, request: Request) -> JobStatus: ...

    def get_status(self, job_id: str) -> JobStatus: ...

    def wait_for_job(self, job_id: str, timeout: float, retry_timeout: float) -> JobStatus:
        """The job's status once it has ended, or after `timeout` seconds. It may be a `JobResult`.

        An unreachable service is retried for at most `retry_timeout` seconds.
        """

    def list_jobs(self, limit: int, offset: int, shared: bool) -> list[JobStatus]: ...

    def cancel_job(self, job_id: str) -> JobStatus: ...

    def delete_job(self, job_id: str) -> None: ...

    def read_spec(self, job_id: str) -> bytes:
        """Return the job's spec as JSON."""

    def read_table(self, job_id: str, name: str) -> bytes:
        """Return the table `name` as Parquet."""

    def list_models(self) -> list[ModelInfo]: ...

    def get_model(self, name: str) -> ModelInfo: ...

    def tokenize(self, request: Tokenize) -> bytes:
        """The table `prompts`, as Parquet."""

    def upload_artifact(self, content: FileContent, lifetime: int | None = None) -> str:
        """After `lifetime` seconds, a service deletes the artifact once no job references it."""

    def open_artifact(self, artifact: str) -> IO[bytes]:
        """A seekable file."""

    def list_artifacts(self) -> list[ArtifactInfo]: ...

    def delete_artifact(self, artifact: str) -> None: ...

    def get_lens_info(self, artifact: str) -> LensInfo: ...

    def list_lenses(self, shared: bool) -> list[ListedLens]: ...

    def set_shared(self, kind: Shareable, id: str, user: str, is_shared: bool) -> None:
        """Grant or revoke a user's access."""

    def list_readers(self, job_id: str) -> list[str]: ...

    def close(self) -> None: ...


def poll_until_ended(
    backend: Backend, job_id: str, on_progress: ProgressCallback, timeout: float | None = None
) -> JobStatus:
    """Raises `StillRunning` after `timeout` seconds."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        remaining = max(0.0, deadline - time.monotonic())
        status = backend.wait_for_job(job_id, min(remaining, _POLL_TIMEOUT_SECONDS), remaining)
        on_progress(status)
        if status.ended:
            return status
        if time.monotonic() >= deadline:
            advice = status.waiting_reason or "wait again"
            raise StillRunning(f"job {job_id} is still {status.state} after {timeout} s; {advice}")
