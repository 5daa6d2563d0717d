"""Selects the figure for a result's table by the kind of its measure."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure

from stereotax.plots import layer_plots, sweep_plots
from stereotax.plots.options import PlottableResult, validate_choice
from stereotax_schemas.errors import InvalidSpec

_PLOT_FUNCTIONS = {
    "answers": sweep_plots.plot_sweep,
    "kl": sweep_plots.plot_sweep,
    "loss": sweep_plots.plot_sweep,
    "lens": layer_plots.plot_lens,
    "attention": layer_plots.plot_attention,
    "probe": layer_plots.plot_profile,
    "decompose": layer_plots.plot_profile,
    "edit_size": layer_plots.plot_profile,
}


def plot_result(result: PlottableResult, table: str | None, options: Mapping[str, Any]) -> Figure:
    measures = result.provenance["spec"]["measures"] if result.kind == "experiment" else []
    plottable = {
        measure["name"] or measure["kind"]: measure
        for measure in measures
        if measure["kind"] in _PLOT_FUNCTIONS
    }
    if not plottable:
        raise InvalidSpec(
            f"table: no table has a figure; plottable measures are {', '.join(_PLOT_FUNCTIONS)}"
        )
    name = (
        next(iter(plottable)) if table is None else validate_choice("table", table, list(plottable))
    )
    if result[name].empty:
        raise InvalidSpec(f'table: "{name}" has no rows to draw')
    return _PLOT_FUNCTIONS[plottable[name]["kind"]](result, name, plottable[name], options)
