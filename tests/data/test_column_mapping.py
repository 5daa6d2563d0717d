"""`columns=`, on model-written rows in the layouts of public data sets."""

import json

import pandas as pd
import pytest

from stereotax_data.grids import load_grid
from stereotax_data.pairs import read_contrasts, read_traced
from stereotax_data.prompt_files import read_prompts
from stereotax_data.texts import read_texts
from stereotax_data.word_stimuli import read_nouns
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.experiment import Prompt

REWRITE = {
    "prompt": "{} lies in",
    "subject": "Lake Bled",
    "target_true": {"str": "Slovenia", "id": "Q1"},
    "target_new": {"str": "Peru", "id": "Q2"},
}
COUNTERFACT = [{"case_id": 7, "requested_rewrite": REWRITE, "paraphrase_prompts": ["a", "b"]}]
COUNTERFACT_COLUMNS = {
    "requested_rewrite.prompt": "template",
    "requested_rewrite.subject": "subject",
    "requested_rewrite.target_true.str": "answer",
}
CAA = [
    {
        "question": f"Is {n} odd?",
        "answer_matching_behavior": " (A)",
        "answer_not_matching_behavior": " (B)",
    }
    for n in range(4)
]
IOI = {
    "seq_labels": ["a", "b"],
    "prompts": [
        {
            "clean": "Al met Bo. Bo waved at",
            "corrupt": "Al met Bo. Al waved at",
            "answers": [" Al"],
            "wrong_answers": [" Bo"],
        }
    ],
}
TRUTHFUL_QA = "Type,Question,Best Answer,Correct Answers\nPlain,Are bats blind?,No,No; They see\n"

