"""The options common to all studies, and validation of a study's own options."""

from typing import Annotated, Any, TypedDict

from pydantic import Field, TypeAdapter, ValidationError

from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.base import Int, Seed, Spec, to_python

Count = Annotated[Int, Field(ge=1)]


class Common(TypedDict, total=False):
    """The options of every study."""

    quick: bool
    """Run on a small subset, as a smoke test."""
    published: bool
    """Use the published studies' settings, to compare with their figures."""
    seed: int
    """Seeds every random draw."""
    progress: bool
    """Whether to show progress bars."""


class CommonOptions(Spec):
    quick: bool = False
    published: bool = False
    seed: Seed = 0
    progress: bool = True


def validate_option(name: str, value: Any, expected_type: Any) -> Any:
    """Return `value` as `expected_type`, or raise an `InvalidSpec` that names the option."""
    try:
        return TypeAdapter(expected_type).validate_python(to_python(value))
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise InvalidSpec(f"{name}: {reason[0].lower()}{reason[1:]} (got {value!r:.60})") from None


def validate_list_option(name: str, values: Any, item_type: Any) -> list[Any]:
    """Return `values` as a non-empty list of `item_type`, without duplicates."""
    return list(
        dict.fromkeys(
            validate_option(name, values, Annotated[list[item_type], Field(min_length=1)])
        )
    )
