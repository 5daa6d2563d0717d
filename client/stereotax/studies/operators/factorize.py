"""The `factorize` study: splits the residual into operand, operator and their interaction."""

from itertools import combinations
from typing import Unpack

import numpy as np
import pandas as pd

from stereotax import plots
from stereotax.lab import Lab
from stereotax.studies import factors
from stereotax.studies.bench import Bench
from stereotax.studies.factors import FACTOR_NAMES, FloatArray
from stereotax.studies.findings import Findings, Rows, Settings
from stereotax.studies.grids import check_entity_position
from stereotax.studies.lens_loading import LensLike, check_lens_file
from stereotax.studies.operators import state_tables
from stereotax.studies.operators.geometry import (
    compute_basis,
    compute_cosines,
    compute_span_coordinates,
    shuffle_operator_labels,
)
from stereotax.studies.operators.scoring import start_findings
from stereotax.studies.operators.task import Task
from stereotax.studies.options import Common
from stereotax.studies.scoring import get_row, plot_panels, select_rows
from stereotax.studies.study import Study
from stereotax.studies.unembedding import compute_logit_directions, normalize_states
from stereotax_data.column_mapping import Columns
from stereotax_data.grids import Grid, GridLike, load_grid

_SHUFFLE_COUNT = 1000


def factorize(
    lab: Lab,
    model: str,
    data: GridLike | None = None,
    lens: LensLike | None = None,
    columns: Columns | None = None,
    **common: Unpack[Common],
) -> Study:
    """Decompose the states at every layer into operand, operator and interaction.

    Args:
        data: A grid, or the name of a built-in one. The default is `countries`.
        lens: A lens through which to repeat the analysis. By default only the logit lens is used.
    """
    data = load_grid(data, columns=columns)
    check_lens_file(lens)
    bench = Bench("factorize", lab, model, **common)
    task = Task(bench, data)
    lenses = {"logit": None} | ({} if lens is None else {"given": bench.lens(lens)})
    for name, active_lens in lenses.items():
        layers, workspace = bench.band("all", active_lens), bench.band("workspace", active_lens)
        bench.middle(active_lens)
        states = {position: task.states(layers, position) for position in ("query", "entity")}
        if active_lens:
            matrices = active_lens.matrices()
            for values in states.values():
                for index, layer in enumerate(layers):
                    values[:, :, index] = values[:, :, index] @ matrices[layer].T
        for position, values in states.items():
            rows = state_tables.build_state_table(
                values, task.grid, layers, lens=name, position=position
            )
            bench.keep("states", rows)

        # Logits are linear in the normalized state, so only its operator means are unembedded.
        if not (active_lens and active_lens.info.method == "tuned"):
            normalized = normalize_states(
                states["query"][:, :, np.isin(layers, workspace)], bench.info
            )
            logits = compute_logit_directions(
                bench, factors.factorize(normalized.mean(axis=2)).operator
            )
            readout = {
                "operator": task.grid.operators,
                "coordinates": list(compute_span_coordinates(logits)),
            }
            bench.keep("readout", pd.DataFrame(readout).assign(lens=name))
    return bench.done(score)


def compute_principal_angles(states: FloatArray) -> FloatArray:
    """Return the ascending angles, in degrees, between the operands' and the operators' spans."""
    decomposition, scale = factors.factorize(states), float(np.linalg.norm(states))
    a, b = (
        compute_basis(factor, scale)[: len(factor) - 1]
        for factor in (decomposition.operand, decomposition.operator)
    )
    return np.asarray(np.degrees(np.arccos(np.linalg.svd(a @ b.T, compute_uv=False).clip(max=1))))


def compute_collinearity(operators: FloatArray) -> float:
    """Return σ₁²/Σσ² of `operators` [operators, layers × width]."""
    squares = np.linalg.svd(operators, compute_uv=False) ** 2
    return float(squares[0] / squares.sum())


def score(rows: Rows, settings: Settings) -> Findings:
    findings, grid = start_findings(rows, settings, has_intervals=False)
    check_entity_position(findings, grid, settings)
    layers, rng = settings["layers"], np.random.default_rng(settings["seed"])
    by_layer, middle_rows, angles = [], [], []
    for (lens, position), state_rows in rows["states"].groupby(["lens", "position"], sort=False):
        (middle,) = layers["middle" if lens == "logit" else "lens_middle"]
        labels = {"lens": str(lens), "position": str(position)}
        shares = state_tables.compute_shares_by_layer(state_rows, grid)
        by_layer.append(shares.assign(**labels))
        states = dict(state_tables.iter_layer_states(state_rows, grid))
        shuffled = [
            factors.factorize(
                shuffle_operator_labels(rng, states[middle])
            ).compute_variance_shares()["operator"]
            for _ in range(_SHUFFLE_COUNT)
        ]
        low, high = np.percentile(shuffled, [2.5, 97.5])
        chance = {"shuffled_low": low, "shuffled_high": high}
        middle_rows.append(
            labels | {"layer": middle, **get_row(shares, layer=middle)[list(FACTOR_NAMES)]} | chance
        )
        angles += [
            labels | {"layer": layer, "order": order, "degrees": degrees}
            for layer, values in states.items()
            for order, degrees in enumerate(compute_principal_angles(values), 1)
        ]
    _report_shares(findings, pd.DataFrame(middle_rows), pd.concat(by_layer))
    columns = ["lens", "position", "layer", "order", "degrees"]
    _report_angles(findings, pd.DataFrame(angles, columns=columns), layers["middle"][0])
    _report_directions(findings, rows, grid, layers["workspace"])
    return findings


