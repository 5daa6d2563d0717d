"""The `compose` study: whether a state built from operand and operator works like the real one."""

from typing import Unpack

import numpy as np
import pandas as pd

from stereotax import plots, stats
from stereotax.lab import Lab
from stereotax.studies.bench import Bench
from stereotax.studies.factors import FloatArray, factorize
from stereotax.studies.findings import Findings, Rows, Settings
from stereotax.studies.operators.cells import CELL_COLUMNS
from stereotax.studies.operators.geometry import match_norms
from stereotax.studies.operators.scoring import (
    compute_unedited_rate,
    estimate_dyadic_mean,
    mark_containment,
    start_findings,
)
from stereotax.studies.operators.task import Task, make_condition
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
from stereotax_data.grids import GridLike, load_grid
from stereotax_schemas.specs.edits import ComposedPatch

_EQUIVALENCE_VARIANTS = ("composed", "held-out cell", "leave-one-cell-out")
_CONTROL_VARIANTS = ("wrong operand", "operator only", "magnitude control")


def compose(
    lab: Lab,
    model: str,
    data: GridLike | None = None,
    columns: Columns | None = None,
    **common: Unpack[Common],
) -> Study:
    """Patch built states into the query position, over the workspace and at its middle layer.

    Args:
        data: A grid, or the name of a built-in one. The default is `countries`.
    """
    data = load_grid(data, columns=columns)
    bench = Bench("compose", lab, model, **common)
    task = Task(bench, data)
    layers = bench.band("workspace")
    bands, conditions = {"workspace": layers, "middle": [bench.middle()]}, []
    for variant, states in build_variants(task.states(layers), task.rng).items():
        vector = task.vectors.add(states[:, None], layers)
        for band, band_layers in bands.items():
            patch = ComposedPatch(layers=band_layers, vector=vector)
            conditions.append(make_condition(patch, band=band, variant=variant))
    bench.keep("patches", task.run(conditions, generate=[3]))
    return bench.done(score)


def build_variants(states: FloatArray, rng: np.random.Generator) -> dict[str, FloatArray]:
    """Return each variant's state, as [operands or 1, targets or 1, layers, width]."""
    mean, operand, b, interaction = factorize(states)
    a, (operand_count, operator_count) = operand[:, None], states.shape[:2]
    total = states.sum(axis=(0, 1))
    row_sums = states.sum(axis=1, keepdims=True) - states
    column_sums = states.sum(axis=0, keepdims=True) - states
    marginal_means = row_sums / (operator_count - 1) + column_sums / (operand_count - 1)
    return {
        "operator only": mean + b[None],
        "operand only": mean + a,
        "composed": mean + a + b,
        "held-out cell": marginal_means
        - (total - row_sums - column_sums - states) / ((operand_count - 1) * (operator_count - 1)),
        # This grand mean includes the rest of the row and column, which shrinks both a and b.
        "leave-one-cell-out": marginal_means
        - (total - states) / (operand_count * operator_count - 1),
        "wrong operand": mean + np.roll(a, -1, axis=0) + b,
        "interaction only": mean + interaction,
        "donor": states,
        "magnitude control": mean + match_norms(rng.standard_normal(states.shape), states - mean),
    }


