"""The `nulls` study: an operator swap against shuffled labels, wrong layers and other nulls."""

from collections.abc import Callable
from itertools import permutations
from typing import Unpack

import numpy as np
import pandas as pd

from stereotax import plots
from stereotax.lab import Lab
from stereotax.studies.bench import Bench
from stereotax.studies.factors import FloatArray, factorize
from stereotax.studies.findings import Findings, Rows, Settings
from stereotax.studies.operators.cells import CELL_COLUMNS, Cell, list_cells
from stereotax.studies.operators.geometry import (
    differences,
    draw_in_span,
    match_norms,
    shuffle_operator_labels,
)
from stereotax.studies.operators.scoring import (
    compute_cell_contrasts,
    estimate_dyadic_mean,
    format_dose,
    start_findings,
)
from stereotax.studies.operators.task import Task
from stereotax.studies.options import Common
from stereotax.studies.scoring import format_estimate, get_row, plot_panels, select_rows
from stereotax.studies.study import Study
from stereotax_data.column_mapping import Columns
from stereotax_data.grids import GridLike, load_grid

TRUE_SWAP = "true swap"


def nulls(
    lab: Lab,
    model: str,
    data: GridLike | None = None,
    alpha: float = 4.0,
    draws: int = 20,
    columns: Columns | None = None,
    **common: Unpack[Common],
) -> Study:
    """Compare the swap's contrast with that of each null.

    Args:
        data: A grid, or the name of a built-in one. The default is `countries`.
        alpha: The overdose, which is run beside the calibrated dose.
        draws: The number of draws of each random null. A quick run uses at most 3.
    """
    data = load_grid(data, columns=columns)
    bench = Bench("nulls", lab, model, **common)
    draws = min(draws, 3) if bench.quick else draws
    task = Task(bench, data, alpha, draws=draws)
    rng, layers, early = task.rng, bench.band("workspace"), bench.band("early")
    states = task.states(layers)
    b = factorize(states).operator
    delta = differences(b)

    def run_null(
        null: str,
        draw: Callable[[int], FloatArray],
        draw_count: int = 1,
        edit_layers: list[int] = layers,
    ) -> None:
        conditions = []
        for i in range(draw_count):
            conditions += task.contrasted(
                task.vectors.add(draw(i), edit_layers), edit_layers, null=null, draw=i
            )
        bench.keep("nulls", task.run(conditions))

    run_null(TRUE_SWAP, lambda _: delta)
    shuffled = [factorize(shuffle_operator_labels(rng, states)).operator for _ in range(draws)]
    run_null("per-operand labels", lambda i: differences(shuffled[i]), draws)
    run_null(
        "per-operand labels, rescaled",
        lambda i: match_norms(differences(shuffled[i]), delta),
        draws,
    )
    run_null("global labels", lambda _: differences(rng.permutation(b)), draws)
    run_null("operator subspace", lambda _: draw_in_span(rng, b, delta), draws)
    layer_count = min(len(early), len(layers))
    run_null(
        "wrong layer",
        lambda _: delta[..., :layer_count, :],
        edit_layers=bench.layers("wrong", early[:layer_count]),
    )
    if len(b) > 2:
        run_null("other relation", lambda _: match_norms(draw_other_relations(rng, b), delta))

    # Only the scored answer differs between these draws, so each distinct cell is run once.
    grid, drawn_cells = task.grid, []
    for draw in range(draws):
        order = draw_derangement(rng, len(grid.operands))
        answers_of = {
            operand: grid.operands[i] for operand, i in zip(grid.operands, order, strict=True)
        }
        drawn_cells += [(*cell, draw) for cell in list_cells(grid, answers_of=answers_of)]
    conditions = task.contrasted(task.vectors.add(delta, layers), layers, null="shuffled answers")
    rows = task.run(conditions, list(dict.fromkeys(Cell(*cell[:-1]) for cell in drawn_cells)))
    bench.keep("nulls", rows.merge(pd.DataFrame(drawn_cells, columns=[*Cell._fields, "draw"])))
    return bench.done(score)