def _report_shares(findings: Findings, middle: pd.DataFrame, by_layer: pd.DataFrame) -> None:
    for _, row in middle.iterrows():
        lens_note = "" if row["lens"] == "logit" else " through the given lens"
        findings.say(
            f"At the {row['position']} in layer {row['layer']}{lens_note}, the operator has "
            f"{row['operator']:.1%} of the variance ({row['shuffled_low']:.1%} to "
            f"{row['shuffled_high']:.1%} with shuffled labels), the operand {row['operand']:.1%} "
            f"and their interaction {row['interaction']:.1%}."
        )
        prefix = row["position"] if row["lens"] == "logit" else f"lens_{row['position']}"
        findings.number(**{f"{prefix}_{factor}_share": row[factor] for factor in FACTOR_NAMES})
    if set(middle["lens"]) == {"logit"}:
        findings.say(
            "No lens was given, so the lens version is the logit lens's: the same as above."
        )
    caption = (
        "Variance shares at the middle layer, and the central 95% of the operator's share over "
        f"{_SHUFFLE_COUNT} shuffles of each operand's operator labels."
    )
    findings.table("shares", middle, caption)
    by_layer = by_layer[["lens", "position", "layer", *FACTOR_NAMES]]
    findings.table(
        "shares_by_layer", by_layer, "Variance shares. The logit lens leaves H as it is."
    )
    tidy = by_layer.melt(["lens", "position", "layer"], var_name="part", value_name="share")
    tidy["panel"] = tidy["position"] + ", " + tidy["lens"] + " lens"
    findings.figure(
        "shares",
        lambda: plot_panels(tidy, "panel", plots.lines, "layer", "share", hue="part"),
        "Each part's share of the variance, by layer.",
    )


def _report_angles(findings: Findings, angles: pd.DataFrame, middle: int) -> None:
    degrees = select_rows(angles, lens="logit", position="query", layer=middle)["degrees"].tolist()
    findings.number(principal_angles=degrees)
    angle_list = ", ".join(f"{angle:.0f}°" for angle in degrees) or "undefined"
    findings.say(
        f"The principal angles between operands and operators at the query are {angle_list}."
    )
    table = angles.groupby(["lens", "position", "layer"], sort=False).agg(
        smallest=("degrees", "min"), largest=("degrees", "max"), angles=("degrees", "size")
    )
    findings.table("angles", table, "Principal angles between the two spans, in degrees.")
    query = select_rows(angles, lens="logit", position="query").astype({"order": str})
    findings.figure(
        "angles",
        lambda: plots.lines(query, "layer", "degrees", hue="order", reference=90),
        "Principal angles between the operands' and the operators' spans, at the query.",
    )


def _report_directions(findings: Findings, rows: Rows, grid: Grid, workspace: list[int]) -> None:
    states = dict(
        state_tables.iter_layer_states(
            select_rows(rows["states"], lens="logit", position="query"), grid
        )
    )
    share = compute_collinearity(
        np.hstack([factors.factorize(states[i]).operator for i in workspace])
    )
    findings.number(collinearity=share)
    findings.say(
        f"Over the workspace, one axis holds {share:.1%} of the operator directions' energy; "
        f"the least possible is {1 / (len(grid.operators) - 1):.1%}."
    )
    tables = []
    for lens in rows["states"]["lens"].unique():
        if (readout := select_rows(rows["readout"], lens=lens)).empty:
            findings.warn("There is no readout geometry through a tuned lens.")
            continue
        logits, names = np.array(readout["coordinates"].tolist()), readout["operator"].tolist()
        matrix = compute_cosines(logits, logits)
        pairs = [
            (lens, names[i], names[j], matrix[i, j])
            for i, j in combinations(range(len(readout)), 2)
        ]
        tables.append(pd.DataFrame(pairs, columns=["lens", "operator", "other", "cosine"]))
        mean = tables[-1]["cosine"].abs().mean()
        findings.number(**{f"{lens}_lens_readout_cosine": mean})
        findings.say(
            f"Read through the {lens} lens, the operators' mean absolute cosine is {mean:.2f}; "
            f"equally spaced operators would have {1 / (len(names) - 1):.2f}."
        )
    caption = "Cosines between operators in the workspace's mean lens logits, before any soft cap."
    findings.table("readout", pd.concat(tables), caption)
