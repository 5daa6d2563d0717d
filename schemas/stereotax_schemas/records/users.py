"""The records of a service's users and their quotas."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from stereotax_schemas import limits
from stereotax_schemas.specs.base import Int, Spec

OWNER = "owner"
"""The admin who runs the service."""


class NewUser(Spec):
    """A request for a token."""

    name: str = Field(examples=["lab-member"])
    """Up to 64 lower-case letters, digits or `_.@-`."""
    admin: bool = False
    """Whether they may manage users and limits, see the whole queue and cancel any job."""
    renew: bool = False
    """Replace the token of a user who exists, or was revoked. They keep what they stored."""


class Token(BaseModel):
    """A new access token. It is returned only once; the service stores its hash."""

    token: str


class UserInfo(BaseModel):
    """A user, and how much of their limits they use."""

    name: str
    admin: bool
    revoked: bool
    unfinished_jobs: int
    stored_bytes: int


class Limits(Spec):
    """The quotas of each user of a service."""

    # A response always has every field, and a request names only those to change.
    model_config = ConfigDict(json_schema_serialization_defaults_required=True)

    unfinished_jobs: Annotated[Int, Field(ge=1, le=10**9)] = limits.UNFINISHED_JOBS
    """Jobs that are queued or running."""
    stored_bytes: Annotated[Int, Field(ge=1, le=2**60)] = limits.STORED_BYTES
    """Specs, tables and artifacts together."""
    artifact_bytes: Annotated[Int, Field(ge=1, le=limits.MAX_FILE_BYTES)] = limits.ARTIFACT_BYTES
    """One upload."""
    capture_bytes: Annotated[Int, Field(ge=1, le=limits.MAX_FILE_BYTES)] = limits.CAPTURE_BYTES
    """The captures of one job."""
    retention_days: Annotated[float, Field(gt=0, le=36_500, strict=True)] | None = None
    """A job is deleted this long after it ended. With null, jobs stay until they are deleted."""
