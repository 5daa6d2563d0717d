"""Figures of the measures that give one number for each cell: curves, heatmaps and effects."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from stereotax.plots.categories import intervals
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
from stereotax.plots.sweep_axes import Sweep, build_labelled_sweep, find_sweep
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.base import to_list
from stereotax_schemas.specs.experiment import Condition

_MAX_EFFECTS = 60
_MIN_LOG_AXIS_RATIO = 20
_MEASURE_COLUMNS = {
    "kl": ("kl", "KL (nats)"),
    "loss": ("nll", "loss (nats per token)"),
}
_ANSWER_VALUE_LABELS = {"logprob": "log-probability", "logit": "logit", "rank": "rank"}


class _Style(NamedTuple):
    label: str
    note: str
    reference: float | None


def plot_sweep(result: PlottableResult, table: str, measure: Fields, options: Fields) -> Figure:
    """Draw each condition's mean change from the baseline, on the axes that the sweep varies."""
    answer_options = ["answer", "margin", "value"] if measure["kind"] == "answers" else []
    check_options(options, ["kind", "baseline", "x", "y", *answer_options], table)
    conditions = list(map(Condition.parse, result.provenance["spec"]["conditions"]))
    cells, label = _get_cell_values(result, table, measure["kind"], options)
    cells = filter_rows(cells, options, "prompt")
    selected = filter_rows(cells, options, "condition")

    unedited = None if measure["kind"] == "kl" else _find_unedited_condition(cells, conditions)
    baseline = options.get("baseline", unedited)
    reference, note = None, ""
    if baseline is not None:
        selected = _subtract_baseline(selected, cells, baseline)
        label, reference, note = f"Δ {label}", 0.0, f"change from {baseline}"

    present = set(selected["condition"])
    conditions = [condition for condition in conditions if condition.name in present]
    sweep = _resolve_sweep(result, conditions, options)
    plotted = present - {baseline} if sweep is None else set(sweep.coordinates["condition"])
    omitted = present - plotted - {baseline}
    with_intervals = sweep is None or len(sweep.axes) == 1
    unedited = _find_unedited_condition(selected, conditions)
    if baseline is None and with_intervals and unedited in omitted:
        reference = float(selected["value"][selected["condition"] == unedited].mean())
        note, omitted = f"dashed: {unedited}", omitted - {unedited}

    selected = selected[selected["condition"].isin(plotted)]
    note = join_notes(note, describe_average(selected, ["condition"], with_intervals))
    if omitted:
        note = join_notes(note, f"{len(omitted):,} of {len(present):,} conditions not shown")
    style = _Style(label, note, reference)
    means = average_over_prompts(selected, "value", ["condition"], with_intervals=with_intervals)
    if sweep is None:
        return _plot_effects(means, style)
    means = sweep.coordinates.merge(means, on="condition")
    if with_intervals:
        return _plot_curves(means, sweep, style)
    tokens = result["prompts"].set_index("prompt")["tokens"][selected["prompt"].unique()]
    return _plot_heatmaps(means, sweep, style, tokens.iloc[0] if len(tokens) == 1 else [])


def _get_cell_values(
    result: PlottableResult, table: str, kind: str, options: Fields
) -> tuple[pd.DataFrame, str]:
    """Return a table of `prompt`, `condition` and `value`, and the value's axis label."""
    rows = result[table]
    if kind != "answers":
        column, label = _MEASURE_COLUMNS[kind]
    else:
        names = rows["answer"].unique().tolist()
        single_answer_options = options.keys() & {"answer", "value"}
        if single_answer_options and "margin" in options:
            raise InvalidSpec(
                f"margin: cannot be combined with {min(single_answer_options)}; give one of them"
            )
        if "margin" in options or (len(names) == 2 and not single_answer_options):
            pair = to_list(options.get("margin", names[::-1] if names[1:] == ["target"] else names))
            if len(pair) != 2:
                raise InvalidSpec('margin: expected two answers, such as ("target", "source")')
            a, b = pair
            rows, column, label = result.margin(a, b, table=table), "margin", f"logit {a} − {b}"
        else:
            name = validate_choice("answer", options.get("answer", names[0]), names)
            column = validate_choice(
                "value", options.get("value", "logprob"), list(_ANSWER_VALUE_LABELS)
            )
            rows, label = rows[rows["answer"] == name], f"{_ANSWER_VALUE_LABELS[column]} of {name}"
    means = rows.groupby(["prompt", "condition"], sort=False)[column].mean()
    label += ", mean over positions" * (len(means) < len(rows))
    return means.rename("value").reset_index(), label