def score(rows: Rows, settings: Settings) -> Findings:
    findings, grid = start_findings(rows, settings)
    next_operands = dict(zip(grid.operands, [*grid.operands[1:], grid.operands[0]], strict=True))
    cells, by = rows["patches"], ["band", "variant"]
    cells = cells.assign(next_operand=cells["operand"].map(next_operands), top1=cells["rank"] == 1)
    cells["says_target"] = mark_containment(cells, "text3", grid, settings)
    cells["says_source"] = mark_containment(cells, "text3", grid, settings, operator="source")
    cells["says_next_operand"] = mark_containment(cells, "text3", grid, settings, "next_operand")
    clean_rate = compute_unedited_rate(rows, cells, grid, settings)
    ceiling = compute_unedited_rate(rows, cells, grid, settings, operator="source")

    measures = ["delta_margin", "rank", "top1", "says_target", "says_source", "says_next_operand"]
    table = cells.groupby(by, sort=False)[measures].mean().reset_index()
    containment = estimate_dyadic_mean(cells, "says_target", by, settings)
    equivalence = pd.concat(
        _test_donor_equivalence(cells, variant, settings) for variant in _EQUIVALENCE_VARIANTS
    )
    for band, band_name in ("workspace", "the workspace"), ("middle", "the middle layer alone"):
        share = select_rows(table, band=band).set_index("variant")["says_target"]
        test = get_row(equivalence, band=band, variant="composed")
        verdict = "equivalent" if test["equivalent"] else "not shown to be equivalent"
        findings.say(
            f"Patched in {band_name}, the composed state says the target in "
            f"{share['composed']:.1%} of cells and the donor in {share['donor']:.1%}: {verdict} "
            "within 5 points (the mean difference and its 90% interval are "
            f"{format_estimate(test, '+.1%')}). Built without the cell's own state it gives "
            f"{share['held-out cell']:.1%}. The wrong operand gives {share['wrong operand']:.1%}, "
            f"the operator alone {share['operator only']:.1%}, the magnitude control "
            f"{share['magnitude control']:.1%} and no edit {clean_rate:.1%}."
        )
        best_control = str(share[list(_CONTROL_VARIANTS)].idxmax())
        if round(share["donor"] - share[best_control], 9) <= test["bound"]:
            findings.warn(
                f"In {band_name}, the donor ({share['donor']:.1%}) is no more than 5 points above "
                f'"{best_control}" ({share[best_control]:.1%}), so being equivalent to it '
                "shows nothing."
            )
        findings.number(**{f"{band}_says_target": share.to_dict()})
        findings.number(**{f"{band}_equivalent": test["equivalent"]})
    findings.say(
        f"The ceiling is {ceiling:.1%}: unedited prompts that say their answer in 3 tokens."
    )
    operand_count, operator_count = len(grid.operands), len(grid.operators)
    retained_share = 1 - 1 / (operator_count - 1) + 1 / (operand_count * operator_count - 1)
    leave_one_out = get_row(table, band="workspace", variant="leave-one-cell-out")
    findings.say(
        f"Leave-one-cell-out gives {leave_one_out['says_target']:.1%} in the workspace, and is for "
        f"comparison only: even on an additive grid it keeps {retained_share:.2f} of the operator, "
        "so a drop does not show leakage."
    )
    findings.number(ceiling=ceiling, unedited_says_target=clean_rate)
    caption = "Means over cells. A text of three tokens may say several answers."
    findings.table("ladder", table.sort_values("band", ascending=False, kind="stable"), caption)
    findings.table(
        "says_target", containment, "Containment of the target: its mean, with dyadic intervals."
    )
    caption = "Containment of the target minus the donor's, with 90% dyadic intervals (TOST)."
    findings.table("equivalence", equivalence, caption)
    options = {"reference": ceiling, "xlabel": "share that says the target"}
    findings.figure(
        "ladder",
        lambda: plot_panels(containment, "band", plots.intervals, "variant", "estimate", **options),
        "How often each patched state gives the target. The rule is the unedited ceiling.",
    )
    return findings


def _test_donor_equivalence(cells: pd.DataFrame, variant: str, settings: Settings) -> pd.DataFrame:
    differences = stats.paired_differences(
        cells, "says_target", variant, "donor", condition="variant", on=CELL_COLUMNS, by="band"
    )
    test = stats.tost(
        differences, "difference", by="band", **get_interval_options(settings)
    ).assign(variant=variant)
    return test[["band", "variant", *INTERVAL_COLUMNS, "bound", "equivalent"]]
