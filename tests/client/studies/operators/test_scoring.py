"""Known answers for the operator studies' algebra and scoring, on synthetic rows."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest

from stereotax.studies.factors import factorize
from stereotax.studies.findings import Findings
from stereotax.studies.grids import check_entity_position
from stereotax.studies.operators import compose, dose_findings, geometry, nulls, state_tables, swap
from stereotax.studies.operators.cells import list_cells
from stereotax.studies.operators.factorize import compute_collinearity, compute_principal_angles
from stereotax.studies.operators.layer_sweep import compute_decoding_accuracy, select_held_out_peaks
from stereotax.studies.operators.scoring import start_findings
from stereotax.studies.scoring import get_row
from stereotax_data.grids import load_grid

COUNTRIES = load_grid()
GRID = COUNTRIES.phrased(COUNTRIES.phrasings[0]).first(4, 3)
SETTINGS = {"seed": 0, "published": False, "doses": ["calibrated"], "undecided": []}
CELLS = pd.DataFrame(list_cells(GRID))


def get_answers(rows, operator="target"):
    return [GRID[key].answer for key in zip(rows["operand"], rows[operator], strict=True)]


def make_clean_tables(correct_count=12):
    """Return the raw tables of a model that answers `correct_count` of the 12 prompts."""
    clean = GRID.to_rows()
    text = clean["answer"].where(clean.index < correct_count, "no idea")
    return {"grid": GRID.to_rows(), "clean": clean.assign(text3=text, text8=text)}


def make_arms(margin, **labels):
    """Return cells with this `margin` under the swap, and −1 under the random control."""
    cells = CELLS.assign(dose="calibrated", clean_margin=-2.0, **labels)
    return pd.concat(
        [cells.assign(arm="swap", margin=margin), cells.assign(arm="random", margin=-1)]
    )


def make_patches(texts):
    """Return a `patches` table from `texts[band][variant]`. Other variants say "no"."""
    variants = compose.build_variants(np.zeros((2, 2, 1, 1)), np.random.default_rng(0))
    rows = pd.concat(
        CELLS.assign(
            band=band,
            variant=variant,
            text3=variant_texts.get(variant, "no"),
            rank=1,
            delta_margin=0.0,
        )
        for band, variant_texts in texts.items()
        for variant in variants
    )
    return {"patches": rows}


def make_planted_states():
    """Two operands ±x, and operators ±2(x + y)/√2, with an interaction of ±z."""
    x, y, z = np.eye(3)
    signs = np.array([1, -1])
    a, b = signs[:, None] * x, signs[:, None] * np.sqrt(2) * (x + y)
    return 7 + a[:, None] + b[None] + np.outer(signs, signs)[..., None] * z


def test_planted_factors_are_recovered_from_the_state_table():
    states, grid = make_planted_states(), GRID.first(2, 2)
    assert factorize(states).operand == pytest.approx(np.array([[1, 0, 0], [-1, 0, 0]]))
    rows = state_tables.build_state_table(
        np.pad(states, [(0, 0), (0, 0), (0, 50)])[:, :, None], grid, [9]
    )
    assert len(rows["coordinates"][0]) == 4
    shares = {"layer": 9, "operand": 1 / 6, "operator": 4 / 6, "interaction": 1 / 6}
    assert state_tables.compute_shares_by_layer(rows[::-1], grid).iloc[
        0
    ].to_dict() == pytest.approx(shares)
    assert compute_principal_angles(
        dict(state_tables.iter_layer_states(rows, grid))[9]
    ) == pytest.approx([45])


def test_spans_are_cut_to_their_true_rank():
    line = np.arange(4.0)[:, None, None] * [1, 0, 0]
    assert compute_principal_angles(line + np.arange(3.0)[:, None] * [0, 1, 0]) == pytest.approx(
        [90]
    )
    noise = 1e-8 * np.random.default_rng(0).standard_normal((4, 3, 3))
    assert len(compute_principal_angles(line + noise)) == 0
    assert compute_collinearity(np.array([[1.0, 2], [2, 4], [-3, -6]])) == pytest.approx(1)
    assert compute_collinearity(np.eye(3) - 1 / 3) == pytest.approx(1 / 2)


def test_decoding_centres_each_operand_and_never_sees_it():
    states = np.tile(np.eye(3), (4, 1, 1)) + 100 * np.arange(4)[:, None, None]
    states[3] = states[3, [1, 0, 2]]
    assert compute_decoding_accuracy(states) == pytest.approx([1, 1, 1, 1 / 3])
    assert compute_decoding_accuracy(np.array([[[9.0], [-9]], [[-1], [1]]])).tolist() == [0, 0]


def test_null_vectors_have_the_expected_spans_and_norms():
    rng = np.random.default_rng(0)
    states = rng.standard_normal((5, 3, 2, 8))
    b = factorize(states).operator
    delta = geometry.differences(b)
    assert delta[0, 0, 2] == pytest.approx(b[2] - b[0])
    drawn = geometry.draw_in_span(rng, b, delta)
    assert geometry.compute_norms(drawn) == pytest.approx(geometry.compute_norms(delta))
    for layer in range(2):
        assert np.linalg.matrix_rank(np.vstack([*drawn[0, :, :, layer], b[:, layer]])) == 2
    shuffled = geometry.shuffle_operator_labels(rng, states)
    assert np.sort(shuffled, axis=1) == pytest.approx(np.sort(states, axis=1))
    assert (
        len(
            {
                tuple(order)
                for order in (shuffled[:, :, None] == states[:, None])[..., 0, 0].argmax(2)
            }
        )
        > 1
    )
    others = nulls.draw_other_relations(rng, b)
    for s, t in permutations(range(3), 2):
        assert others[0, s, t] == pytest.approx(b[3 - s - t] - b[s])
    assert {tuple(nulls.draw_derangement(rng, 3)) for _ in range(20)} == {(1, 2, 0), (2, 0, 1)}
    control = compose.build_variants(states, rng)["magnitude control"] - states.mean(axis=(0, 1))
    assert geometry.compute_norms(control) == pytest.approx(
        geometry.compute_norms(states - states.mean((0, 1)))
    )


def test_swap_weighs_pairs_equally_and_reports_when_the_clean_task_fails():
    margin = np.where(CELLS["target"] == "capital", -0.5, 2.5)
    name = str(GRID.phrasings[0])
    rows = {
        "swaps": make_arms(margin, built_on=name, tested_on=name).query(
            "target != 'capital' or operand == 'Italy'"
        ),
        "held_out": pd.concat(
            make_arms(0.0, split=split) for split in ("first half", "each alone")
        ),
    }
    findings = swap.score(make_clean_tables() | rows, SETTINGS)
    assert findings.numbers["contrast"] == {"calibrated": pytest.approx((2 * 0.5 + 4 * 3.5) / 6)}
    assert findings.numbers["flipped"] == {"calibrated": 4}
    assert get_row(findings.tables["without_operator"], without="capital")["estimate"] == 3.5
    assert not findings.uninterpretable
    assert "5 of 12" in swap.score(make_clean_tables(5) | rows, SETTINGS).uninterpretable[0]


@pytest.mark.parametrize(("name", "warnings"), [("countries", 0), ("arithmetic", 1)])
def test_published_warns_when_position_minus_2_is_not_the_entity(name, warnings):
    findings = Findings()
    check_entity_position(findings, load_grid(name), {"published": True})
    assert len(findings.warnings) == warnings


def test_an_operand_does_not_choose_its_own_peak_layer():
    by_layer = {"a": [9, 0], "b": [0, 1], "c": [0, 2]}
    cells = pd.DataFrame(
        {"dose": "calibrated", "operand": operand, "layer": layer, "difference": difference}
        for operand, differences in by_layer.items()
        for layer, difference in enumerate(differences)
    )
    peaks = select_held_out_peaks(cells).set_index("operand")["layer"].to_dict()
    assert peaks == {"a": 1, "b": 0, "c": 0}


def test_nulls_pool_their_draws_and_give_their_spread():
    drawn = [make_arms(float(i), null="global labels", draw=i) for i in range(5)]
    rows = pd.concat([make_arms(9.0, null=nulls.TRUE_SWAP, draw=0), *drawn])
    findings = nulls.score(make_clean_tables() | {"nulls": rows}, SETTINGS)
    row = get_row(findings.tables["nulls"], null="global labels")
    assert row[["estimate", "draws_low", "draws_high"]].tolist() == pytest.approx([3, 1.1, 4.9])
    assert findings.tables["lead"]["estimate"].tolist() == [7]


def test_twenty_four_equal_outcomes_do_not_show_equivalence():
    correct_texts = get_answers(CELLS)
    texts = {
        "workspace": {"composed": correct_texts, "donor": correct_texts},
        "middle": {"composed": correct_texts, "leave-one-cell-out": "no"},
    }
    findings = compose.score(make_clean_tables(9) | make_patches(texts), SETTINGS)
    assert (
        not findings.numbers["workspace_equivalent"] and not findings.numbers["middle_equivalent"]
    )
    test = get_row(findings.tables["equivalence"], band="workspace", variant="composed")
    assert test["low"] < -0.05 < test["estimate"] == 0 < 0.05 < test["high"]
    assert findings.numbers["ceiling"] == 0.75
    assert ["middle layer" in w for w in findings.warnings if "shows nothing" in w] == [True]


@pytest.fixture(scope="module")
def dose_tables():
    # Italy and Egypt answer at α = 1 and 4, and the other two operands only at 2.
    correct = {1.0: GRID.operands[:2], 2.0: GRID.operands[2:], 4.0: GRID.operands[:2]}
    measures = {"delta_margin": 1.0, "rank": 1, "kl": 0.0, "text3": "no"}
    swaps = pd.concat(
        make_arms(1.0, band=band, positions=positions, alpha=alpha, **measures).assign(
            text8=lambda rows, operands=operands: np.where(
                rows["operand"].isin(operands), get_answers(rows), "no"
            )
        )
        for band, positions in dose_findings.SWEPT_SITES
        for alpha, operands in correct.items()
    ).drop(columns="dose")

    site = {"band": "workspace", "positions": "all", "alpha": 1.0}
    options = CELLS.merge(pd.DataFrame({"option": GRID.operators[::-1]}), how="cross")
    winners = {"swap": options["target"], "clean": options["source"], "random": "tied"}
    choices = pd.concat(
        options.assign(arm=arm, mean_logprob=(options["option"] == winner) - 2.0, **site)
        for arm, winner in winners.items()
    ).reset_index(drop=True)
    choices.loc[choices["arm"] == "clean", "band"] = "none"

    rows = {"swaps": swaps, "choices": choices, "off_task": swaps.assign(passage=0, position=0)}
    alphas = {band: {"calibrated": 1.0} for band in ("workspace", "middle")}
    settings = SETTINGS | {"alphas": alphas, "calibration": [1, 2, 4], "splits": 12}
    return dose_findings.score(make_clean_tables() | rows, settings).tables


def test_the_dose_is_selected_on_other_operands_and_ties_go_to_the_smaller(dose_tables):
    outcomes = dose_tables["out_of_sample"][["alpha", "in_sample", "held_out"]]
    assert set(outcomes.itertuples(index=False)) == {(1, 1, 0), (2, 1, 0), (1, 0.5, 0.5)}


def test_forced_choice_ties_go_to_the_earlier_operator(dose_tables):
    wins = dose_tables["forced_choice"].set_index("arm")["estimate"].to_dict()
    assert wins == pytest.approx({"clean": 0, "swap": 1, "random": 1 / 3})


@pytest.mark.parametrize(("operators", "retained_share"), [(5, 0.77), (2, 0.04)])
def test_on_an_additive_grid_only_the_held_out_cell_is_exact(operators, retained_share):
    rng = np.random.default_rng(0)
    states = 3 + rng.standard_normal((12, 1, 2, 4)) + rng.standard_normal((operators, 2, 4))
    variants, b = compose.build_variants(states, rng), factorize(states).operator
    assert variants["held-out cell"] == pytest.approx(states)
    assert factorize(variants["leave-one-cell-out"]).operator / b == pytest.approx(
        retained_share, abs=0.005
    )
    states[3, 1] += 100
    assert compose.build_variants(states, rng)["held-out cell"][3, 1] == pytest.approx(
        states[3, 1] - 100
    )


@pytest.mark.parametrize("control", ["wrong operand", "operator only", "magnitude control"])
def test_compose_warns_of_any_control_that_does_as_well_as_the_donor(control):
    correct_texts = dict.fromkeys(["composed", "donor"], get_answers(CELLS))
    rows = make_clean_tables() | make_patches(
        {"workspace": correct_texts, "middle": correct_texts | {control: get_answers(CELLS)}}
    )
    rows["clean"].loc[0, "text3"] = "Rome euro"
    findings = compose.score(rows, SETTINGS)
    (warning,) = (w for w in findings.warnings if "shows nothing" in w)
    assert "middle layer" in warning and f'"{control}" (100.0%)' in warning
    assert "The wrong operand gives 0.0%" in findings.sentences[0]
    assert (
        findings.numbers["unedited_says_target"] == 1 / 24
        and "no edit 4.2%" in findings.sentences[0]
    )


@pytest.mark.parametrize(
    ("operators", "intervals", "warning_count"), [(2, True, 1), (3, True, 0), (2, False, 0)]
)
def test_two_operators_get_a_warning_that_there_are_no_intervals(
    operators, intervals, warning_count
):
    grid = load_grid(
        [
            {"operand": o, "operator": f"k{k}", "answer": f"{o}{k}", "template": "{op} of {a} is"}
            for o in "xy"
            for k in range(operators)
        ]
    ).to_rows()
    findings, _ = start_findings(
        {"grid": grid, "clean": grid.assign(text8=grid["answer"])}, SETTINGS, intervals
    )
    assert ["at least three" in warning for warning in findings.warnings] == [True] * warning_count


def test_a_change_of_frame_and_wording_at_once_is_labelled_both():
    names = list(map(str, COUNTRIES.phrasings))
    rows = make_clean_tables() | {
        "grid": COUNTRIES.first(4, 3).to_rows(),
        "swaps": pd.concat(make_arms(1.0, built_on=a, tested_on=b) for a in names for b in names),
        "held_out": make_arms(0.0, split="each alone"),
    }
    counts = swap.score(rows, SETTINGS).tables["phrasings"]["across"].value_counts().to_dict()
    assert counts == {"neither": 4, "frames": 6, "wordings": 2, "both": 4}