def _find_unedited_condition(cells: pd.DataFrame, conditions: Sequence[Condition]) -> str | None:
    """Return the first condition that has no edits and every prompt, unless it is the only one."""
    counts, prompt_count = cells["condition"].value_counts(), cells["prompt"].nunique()
    candidates = (c.name for c in conditions if not c.edits and counts.get(c.name) == prompt_count)
    return next(candidates, None) if len(counts) > 1 else None


def _subtract_baseline(selected: pd.DataFrame, cells: pd.DataFrame, baseline: str) -> pd.DataFrame:
    validate_choice("baseline", baseline, cells["condition"].unique().tolist())
    baseline_values = selected["prompt"].map(
        cells[cells["condition"] == baseline].set_index("prompt")["value"]
    )
    if baseline_values.isna().any():
        prompt = selected["prompt"][baseline_values.isna()].iloc[0]
        raise InvalidSpec(
            f'baseline: "{baseline}" was not run on prompt "{prompt}"; choose another'
        )
    if (selected["condition"] == baseline).all():
        raise InvalidSpec("condition: only the baseline is left; add others, or baseline=None")
    return selected.assign(value=selected["value"] - baseline_values)


def _resolve_sweep(
    result: PlottableResult, conditions: Sequence[Condition], options: Fields
) -> Sweep | None:
    labels = list(dict.fromkeys(label for condition in conditions for label in condition.labels))
    axes = tuple(
        validate_choice(axis, options[axis], labels) for axis in ("x", "y") if axis in options
    )
    if options.get("kind") == "effects" and not axes:
        return None
    sweep = (
        build_labelled_sweep(conditions, axes)
        if axes
        else find_sweep(conditions, result.model_info)
    )
    kind = "effects" if sweep is None else "lines" if len(sweep.axes) == 1 else "heatmap"
    if sweep and kind == "lines" and not pd.api.types.is_numeric_dtype(sweep.coordinates["x"]):
        if axes:
            raise InvalidSpec(f'x: the label "{axes[0]}" is not a number; leave x out')
        kind, sweep = "effects", None
    if options.get("kind", kind) != kind:
        raise InvalidSpec(
            f'kind: these conditions make "{kind}", not "{options["kind"]}"; name their labels as '
            'x for "lines", as x and y for a "heatmap", or neither for "effects"'
        )
    return sweep


def _plot_effects(means: pd.DataFrame, style: _Style) -> Figure:
    note = style.note
    if len(means) > _MAX_EFFECTS:
        note = join_notes(f"the largest {_MAX_EFFECTS} of {len(means):,}", note)
        means = means.loc[means["estimate"].abs().nlargest(_MAX_EFFECTS).index]
    return intervals(
        means, "condition", "estimate", reference=style.reference, xlabel=style.label, title=note
    )


def _plot_curves(means: pd.DataFrame, sweep: Sweep, style: _Style) -> Figure:
    means, omitted_note = limit_lines(means, "series")
    is_wide_range = 0 < _MIN_LOG_AXIS_RATIO * means["x"].min() <= means["x"].max()
    return lines(
        *(means, "x", "estimate"),
        hue="series" if means["series"].nunique() > 1 else None,
        low="low",
        high="high",
        logx=sweep.axes == ("strength",) and is_wide_range,
        reference=style.reference,
        title=join_notes(style.note, omitted_note),
        xlabel=sweep.axes[0],
        ylabel=style.label,
    )


def _plot_heatmaps(
    means: pd.DataFrame, sweep: Sweep, style: _Style, tokens: Sequence[str]
) -> Figure:
    """`tokens` label the positions. They are given only if there is a single prompt."""
    (xlabel, ylabel), names = sweep.axes, None
    if xlabel == "position" and pd.api.types.is_integer_dtype(means["x"]):
        # Negative positions sort last.
        means = means.iloc[np.lexsort((means["x"], means["x"] < 0))]
        if tokens and means["x"].isin(range(-len(tokens), len(tokens))).all():
            means = means.iloc[np.argsort(means["x"].to_numpy() % len(tokens), kind="stable")]
            means = means.assign(token=[tokens[position] for position in means["x"]])
            names = "token"
        if (means["x"] < 0).any():
            means = means.astype({"x": str})
    limits = means["estimate"].min(), means["estimate"].max()
    means = means.rename(columns={"estimate": style.label})
    figure, panels = create_facets(means, ["series"], (5.6, 4.4), "condition=")
    for title, panel_rows, ax in panels:
        heatmap(
            *(panel_rows, "x", "y", style.label),
            diverging=style.reference is not None or limits[0] < 0 < limits[1],
            limits=limits,
            xnames=names,
            title=join_notes(title.removeprefix("series "), style.note),
            xlabel=names or xlabel,
            ylabel=ylabel,
            ax=ax,
        )
    return figure
