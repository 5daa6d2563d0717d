"""Errors for invalid lenses, swaps, matches and donors that run under a condition."""

import numpy as np
import pytest

import stereotax as sx
from stereotax_schemas import limits
from tests.worker.lens_files import make_lens_arrays, upload_lens
from tests.worker.specs import (
    ITALY,
    JAPAN,
    ablate,
    knockout,
    make_padded_vector,
    make_vector,
    patch,
    steer,
    swap,
)

KL = [{"kind": "kl"}]
SECOND_EDIT = "conditions[1].edits[0]"


def make_matched_steer(edit=0, **fields):
    return steer(match={"condition": "0", "edit": edit}, **fields)


def make_conditioned_patch(condition, prompts="italy"):
    donor = {"kind": "activation", "prompts": prompts, "condition": str(condition)}
    return patch(vector=donor)


SELF_PATCH = patch(vector={"kind": "activation", "prompts": "self"})
EXTERNAL_DONOR = {"text": "The cat sat"}

# name -> (one edit for each condition, text in the error message)
INVALID_EDITS = {
    "no such condition": (
        [steer(), make_conditioned_patch("zero")],
        f"{SECOND_EDIT}.vector.condition: no condition is",
    ),
    "own donor": (
        [steer(), make_conditioned_patch(1)],
        f"{SECOND_EDIT}.vector.condition: conditions form a cycle (1 → 1)",
    ),
    "cycle through a match": (
        [make_conditioned_patch(1), make_matched_steer(positions="last")],
        "conditions form a cycle",
    ),
    "long chain": (
        [steer(), *map(make_conditioned_patch, range(4))],
        "conditions[4]: it ends a chain of more than",
    ),
    "donor without a self": (
        [SELF_PATCH, make_conditioned_patch(0, EXTERNAL_DONOR)],
        "conditions[0].edits[0] differs by prompt",
    ),
    "donor without the span": (
        [steer(positions="entity"), make_conditioned_patch(0, EXTERNAL_DONOR)],
        '"entity"',
    ),
    "no such edit": (
        [steer(), make_matched_steer(1)],
        f'{SECOND_EDIT}.match.edit: condition "0" has no edit 1',
    ),
    "match of a match": ([make_matched_steer()], 'condition "0" has a match itself'),
    "match of a knockout": (
        [knockout(), make_matched_steer()],
        f"{SECOND_EDIT}.match: conditions[0].edits[0] is",
    ),
    "match at another site": ([steer(site="mlp_out"), make_matched_steer()], 'at the site "resid"'),
    "match past its layers": (
        [steer(), make_matched_steer(layers=[1, 2])],
        "changes nothing at layer 2",
    ),
    "match past its positions": (
        [patch(), make_matched_steer()],
        "changes nothing at position 0 of",
    ),
    "matched swap of one vector": (
        [steer(), swap(target=make_vector(1), match={"condition": "0"})],
        f"{SECOND_EDIT}.match: source and target are the same",
    ),
    "swap of zero": (
        [steer(), swap(target=make_padded_vector())],
        f"{SECOND_EDIT}.target: it is zero at layer 1",
    ),
    "ablation of zero": (
        [steer(), ablate(vectors=[make_padded_vector()])],
        f"{SECOND_EDIT}.vectors: they are all",
    ),
    "query head of the keys": ([steer(), steer(site="k", heads=[2])], f"{SECOND_EDIT}.heads: "),
    "stream-wide vector of the values": ([steer(), swap(site="v")], 'the site "v" needs 24'),
}


@pytest.mark.parametrize(("edits", "expected_text"), INVALID_EDITS.values(), ids=INVALID_EDITS)
def test_a_bad_edit_is_refused(edits, expected_text, run):
    with pytest.raises(sx.InvalidSpec) as raised:
        run("qwen3", [ITALY], KL, {str(i): [edit] for i, edit in enumerate(edits)})
    assert expected_text in str(raised.value)


def test_a_match_must_cover_the_controls_prompts(lab, tiny_model):
    conditions = [
        {"name": "0", "edits": [steer()], "prompts": ["italy"]},
        {"name": "1", "edits": [make_matched_steer()]},
    ]
    spec = {"prompts": [ITALY, JAPAN], "conditions": conditions, "measures": KL}
    with pytest.raises(sx.InvalidSpec, match='"0" does not apply to prompt "japan"'):
        lab.run({"model": tiny_model("qwen3"), **spec}, progress=False)


LENS_ARRAYS = make_lens_arrays([0, 1])

# name -> (the lens's arrays, its metadata, the requested layers, text in the error message)
INVALID_LENSES = {
    "wrong width": (make_lens_arrays([1], width=8), {}, 1, "the lens has width 8, but"),
    "another model": (LENS_ARRAYS, {"model": "other", "revision": "f" * 40}, 1, "fitted for other"),
    "deeper model": (make_lens_arrays([1, 4]), {}, 1, "has only 4 layers"),
    "unfitted layer": (LENS_ARRAYS, {}, [1, 2], "not fitted at layer 2, only at [0, 1]"),
    "last of a random control": (LENS_ARRAYS, {"control": "random"}, -1, "not fitted at layer 3"),
    "unfitted band": (LENS_ARRAYS, {}, "late", 'no layer in the band "late"'),
    "missing matrix": (LENS_ARRAYS, {"layers": [1, 2]}, 1, "layer 2 of the lens is missing"),
    "another vocabulary": (make_lens_arrays([1], vocabulary=9), {}, 1, "does not permute"),
    "not finite": ({"J/1": LENS_ARRAYS["J/1"] * np.nan}, {}, 1, "holds NaN"),
    "not a lens": (LENS_ARRAYS, None, 1, "the artifact is not a lens"),
}


@pytest.mark.parametrize(
    ("arrays", "info", "layers", "expected_text"), INVALID_LENSES.values(), ids=INVALID_LENSES
)
def test_a_bad_lens_is_refused_wherever_it_is_used(arrays, info, layers, expected_text, lab, run):
    lens = lab.upload(arrays) if info is None else upload_lens(lab.upload, arrays, **info)
    cat = {"kind": "token", "token": "cat", "lens": lens}
    uses = [
        ([{"kind": "lens", "lens": lens, "layers": layers}], None),
        ([{"kind": "decompose", "lens": lens, "layers": layers}], None),
        ([{"kind": "probe", "vectors": cat, "layers": layers}], None),
        (KL, {"swapped": [swap(source=cat, layers=layers)]}),
    ]
    for measures, conditions in uses:
        with pytest.raises(sx.InvalidSpec) as raised:
            run("qwen3", [ITALY], measures, conditions)
        assert str(raised.value).startswith("conditions[0]" if conditions else "measures[0]")
        assert expected_text in str(raised.value)


def test_each_vector_of_a_probes_var_counts_towards_the_limit_on_rows(run, monkeypatch):
    monkeypatch.setattr(limits, "RESULT_ROWS", 10)
    prompt = {**ITALY, "vars": {"many": [make_vector(seed) for seed in range(3)]}}
    with pytest.raises(sx.InvalidSpec, match="limit of 10 rows"):
        run("qwen3", [prompt], [{"kind": "probe", "vectors": {"var": "many"}}])
