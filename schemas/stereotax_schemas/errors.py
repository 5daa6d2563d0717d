"""The errors that users catch. Both backends raise the same ones."""

from collections.abc import Iterable
from difflib import get_close_matches


class StereotaxError(Exception):
    """Base of every error that Stereotax raises deliberately."""


class InvalidSpec(StereotaxError):
    """The request cannot run as written. The message starts with the field at fault."""

    def __init__(self, message: str, exceeds_limit: bool = False) -> None:
        super().__init__(message)
        self.exceeds_limit = exceeds_limit
        """Whether validation found a size past its limit, which more prompts could not repair."""


class JobFailed(StereotaxError):
    """A valid job could not be computed."""

    def __init__(self, message: str, is_user_error: bool = False) -> None:
        super().__init__(message)
        self.is_user_error = is_user_error
        """Whether the cause is in the spec, such as a strength that overflows, and not a fault."""


class JobCancelled(StereotaxError):
    """The job was cancelled, so it has no result."""


class TooLarge(InvalidSpec):
    """The request's body is past the server's limit."""


class OverQuota(StereotaxError):
    """You have as many unfinished jobs, or as much stored, as the service allows one user."""


class NotFound(StereotaxError):
    """You have no such job, table or artifact, or there is no such user."""


class Conflict(StereotaxError):
    """The request conflicts with the current state, as for an unfinished job's table."""


class Unauthorized(StereotaxError):
    """The token is missing or unknown."""


class Forbidden(StereotaxError):
    """Only an admin, or the owner of what was shared with you, may do that."""


class Unavailable(StereotaxError):
    """The service, or one of its components, cannot be reached or started."""


class VersionMismatch(StereotaxError):
    """Two components, or a component and stored data, are from incompatible releases."""


class StillRunning(StereotaxError, TimeoutError):
    """A wait timed out. The job keeps running."""


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """The hint in an error about an unknown `name`: the closest known name, or a list of them."""
    names = list(known_names)
    if matches := get_close_matches(name[:200], names[:1000], 1):
        return f'did you mean "{matches[0]}"?'
    if not names:
        return "there are none"
    return (
        "choose from " + ", ".join(f'"{each}"' for each in names[:12]) + ", …" * (len(names) > 12)
    )
