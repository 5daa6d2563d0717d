"""Where an edit or a measure acts: layers, positions and sites."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Tag

from stereotax_schemas.specs.base import (
    Int,
    Spec,
    get_list_tag,
    get_type_tag,
    has_field,
    make_discriminator,
    to_list,
    to_python,
)

Site = Literal["resid", "embed", "attn_out", "mlp_out", "heads", "neurons", "q", "k", "v"]

STREAM_SITES = ("resid", "embed", "attn_out", "mlp_out")
HEAD_SITES = ("heads", "q", "k", "v")

POSITION_KEYWORDS = ("last", "prompt", "generated", "all")
"""Positions that every prompt has; no span may take these names."""


class Range(Spec):
    """Consecutive indices. Negative ones count from the end."""

    start: Int = 0
    stop: Int | None = None
    """Excluded. Defaults to the end."""


class SpanToken(Spec):
    """One end of a span."""

    span: str
    token: Literal["first", "last"]


Indices = Annotated[list[Int], Field(min_length=1), BeforeValidator(to_list)]

Layers = Annotated[
    Annotated[int, Tag("<int>")]
    | Annotated[Indices, Tag("<list>")]
    | Annotated[Range, Tag("<object>")]
    | Annotated[Literal["all", "early", "workspace", "late"], Tag("<text>")],
    make_discriminator(
        'an index, a list, {"start", "stop"}, "all", "early", "workspace" or "late"'
    ),
]


def _get_position_tag(value: Any) -> str:
    return "<span>" if has_field(value, "span") else get_type_tag(value)


Position = Annotated[
    Annotated[int, Tag("<int>")]
    | Annotated[str, Tag("<text>")]
    | Annotated[SpanToken, Tag("<span>")]
    | Annotated[Range, Tag("<object>")],
    make_discriminator(
        'an index, a span\'s name, {"span", "token"}, {"start", "stop"}, '
        '"last", "prompt", "generated" or "all"',
        _get_position_tag,
    ),
]

Positions = Annotated[
    Annotated[Position, Tag("<one>")]
    | Annotated[list[Position], Field(min_length=1), BeforeValidator(to_python), Tag("<list>")],
    make_discriminator("positions", get_list_tag),
]

Selector = tuple[int | str | SpanToken | Range, ...]
"""Positions in one hashable form."""


def as_selector(positions: Positions) -> Selector:
    return tuple(positions) if isinstance(positions, list) else (positions,)


def selects_generated(selector: Selector) -> bool:
    return "generated" in selector or "all" in selector