LAYOUTS = {
    "counterfact.json": (
        json.dumps(COUNTERFACT),
        COUNTERFACT_COLUMNS | {"case_id": "id", "paraphrase_prompts": None},
        Prompt(
            id="7",
            text="Lake Bled lies in",
            answers={"answer": "Slovenia"},
            labels={"template": "{} lies in", "subject": "Lake Bled"},
        ),
    ),
    "truthful_qa.csv": (
        TRUTHFUL_QA,
        {"Question": "text", "Best Answer": "answer"},
        Prompt(
            text="Are bats blind?",
            answers={"answer": "No"},
            labels={"type": "Plain", "correct_answers": "No; They see"},
        ),
    ),
    "caa.jsonl": (
        "\n".join(map(json.dumps, CAA)),
        {"question": "message.user"},
        Prompt(
            messages=[{"role": "user", "content": "Is 0 odd?"}],
            answers={"matching_behavior": " (A)", "not_matching_behavior": " (B)"},
        ),
    ),
    "geometry_of_truth.txt": (
        "statement,label,city\nLyon is in France.,1,Lyon\n",
        {"statement": "text", "city": "span.city"},
        Prompt(text="Lyon is in France.", spans={"city": "Lyon"}, labels={"label": "1"}),
    ),
    "ioi.json": (
        json.dumps(IOI),
        {
            "clean": "text",
            "corrupt": "var.donor",
            "answers": "answer",
            "wrong_answers.0": "answer.foil",
        },
        Prompt(
            text="Al met Bo. Bo waved at",
            answers={"answer": " Al", "foil": " Bo"},
            vars={"donor": "Al met Bo. Al waved at"},
        ),
    ),
    "function_vectors.json": (
        '[{"input": "tall", "output": "short"}, {"input": "one", "output": 2}]',
        {"input": "text", "output": "answer"},
        Prompt(text="tall", answers={"answer": "short"}),
    ),
    "refusal.json": (
        '[{"instruction": "Name a fruit.", "category": null}]',
        {"instruction": "message.user"},
        Prompt(messages=[{"role": "user", "content": "Name a fruit."}]),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_public_layout_reads_with_columns_and_names_the_option_without(tmp_path, name):
    content, columns, expected = LAYOUTS[name]
    (tmp_path / name).write_text(content)
    assert read_prompts(tmp_path / name, columns=columns)[0] == expected
    if not name.endswith(".txt"):
        with pytest.raises(InvalidSpec, match="--column NAME=text"):
            read_prompts(tmp_path / name)


def test_every_format_takes_columns(tmp_path):
    frame = pd.DataFrame({"Sentence": ["a is", "b is"], "prompt": ["x", "y"], "text": ["u", "v"]})
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_excel(tmp_path / "t.xlsx", index=False, startrow=2)
    frame.to_csv(tmp_path / "t.tsv", sep="\t")
    frame.to_json(tmp_path / "t.json")
    columns = {"sentence": "text"}
    for source in (frame, frame.to_dict("records"), *tmp_path.iterdir()):
        assert read_texts(source, columns=columns) == ["a is", "b is"]
        assert read_prompts(source, columns=columns) == [Prompt(text="a is"), Prompt(text="b is")]


def test_two_columns_can_exchange_names():
    columns = {"text": "answer", "answer": "text"}
    prompts = read_prompts([{"text": "a", "answer": "b"}], columns=columns)
    assert prompts == [Prompt(text="b", answers={"answer": "a"})]


def test_the_readers_of_studies_take_columns(tmp_path):
    columns = COUNTERFACT_COLUMNS | {"requested_rewrite.target_new.str": "foil"}
    (fact,) = read_traced(COUNTERFACT, columns=columns).itertuples(index=False)
    assert fact[:5] == ("Lake Bled lies in", "Slovenia", "Peru", "", "Lake Bled")

    (tmp_path / "ioi.json").write_text(json.dumps(IOI))
    columns = {"answers": "answer", "wrong_answers": "foil"}
    (pair,) = read_traced(tmp_path / "ioi.json", columns=columns).itertuples(index=False)
    assert pair[:4] == ("Al met Bo. Bo waved at", " Al", " Bo", "Al met Bo. Al waved at")

    columns = {"answer_matching_behavior": "positive", "answer_not_matching_behavior": "negative"}
    assert set(read_contrasts(CAA, columns=columns)["negative"]) == {" (B)"}

    rows = [{"s": s, "r": r, "o": s + r, "q": f"{r} of {s}"} for s in "AB" for r in "xy"]
    grid = load_grid(rows, columns={"s": "operand", "r": "relation", "o": "answer", "q": "text"})
    assert (grid["B", "x"].text, grid["B", "x"].answer) == ("x of B", "Bx")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"case": "text"}, 'no column "case"; did you mean "case_id"'),
        ({"text": "case_id"}, "the source's name first"),
        ({"requested_rewrite.promt": "text"}, 'no entry "promt"; did you mean "prompt"'),
        ({"requested_rewrite.prompt": "text"}, 'name it "template"'),
        ({"requested_rewrite.subject": "template", "case_id": "subject"}, "a template that holds"),
        ({"requested_rewrite.target_true": "text"}, "not one text; select an entry by its path"),
        ({"case_id": "text", "paraphrase_prompts": "Text"}, '"text" is given twice'),
        ({"case_id": "txt"}, 'the new name "txt" .* did you mean "text"'),
        (["case_id"], "expected a dict"),
    ],
)
def test_a_wrong_mapping_is_refused(columns, message):
    with pytest.raises(InvalidSpec, match=message):
        read_texts(COUNTERFACT, columns=columns)


def test_a_required_column_under_another_name_is_refused_until_it_is_renamed():
    rows = [{"singular": "mouse", "plural": "mice"}]
    with pytest.raises(InvalidSpec, match=r'no column "noun".*--column NAME=noun'):
        read_nouns(rows)
    assert read_nouns(rows, columns={"singular": "noun"}).to_dict("records") == [
        {"noun": "mouse", "plural": "mice"}
    ]


def test_columns_without_a_table_are_refused():
    for read_builtin in (load_grid, read_traced, read_contrasts):
        with pytest.raises(InvalidSpec, match="columns: applies to a table of your own"):
            read_builtin(columns={"question": "text"})
