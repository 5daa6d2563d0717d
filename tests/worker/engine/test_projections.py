"""Ablations, swaps, caps and matched controls, against answers worked out by hand."""

import numpy as np
import pytest

from tests.tiny import WIDTH
from tests.worker.comparison import get_tables
from tests.worker.engine.test_exact_controls import assert_identical
from tests.worker.specs import (
    EVERY_MEASURE,
    ITALY,
    JAPAN,
    ablate,
    get_states,
    make_padded_vector,
    make_vector,
    patch,
    select_rows,
    steer,
    swap,
)

EDIT_SIZE = {"kind": "edit_size"}
EDITED_STATES = {"kind": "capture", "layers": 1, "positions": "all"}
RANDOM = {"kind": "random"}
PLANE = np.array([make_vector(seed)["values"] for seed in (1, 2)])


def get_plane_coordinates(states):
    return states @ np.linalg.pinv(PLANE)


def test_an_ablation_removes_the_span_and_preserves_its_complement(run):
    cat = {"kind": "token", "token": "cat"}
    both = {"kind": "sum", "terms": [{"vector": cat}, {"vector": make_vector(1)}]}
    rest = {
        "kind": "project",
        "vector": make_vector(2),
        "onto": [cat, make_vector(1)],
        "keep": "rest",
    }
    probe = {
        "kind": "probe",
        "layers": 1,
        "positions": "all",
        "vectors": [cat, make_vector(1), rest],
    }
    conditions = {"clean": [], "ablated": [ablate(vectors=[cat, make_vector(1), both])]}
    result = run("llama", [ITALY], [probe], conditions)
    clean, ablated = (
        select_rows(result, "probe", condition=c)["dot"].to_numpy() for c in conditions
    )
    assert np.abs(clean.reshape(-1, 3)[:, :2]).max(0).min() > 1
    np.testing.assert_allclose(ablated.reshape(-1, 3), clean.reshape(-1, 3) * [0, 0, 1], atol=1e-5)


def test_a_swap_exchanges_the_coordinates_and_a_second_undoes_it_unless_clamped(run):
    conditions = {
        "clean": [],
        "once": [swap()],
        "twice": [swap(), swap()],
        "clamped": [swap(), swap(clamp=True)],
    }
    result = run("qwen3", [ITALY], [EDITED_STATES], conditions)
    clean, once, twice, clamped = (get_states(result, condition=name) for name in conditions)
    exchanged = (
        clean + (get_plane_coordinates(clean)[:, ::-1] - get_plane_coordinates(clean)) @ PLANE
    )
    np.testing.assert_allclose([once, twice, clamped], [exchanged, clean, exchanged], atol=1e-5)


def test_a_swap_over_several_layers_clamps_each_to_the_clean_runs_swapped_coordinates(run):
    capture = {"kind": "capture", "positions": "all", "continuation": "target"}
    result = run("gemma2", [ITALY], [capture], {"clean": [], "clamped": [swap(layers="all")]})
    clean, clamped = (
        get_plane_coordinates(get_states(result, condition=name)) for name in ("clean", "clamped")
    )
    np.testing.assert_allclose(clamped, clean[:, ::-1], atol=1e-5)


@pytest.mark.parametrize(
    ("target", "mode", "expected"),
    [
        ([0, 2], "coordinates", [2, 6]),
        ([0, 2], "transfer", [0, 7]),
        ([0, 1e6], "coordinates", [4e-6, 3e6]),
        ([1, 0], "coordinates", [3, 4]),
        ([2, 0], "coordinates", [2.4, 4]),
    ],
    ids=["coordinates", "transfer", "lengths far apart", "the same", "parallel"],
)
def test_a_swap_of_the_state_3_4_from_the_first_axis(target, mode, expected, run):
    edits = [
        patch(vector=make_padded_vector(3, 4)),
        swap(source=make_padded_vector(1), target=make_padded_vector(*target), mode=mode),
    ]
    result = run("qwen3", [ITALY], [{"kind": "capture", "layers": 1}], {"swapped": edits})
    np.testing.assert_allclose(
        result.array()[0], make_padded_vector(*expected)["values"], 1e-6, 1e-6
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_swaps_and_controls_of_zero_strength_equal_clean_exactly(dtype, run, create_lab):
    noops = {
        "zero": [swap(layers="all", strength=0)],
        "zero control": [steer(strength=0, match={"condition": "real"})],
        "control of zero": [swap(layers="all", match={"condition": "zero"})],
    }
    conditions = {"clean": [], "real": [swap(layers="all")], **noops}
    tables = get_tables(run("gemma2", [ITALY], EVERY_MEASURE, conditions, lab=create_lab(dtype)))
    for name in noops:
        assert_identical(tables, name, "clean")


@pytest.mark.parametrize("edit", [swap, steer])
def test_a_cap_shrinks_a_change_and_never_enlarges_it(edit, run):
    caps = (0.01, 0.3, 100)
    conditions = {"uncapped": [edit()], **{str(cap): [edit(cap=cap)] for cap in caps}}
    result = run("llama", [ITALY], [EDIT_SIZE], conditions)
    uncapped = select_rows(result, "edit_size", condition="uncapped")
    for cap in caps:
        capped = select_rows(result, "edit_size", condition=str(cap)).delta_norm
        np.testing.assert_allclose(
            capped, np.minimum(uncapped.delta_norm, cap * uncapped.state_norm), 1e-4
        )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.02)])
