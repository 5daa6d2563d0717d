"""Splits a result's table into panels and lines, and averages it over prompts."""

from collections.abc import Iterator
from itertools import islice

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stereotax.plots.canvas import SMALL_FONT_SIZE, panels
from stereotax.plots.text import set_label
from stereotax.stats import cluster_bootstrap

_MAX_PANELS = 4
_MAX_LINES = 14


def create_facets(
    rows: pd.DataFrame, by: list[str], size: tuple[float, float], filter_hint: str
) -> tuple[Figure, Iterator[tuple[str, pd.DataFrame, Axes]]]:
    """Return a figure, and (title, rows, axes) for the first groups of `by`.

    If groups are omitted, the figure's title says so and gives `filter_hint`.
    """
    groups = rows.groupby(by, sort=False)
    panel_groups = list(islice(groups, _MAX_PANELS))
    figure, axes = panels(len(panel_groups), 2 if size[0] < 7 else 1, size)
    if groups.ngroups > _MAX_PANELS:
        note = (
            f"The first {_MAX_PANELS} of {groups.ngroups:,} panels; "
            f"choose others with {filter_hint}"
        )
        set_label(figure.suptitle(""), note, size=SMALL_FONT_SIZE)
    varying = [i for i, column in enumerate(by) if rows[column].nunique() > 1]
    titles = (", ".join(f"{by[i]} {key[i]}" for i in varying) for key, _ in panel_groups)
    return figure, zip(titles, (panel_rows for _, panel_rows in panel_groups), axes, strict=True)


def average_over_prompts(
    rows: pd.DataFrame, value: str, by: list[str], with_intervals: bool
) -> pd.DataFrame:
    """Return `estimate` for each `by` in row order, and `low` and `high` if `with_intervals`.

    A prompt's rows are averaged first, so that each prompt has equal weight.
    """
    means = rows.groupby([*by, "prompt"], sort=False)[value].mean().dropna().rename("estimate")
    table = means.groupby(by, sort=False).mean().reset_index()
    if not with_intervals:
        return table
    bounds = cluster_bootstrap(means.reset_index(), "estimate", "prompt", by=by, scale="real")
    return table.merge(bounds[[*by, "low", "high"]], on=by)


def describe_average(rows: pd.DataFrame, by: list[str], with_intervals: bool) -> str:
    """Describe how many prompts the mean for each `by` covers, for a figure's title."""
    counts, prompt_count = rows.groupby(by)["prompt"].nunique(), rows["prompt"].nunique()
    min_count, max_count = counts.min(), counts.max()
    count_range = f"{max_count:,}" if min_count == max_count else f"{min_count:,} to {max_count:,}"
    mean = (
        ""
        if max_count == 1
        else f"mean of {count_range} prompts" + ", 95% intervals" * with_intervals
    )
    return join_notes(mean, "the prompts differ between marks" * bool(min_count < prompt_count))


def limit_lines(rows: pd.DataFrame, hue: str) -> tuple[pd.DataFrame, str]:
    """Keep as many lines as a legend can show, and return a note if any are omitted."""
    names = rows[hue].unique()
    note = f"the first {_MAX_LINES} of {len(names):,} lines" * (len(names) > _MAX_LINES)
    return rows[rows[hue].isin(names[:_MAX_LINES])], note


def join_notes(*notes: str) -> str:
    return "; ".join(filter(None, notes))
