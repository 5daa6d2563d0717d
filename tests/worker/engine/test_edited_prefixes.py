"""Edits within a prefix that prompts share, in jobs too large for one batch."""

import pytest

from tests.worker.specs import FIRST_TOKEN, knockout, make_vector, steer

PREFIX_LENGTH, PROMPT_COUNT, CONDITION_COUNT = 60, 8, 24
MEMORY_BUDGET = 2**23
PER_PROMPT_VECTOR = {"kind": "random", "per": "prompt"}


def make_few_shot_prompts():
    return [
        {
            "token_ids": [*range(10, 10 + PREFIX_LENGTH), 100 + i, *[7] * (i % 3)],
            "spans": {"shots": {"tokens": [5, 40]}, "entity": {"tokens": [2, 4]}},
        }
        for i in range(PROMPT_COUNT)
    ]


def make_strength_sweep(**fields):
    return {str(i): [steer(layers=0, strength=i + 1, **fields)] for i in range(CONDITION_COUNT)}


@pytest.mark.parametrize("positions", ["all", "shots", 0])
def test_each_condition_edits_a_shared_prefix_about_once(positions, count_block_rows, create_lab):
    lab = create_lab(memory_budget=MEMORY_BUDGET)
    sizes, lengths = count_block_rows(
        make_few_shot_prompts(), FIRST_TOKEN, make_strength_sweep(positions=positions), lab=lab
    )
    distinct_rows = CONDITION_COUNT * (PREFIX_LENGTH + sum(lengths) - PROMPT_COUNT * PREFIX_LENGTH)
    assert len(sizes[1]) > 1
    assert sum(sizes[1]) < 1.2 * distinct_rows


@pytest.mark.parametrize("fields", [{"vector": PER_PROMPT_VECTOR}, {"positions": -50}], ids=str)
def test_edits_that_differ_by_prompt_are_not_costed_as_sharing_a_prefix(
    fields, count_block_rows, create_lab
):
    lab = create_lab(memory_budget=MEMORY_BUDGET)
    unshared = [
        {"token_ids": [100 + i, *p["token_ids"][1:]]} for i, p in enumerate(make_few_shot_prompts())
    ]
    unshared_rows, shared_rows = (
        max(count_block_rows(prompts, FIRST_TOKEN, make_strength_sweep(**fields), lab=lab)[0][1])
        for prompts in (unshared, make_few_shot_prompts())
    )
    assert shared_rows < 1.1 * unshared_rows


def test_cells_ordered_by_condition_match_the_reference(run_and_compare, create_lab):
    conditions = {
        "clean": [],
        **{f"all {strength}": [steer(strength=strength)] for strength in (1, -1, 2)},
        "last": [steer(positions="last")],
        "own state": [steer(vector={"kind": "activation", "prompts": "self", "position": "last"})],
        "knockout": [knockout(queries="all", layers=1)],
        "matched": [steer(vector=make_vector(1), match={"condition": "all 1"})],
        "zero strength": [steer(strength=0)],
        "duplicate": [steer(strength=2)],
    }
    measures = [*FIRST_TOKEN, {"kind": "generate", "max_new_tokens": 2}]
    lab = create_lab(memory_budget=MEMORY_BUDGET)
    table = run_and_compare("llama", make_few_shot_prompts(), measures, conditions, lab=lab)["lens"]
    logits = {name: rows.logit.tolist() for name, rows in table.groupby("condition")}
    assert logits["zero strength"] == logits["clean"]
    assert logits["duplicate"] == logits["all 2"]
