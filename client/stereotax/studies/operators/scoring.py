"""Scoring shared by the operator studies: clean accuracy, containment and contrasts."""

from collections.abc import Sequence

import pandas as pd

from stereotax import stats
from stereotax.studies.findings import Findings, Rows, Settings
from stereotax.studies.generations import contains_grid_answer
from stereotax.studies.operators.cells import CELL_COLUMNS
from stereotax.studies.scoring import INTERVAL_COLUMNS, get_interval_options
from stereotax_data.grids import Grid


def start_findings(
    rows: Rows, settings: Settings, has_intervals: bool = True
) -> tuple[Findings, Grid]:
    """Return new `Findings` that report the unedited model's accuracy, and the study's grid.

    `has_intervals` is whether the study reports dyadic intervals.
    """
    findings, grid, clean = Findings(), Grid.from_rows(rows["grid"]), rows["clean"]
    clean = clean.assign(
        correct=mark_containment(clean, "text8", grid, settings, "operand", "operator")
    )
    frame, wording = grid.phrasings[0]
    first_phrasing = clean[(clean["frame"] == frame) & (clean["wording"] == wording)]
    findings.check_clean(first_phrasing["correct"], "prompts of the grid")
    findings.number(clean_accuracy=first_phrasing["correct"].mean())
    by_operator = first_phrasing.groupby("operator", sort=False)["correct"].agg(
        correct="sum", of="size"
    )
    failed = by_operator[by_operator["correct"] < by_operator["of"] / 2]
    if len(failed):
        counts = ", ".join(
            f"{operator} ({correct_count} of {total})"
            for operator, correct_count, total in failed.itertuples()
        )
        findings.warn(
            f"Unedited, the model gets under half of these right in eight tokens: {counts}."
        )
    if undecided := settings["undecided"]:
        pairs = ", ".join(f'"{a}" and "{b}"' for a, b in undecided)
        findings.warn(f"Cells are left out where one answer's tokens start the other's: {pairs}.")
    if has_intervals and len(grid.operators) < 3:
        findings.warn("Intervals over operators need at least three of them, so there are none.")
    table = clean.pivot_table("correct", ["frame", "wording"], "operator", sort=False)
    findings.table("clean", table, "The share of unedited eight-token texts that hold the answer.")
    return findings, grid


def mark_containment(
    rows: pd.DataFrame,
    text_column: str,
    grid: Grid,
    settings: Settings,
    operand: str = "operand",
    operator: str = "target",
) -> list[bool]:
    """Return whether each row's text contains the answer that two other columns identify."""
    return [
        contains_grid_answer(text, grid, operand_name, operator_name, settings["published"])
        for text, operand_name, operator_name in zip(
            rows[text_column], rows[operand], rows[operator], strict=True
        )
    ]


def compute_unedited_rate(
    rows: Rows,
    cells: pd.DataFrame,
    grid: Grid,
    settings: Settings,
    text_column: str = "text3",
    operator: str = "target",
) -> float:
    """Return the share of distinct `cells` whose unedited text has the `operator`'s answer."""
    clean_cells = (
        cells[CELL_COLUMNS]
        .drop_duplicates()
        .merge(rows["clean"].rename(columns={"operator": "source"}))
    )
    return sum(mark_containment(clean_cells, text_column, grid, settings, operator=operator)) / len(
        clean_cells
    )


def estimate_dyadic_mean(
    rows: pd.DataFrame, value: str, by: Sequence[str], settings: Settings
) -> pd.DataFrame:
    """Return `by`, `estimate`, `low` and `high`, with the groups in the order of `rows`."""
    table = stats.dyadic_bootstrap(rows, value, by=list(by), **get_interval_options(settings))
    return rows[list(by)].drop_duplicates().merge(table)[[*by, *INTERVAL_COLUMNS]]


def average_signs(rows: pd.DataFrame, value: str, by: Sequence[str]) -> pd.DataFrame:
    """Average `value` for each `by` and cell, and so over a random control's two signs."""
    return rows.groupby([*by, *CELL_COLUMNS], sort=False)[value].mean().reset_index()


def compute_cell_contrasts(rows: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """Return each cell's `difference`: its margin under the swap minus that under the control."""
    margins = average_signs(rows, "margin", [*by, "arm"])
    table = stats.paired_differences(
        margins, "margin", "swap", "random", condition="arm", on=CELL_COLUMNS, by=list(by)
    )
    return rows[[*by, *CELL_COLUMNS]].drop_duplicates().merge(table)


def estimate_contrasts(rows: pd.DataFrame, by: Sequence[str], settings: Settings) -> pd.DataFrame:
    """Return the contrast with its dyadic interval, and how many `pairs` have `flipped`."""
    table = estimate_dyadic_mean(compute_cell_contrasts(rows, by), "difference", by, settings)
    swapped = rows[rows["arm"] == "swap"]
    flips = swapped.groupby([*by, "source", "target"])["margin"].mean() > 0
    return table.merge(flips.groupby(list(by)).agg(flipped="sum", pairs="size").reset_index())


def format_dose(dose: str) -> str:
    """Format a dose's name for use in a sentence."""
    return "the calibrated dose" if dose == "calibrated" else dose
