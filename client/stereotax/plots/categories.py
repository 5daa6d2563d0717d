"""Interval and bar plots, with one row for each category in the table's order."""

from typing import Any, Unpack

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stereotax.plots import canvas
from stereotax.plots.canvas import FigureOptions, to_float_array
from stereotax_schemas.errors import InvalidSpec


def intervals(
    data: pd.DataFrame,
    label: str,
    value: str,
    *,
    low: str | None = "low",
    high: str | None = "high",
    hue: str | None = None,
    reference: float | None = 0,
    **options: Unpack[FigureOptions],
) -> Figure:
    """Draw a point at `value` and a line from `low` to `high`, for each `label` and `hue`.

    `reference` is the x value of a dashed vertical line.
    """
    canvas.check_table(data, [label, hue], value, low, high)
    groups, names = canvas.split_by_hue(data, hue), canvas.list_categories(data[label])
    ax = _prepare_category_axes(options, names, len(groups))
    legend_entries: list[tuple[Artist, object]] = []
    for index, group in enumerate(groups):
        positions = names.get_indexer(pd.Index(group.rows[label])) + 0.7 * _compute_offset(
            index, len(groups)
        )
        if interval_columns := canvas.get_interval_columns(low, high):
            lows, highs = (to_float_array(group.rows, column) for column in interval_columns)
            ax.hlines(positions, lows, highs, color=group.colour, linewidth=1.6)
        (handle,) = ax.plot(
            to_float_array(group.rows, value), positions, group.marker, color=group.colour, ms=5
        )
        legend_entries.append((handle, group.name))
    if reference is not None:
        ax.axvline(reference, **canvas.REFERENCE_LINE_STYLE)
    canvas.draw_legend(ax, options, hue, legend_entries)
    return canvas.finish_figure(ax, options, value, "")


def bars(
    data: pd.DataFrame,
    label: str,
    value: str,
    *,
    hue: str | None = None,
    stacked: bool = False,
    low: str | None = None,
    high: str | None = None,
    reference: float | None = None,
    **options: Unpack[FigureOptions],
) -> Figure:
    """Draw a horizontal bar for each `label` and `hue`, side by side or `stacked`.

    `low` and `high` are the columns of error bars. `reference` is the x value of a dashed line.
    """
    canvas.check_table(data, [label, hue], value, low, high)
    interval_columns = canvas.get_interval_columns(low, high)
    if stacked and (interval_columns or (data[value] < 0).any()):
        raise InvalidSpec("stacked: cannot show intervals or negative values; leave it out")
    groups, names = canvas.split_by_hue(data, hue), canvas.list_categories(data[label])
    bars_per_row = 1 if stacked else max(len(groups), 1)
    ax = _prepare_category_axes(options, names, bars_per_row)
    stack_widths = np.zeros(len(names))
    legend_entries: list[tuple[Artist, object]] = []
    for index, group in enumerate(groups):
        row = names.get_indexer(pd.Index(group.rows[label]))
        widths = to_float_array(group.rows, value)
        positions = row + 0.75 * _compute_offset(index % bars_per_row, bars_per_row)
        bar_container = ax.barh(
            positions, widths, 0.75 / bars_per_row, stack_widths[row], color=group.colour
        )
        legend_entries += [(bar, group.name) for bar in bar_container[:1]]
        if stacked:
            stack_widths[row] += np.nan_to_num(widths)
        if interval_columns:
            lows, highs = (to_float_array(group.rows, column) for column in interval_columns)
            ax.hlines(positions, lows, highs, color="#222222", linewidth=1)
    if reference is not None:
        ax.axvline(reference, **canvas.REFERENCE_LINE_STYLE)
    canvas.draw_legend(ax, options, hue, legend_entries)
    return canvas.finish_figure(ax, options, value, "")


def _prepare_category_axes(
    options: FigureOptions, names: "pd.Index[Any]", groups_per_row: int
) -> Axes:
    ax = canvas.prepare_axes(
        options, (6.4, max(1.8, 1 + len(names) * (0.12 + 0.13 * groups_per_row)))
    )
    canvas.set_ticks(ax.yaxis, range(len(names)), names)
    ax.set_ylim(max(len(names), 1) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.grid(axis="x", color="#ebebeb")
    return ax


def _compute_offset(index: int, count: int) -> float:
    """Return the offset of slot `index` of `count` from the centre of a row of height 1."""
    return (index + 0.5) / count - 0.5
