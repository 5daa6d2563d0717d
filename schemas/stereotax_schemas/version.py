"""The release and storage format numbers, and the compatibility checks on them."""

from stereotax_schemas.errors import VersionMismatch

VERSION = "0.1.0"

FORMAT = 1
"""Written into every stored record. Raise it, with a migration, when a stored layout changes."""


VERSION_HEADER = "Stereotax-Version"


def check_version(version: str, peer_name: str, own_name: str) -> None:
    """Releases are compatible if their major and minor numbers are equal."""
    if version.split(".")[:2] != VERSION.split(".")[:2]:
        raise VersionMismatch(
            f"{peer_name} is from stereotax {version:.40} but {own_name} is from stereotax "
            f"{VERSION}; use the same release for both"
        )


def is_newer_release(version: str, other_version: str) -> bool:
    """The patch number is ignored. A release reads the stored data of any earlier one."""
    return _parse_release(version) > _parse_release(other_version)


def _parse_release(version: str) -> list[int]:
    return [int(number) for number in version.split(".")[:2]]


def check_format(stored_format: object, description: str) -> None:
    if stored_format != FORMAT:
        raise VersionMismatch(
            f"{description} is stored in format {stored_format} but stereotax {VERSION} reads "
            f"format {FORMAT}; use the release that wrote it"
        )
