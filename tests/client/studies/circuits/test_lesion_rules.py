"""Control sets, the gate and the signature test, on synthetic rows."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from stereotax import stats
from stereotax.studies import Findings
from stereotax.studies.circuits import units
from stereotax.studies.circuits.gate import build_lesions, score_gate
from stereotax.studies.circuits.lesion_findings import compute_signatures, score_layer_distribution
from stereotax_data.grids import load_grid
from stereotax_data.passages import load_symbolic_prompts


@pytest.mark.parametrize(
    ("shape", "published", "heads", "neurons"),
    [
        ((28, 16, 6144), False, [4, 16, 48], [32, 128, 512, 2048]),
        ((30, 9, 1536), False, [2, 10, 29], [9, 34, 137, 549]),
        ((30, 9, 1536), True, [4, 16, 48], [32, 128, 512, 2048]),
    ],
)
def test_sizes_scale_with_the_model_unless_published(shape, published, heads, neurons):
    info = SimpleNamespace(n_layers=shape[0], n_heads=shape[1], get_site_width=lambda *_: shape[2])
    bench = SimpleNamespace(info=info, published=published, quick=False)
    assert [units.resolve_sizes(bench, kind, None, kind) for kind in ("heads", "neurons")] == [
        heads,
        neurons,
    ]


def test_the_layer_control_fills_a_crowded_layers_share_from_the_nearest_layers():
    targets = [(0, 0), (0, 1), (0, 3), (2, 1)]
    for seed in range(10):
        first, second, third, fourth = units.draw_layer_matched_units(targets, (3, 4), seed)
        assert first == (0, 2) and second in [(2, 0), (2, 2), (2, 3)]
        assert third[0] == fourth[0] == 1 and third != fourth
        published = units.draw_layer_matched_units(targets, (3, 4), seed, published=True)
        assert published == [first, second]
    assert units.draw_layer_matched_units([(0, 0), (0, 1), (1, 0)], (2, 2), 0) == [(1, 1)]


def test_the_random_control_may_include_a_target():
    drawn = [units.draw_random_units(2, (2, 2), seed) for seed in range(20)]
    assert all(len(set(pair)) == 2 for pair in drawn) and any((0, 0) in pair for pair in drawn)


def test_the_magnitude_control_takes_the_next_larger_unit_or_else_the_largest():
    magnitudes = np.array([[3.0, 9, 4, 2.9, 3.5], [9, 1, 5, 2, 3], [2, 2, 1, 7, 8]])
    matched = units.draw_magnitude_matched_units([(0, 0), (1, 0), (2, 0)], magnitudes, 0)
    assert matched == [(0, 4), (1, 2), (2, 1)]


def test_a_magnitude_control_that_is_already_selected_is_replaced_by_a_random_one():
    magnitudes = np.array([[1.0, 2, 3, 4, 5], [1, 1, 1, 1, 1]])
    drawn = {
        tuple(units.draw_magnitude_matched_units([(0, 0), (0, 1)], magnitudes, s))
        for s in range(20)
    }
    assert drawn == {((0, 2), (0, 3)), ((0, 2), (0, 4))}
    crowded = units.draw_magnitude_matched_units([(0, 0), (0, 1), (0, 2)], magnitudes, 0)
    assert crowded[:2] == [(0, 3), (0, 4)] and crowded[2][0] == 1


def test_the_same_units_are_one_condition():
    scores, bench = np.arange(40.0).reshape(4, 10), SimpleNamespace(seed=0, published=False)
    lesions = build_lesions(bench, "heads", {"a": scores, "b": -scores}, scores, [2], 2)
    lesions = lesions.set_index(["network", "set", "draw"])
    assert lesions.loc[("a", "targeted", 0), "units"] == [[3, 9], [3, 8]]
    assert lesions.loc[("b", "targeted", 0), "units"] == [[0, 0], [0, 1]]
    assert lesions.loc[("b", "random", 0), "condition"] == "a, 2 heads, random"
    assert lesions.loc[("b", "random", 1), "condition"] == "a, 2 heads, random, draw 1"


def score_synthetic_gate(correct_counts, published=False):
    """`correct_counts` has the arithmetic hits, of 24, of the clean run and of three lesions."""
    grid = load_grid("arithmetic")
    added_nats = {"clean": (0, 0), "a": (0.2, 0.8), "b": (0, 0.93), "c": (0, 0)}
    loss = pd.DataFrame(
        {"prompt": str(i), "condition": name, "nll": 2 + nats[i], "n_tokens": (10, 30)[i]}
        for name, nats in added_nats.items()
        for i in range(2)
    )
    answers = pd.DataFrame(
        {"prompt": i, "condition": name, "operand": key[0], "operator": key[1]}
        | {"text": f" {grid[key].answer}." if i < count else " no"}
        for name, count in zip(added_nats, correct_counts, strict=True)
        for i, key in enumerate(grid.keys())
    )
    lesions = pd.DataFrame({"condition": list("abc"), "set": ["targeted", "random", "layer"]})
    lesions = lesions.assign(kind="heads", network="text", size=2)
    lesions["units"] = [[[0, 0], [0, 1]], [[1, 0], [2, 1]], [[0, 2]]]
    rows = {"loss": loss, "lesions": lesions}
    rows |= {"arithmetic": answers, "arithmetic_grid": grid.to_rows()}
    findings = Findings()
    return score_gate(findings, rows, {"published": published, "seed": 0}), findings.warnings


def test_the_gate_needs_a_ratio_below_two_and_four_fifths_of_the_arithmetic_hits():
    lesions, warnings = score_synthetic_gate([15, 12, 15, 11])
    assert list(lesions["n_units"]) == [2, 2, 1]
    assert [warning.endswith(": 1 for 2 text heads.") for warning in warnings] == [True]
    assert list(lesions["ratio"]) == pytest.approx(np.exp([0.65, 0.6975, 0]))
    assert list(lesions["passes"]) == [True, False, False]


def test_the_gate_ignores_arithmetic_that_the_unedited_model_fails_unless_published():
    lesions, warnings = score_synthetic_gate([5, 5, 5, 3])
    assert list(lesions["passes"]) == [True, False, True] and "only perplexity" in warnings[0]
    lesions, _ = score_synthetic_gate([5, 5, 5, 3], published=True)
    assert list(lesions["passes"]) == [True, False, False]


def make_run(network, role, target, relation=0, operand=0, ratio=1.0, **fields):
    counts = {"target": target, "other relation": relation, "other operand": operand}
    row = {"kind": "heads", "network": network, "size": 4, "set": role, "ratio": ratio}
    row |= {"condition": f"{network} {role}", "arithmetic": 1.0, "passes": ratio < 2}
    row |= counts | {"degraded": 60 - sum(counts.values()), "draw": 0}
    return row | fields


def test_verdicts_follow_the_order_of_the_signature_test():
    targeted = [
        make_run("broken", "targeted", 0, relation=60, ratio=2.0),
        make_run("tied", "targeted", 20, relation=40),
        make_run("both", "targeted", 10, relation=15, operand=30),
        make_run("relation", "targeted", 10, relation=30),
        make_run("weak", "targeted", 10, relation=6),
    ]
    controls = [
        row
        for network in (run["network"] for run in targeted)
        for row in (
            make_run(network, "random", 50, relation=2, condition="shared"),
            make_run(network, "layer", 50, relation=2, operand=1),
            make_run(network, "magnitude", 20, relation=40, ratio=2.0),
        )
    ]
    neurons = make_run("other", "layer", 0, relation=60, kind="neurons")

    verdicts, tests = compute_signatures(
        pd.DataFrame([*targeted, *controls, neurons]), published=True
    )

    assert list(verdicts["verdict"]) == [
        *("uninterpretable", "null", "other operand", "other relation", "unstructured")
    ]
    # The pool has the shared control once, no neurons, and no control that doubles perplexity.
    assert set(tests["control_n"]) == {360} and set(tests["threshold"]) == {0.05 / 10}
    assert 0.005 < verdicts["p"].iloc[-1] == pytest.approx(stats.fisher_p(6, 60, 12, 360))
    assert verdicts["p"].iloc[-1] < 0.05


@pytest.mark.parametrize(
    ("control_hits", "verdict"),
    [([3] * 20, "other operand"), ([0, 0, 0, 1, 1, 1, 2, 4, 9, 12] * 2, "unstructured")],
)
def test_an_error_must_exceed_the_variation_between_control_runs(control_hits, verdict):
    """Both sets of controls pool to 60 of 1,200, which is all that Fisher's test reads."""
    controls = [
        make_run("a", "layer", 40, operand=hits, condition=str(index))
        for index, hits in enumerate(control_hits)
    ]
    lesions = pd.DataFrame([make_run("a", "targeted", 10, operand=12), *controls])
    assert list(compute_signatures(lesions)[0]["verdict"]) == [verdict]
    assert list(compute_signatures(lesions, published=True)[0]["verdict"]) == ["other operand"]


