"""Axes, colours, labels, legends and table validation shared by all figures."""

from collections.abc import Iterable, Sequence
from io import BytesIO
from textwrap import fill
from typing import Any, NamedTuple, TypedDict

import pandas as pd
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from stereotax.plots.text import format_label, get_literal_text_style, set_label
from stereotax_schemas.errors import InvalidSpec, suggest_name

# The Okabe–Ito palette, which is distinguishable under common kinds of colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#f0e442")
_MARKERS = "osD^vPX<>"
SMALL_FONT_SIZE = 8.5
REFERENCE_LINE_STYLE: dict[str, Any] = {
    "color": "#777777",
    "linewidth": 0.8,
    "linestyle": "--",
    "zorder": 1,
}


class FigureOptions(TypedDict, total=False):
    """The options of every figure. An axis label defaults to its column's name."""

    title: str
    xlabel: str
    ylabel: str
    legend: bool
    ax: Axes
    """The axes to draw on, such as one from `panels`."""


class Group(NamedTuple):
    name: object
    rows: pd.DataFrame
    colour: Any
    marker: str


class _Figure(Figure):
    """Renders in a notebook. A plain `Figure` does so only after pyplot has been imported."""

    def _repr_png_(self) -> bytes:
        file = BytesIO()
        self.savefig(file, format="png")
        return file.getvalue()


def panels(
    count: int, columns: int = 2, size: tuple[float, float] = (4.2, 3.1), sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    """Create a figure of `count` axes, each `size` inches, to pass to a plot as `ax`."""
    columns = min(count, columns)
    row_count = -(-count // columns)
    figure = _Figure((size[0] * columns, size[1] * row_count), layout="constrained")
    axes = list(figure.subplots(row_count, columns, squeeze=False, sharey=sharey).flat)
    for unused_ax in axes[count:]:
        unused_ax.remove()
    return figure, axes[:count]


def prepare_axes(options: FigureOptions, size: tuple[float, float] = (6.4, 3.5)) -> Axes:
    """Return the caller's `ax`, or new axes of `size` inches, in the common style."""
    if unknown := options.keys() - FigureOptions.__optional_keys__:
        raise InvalidSpec(f"{min(unknown)}: not an option of this figure")
    ax = options["ax"] if "ax" in options else panels(1, size=size)[1][0]
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(labelsize=SMALL_FONT_SIZE, length=3)
    ax.set_axisbelow(True)
    return ax


def finish_figure(ax: Axes, options: FigureOptions, x: str, y: str) -> Figure:
    """Set the title and the axis labels, which default to `x` and `y`, and return the figure."""
    set_label(ax.xaxis.label, options.get("xlabel", x), size=9.5)
    set_label(ax.yaxis.label, options.get("ylabel", y), size=9.5)
    set_label(ax.title, options.get("title", ""), size=10.5)
    inches = ax.bbox.width / ax.figure.dpi
    ax.title.set_text(fill(ax.title.get_text(), max(round(13 * inches), 40)))
    figure = ax.figure.figure
    assert isinstance(figure, Figure)
    return figure


def check_table(data: pd.DataFrame, keys: Sequence[str | None], *values: str | None) -> None:
    """Check that the columns exist and that `keys` are unique, as plots never aggregate rows."""
    for column in (*keys, *values):
        if column is not None and column not in data:
            raise InvalidSpec(f'data: no column "{column}"; {suggest_name(column, map(str, data))}')
    key_columns = list(dict.fromkeys(key for key in keys if key is not None))
    if key_columns and (is_duplicate := data.duplicated(key_columns)).any():
        raise InvalidSpec(
            f"data: several rows have {data.loc[is_duplicate, key_columns].to_dict('records')[0]}; "
            "select or average them first"
        )


def split_by_hue(data: pd.DataFrame, hue: str | None) -> list[Group]:
    """Split `data` by `hue` in order of appearance. Groups beyond the palette use a colormap."""
    subsets: list[tuple[object, pd.DataFrame]] = [(None, data)]
    if hue is not None:
        subsets = list(data.groupby(hue, sort=False, dropna=False, observed=True))
    use_colormap = len(subsets) > len(_COLOURS)
    return [
        Group(
            name,
            rows,
            colormaps["viridis"](index / len(subsets)) if use_colormap else _COLOURS[index],
            _MARKERS[index % len(_MARKERS)],
        )
        for index, (name, rows) in enumerate(subsets)
    ]


def list_categories(column: "pd.Series[Any]") -> "pd.Index[Any]":
    """Return the distinct values of `column` in order of appearance."""
    distinct: pd.Index[Any] = pd.Index(list(column.drop_duplicates()))
    return distinct


def set_ticks(
    axis: Axis, positions: Iterable[float], names: Iterable[object], max_characters: int = 60
) -> None:
    """Set tick labels. On the x axis they are rotated if they exceed `max_characters` in all."""
    texts = [format_label(name) for name in names]
    style = get_literal_text_style("".join(texts))
    if axis is axis.axes.xaxis and len(texts) * max(map(len, texts), default=0) > max_characters:
        style |= {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axis.set_ticks(list(positions), texts, **style)


def draw_legend(
    ax: Axes, options: FigureOptions, hue: str | None, entries: list[tuple[Artist, object]]
) -> None:
    """Draw a legend of (handle, name) `entries` outside the axes."""
    if hue is None or not entries or not options.get("legend", True):
        return
    # Set the names afterwards, because matplotlib omits labels that start with "_".
    legend_box = ax.legend(
        [handle for handle, _ in entries],
        ["name"] * len(entries),
        title="title",
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize=SMALL_FONT_SIZE,
        alignment="left",
        ncols=-(-len(entries) // 14),
    )
    set_label(legend_box.get_title(), hue, size=SMALL_FONT_SIZE, color="#555555")
    for text, (_, name) in zip(legend_box.get_texts(), entries, strict=True):
        set_label(text, name)


def to_float_array(rows: pd.DataFrame, column: str) -> Any:
    return rows[column].to_numpy(dtype=float, na_value=float("nan"))


def get_interval_columns(low: str | None, high: str | None) -> tuple[str, str] | None:
    """Return the interval's column names, or None if there is no interval."""
    if low is None and high is None:
        return None
    if low is None or high is None:
        raise InvalidSpec("low, high: give both bounds of the interval, or neither")
    return low, high
