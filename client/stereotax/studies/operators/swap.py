"""The `swap` study: whether one vector turns one relation into another, against random vectors."""

from itertools import product
from typing import Unpack

import numpy as np
import pandas as pd

from stereotax import plots, stats
from stereotax.lab import Lab
from stereotax.studies.bench import Bench
from stereotax.studies.factors import factorize
from stereotax.studies.findings import Findings, Rows, Settings
from stereotax.studies.operators.cells import list_cells
from stereotax.studies.operators.geometry import differences
from stereotax.studies.operators.scoring import (
    average_signs,
    compute_cell_contrasts,
    estimate_contrasts,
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
    plot_panels,
    select_rows,
)
from stereotax.studies.study import Study
from stereotax_data.column_mapping import Columns
from stereotax_data.grids import Grid, GridLike, load_grid

_TRANSFER_LABELS = {
    (False, False): "neither",
    (True, False): "frames",
    (False, True): "wordings",
    (True, True): "both",
}
"""Keyed by (the frame differs, the wording differs)."""


def swap(
    lab: Lab,
    model: str,
    data: GridLike | None = None,
    alpha: float = 4.0,
    splits: int = 5,
    columns: Columns | None = None,
    **common: Unpack[Common],
) -> Study:
    """Add b[target] − b[source] over the workspace, on every phrasing and on held-out operands.

    Args:
        data: A grid, or the name of a built-in one. The default is `countries`.
        alpha: The overdose, which is run beside the calibrated dose.
        splits: The number of random half splits of the operands.
    """
    data = load_grid(data, columns=columns)
    bench = Bench("swap", lab, model, **common)
    splits = min(splits, 1) if bench.quick else splits
    task = Task(bench, data, alpha, splits=splits)
    grid, layers = task.grid, bench.band("workspace")
    phrased = {str(phrasing): grid.phrased(phrasing) for phrasing in grid.phrasings}
    states = {
        name: task.states(layers, grid=phrased_grid) for name, phrased_grid in phrased.items()
    }

    conditions = []
    for name, values in states.items():
        delta = task.vectors.add(differences(factorize(values).operator), layers)
        conditions += task.contrasted(delta, layers, built_on=name)
    for index, (name, phrased_grid) in enumerate(phrased.items()):
        if index:
            task.run_clean(phrased_grid)
        bench.keep("swaps", task.run(conditions, grid=phrased_grid).assign(tested_on=name))

    default_states, operand_count = next(iter(states.values())), len(grid.operands)
    orders = {"first half": np.arange(operand_count)}
    for split in range(splits):
        orders[f"shuffled {split + 1}"] = task.rng.permutation(operand_count)
    for name, order in orders.items():
        train, test = np.split(order, [operand_count // 2])
        cells = list_cells(grid, [grid.operands[i] for i in sorted(test)])
        if task.select_scorable(grid, cells):
            delta = task.vectors.add(differences(factorize(default_states[train]).operator), layers)
            bench.keep("held_out", task.run(task.contrasted(delta, layers, split=name), cells))
    leave_one_out_deltas = [
        differences(factorize(np.delete(default_states, i, axis=0)).operator)
        for i in range(operand_count)
    ]
    delta = task.vectors.add(np.concatenate(leave_one_out_deltas), layers)
    bench.keep("held_out", task.run(task.contrasted(delta, layers, split="each alone")))
    return bench.done(score)


def score(rows: Rows, settings: Settings) -> Findings:
    findings, grid = start_findings(rows, settings)
    default_phrasing = str(grid.phrasings[0])
    swaps = select_rows(rows["swaps"], built_on=default_phrasing, tested_on=default_phrasing)
    _report_contrast(findings, swaps, settings)
    _report_pairs(findings, swaps, settings)
    _report_held_out(findings, rows["held_out"], settings)
    if len(grid.phrasings) > 1:
        _report_phrasings(findings, rows["swaps"], grid, settings)
    if len(grid.operators) > 2:
        _report_leave_one_operator_out(findings, swaps, grid, settings)
    return findings


def _report_contrast(findings: Findings, rows: pd.DataFrame, settings: Settings) -> None:
    table, options = estimate_contrasts(rows, ["dose"], settings), get_interval_options(settings)
    cells = compute_cell_contrasts(rows, ["dose"])
    by_operand = stats.cluster_bootstrap(cells, "difference", "operand", by="dose", **options)
    table = table.merge(
        by_operand[["dose", "low", "high"]], on="dose", suffixes=("", "_by_operand")
    )
    swapped = select_rows(rows, arm="swap")
    flips = pd.concat(
        stats.flip_fraction(arm_rows, value, by="dose", **options).assign(under=name)
        for name, arm_rows, value in (
            ("swap", swapped, "margin"),
            (
                "random",
                average_signs(select_rows(rows, arm="random"), "margin", ["dose"]),
                "margin",
            ),
            ("clean", swapped, "clean_margin"),
        )
    )[["dose", "under", "flipped", "pairs", *INTERVAL_COLUMNS]]
    for _, row in table.iterrows():
        random, clean = (
            get_row(flips, dose=row["dose"], under=arm)["flipped"] for arm in ("random", "clean")
        )
        findings.say(
            f"At {format_dose(row['dose'])}, the swap's margin exceeds the random control's by "
            f"{format_estimate(row)} logits. {row['flipped']} of {row['pairs']} pairs flip; "
            f"{random} are positive under the control, and {clean} unedited."
        )
    by_dose = table.set_index("dose")
    findings.number(contrast=by_dose["estimate"].to_dict(), flipped=by_dose["flipped"].to_dict())
    caption = (
        "Swap minus random margin, with its dyadic interval. The second interval holds the "
        "operators fixed, and is of the mean over cells."
    )
    findings.table("contrast", table, caption)
    findings.table("flips", flips, "The share of pairs whose mean margin is positive.")


def _report_pairs(findings: Findings, rows: pd.DataFrame, settings: Settings) -> None:
    by = ["dose", "source", "target"]
    cells = compute_cell_contrasts(rows, ["dose"])
    intervals = stats.cluster_bootstrap(
        cells, "difference", "operand", by=by, **get_interval_options(settings)
    )
    means = select_rows(rows, arm="swap").groupby(by, sort=False)[["clean_margin", "margin"]].mean()
    table = means.reset_index().merge(intervals[[*by, *INTERVAL_COLUMNS, "n"]])
    findings.table("pairs", table, "Each pair's mean margins, and its contrast over operands.")
    labelled = table.assign(pair=table["source"] + " → " + table["target"])
    findings.figure(
        "pairs",
        lambda: plot_panels(
            labelled, "dose", plots.intervals, "pair", "estimate", xlabel="contrast"
        ),
        "Swap minus random margin for each ordered pair, in logits.",
    )


def _report_held_out(findings: Findings, rows: pd.DataFrame, settings: Settings) -> None:
    table, dose = estimate_contrasts(rows, ["dose", "split"], settings), settings["doses"][0]
    headline = select_rows(table, dose=dose)
    leave_one_out = get_row(headline, split="each alone")
    half_splits = headline["estimate"][headline["split"] != "each alone"]
    findings.number(held_out_contrast=leave_one_out["estimate"])
    findings.say(
        f"On operands that the directions never saw, the contrast at {format_dose(dose)} is "
        f"{format_estimate(leave_one_out)} with each held out alone, and {half_splits.min():+.2f} "
        f"to {half_splits.max():+.2f} with half."
    )
    findings.table("held_out", table, "The contrast on operands left out of the directions.")
    findings.figure(
        "held_out",
        lambda: plot_panels(table, "dose", plots.intervals, "split", "estimate", xlabel="contrast"),
        "The contrast on held-out operands.",
    )


def _report_phrasings(
    findings: Findings, rows: pd.DataFrame, grid: Grid, settings: Settings
) -> None:
    table = estimate_contrasts(rows, ["dose", "built_on", "tested_on"], settings)
    labels = {
        (str(a), str(b)): _TRANSFER_LABELS[a.frame != b.frame, a.wording != b.wording]
        for a, b in product(grid.phrasings, repeat=2)
    }
    table["across"] = [labels[a, b] for a, b in table[["built_on", "tested_on"]].to_numpy()]
    dose = settings["doses"][0]
    for across in ("frames", "wordings", "both"):
        if len(transfers := select_rows(table, dose=dose, across=across)):
            findings.say(
                f"Across {across}, the contrast at {format_dose(dose)} is "
                f"{transfers['estimate'].min():+.2f} to {transfers['estimate'].max():+.2f}; "
                f"{(transfers['low'] > 0).sum()} of {len(transfers)} intervals are above zero."
            )
    findings.table("phrasings", table, "Directions built on one phrasing and tested on each.")
    cells = table.assign(text=table["estimate"].map("{:+.1f}".format), contrast=table["estimate"])
    columns = "tested_on", "built_on", "contrast"
    findings.figure(
        "phrasings",
        lambda: plot_panels(cells, "dose", plots.heatmap, *columns, text="text", diverging=True),
        "The contrast for each phrasing that the directions were built and tested on.",
    )


def _report_leave_one_operator_out(
    findings: Findings, rows: pd.DataFrame, grid: Grid, settings: Settings
) -> None:
    remaining = pd.concat(
        rows[(rows["source"] != operator) & (rows["target"] != operator)].assign(without=operator)
        for operator in grid.operators
    )
    table, dose = estimate_contrasts(remaining, ["dose", "without"], settings), settings["doses"][0]
    estimates = select_rows(table, dose=dose)["estimate"]
    findings.say(
        f"Without any one operator's pairs, the contrast at {format_dose(dose)} is "
        f"{estimates.min():+.2f} to {estimates.max():+.2f}."
    )
    findings.table("without_operator", table, "The contrast with one operator's pairs discarded.")
