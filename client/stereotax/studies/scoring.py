"""Helpers for the studies' `score` functions: row selection, interval formatting and panels."""

from collections.abc import Callable
from typing import Any, TypedDict

import pandas as pd
from matplotlib.figure import Figure

from stereotax import plots
from stereotax.studies.findings import Settings

INTERVAL_COLUMNS = ["estimate", "low", "high"]
CONTROL_SIGNS = (1, -1)
"""A random control vector is added with each sign, and the results are averaged. That cancels the
part of its effect that is odd in the vector, and leaves the expected effect unchanged."""


class IntervalOptions(TypedDict):
    published: bool
    seed: int


def get_interval_options(settings: Settings) -> IntervalOptions:
    """Return the keyword arguments that a study passes to the functions of `stats`."""
    return {"published": settings.get("published", False), "seed": settings["seed"]}


def select_rows(table: pd.DataFrame, **values: Any) -> pd.DataFrame:
    """Return the rows whose columns equal `values`."""
    return table[(table[list(values)] == pd.Series(values)).all(axis=1)]


def get_row(table: pd.DataFrame, **values: Any) -> "pd.Series[Any]":
    """Return the first row whose columns equal `values`."""
    return select_rows(table, **values).iloc[0]


def format_estimate(row: Any, format_spec: str = "+.2f") -> str:
    """Format a row of a `stats` table (a Series, dict or named tuple) as `+0.31 [−0.05, +0.68]`.

    The interval is omitted if it is undefined or if both bounds format identically: identical
    observations give a zero-width interval, which does not mean certainty.
    """
    fields = row._asdict() if isinstance(row, tuple) else row  # type: ignore[attr-defined]
    text, bounds = format(fields["estimate"], format_spec), [fields["low"], fields["high"]]
    if not any(map(pd.isna, bounds)):
        low, high = (format(bound, format_spec) for bound in bounds)
        if low != high:
            text += f" [{low}, {high}]"
    return text.replace("-", "−")


def plot_panels(
    table: pd.DataFrame, by: str, plot: Callable[..., Figure], *columns: str, **options: Any
) -> Figure:
    """Draw `plot(rows, *columns, **options)` for each value of `by`, with independent axes."""
    groups = list(table.groupby(by, sort=False))
    category_count = table[columns[0]].nunique() if plot in (plots.intervals, plots.bars) else 0
    figure, axes = plots.panels(len(groups), size=(5.2, max(3.4, 1.2 + 0.3 * category_count)))
    for ax, (name, rows) in zip(axes, groups, strict=True):
        has_legend = plot is plots.heatmap or ax is axes[-1]  # each heatmap has its own colour bar
        plot(rows, *columns, ax=ax, title=str(name), legend=has_legend, **options)
    return figure
