"""The records of a job's status and failure."""

from datetime import datetime
from operator import not_
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from stereotax_schemas import errors
from stereotax_schemas.records.models import ModelInfo

JobState = Literal["queued", "running", "done", "failed", "cancelled"]


class Failure(BaseModel):
    """An error as data, so that it can be stored, sent and raised again."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    type: str
    """The name of the Python client's exception, such as `InvalidSpec`."""
    message: str
    is_user_error: bool = Field(default=False, exclude_if=not_)
    """For `JobFailed`: whether the cause is in the spec, such as a strength that overflows."""

    @classmethod
    def from_exception(cls, error: BaseException) -> Self:
        """An error that Stereotax did not raise deliberately becomes `JobFailed`."""
        if isinstance(error, errors.StereotaxError):
            is_user_error = isinstance(error, errors.JobFailed) and error.is_user_error
            return cls(type=type(error).__name__, message=str(error), is_user_error=is_user_error)
        return cls(type="JobFailed", message=f"{type(error).__name__}: {error}")

    def to_exception(self) -> errors.StereotaxError:
        error_type: type[errors.StereotaxError] = getattr(errors, self.type, errors.StereotaxError)
        error = error_type(self.message)
        if isinstance(error, errors.JobFailed):
            error.is_user_error = self.is_user_error
        return error


class JobStatus(BaseModel):
    """A job's state, progress and timing."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    id: str
    owner: str
    kind: str
    state: JobState = "queued"
    model: str
    model_info: ModelInfo = Field(repr=False)
    """The model that computes it. The revision and dtype are pinned when the job is accepted."""
    cells: int | None = None
    """How many cells, or blocks of a fit, there are to compute; known once the job is prepared."""
    cells_done: int = 0
    place: int | None = None
    """Its position in the model's queue, from 1. Fair-share scheduling may start it sooner."""
    waiting_reason: str | None = None
    """Why no worker can compute it now. It keeps its progress, and resumes when one can."""
    seconds_left: float | None = None
    """An estimate, available once the job is prepared."""
    stored_bytes: int = 0
    """The size of its spec and tables, which counts towards its owner's storage quota."""
    error: Failure | None = None
    tables: list[str] = Field(default_factory=list)
    """The result's tables, once it is done."""
    created: datetime
    started: datetime | None = None
    ended: datetime | None = None
    seconds: dict[str, float] = Field(default_factory=dict)
    """Time spent in each step: `prepare`, `run` and `finish`."""


class JobResult(JobStatus):
    """A job's status. If it is done and small, also its files, which saves a request for each."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    spec: bytes | None = None
    """The JSON, in URL-safe base64."""
    parquet: dict[str, bytes] = Field(default_factory=dict)
    """Each table's file, in URL-safe base64."""


class ErrorBody(BaseModel):
    """The body of every HTTP error."""

    error: Failure
