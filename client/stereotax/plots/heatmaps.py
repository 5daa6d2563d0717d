"""Heatmaps: a value on a two-dimensional grid, drawn as colour."""

from typing import Any, Unpack

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from stereotax.plots import canvas
from stereotax.plots.canvas import FigureOptions
from stereotax.plots.text import format_label, set_label
from stereotax_schemas.errors import InvalidSpec

_MAX_NUMERIC_TICKS = 16
_LUMINANCE = np.array([0.299, 0.587, 0.114, 0])


def heatmap(
    data: pd.DataFrame,
    x: str,
    y: str,
    value: str,
    *,
    diverging: bool = False,
    log: bool = False,
    limits: tuple[float, float] | None = None,
    text: str | None = None,
    xnames: str | None = None,
    **options: Unpack[FigureOptions],
) -> Figure:
    """Draw `value` as colour: sequential, or `diverging` about zero. A missing cell is grey.

    The column `text` is written in the cells, and the column `xnames` replaces the tick labels of
    `x`. `limits` fixes the colour range. Numeric axes are sorted; others keep the table's order.
    """
    canvas.check_table(data, [x, y], value, text, xnames)
    x_values, y_values = _order_categories(data[x]), _order_categories(data[y])
    column, row = x_values.get_indexer(pd.Index(data[x])), y_values.get_indexer(pd.Index(data[y]))
    grid = np.full((max(len(y_values), 1), max(len(x_values), 1)), np.nan)
    grid[row, column] = values = canvas.to_float_array(data, value)
    texts = [] if text is None else [_format_cell(cell) for cell in data[text]]
    cell_width = max(0.22, 0.07 * max(map(len, texts), default=0) + 0.1)
    size = max(4.8, 2.2 + cell_width * len(x_values)), max(2.8, 1.4 + 0.2 * len(y_values))
    ax = canvas.prepare_axes(options, size if texts else (min(size[0], 9), min(size[1], 7)))

    colormap = colormaps["RdBu_r" if diverging else "viridis"].with_extremes(bad="#bdbdbd")
    norm = _create_norm(values[np.isfinite(values)], diverging, log, limits)
    is_y_numeric = pd.api.types.is_numeric_dtype(y_values)
    origin: Any = "lower" if is_y_numeric else "upper"
    image = ax.imshow(grid, colormap, norm, aspect="auto", interpolation="nearest", origin=origin)
    for i, j, cell in zip(row.tolist(), column.tolist(), texts, strict=False):
        is_dark = np.isfinite(grid[i, j]) and _LUMINANCE @ colormap(norm(grid[i, j])) < 0.5
        label = ax.text(j, i, "", ha="center", va="center", in_layout=False)
        set_label(label, cell, size=7.5, color="white" if is_dark else "black")

    names = x_values
    if xnames is not None:
        canvas.check_table(name_table := data[[x, xnames]].drop_duplicates(), [x])
        names = pd.Index(name_table.set_index(x)[xnames].loc[x_values])
    for axis, tick_labels in ((ax.xaxis, names), (ax.yaxis, y_values)):
        step = (
            1 + (len(tick_labels) - 1) // _MAX_NUMERIC_TICKS
            if pd.api.types.is_numeric_dtype(tick_labels)
            else 1
        )
        canvas.set_ticks(
            axis,
            range(0, len(tick_labels), step or 1),
            tick_labels[:: step or 1],
            max_characters=40,
        )
    ax.spines[:].set_visible(False)
    figure = canvas.finish_figure(ax, options, xnames or x, y)
    if options.get("legend", True):
        is_clipped = bool((values < norm.vmin).any() or (values > norm.vmax).any())
        colorbar = figure.colorbar(
            image, ax=ax, pad=0.02, extend="both" if is_clipped else "neither"
        )
        colorbar.ax.tick_params(labelsize=canvas.SMALL_FONT_SIZE)
        colorbar.outline.set(visible=False)
        set_label(colorbar.ax.yaxis.label, value, size=9.5)
    return figure


def _order_categories(column: "pd.Series[Any]") -> "pd.Index[Any]":
    categories = canvas.list_categories(column)
    return categories.sort_values() if pd.api.types.is_numeric_dtype(categories) else categories


def _format_cell(cell: Any) -> str:
    if pd.isna(cell):
        return ""
    return format_label(float(f"{cell:.3g}") if isinstance(cell, float) else cell)


def _create_norm(
    finite: Any, diverging: bool, log: bool, limits: tuple[float, float] | None
) -> Normalize:
    low, high = limits or ((finite.min(), finite.max()) if len(finite) else (1, 1))
    if log and (diverging or low <= 0 or (finite <= 0).any()):
        raise InvalidSpec("log: needs values above zero, and does not go with diverging")
    if diverging:
        max_abs = max(abs(low), abs(high)) or 1
        return Normalize(-max_abs, max_abs)
    return (LogNorm if log else Normalize)(low, high if high > low else low + 1)
