"""Grids, built in and from a user's table."""

import json
import re

import pytest

from stereotax_data.grids import Grid, load_grid
from stereotax_schemas.errors import InvalidSpec

ROWS = [
    {
        "operand": operand,
        "operator": operator,
        "answer": answer,
        "prompt": f"The {operator} of {operand} is",
    }
    for operand, answers in {"Italy": ("Rome", "IT"), "Namibia": ("Windhoek", "NA")}.items()
    for operator, answer in zip(("capital", "code"), answers, strict=True)
]


def get_span_texts(prompt):
    return {name: prompt.text[start:stop] for name, (start, stop) in prompt.spans.items()}


def replace_first_row(**cells):
    return [ROWS[0] | cells, *ROWS[1:]]


@pytest.mark.parametrize(
    ("name", "shape", "operand", "operator", "text", "answer"),
    [
        (None, (12, 5, 4), "Peru", "capital", "The capital of Peru is", "Lima"),
        ("animals", (12, 4, 1), "fox", "female", "The word for a female fox is", "vixen"),
        ("arithmetic", (8, 3, 1), "six", "times", "The result of six times two is", "twelve"),
        ("add-N", (12, 5, 1), "two", "plus two", "The result of two plus two is", "four"),
        (
            *("comparison", (12, 4, 1), "nine and four", "smaller"),
            *("The smaller of the numbers nine and four is", "four"),
        ),
    ],
)
def test_a_built_in_grid_has_its_shape_prompts_and_spans(
    name, shape, operand, operator, text, answer
):
    grid = load_grid(name)
    assert (len(grid.operands), len(grid.operators), len(grid.phrasings)) == shape
    prompt = grid.prompt(operand, operator)
    assert (prompt.text, prompt.answers) == (text, {"answer": answer})
    assert get_span_texts(prompt) == {"entity": operand, "operator": operator}
    assert prompt.labels == {"operand": operand, "operator": operator}
    assert all(entry.text.endswith(" is") and entry.operator_span for entry in grid.entries)
    assert Grid.from_rows(grid.to_rows()).entries == grid.entries


def test_another_wording_has_its_own_spans():
    grid = load_grid()
    prompt = grid.phrased(grid.phrasings[-1]).prompt("Japan", "currency")
    assert get_span_texts(prompt) == {"entity": "Japan", "operator": "money used"}


def test_prompts_templates_and_json_give_the_same_grid(tmp_path):
    (tmp_path / "grid.json").write_text(json.dumps({"grid": ROWS}))
    lines = [
        f"{row['operand']} ;{row['operator']};{row['answer']};The {{op}} of {{a}} is"
        for row in ROWS
    ]
    (tmp_path / "grid.csv").write_text("\r\n".join(["Entity;Relation;Answer;Template", *lines]))
    grid = load_grid(ROWS)
    assert grid["Namibia", "code"].answer == "NA"
    for name in ("grid.json", "grid.csv"):
        assert load_grid(tmp_path / name).entries == grid.entries


def test_a_prompt_need_not_name_its_operator_until_a_study_needs_the_span():
    grid = load_grid(replace_first_row(prompt="Italy is governed from", aliases="Roma | Rom"))
    assert get_span_texts(grid.prompts()[0]) == {"entity": "Italy"}
    assert grid["Italy", "capital"].aliases == ("Roma", "Rom")
    with pytest.raises(InvalidSpec, match="operator_text"):
        grid.check_operator_spans()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (ROWS[:3], 'no row for operand "Namibia" with operator "code"'),
        ([*ROWS, ROWS[1]], 'list[4]: operand "Italy" with operator "code" is also in list[1]'),
        ([*ROWS, ROWS[0] | {"frame": "Q"}], 'operator "code" in "Q" (one of 3 holes)'),
        ([*ROWS, ROWS[0] | {"frame": "Q", "answer": "Roma"}], '"Roma" is "Rome" in list[0]'),
        (
            replace_first_row(operand="ITALY", operand_text="Italy"),
            "write 'ITALY' and 'Italy' the same way",
        ),
        (ROWS[:2], '"Italy" is the only operand'),
        (replace_first_row(prompt=""), 'list[0]: give a "prompt"'),
        (replace_first_row(prompt="The capital is"), 'does not hold "Italy" exactly once'),
        (replace_first_row(prompt="The code of Italy is"), "is also that of list[0]"),
        (
            replace_first_row(prompt="", template="The capital of {country} is"),
            "{country} is no slot",
        ),
        (replace_first_row(prompt="The {relation} of {operand} is"), "{relation} is no slot"),
        (replace_first_row(answer="Rome|Roma"), 'under "aliases"'),
        (replace_first_row(answer='["Rome", "Roma"]'), 'under "aliases"'),
        ("animal", 'did you mean "animals"'),
    ],
)
def test_an_invalid_grid_is_refused_with_its_cause(data, message):
    with pytest.raises(InvalidSpec, match=re.escape(message)):
        load_grid(data)