def test_controls_match_a_small_edits_realized_norm(dtype, tolerance, run, create_lab):
    match = {"layers": [1, 2], "match": {"condition": "real"}}
    conditions = {
        "real": [swap(layers=[1, 2], cap=0.03)],
        "random": [steer(vector=RANDOM, strength=50, **match)],
        "unrelated": [swap(source=make_vector(3), target=make_vector(4), **match)],
        "negated": [swap(strength=-1, **match)],
    }
    measures = [{**EDIT_SIZE, "continuation": "target"}]
    result = run("qwen3", [ITALY, JAPAN], measures, conditions, lab=create_lab(dtype))
    real, *controls = (select_rows(result, "edit_size", condition=c).delta_norm for c in conditions)
    np.testing.assert_allclose(controls, [real] * 3, rtol=tolerance)


def test_only_the_sign_of_a_matched_edits_strength_counts(run):
    match = {"condition": "real"}
    controls = {
        str(strength): [swap(layers=[1, 2], strength=strength, match=match)]
        for strength in (0.1, 1, -1)
    }
    conditions = {"clean": [], "real": [steer(layers=[1, 2])], **controls}
    result = run("qwen3", [ITALY], [{**EDITED_STATES, "layers": [1, 2]}], conditions)
    np.testing.assert_allclose(*(get_states(result, condition=c) for c in ("0.1", "1")), atol=1e-5)
    clean, plus, minus = (get_states(result, condition=c, layer=1) for c in ("clean", "1", "-1"))
    np.testing.assert_allclose(plus - clean, clean - minus, atol=1e-5)


def test_unnamed_draws_differ_by_spec_field_and_not_by_condition(run):
    overwrite = patch(vector=make_vector())
    swapped, ablated = swap(source=RANDOM, target=RANDOM), ablate(vectors=[RANDOM, RANDOM])
    conditions = {
        f"{edit['kind']} {len(before)}": [*before, overwrite, edit]
        for edit in (swapped, ablated)
        for before in ([], [steer(layers=0, vector=RANDOM)])
    }
    conditions["one"] = [overwrite, ablate(vectors=[RANDOM])]
    conditions["sum"] = [patch(vector={"kind": "sum", "terms": [{"vector": RANDOM}]})]
    measures = [{"kind": kind, "layers": 1} for kind in ("capture", "probe")]
    measures[1]["vectors"] = [RANDOM, RANDOM]
    result = run("qwen3", [ITALY], measures, conditions)
    swap_0, swap_1, ablate_0, ablate_1, one, _ = result.array()
    np.testing.assert_allclose([swap_0, ablate_0], [swap_1, ablate_1], atol=1e-6)
    assert (
        min(np.linalg.norm(swap_0 - make_vector()["values"]), np.linalg.norm(ablate_0 - one)) > 0.01
    )
    cosines = result["probe"].cosine.to_numpy().reshape(-1, 2)
    np.testing.assert_allclose(cosines[[0, 2]], cosines[[1, 3]], atol=1e-6)
    assert (cosines[:, 0] != cosines[:, 1]).all() and np.abs(cosines).max() < 0.9


def test_more_vectors_than_the_width_ablate_everything(run):
    edit = ablate(vectors=[make_vector(seed) for seed in range(WIDTH + 3)])
    assert np.abs(run("qwen3", [ITALY], [EDITED_STATES], {"ablated": [edit]}).array()).max() < 1e-5
