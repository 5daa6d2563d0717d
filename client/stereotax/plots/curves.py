"""Line and scatter plots on two numeric axes."""

from typing import Unpack

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from stereotax.plots import canvas
from stereotax.plots.canvas import FigureOptions, to_float_array
from stereotax.plots.text import set_label
from stereotax_schemas.errors import InvalidSpec

_MAX_TICKS = 10


def lines(
    data: pd.DataFrame,
    x: str,
    y: str,
    *,
    hue: str | None = None,
    low: str | None = None,
    high: str | None = None,
    logx: bool = False,
    logy: bool = False,
    reference: float | None = None,
    **options: Unpack[FigureOptions],
) -> Figure:
    """Draw a line for each `hue`, with a band from `low` to `high`.

    `reference` is the y value of a dashed horizontal line.
    """
    canvas.check_table(data, [x, hue], y, low, high)
    for column, is_log in ((x, logx), (y, logy)):
        if is_log and (data[column] <= 0).any():
            raise InvalidSpec(f'data: a log axis cannot show {data[column].min()} of "{column}"')
    ax = canvas.prepare_axes(options)
    legend_entries: list[tuple[Artist, object]] = []
    for group in canvas.split_by_hue(data, hue):
        rows = group.rows.sort_values(x)
        xs = to_float_array(rows, x)
        style = {"color": group.colour, "marker": group.marker, "markersize": 3.5}
        legend_entries.append(
            (ax.plot(xs, to_float_array(rows, y), linewidth=1.5, **style)[0], group.name)
        )
        if interval_columns := canvas.get_interval_columns(low, high):
            lows, highs = (to_float_array(rows, bound) for bound in interval_columns)
            ax.fill_between(xs, lows, highs, color=group.colour, alpha=0.18, linewidth=0)
    if reference is not None:
        ax.axhline(reference, **canvas.REFERENCE_LINE_STYLE)
    if logy:
        ax.set_yscale("log")
    if logx:
        ax.set_xscale("log")
        if len(values := sorted(data[x].dropna().unique())) <= _MAX_TICKS:
            canvas.set_ticks(ax.xaxis, values, values)
            ax.set_xticks([], minor=True)
    elif pd.api.types.is_integer_dtype(data[x]):
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.grid(axis="y", color="#ebebeb")
    canvas.draw_legend(ax, options, hue, legend_entries)
    return canvas.finish_figure(ax, options, x, y)


def scatter(
    data: pd.DataFrame,
    x: str,
    y: str,
    *,
    hue: str | None = None,
    text: str | None = None,
    path: bool = False,
    diagonal: bool = False,
    **options: Unpack[FigureOptions],
) -> Figure:
    """Draw points, labelled by the column `text`. `diagonal` adds the line y = x.

    `path` connects each `hue`'s points in row order from a hollow marker, on equally scaled axes.
    """
    canvas.check_table(data, [], x, y, hue, text)
    ax = canvas.prepare_axes(options, (5.8, 4.2))
    legend_entries: list[tuple[Artist, object]] = []
    for group in canvas.split_by_hue(data, hue):
        xs, ys = to_float_array(group.rows, x), to_float_array(group.rows, y)
        style = {"color": group.colour, "marker": group.marker, "linewidth": 1.2}
        (handle,) = ax.plot(
            xs, ys, linestyle="-" if path else "", markersize=4, alpha=0.85, **style
        )
        legend_entries.append((handle, group.name))
        if path:
            ax.plot(xs[:1], ys[:1], markersize=8, markerfacecolor="white", **style)
        if text is not None:
            for *point, name in zip(xs, ys, group.rows[text], strict=True):
                if pd.notna(name):
                    annotation = ax.annotate(
                        "", (point[0], point[1]), (4, 3), textcoords="offset points"
                    )
                    set_label(annotation, name, size=7.5)
    if diagonal and len(data):
        origin = float(data[x].min())
        ax.axline((origin, origin), slope=1, **canvas.REFERENCE_LINE_STYLE)
    if path:
        ax.set_aspect("equal", adjustable="datalim")
    canvas.draw_legend(ax, options, hue, legend_entries)
    return canvas.finish_figure(ax, options, x, y)
