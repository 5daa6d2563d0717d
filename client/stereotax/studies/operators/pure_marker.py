"""The pure marker of `vocab-split`: how two operators' states differ on identical answers."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from stereotax import plots, stats
from stereotax.studies.factors import FloatArray
from stereotax.studies.findings import Findings, Rows, Settings
from stereotax.studies.operators.cells import Cell, list_cells, normalize_answer
from stereotax.studies.operators.geometry import compute_basis, project_onto_span
from stereotax.studies.operators.task import Task, make_condition
from stereotax.studies.scoring import (
    CONTROL_SIGNS,
    INTERVAL_COLUMNS,
    format_estimate,
    get_interval_options,
    get_row,
    plot_panels,
    select_rows,
)
from stereotax_data.grids import Grid
from stereotax_schemas.errors import InvalidSpec, suggest_name
from stereotax_schemas.specs.edits import Steer

_REPLICATES = 4000


def _find_identical_answers(grid: Grid, x: str, y: str) -> list[bool]:
    """Return whether operators `x` and `y` have the same answer, for each operand."""
    return [
        normalize_answer(grid[operand, x].answer) == normalize_answer(grid[operand, y].answer)
        for operand in grid.operands
    ]


def select_marker_operators(grid: Grid, marker: Sequence[str] | None) -> list[str]:
    """Return the marker's operators x and y, and a third if there is one.

    With no `marker`, x and y share the most answers. The result is empty if no two share any.
    """
    if marker is None:
        marker = max(
            combinations(grid.operators, 2),
            key=lambda pair: sum(_find_identical_answers(grid, *pair)),
        )
        if not any(_find_identical_answers(grid, *marker)):
            return []
    if isinstance(marker, str) or len(marker) not in (2, 3) or len(set(marker)) < len(marker):
        raise InvalidSpec(
            f"marker: {marker!r:.80} is not a list of two or three different operators"
        )
    for name in marker:
        if name not in grid.operators:
            raise InvalidSpec(
                f'marker: "{name}" is not an operator; {suggest_name(name, grid.operators)}'
            )
    if not any(_find_identical_answers(grid, *marker[:2])):
        raise InvalidSpec(
            f'marker: no operand has the same answer for "{marker[0]}" and "{marker[1]}"; '
            "name two operators that share one"
        )
    return list(dict.fromkeys([*marker, *grid.operators]))[:3]


def run_marker_tests(
    task: Task,
    states: FloatArray,
    spans: Sequence[FloatArray],
    layers: list[int],
    operators: list[str],
) -> None:
    """Run the marker's tests, and keep the raw tables `marker_energy` and `marker`."""
    grid, (x, y, *third) = task.grid, operators
    i, j = grid.operators.index(x), grid.operators.index(y)
    is_identical = _find_identical_answers(grid, x, y)
    marker = (states[is_identical, i] - states[is_identical, j]).mean(axis=0)
    span = np.vstack([spans[i], spans[j]])
    share = np.sum(project_onto_span(marker, span) ** 2) / np.sum(marker**2)
    energy = {
        "operands": sum(is_identical),
        "share": share,
        "chance": len(compute_basis(span)) / marker.shape[-1],
    }
    task.bench.keep("marker_energy", pd.DataFrame([energy]))

    vector = task.vectors.add(marker[None, None, None], layers)
    random = task.vectors.make_control(vector)
    arms = [("marker", vector, 1), *(("random", random, sign) for sign in CONTROL_SIGNS)]

    def run_test(test: str, cells: list[Cell], alphas: Sequence[float]) -> None:
        conditions = [
            make_condition(
                Steer(layers=layers, vector=arm_vector, strength=sign * alpha),
                test=test,
                arm=arm,
                alpha=alpha,
                sign=sign,
            )
            for arm, arm_vector, sign in arms
            for alpha in dict.fromkeys(alphas)
        ]
        if task.select_scorable(grid, cells):
            task.bench.keep("marker", task.run(conditions, cells))

    calibrated = 1 / len(layers)
    installation_cells = [
        cell
        for cell in list_cells(grid, grid.operands[:8])
        if [cell.source, cell.target] == [*third, x]
    ]
    run_test("installation", installation_cells, [calibrated, 6.0])
    held_out_cells = [cell for cell in list_cells(grid) if {cell.source, cell.target} == {x, y}]
    run_test(
        "held out",
        held_out_cells,
        [sign * alpha for alpha in (calibrated, 1.0, 2.0, 4.0) for sign in (1, -1)],
    )


def score_marker(findings: Findings, rows: Rows, settings: Settings) -> None:
    if not settings["marker"]:
        findings.warn("No two operators ever have the same answer, so there is no pure marker.")
        return
    (x, y, *third), energy = settings["marker"], rows["marker_energy"].iloc[0]
    findings.number(marker_energy_share=energy["share"])
    findings.say(
        f"The pure marker, {x} minus {y} on the {energy['operands']:.0f} operands where they have "
        f"one answer, has {energy['share']:.1%} of its energy in their answers' span; chance is "
        f"{energy['chance']:.1%}."
    )
    if "marker" not in rows:
        return
    cells = rows["marker"]
    cells = cells.assign(towards_x=cells["delta_margin"] * np.where(cells["target"] == x, 1, -1))
    by = ["test", "arm", "alpha"]
    table = stats.cluster_bootstrap(
        cells,
        "towards_x",
        "operand",
        by=by,
        replicates=_REPLICATES,
        **get_interval_options(settings),
    )
    table = table[[*by, *INTERVAL_COLUMNS, "clusters"]].sort_values(by)
    findings.table(
        "marker", table, f"The change in the margin of {x}'s answer; intervals are over operands."
    )

    for test, sentence, signs in (
        ("installation", f"Added to prompts for {''.join(third)}, it moves", (1,)),
        ("held out", f"Where {x} and {y} have different answers, it moves", (1, -1)),
    ):
        if (test_rows := select_rows(table, test=test)).empty:
            findings.warn(f"The grid has no cell for the marker's {test} test.")
            continue
        positive = test_rows["alpha"][test_rows["alpha"] > 0]
        for alpha in sorted({positive.min(), positive.max()}, reverse=settings["published"]):
            effects = " and ".join(
                f"{format_estimate(get_row(test_rows, arm='marker', alpha=sign * alpha))} at α = "
                f"{sign * alpha:.2g} (random "
                f"{get_row(test_rows, arm='random', alpha=sign * alpha)['estimate']:+.2f})"
                for sign in signs
            )
            findings.say(f"{sentence} the margin of {x}'s answer by {effects}.")
    options = {"hue": "arm", "low": "low", "high": "high", "reference": 0, "xlabel": "α"}
    findings.figure(
        "marker",
        lambda: plot_panels(
            table, "test", plots.lines, "alpha", "estimate", ylabel="change in margin", **options
        ),
        f"How the marker and a random vector of its norm move the margin of {x}'s answer.",
    )
