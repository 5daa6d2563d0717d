"""Figures of the measures that have a row for each layer."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from stereotax.plots.curves import lines
from stereotax.plots.facets import (
    average_over_prompts,
    create_facets,
    describe_average,
    join_notes,
    limit_lines,
)
from stereotax.plots.heatmaps import heatmap
from stereotax.plots.options import (
    Fields,
    PlottableResult,
    check_options,
    filter_rows,
    validate_choice,
)
from stereotax_schemas.errors import InvalidSpec

_FILTER_HINT = "prompt= and condition="
_MAX_LABELLED_POSITIONS = 40
"""With more positions, a lens grid has colours only."""
_PROFILES = {
    "probe": (("cosine", "dot"), ["vector", "condition"]),
    "decompose": (("explained",), ["condition"]),
    "edit_size": (("delta_norm", "state_norm"), ["condition", "edit", "site"]),
}
"""For each measure: its value columns, the default first, and the columns that identify a line."""


def plot_lens(result: PlottableResult, table: str, measure: Fields, options: Fields) -> Figure:
    """Draw tracked tokens' ranks by layer, or a grid of the top token by layer and position."""
    check_options(options, ["kind"], table)
    rows = filter_rows(result[table], options, "prompt", "condition")
    cell_columns = [name for name in ("prompt", "condition", "sample") if name in rows]
    has_many_positions = rows.groupby(cell_columns)["position"].nunique().max() > 1
    default_kind = (
        "ranks" if measure["tokens"] and not (has_many_positions and measure["top_k"]) else "grid"
    )
    if validate_choice("kind", options.get("kind", default_kind), ["grid", "ranks"]) == "ranks":
        if not measure["tokens"]:
            raise InvalidSpec("kind: ranks need tracked tokens; give the lens measure `tokens`")
        return _plot_ranks(rows[rows["tracked"]], cell_columns)
    if not measure["top_k"]:
        raise InvalidSpec("kind: a grid needs the top token; give the lens measure a `top_k`")
    return _plot_token_grid(
        result, rows.drop_duplicates([*cell_columns, "layer", "position"]), cell_columns
    )


def plot_attention(result: PlottableResult, table: str, measure: Fields, options: Fields) -> Figure:
    check_options(options, [], table)
    rows = filter_rows(result[table], options, "prompt", "condition")
    means = average_over_prompts(
        rows, "weight", ["condition", "layer", "head"], with_intervals=False
    )
    means, limits = means.rename(columns={"estimate": "weight"}), (0, means["estimate"].max())
    figure, panels = create_facets(means, ["condition"], (4.8, 4.4), "condition=")
    for title, panel_rows, ax in panels:
        title = join_notes(title, describe_average(rows, ["condition"], False))
        heatmap(panel_rows, "head", "layer", "weight", limits=limits, title=title, ax=ax)
    return figure


def plot_profile(result: PlottableResult, table: str, measure: Fields, options: Fields) -> Figure:
    """Draw one value by layer, averaged over each prompt's positions and then over prompts."""
    check_options(options, ["value"], table)
    values, line_columns = _PROFILES[measure["kind"]]
    value = validate_choice("value", options.get("value", values[0]), values)
    rows = filter_rows(result[table], options, "prompt", "condition")
    key_columns = [
        name for name in ("prompt", "sample", "layer", "position", *line_columns) if name in rows
    ]
    rows = rows.drop_duplicates(key_columns)
    varying = [name for name in line_columns if rows[name].nunique() > 1]
    rows = rows[["prompt", "layer", value]].assign(line=_format_line_names(rows, line_columns))
    rows, omitted_note = limit_lines(rows, "line")
    means = average_over_prompts(rows, value, ["line", "layer"], with_intervals=True)
    means, hue = _rename_line_column(means, varying)
    title = join_notes(describe_average(rows, ["line", "layer"], True), omitted_note)
    return lines(
        means, "layer", "estimate", hue=hue, low="low", high="high", ylabel=value, title=title
    )


def _plot_token_grid(result: PlottableResult, top: pd.DataFrame, cell_columns: list[str]) -> Figure:
    tokens = result["prompts"].set_index("prompt")["tokens"]
    position_count = top.groupby(cell_columns)["position"].nunique().max()
    layer_count = top["layer"].nunique()
    has_labels = position_count <= _MAX_LABELLED_POSITIONS
    size = (
        max(2.2 + 0.85 * position_count, 3.6) if has_labels else 9,
        max(1.7 + 0.19 * layer_count, 2.8),
    )
    figure, panels = create_facets(top, cell_columns, size, _FILTER_HINT)
    for title, panel_rows, ax in panels:
        prompt_tokens = tokens[panel_rows["prompt"].iloc[0]]
        panel_rows = panel_rows[["layer", "position"]].assign(
            probability=np.exp(panel_rows["logprob"]),
            top=[text if len(text) < 12 else f"{text[:10]}…" for text in panel_rows["token"]],
            token=[
                prompt_tokens[position]
                if position < len(prompt_tokens)
                else f"(new {position - len(prompt_tokens) + 1})"
                for position in panel_rows["position"]
            ],
        )
        text, names = ("top", "token") if has_labels else (None, None)
        heatmap(
            panel_rows,
            "position",
            "layer",
            "probability",
            limits=(0, 1),
            text=text,
            xnames=names,
            title=title,
            ax=ax,
        )
    return figure


def _plot_ranks(rows: pd.DataFrame, cell_columns: list[str]) -> Figure:
    """Draw the tracked tokens' ranks by layer, at the last position that was read."""
    rows = rows[rows["position"] == rows.groupby(cell_columns)["position"].transform("max")]
    # Byte fragments of characters all decode to the same text, so append their ids.
    is_ambiguous = rows.groupby("token")["token_id"].transform("nunique") > 1
    rows = rows.assign(
        token=rows["token"].where(
            ~is_ambiguous, rows["token"] + " #" + rows["token_id"].astype(str)
        )
    )
    figure, panels = create_facets(rows, ["prompt"], (6.0, 3.4), _FILTER_HINT)
    for title, panel_rows, ax in panels:
        line_columns = [
            "token",
            *(name for name in cell_columns[1:] if panel_rows[name].nunique() > 1),
        ]
        panel_rows, omitted_note = limit_lines(
            panel_rows[["layer", "rank"]].assign(line=_format_line_names(panel_rows, line_columns)),
            "line",
        )
        (panel_rows, hue) = _rename_line_column(panel_rows, line_columns)
        title = join_notes(title, omitted_note)
        ylabel = f"rank at position {rows.loc[panel_rows.index, 'position'].max()}"
        lines(panel_rows, "layer", "rank", hue=hue, logy=True, title=title, ylabel=ylabel, ax=ax)
        ax.set_ylim(max(panel_rows["rank"].max() * 1.5, 12), 0.8)
        ax.yaxis.set(
            major_formatter=StrMethodFormatter("{x:,.0f}"), minor_formatter=NullFormatter()
        )
    return figure


def _format_line_names(rows: pd.DataFrame, columns: list[str]) -> list[str]:
    varying = [name for name in columns if rows[name].nunique() > 1] or columns[:1]
    return [", ".join(map(str, values)) for values in rows[varying].itertuples(index=False)]


def _rename_line_column(
    rows: pd.DataFrame, line_columns: list[str]
) -> tuple[pd.DataFrame, str | None]:
    """Rename the column `line` after `line_columns`, and return that name for the legend."""
    hue = ", ".join(line_columns) or None
    return rows.rename(columns={"line": hue}) if hue else rows, hue