def test_a_lesion_is_compared_with_a_controls_mean_accuracy_over_draws():
    controls = [
        make_run("a", "layer", hits, draw=draw, condition=str(draw))
        for draw, hits in enumerate([10, 40, 40])
    ]
    verdicts, tests = compute_signatures(pd.DataFrame([make_run("a", "targeted", 20), *controls]))
    assert verdicts[["worst_control", "verdict"]].to_numpy().tolist() == [[0.5, "unstructured"]]
    assert set(tests["control_runs"]) == {1}


def test_errors_are_not_tested_when_every_control_is_above_the_perplexity_limit():
    rows = [make_run("a", "targeted", 5, relation=50), make_run("a", "layer", 30, ratio=3.0)]
    assert list(compute_signatures(pd.DataFrame(rows))[0]["verdict"]) == ["untestable"]


def test_entropy_centre_and_overlap_are_of_the_top_quarter():
    layer, unit = np.indices((4, 4)).reshape(2, -1)
    scores = {"deep": layer, "shallow": -layer, "even": unit, "magnitude": 1}
    findings = Findings()
    heads = pd.DataFrame({"layer": layer, "unit": unit, **scores})
    score_layer_distribution(
        findings, {"heads": heads}, {"model": {"n_layers": 4}, "seed": 0, "published": False}
    )
    layers = findings.tables["layers"].set_index("network").drop(index="random")
    assert layers[["entropy", "centre"]].to_numpy() == pytest.approx(
        np.array([[0, 100], [0, 0], [1, 50]])
    )
    # Four of 16 units drawn at random have an expected entropy of 0.70, and a mean depth of 50.
    random = findings.tables["layers"].set_index("network").loc["random"]
    assert [random["entropy"], random["centre"] / 100] == pytest.approx([0.70, 0.5], abs=0.04)
    assert list(findings.tables["overlap"]["jaccard"]) == pytest.approx([0, 1 / 7, 1 / 7])
    assert list(findings.tables["overlap"]["opposite"]) == [True, False, False]


def test_there_are_48_distinct_symbolic_prompts():
    assert len(set(load_symbolic_prompts())) == 48