def draw_other_relations(rng: np.random.Generator, operators: FloatArray) -> FloatArray:
    """Return b[r] − b[source] as [1, sources, targets, ...], for a random third operator r."""
    count = len(operators)
    thirds = np.tile(np.arange(count), (count, 1))
    for source, target in permutations(range(count), 2):
        thirds[source, target] = rng.choice(np.setdiff1d(np.arange(count), [source, target]))
    return np.asarray(operators[thirds] - operators[:, None])[None]


def draw_derangement(rng: np.random.Generator, count: int) -> list[int]:
    """Draw uniformly from the permutations of `count` items that have no fixed point."""
    while ((order := rng.permutation(count)) == np.arange(count)).any():
        pass
    return [int(i) for i in order]


def score(rows: Rows, settings: Settings) -> Findings:
    findings, grid = start_findings(rows, settings)
    by = ["dose", "null"]
    cells = compute_cell_contrasts(rows["nulls"], [*by, "draw"])
    pooled = cells.groupby([*by, *CELL_COLUMNS], sort=False)["difference"].mean().reset_index()
    averaged = CELL_COLUMNS if settings["published"] else ["source", "target"]  # as the estimate is
    means = cells.groupby([*by, "draw", *averaged])["difference"].mean()
    draws = means.groupby([*by, "draw"]).mean().groupby(by)
    spread = pd.DataFrame(
        {
            "draws": draws.size(),
            "draws_low": draws.quantile(0.025),
            "draws_high": draws.quantile(0.975),
        }
    )
    spread.loc[spread["draws"] == 1, ["draws_low", "draws_high"]] = np.nan

    true_swap = select_rows(pooled, null=TRUE_SWAP).drop(columns="null")
    paired = pooled[pooled["null"] != TRUE_SWAP].merge(
        true_swap, on=["dose", *CELL_COLUMNS], suffixes=("", "_true")
    )
    gaps = paired.assign(gap=paired["difference_true"] - paired["difference"])
    table = estimate_dyadic_mean(pooled, "difference", by, settings).merge(spread.reset_index())
    gap_table = estimate_dyadic_mean(gaps, "gap", by, settings)

    for dose in settings["doses"]:
        dose_gaps = select_rows(gap_table, dose=dose)
        is_exceeded = dose_gaps["low"] > 0
        sentence = (
            f"At {format_dose(dose)}, the true swap's contrast is "
            f"{format_estimate(get_row(table, dose=dose, null=TRUE_SWAP))}, above that of "
            f"{is_exceeded.sum()} of {len(dose_gaps)} nulls."
        )
        if remaining := ", ".join(dose_gaps["null"][~is_exceeded]):
            sentence += f" Its lead is not clear of zero over: {remaining}."
        findings.say(sentence)
    for _, row in select_rows(table, dose=settings["doses"][0]).iloc[1:].iterrows():
        sentence = f"{row['null'].capitalize()}: {format_estimate(row)}"
        if (draw_count := row["draws"]) > 1:
            sentence += (
                f"; {draw_count} draws span {row['draws_low']:+.2f} to {row['draws_high']:+.2f}"
            )
        findings.say(f"{sentence}.")
    if len(grid.operators) < 3:
        findings.warn("The null of another relation needs a third operator, so it was not run.")
    by_dose = table.pivot(index="null", columns="dose", values="estimate")
    findings.number(contrast=by_dose.to_dict())
    caption = (
        "Each null against a random control of its norm, pooled over draws, with its dyadic "
        "interval and the central 95% of the draws."
    )
    findings.table("nulls", table, caption)
    findings.table("lead", gap_table, "The true swap's contrast minus each null's, cell by cell.")
    findings.figure(
        "nulls",
        lambda: plot_panels(table, "dose", plots.intervals, "null", "estimate", xlabel="contrast"),
        "The contrast of the true swap and of each null, in logits, with dyadic intervals.",
    )
    return findings
