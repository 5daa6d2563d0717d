"""Scoring of the `vocab-split` study."""

import pandas as pd

from stereotax import plots
from stereotax.studies.findings import Findings, Rows, Settings
from stereotax.studies.operators.pure_marker import score_marker
from stereotax.studies.operators.scoring import (
    average_signs,
    compute_unedited_rate,
    estimate_dyadic_mean,
    mark_containment,
    start_findings,
)
from stereotax.studies.scoring import format_estimate, get_row, plot_panels, select_rows
from stereotax_data.grids import Grid


def score(rows: Rows, settings: Settings) -> Findings:
    findings, grid = start_findings(rows, settings)
    _report_excluded_tokens(findings, rows["answer_tokens"])
    energy = rows["energy"]
    findings.number(energy_share=energy["share"].mean())
    findings.say(
        f"The answer part has {energy['share'].mean():.1%} of a swap vector's energy, on average; "
        f"chance is {energy['chance'].mean():.1%}."
    )
    findings.table("energy", energy, "The share of each pair's Δ that lies in its answers' span.")
    _report_parts(findings, rows, grid, settings)
    _report_diagonal(findings, rows["diagonal"].dropna(), settings)
    score_marker(findings, rows, settings)
    return findings


def _report_excluded_tokens(findings: Findings, tokens: pd.DataFrame) -> None:
    excluded = tokens["excluded"]
    findings.number(excluded_share=excluded.mean())
    if excluded.any():
        findings.warn(
            f"{excluded.sum()} of the answers' {len(excluded)} first tokens "
            f"({excluded.mean():.0%}) also start an operand, so are left out of the answer spans: "
            'a push towards them counts as "the rest".'
        )
    is_fully_excluded = excluded.groupby(tokens["operator"], sort=False).all()
    if empty_operators := ", ".join(is_fully_excluded.index[is_fully_excluded]):
        findings.warn(
            f"Every answer of {empty_operators} starts as an operand does, so no token spans them."
        )


def _report_parts(findings: Findings, rows: Rows, grid: Grid, settings: Settings) -> None:
    cells, by = rows["parts"], ["edit", "part"]
    clean_rate = compute_unedited_rate(rows, cells, grid, settings)
    findings.number(unedited_says_target=clean_rate)
    cells = cells.assign(
        top1=cells["rank"] == 1, says_target=mark_containment(cells, "text3", grid, settings)
    )
    shares = cells.groupby(by)[["top1", "says_target"]].mean().reset_index()
    table = estimate_dyadic_mean(
        average_signs(cells, "delta_margin", by), "delta_margin", by, settings
    ).merge(shares)
    table = pd.concat(select_rows(table, edit=edit) for edit in table["edit"].unique())
    for edit, edit_rows in table.groupby("edit", sort=False):
        full_vector, answer, rest = (
            get_row(edit_rows, part=part) for part in ("whole", "answer part", "rest")
        )
        controls = ", ".join(
            f"{row['part']} {row['estimate']:+.2f}" for _, row in edit_rows.iloc[3:].iterrows()
        )
        findings.say(
            f"With {edit}, the margin moves by {format_estimate(full_vector)} for the whole, "
            f"{format_estimate(answer)} for the answer part and {format_estimate(rest)} for the "
            f"rest; {full_vector['says_target']:.0%}, {answer['says_target']:.0%} and "
            f"{rest['says_target']:.0%} of cells say the target "
            f"({clean_rate:.1%} unedited)." + (f" Controls: {controls}." if controls else "")
        )
    effects = {
        edit_name: edit_rows.set_index("part")["estimate"].to_dict()
        for edit_name, edit_rows in table.groupby("edit")
    }
    findings.number(delta_margin=effects)
    caption = "The change in margin with its dyadic interval, and three-token containment."
    findings.table("parts", table, caption)
    findings.figure(
        "parts",
        lambda: plot_panels(
            table, "edit", plots.intervals, "part", "estimate", xlabel="change in margin"
        ),
        "What each part of the operator direction does alone, and the answer part's controls.",
    )


def _report_diagonal(findings: Findings, matrix: pd.DataFrame, settings: Settings) -> None:
    is_diagonal = matrix["operator"] == matrix["answers_of"]
    if not is_diagonal.any():
        return
    diagonal, off_diagonal = (
        matrix[mask].groupby(["directions", "draw"])["logits"].mean()
        for mask in (is_diagonal, ~is_diagonal)
    )
    table = (diagonal - off_diagonal).groupby("directions").agg(["mean", "min", "max", "size"])
    contrast = table["mean"]["operators"]
    nulls = " and ".join(
        f"{row['min']:+.2f} to {row['max']:+.2f} over {row['size']:.0f} {name} draws"
        for name, row in table.drop("operators").iterrows()
    )
    findings.number(diagonal_contrast=contrast)
    findings.say(
        f"In layer {settings['layers']['middle'][0]}, an operator's direction raises its own "
        f"answers' logits by {contrast:+.2f} more than the others', against {nulls}."
    )
    findings.table("diagonal", table, "Mean diagonal minus mean off-diagonal, over draws.")
    operator_rows = select_rows(matrix, directions="operators")
    operator_rows = operator_rows.assign(text=operator_rows["logits"].map("{:+.1f}".format))
    findings.figure(
        "diagonal",
        lambda: plots.heatmap(
            operator_rows, "answers_of", "operator", "logits", text="text", diverging=True
        ),
        "What each operator's direction adds to the logits of each operator's answers.",
    )
