"""A handle on a submitted job."""

from stereotax.backends.interface import Backend, poll_until_ended
from stereotax.notebook import render_job
from stereotax.progress import open_progress_reporter
from stereotax.result import Result
from stereotax_schemas.errors import JobCancelled, StereotaxError
from stereotax_schemas.records.jobs import JobResult, JobStatus


class Job:
    """A submitted job. `lab.job(id)` finds it again from any process."""

    def __init__(self, backend: Backend, id: str) -> None:
        self._backend = backend
        self.id = id

    def __repr__(self) -> str:
        return f"<Job {self.id} {self._backend!r}>"

    def _repr_html_(self) -> str | None:
        """None, for the plain repr, if the job was deleted or its service is unreachable."""
        try:
            return render_job(self._backend.wait_for_job(self.id, 0, retry_timeout=0))
        except StereotaxError:
            return None

    def status(self) -> JobStatus:
        """Its state, progress, queue position and error."""
        return self._backend.get_status(self.id)

    def wait(self, timeout: float | None = None, progress: bool = True) -> Result:
        """Its result, or its error. After `timeout` seconds raises `StillRunning`."""
        with open_progress_reporter(progress) as on_progress:
            status = poll_until_ended(self._backend, self.id, on_progress, timeout)
        return fetch_result(self._backend, status)

    def cancel(self) -> JobStatus:
        """Stop it, within about a second. A job that has ended is unchanged."""
        return self._backend.cancel_job(self.id)

    def delete(self) -> None:
        """Stop it, and remove its record and tables. Artifacts are kept."""
        self._backend.delete_job(self.id)

    def share(self, user: str) -> None:
        """Let another user of the service read its status, spec, tables and captures."""
        self._backend.set_shared("jobs", self.id, user, True)

    def unshare(self, user: str) -> None:
        self._backend.set_shared("jobs", self.id, user, False)

    def shared_with(self) -> list[str]:
        return self._backend.list_readers(self.id)


def fetch_result(backend: Backend, status: JobStatus) -> Result:
    """The result of a job that has ended, or raises its error."""
    if status.error:
        raise status.error.to_exception()
    if status.state == "cancelled":
        raise JobCancelled(f"job {status.id} was cancelled")
    if isinstance(status, JobResult) and status.spec is not None:
        return Result(status, status.spec, status.parquet, backend.open_artifact)
    tables = {name: backend.read_table(status.id, name) for name in status.tables}
    return Result(status, backend.read_spec(status.id), tables, backend.open_artifact)
