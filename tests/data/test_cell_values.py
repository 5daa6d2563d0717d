"""A cell reaches the model as the text that the user meant, through every reader."""

import json

import pandas as pd
import pytest

from stereotax_data.grids import Grid, load_grid
from stereotax_data.pairs import read_traced
from stereotax_data.prompt_files import read_prompts
from stereotax_data.sentence_pairs import read_sentence_pairs
from stereotax_data.texts import read_texts
from stereotax_data.two_hop import read_two_hop
from stereotax_data.workspace_stimuli import read_workspace
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.experiment import Prompt

ROWS = [
    {
        **{"text": f" The {operator} of {operand} is\n", "answer": operand + operator},
        **{"operand": operand, "operator": operator, "corrupted": "It is", "foil": "no"},
        **{"intermediate": "cat", "test": "reasoning", "concept": "cat"},
        **{"target": "dog", "target_answer": "no"},
    }
    for operand in "AB"
    for operator in "xy"
]


def get_first_item(items):
    return tuple(items[["text", "answer", "join"]].iloc[0])


def get_first_prompt(prompts):
    return prompts[0].text, prompts[0].answers["answer"], prompts[0].join


READERS = {
    "prompts": lambda source: get_first_prompt(read_prompts(source)),
    "grid": lambda source: get_first_prompt(load_grid(source).prompts()),
    "trace": lambda source: get_first_item(read_traced(source)),
    "two-hop": lambda source: get_first_item(read_two_hop(source, swaps=False)),
    "workspace": lambda source: get_first_item(read_workspace(source)),
}


@pytest.fixture(params=READERS)
def read_first_row(request, tmp_path):
    """Saves `ROWS` with some cells of the first changed, and gives its text, answer and join."""

    def save_and_read(suffix=".json", **cells):
        rows, path = [ROWS[0] | cells, *ROWS[1:]], tmp_path / f"rows{suffix}"
        path.write_text(json.dumps(rows) if suffix == ".json" else pd.DataFrame(rows).to_csv())
        return READERS[request.param](path)

    return save_and_read


@pytest.mark.parametrize("suffix", [".json", ".csv"])
@pytest.mark.parametrize("answer", [" Rome ", "\n", "[1, 2]", "[MASK]"])
def test_text_answer_and_join_are_unchanged(read_first_row, suffix, answer):
    text = " The x of A is "
    assert read_first_row(suffix, text=text, answer=answer) == (text, answer, "auto")
    assert read_first_row(suffix, answer=answer, join="Exact ")[1:] == (answer, "exact")


def test_a_list_of_one_string_is_that_string(read_first_row):
    assert read_first_row(text=["The x of A"], answer=[" cold"])[:2] == ("The x of A", " cold")


@pytest.mark.parametrize("suffix", [".json", ".csv"])
@pytest.mark.parametrize("answer", [["a", "b"], {"str": "a"}, [{"str": "a"}], [["a"]]])
def test_any_other_list_or_object_is_refused_as_an_answer(read_first_row, suffix, answer):
    with pytest.raises(InvalidSpec, match=r'(item 1|line 2): "answer" holds'):
        read_first_row(suffix, answer=answer)


def test_a_list_of_numbers_is_neither_token_ids_nor_text(read_first_row):
    with pytest.raises(InvalidSpec, match="write a number without brackets"):
        read_first_row(answer=[5])


def test_an_answer_may_be_literal_json_text(read_first_row):
    answer = '{"a": 1}'
    assert read_first_row(".json", answer=answer)[1] == answer
    assert read_first_row(".csv", answer=answer, join="exact")[1] == answer


def test_an_unknown_join_is_refused(read_first_row):
    with pytest.raises(InvalidSpec, match=r"item 1: .?join"):
        read_first_row(join="tight")


def test_a_study_refuses_a_prompt_option_that_it_would_ignore():
    with pytest.raises(InvalidSpec, match="\"bos\" is 'never', but a study takes only auto"):
        read_traced([ROWS[0] | {"bos": "never"}])


def test_sentence_pairs_stay_as_written():
    pairs = read_sentence_pairs([{"before": f" a{i}", "after": f"b{i} "} for i in range(4)])
    assert (pairs[0].before, pairs[0].after) == (" a0", "b0 ")


def test_a_grid_that_was_saved_without_join_loads():
    grid = load_grid(ROWS)
    assert Grid.from_rows(grid.to_rows().drop(columns="join")).entries == grid.entries


def test_a_list_under_a_span_or_a_var_is_its_value():
    prompts = read_prompts([{"text": "abc", "span.s": [0, 2], "var.v": ["a", 5], "tags": ["a"]}])
    assert prompts == [
        Prompt(text="abc", spans={"s": (0, 2)}, vars={"v": ["a", 5]}, labels={"tags": '["a"]'})
    ]


@pytest.mark.parametrize(
    "column",
    [
        "answer_type",
        "Answer ID",
        "answer_start",
        "answer_token_ids",
        "span_end",
        "var_name",
        "answered",
    ],
)
@pytest.mark.parametrize("answers", [{}, {"answer": "b"}])
def test_a_column_that_describes_an_answer_is_a_label(column, answers):
    labels = {column.lower().replace(" ", "_"): "3"}
    prompts = read_prompts([{"text": "a 3", column: "3", **answers}])
    assert prompts == [Prompt(text="a 3", answers=answers, labels=labels)]


def test_an_underscored_column_beside_the_answer_is_ambiguous():
    rows = [{"text": "a", "answer": "b", "answer_source": "c"}]
    with pytest.raises(InvalidSpec, match=r'name it "answer\.source" or "label\.answer_source"'):
        read_prompts(rows)
    (prompt,) = read_prompts(rows, columns={"answer_source": "answer.source"})
    assert prompt.answers == {"answer": "b", "source": "c"}
    (prompt,) = read_prompts([{"text": "a", "answer_source": "b", "Answer Target": "c"}])
    assert prompt.answers == {"source": "b", "target": "c"}


@pytest.mark.parametrize(
    "names", [["answer_source"], ["answer_correct"], ["answer_source", "answer_quality"]]
)
def test_an_underscored_column_that_is_no_alternative_is_ambiguous(names):
    with pytest.raises(InvalidSpec, match=f'"{names[-1]}" may hold answers or describe them'):
        read_prompts([{"text": "a", **dict.fromkeys(names, "b")}])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.json", '["a", "", "b"]'),
        ("t.json", '{"texts": ["a", null, "b"]}'),
        ("t.jsonl", '{"text": "a"}\n{"text": " ", "answer": ""}\n{"text": "b"}'),
        ("t.csv", pd.DataFrame({"text": ["a", "", "b"]}).to_csv()),
        ("t.csv", pd.DataFrame({"text": ["a", "", "b"]}).to_csv(index=False)),
    ],
)
@pytest.mark.parametrize("read_file", [read_prompts, read_texts])
def test_an_empty_text_is_refused_so_that_no_id_shifts(tmp_path, name, content, read_file):
    (tmp_path / name).write_text(content)
    with pytest.raises(InvalidSpec, match=r"(item 2|line [23]): the text is empty"):
        read_file(tmp_path / name)


def test_an_empty_record_that_shifts_no_id_is_skipped():
    assert len(read_prompts([{"text": "a"}, {"text": ""}])) == 1
    assert read_prompts([{}, {"id": "x", "text": "a"}]) == [Prompt(id="x", text="a")]
