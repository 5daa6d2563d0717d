"""The `layer-sweep` study: at which layers operators are decodable, represented and causal."""

from functools import partial
from typing import Unpack

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from stereotax import plots, stats
from stereotax.lab import Lab
from stereotax.studies.bench import Bench
from stereotax.studies.factors import FACTOR_NAMES, FloatArray, factorize
from stereotax.studies.findings import Findings, Rows, Settings
from stereotax.studies.operators import state_tables
from stereotax.studies.operators.geometry import compute_cosines, differences
from stereotax.studies.operators.scoring import (
    compute_cell_contrasts,
    estimate_contrasts,
    estimate_dyadic_mean,
    format_dose,
    start_findings,
)
from stereotax.studies.operators.task import Task
from stereotax.studies.options import Common
from stereotax.studies.scoring import (
    INTERVAL_COLUMNS,
    format_estimate,
    get_interval_options,
    get_row,
    select_rows,
)
from stereotax.studies.study import Study
from stereotax_data.column_mapping import Columns
from stereotax_data.grids import GridLike, load_grid


def layer_sweep(
    lab: Lab,
    model: str,
    data: GridLike | None = None,
    alpha: float = 4.0,
    columns: Columns | None = None,
    **common: Unpack[Common],
) -> Study:
    """Decode the operator and swap it at each layer alone. A quick run takes every third layer.

    Args:
        data: A grid, or the name of a built-in one. The default is `countries`.
        alpha: The overdose, which is run beside the calibrated dose.
    """
    data = load_grid(data, columns=columns)
    bench = Bench("layer-sweep", lab, model, **common)
    task = Task(bench, data, alpha)
    layers = bench.layers("swept", bench.band("all")[:: 3 if bench.quick else 1])
    states = task.states(layers)
    bench.keep("states", state_tables.build_state_table(states, task.grid, layers))
    delta = task.vectors.add(differences(factorize(states).operator), layers)
    conditions = [
        condition for layer in layers for condition in task.contrasted(delta, [layer], block=layer)
    ]
    bench.keep("swaps", task.run(conditions).rename(columns={"block": "layer"}))
    return bench.done(score)


def compute_decoding_accuracy(states: FloatArray) -> FloatArray:
    """Return each operand's accuracy when decoded with the other operands' operator directions."""
    accuracies = []
    for index, held_out in enumerate(states):
        directions = factorize(np.delete(states, index, axis=0)).operator
        predictions = compute_cosines(held_out - held_out.mean(axis=0), directions).argmax(axis=1)
        accuracies.append(np.mean(predictions == np.arange(len(held_out))))
    return np.array(accuracies)


def select_held_out_peaks(cells: pd.DataFrame) -> pd.DataFrame:
    """Select each operand's cells at the layer where the other operands' contrast is largest."""
    sums = cells.groupby(["dose", "operand", "layer"])["difference"].sum()
    other_sums = sums.groupby(["dose", "layer"]).transform("sum") - sums
    peaks = other_sums.groupby(["dose", "operand"]).idxmax()
    return cells.merge(pd.DataFrame(list(peaks), columns=sums.index.names))


def score(rows: Rows, settings: Settings) -> Findings:
    findings, grid = start_findings(rows, settings)
    accuracies = pd.concat(
        pd.DataFrame(
            {"layer": layer, "operand": grid.operands, "right": compute_decoding_accuracy(states)}
        )
        for layer, states in state_tables.iter_layer_states(rows["states"], grid)
    )
    decodable = stats.cluster_bootstrap(
        accuracies, "right", "operand", by="layer", scale="rate", **get_interval_options(settings)
    )
    shares = state_tables.compute_shares_by_layer(rows["states"], grid)
    causal = estimate_contrasts(rows["swaps"], ["dose", "layer"], settings)
    chance = 1 / len(grid.operators)

    best_decoded, best_represented = (
        table.iloc[table[column].argmax()]
        for table, column in ((decodable, "estimate"), (shares, "operator"))
    )
    findings.say(
        f"Decodable: {best_decoded['estimate']:.0%} of held-out states get the right operator, "
        f"first at layer {best_decoded['layer']:.0f}; the worst layer has "
        f"{decodable['estimate'].min():.0%}, and chance is {chance:.0%}."
    )
    findings.say(
        "Represented: the operator's share of the query's variance is "
        f"{shares['operator'].min():.0%} to {best_represented['operator']:.0%}, and largest at "
        f"layer {best_represented['layer']:.0f}."
    )
    at_peaks = select_held_out_peaks(compute_cell_contrasts(rows["swaps"], ["dose", "layer"]))
    held_out_peaks, peaks = estimate_dyadic_mean(at_peaks, "difference", ["dose"], settings), {}
    for dose in settings["doses"]:
        dose_rows = select_rows(causal, dose=dose)
        peak = dose_rows.iloc[dose_rows["estimate"].argmax()]
        peaks[dose] = peak["layer"]
        held_out = get_row(held_out_peaks, dose=dose)
        findings.say(
            f"Causal: at {format_dose(dose)}, the contrast is largest at layer {peak['layer']}. At "
            "the layer that the other operands choose, an operand's contrast is "
            f"{format_estimate(held_out)}. The interval is above zero at "
            f"{(dose_rows['low'] > 0).sum()} of {len(dose_rows)} layers."
        )
    findings.number(
        decodable_peak=int(best_decoded["layer"]),
        represented_peak=int(best_represented["layer"]),
        causal_peak=peaks,
    )
    caption = "The share of held-out operands' states that are given the right operator."
    findings.table("decodable", decodable[["layer", *INTERVAL_COLUMNS]], caption)
    findings.table("represented", shares, "Variance shares at the query.")
    findings.table("causal", causal, "Swap minus random margin, with one layer edited everywhere.")

    def draw() -> Figure:
        figure, axes = plots.panels(4, size=(5.0, 3.2))
        curve = partial(plots.lines, x="layer", y="estimate", low="low", high="high")
        curve(decodable, ax=axes[0], title="decodable", ylabel="accuracy", reference=chance)
        for ax, dose in zip(axes[2:], settings["doses"], strict=True):
            dose_rows = select_rows(causal, dose=dose)
            curve(dose_rows, ax=ax, title=f"causal, {dose}", ylabel="contrast", reference=0)
        tidy = shares.melt("layer", list(FACTOR_NAMES), "part", "share")
        plots.lines(tidy, "layer", "share", hue="part", ax=axes[1], title="represented")
        return figure

    findings.figure("layers", draw, "Decodable, represented and causal, by layer.")
    return findings
