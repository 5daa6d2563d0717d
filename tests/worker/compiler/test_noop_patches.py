"""A patch within the prefix that a prompt shares with its donor is a no-op, and is not computed."""

import pytest

from tests.tiny import LAYERS
from tests.worker.specs import FIRST_TOKEN, patch, select_rows, steer

PROMPT = {"id": "target", "token_ids": [5, 6, 7, 8, 9, 10], "spans": {"span": {"tokens": [1, 2]}}}
DONOR = {"token_ids": [5, 6, 7, 8, 20, 10]}
MEASURES = [{"kind": "kl"}, {"kind": "edit_size"}, {"kind": "generate", "max_new_tokens": 2}]


def make_donor_activation(*donors, **fields):
    return {"kind": "activation", "prompts": list(donors), **fields}


def patch_each_position(vector, **fields):
    return {str(i): [patch(positions=i, vector=vector, **fields)] for i in range(6)}


@pytest.mark.parametrize("site", ["resid", "heads", "k"])
def test_a_patch_has_exactly_no_effect_before_the_first_differing_token(site, run_and_compare):
    prompts = [
        {**PROMPT, "vars": {"donor": DONOR}},
        {**DONOR, "vars": {"donor": {"token_ids": [5, *[9] * 5]}}},
    ]
    result = run_and_compare(
        "qwen3",
        prompts,
        MEASURES,
        patch_each_position(make_donor_activation({"var": "donor"}), site=site),
    )
    assert (result["kl"].kl > 0).tolist() == [False] * 4 + [True] * 2 + [False] + [True] * 5
    assert select_rows(result, "edit_size", prompt="target").delta_norm.tolist()[:4] == [0] * 4


def test_only_patches_from_the_first_differing_token_on_are_computed(count_block_rows):
    sizes, _ = count_block_rows(
        [PROMPT], FIRST_TOKEN, patch_each_position(make_donor_activation(DONOR))
    )
    assert sizes[LAYERS - 1] == [6 + 2 + 1]


def test_a_self_patch_is_computed_so_that_it_measures_rounding(count_block_rows):
    sizes, _ = count_block_rows(
        [PROMPT], FIRST_TOKEN, patch_each_position(make_donor_activation("self"))
    )
    assert sizes[LAYERS - 1][0] > 20


EFFECTIVE_EDITS = {
    "a longer donor, counted from the end": [
        patch(
            positions=-5,
            vector=make_donor_activation({"token_ids": [*PROMPT["token_ids"][:5], 3, 3]}),
        )
    ],
    "the donor's span is elsewhere": [
        patch(
            positions="span",
            vector=make_donor_activation({**DONOR, "spans": {"span": {"tokens": [2, 3]}}}),
        )
    ],
    "another position": [patch(positions=1, vector=make_donor_activation(DONOR, position=2))],
    "another layer": [patch(positions=1, vector=make_donor_activation(DONOR, from_layer=2))],
    "an edited donor": [
        patch(positions=1, vector=make_donor_activation(DONOR, condition="steered"))
    ],
    "two donors": [patch(positions=1, vector=make_donor_activation(DONOR, {"token_ids": [9] * 6}))],
    "a steer": [steer(positions=1, vector=make_donor_activation(DONOR))],
    "one position outside the common prefix": [
        patch(positions=[1, 4], vector=make_donor_activation(DONOR))
    ],
    "after an edit": [
        steer(layers=0, positions=1),
        patch(positions=1, vector=make_donor_activation(DONOR)),
    ],
    "after a patch": [
        patch(layers=0, positions=1, vector=make_donor_activation({"token_ids": [9] * 6})),
        patch(positions=1, vector=make_donor_activation(DONOR)),
    ],
}


def test_edits_that_resemble_noop_patches_are_applied(run_and_compare):
    conditions = {"steered": [steer(layers=0)], **EFFECTIVE_EDITS}
    sizes = run_and_compare("llama", [PROMPT], MEASURES, conditions)["edit_size"]
    assert sizes.groupby(["condition", "edit"]).delta_norm.max().min() > 1e-3


def test_a_noop_patch_does_not_lower_the_estimated_cost_of_the_next_cell(
    count_block_rows, create_lab
):
    token_ids, lab = list(range(5, 105)), create_lab(memory_budget=2**23)
    donor, last_steer = (
        make_donor_activation({"token_ids": [*token_ids[:-1], 3]}),
        steer(layers=2, positions="last"),
    )
    noops = {str(i): [patch(layers=0, positions=i, vector=donor)] for i in range(1, 60)}
    steered = {f"{name} steered": [*edits, last_steer] for name, edits in noops.items()}
    max_rows_without_noops, max_rows_with_noops = (
        max(
            count_block_rows([{"token_ids": token_ids}], FIRST_TOKEN, conditions, lab=lab)[0][
                LAYERS - 1
            ]
        )
        for conditions in (steered, steered | noops)
    )
    assert max_rows_with_noops < 1.2 * max_rows_without_noops
