"""The options of `Result.plot`, and their validation."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict

import pandas as pd

from stereotax_schemas.errors import InvalidSpec, suggest_name
from stereotax_schemas.records.models import ModelInfo
from stereotax_schemas.specs.base import to_list

PlotKind = Literal["grid", "ranks", "lines", "heatmap", "effects"]
Fields = Mapping[str, Any]
"""A measure's spec as JSON data, or the caller's `PlotOptions`."""


class PlottableResult(Protocol):
    """The part of `Result` that plots read. `Result` imports this package, not the reverse."""

    kind: str
    model_info: ModelInfo

    @property
    def provenance(self) -> dict[str, Any]: ...

    def __getitem__(self, name: str) -> pd.DataFrame: ...

    def margin(self, a: str, b: str, *, table: str | None = None) -> pd.DataFrame: ...


class PlotOptions(TypedDict, total=False):
    """The options of `Result.plot`. Any that is omitted is inferred from the result."""

    kind: PlotKind
    prompt: str | Sequence[str]
    condition: str | Sequence[str]
    """`prompt` and `condition` select the cells to draw."""
    value: str
    """The column to draw."""
    answer: str
    """Draw this answer's `value`, by default its log-probability."""
    margin: tuple[str, str]
    """Draw the margin between these answers."""
    baseline: str | None
    """The condition to subtract, prompt by prompt; None for none."""
    x: str
    y: str
    """Condition labels to use as axes: `x` for lines, or both for a heatmap."""


def check_options(options: Mapping[str, Any], allowed: Sequence[str], table: str) -> None:
    if unknown := options.keys() - {"prompt", "condition", *allowed}:
        hint = suggest_name(min(unknown), ["prompt", "condition", *allowed])
        raise InvalidSpec(f'{min(unknown)}: does not apply to a figure of "{table}"; {hint}')


def validate_choice(field: str, name: object, available: Sequence[str]) -> str:
    """Return `name` if it is among `available`, or raise an `InvalidSpec` that names `field`."""
    if name not in available:
        raise InvalidSpec(
            f'{field}: "{name}" is not available; {suggest_name(str(name), available)}'
        )
    return str(name)


def filter_rows(rows: pd.DataFrame, options: Mapping[str, Any], *columns: str) -> pd.DataFrame:
    """Keep the rows that match `options[column]`, for each of `columns` that is given."""
    for column in columns:
        if column in options:
            available = rows[column].unique().tolist()
            names = [
                validate_choice(column, str(name), available) for name in to_list(options[column])
            ]
            rows = rows[rows[column].isin(names)]
    return rows
