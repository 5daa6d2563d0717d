"""`read_prompts`, on tables and on prompt objects."""

import json

import pandas as pd
import pytest

from stereotax_data.prompt_files import read_prompts
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.experiment import Prompt

PROMPT_OBJECTS = [
    Prompt(text="1 + 1 =", answers={"Right": "2", "ids": [5]}, labels={"N": 1.5, "ok": None}),
    Prompt(id="chat", messages=[{"role": "user", "content": "Hi"}], thinking=True),
    Prompt(token_ids=[1, 2], spans={"a": {"tokens": [0, 1]}}, vars={"donor": ["chat", 3]}),
]


def test_columns_become_fields_and_the_rest_labels(tmp_path):
    path = tmp_path / "p.csv"
    path.write_text(
        "ID;Prompt;Answer;answer.target;Span Entity;var_donor;bos;Dose;label.answer_kind\n"
        "007;Namibia's code is;NA; IT;Namibia;it;never;1.50;code\n"
        "it;Italy's code is;IT;; ;;;;\n"
    )
    assert read_prompts(path) == [
        Prompt(
            id="007",
            text="Namibia's code is",
            answers={"answer": "NA", "target": " IT"},
            spans={"entity": "Namibia"},
            vars={"donor": "it"},
            bos="never",
            labels={"dose": "1.50", "answer_kind": "code"},
        ),
        Prompt(id="it", text="Italy's code is", answers={"answer": "IT"}),
    ]


def test_whole_prompts_round_trip_through_any_source(tmp_path):
    objects = [prompt.model_dump(mode="json", exclude_defaults=True) for prompt in PROMPT_OBJECTS]
    (tmp_path / "p.json").write_text(json.dumps({"prompts": objects}))
    (tmp_path / "spec.json").write_text(json.dumps({"prompts": objects, "measures": [{}]}))
    (tmp_path / "p.jsonl").write_text(
        "\n".join(prompt.model_dump_json() for prompt in PROMPT_OBJECTS)
    )
    for source in (PROMPT_OBJECTS, objects, pd.DataFrame(objects), *tmp_path.iterdir()):
        assert read_prompts(source) == PROMPT_OBJECTS


def test_one_object_is_one_prompt(tmp_path):
    for prompt in PROMPT_OBJECTS:
        (tmp_path / "p.jsonl").write_text(prompt.model_dump_json(exclude_defaults=True))
        assert read_prompts(tmp_path / "p.jsonl") == [prompt]


@pytest.mark.parametrize(
    ("name", "content", "answer"),
    [
        ("p.json", '[{"text": "a", "answer.a": true}]', "true"),
        ("p.json", '{"text": ["a"], "answer.a": [false]}', "false"),
        ("p.jsonl", '{"text": "a", "answer.a": true}\n{"text": "b"}', "true"),
        ("p.json", '{"text": "a", "answer.a": -Infinity}', "-Infinity"),
        ("p.json", r'{"text": "a", "answer.a": "\t"}', "\t"),
        ("p.json", '{"text": "a", "answers": {"a": " "}}', " "),
        ("p.csv", 'text,answer.a\na,"\n"\n', "\n"),
    ],
)
def test_an_answer_stays_as_written(tmp_path, name, content, answer):
    (tmp_path / name).write_text(content)
    assert read_prompts(tmp_path / name)[0] == Prompt(text="a", answers={"a": answer})


def test_plain_texts_are_prompts(tmp_path):
    (tmp_path / "p.txt").write_text("a is\n\nb is\n")
    for source in (tmp_path / "p.txt", ["a is", {"prompt": "b is"}], pd.Series(["a is", "b is"])):
        assert read_prompts(source) == [Prompt(text="a is"), Prompt(text="b is")]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"txt": "a"}], 'is missing or empty.*did you mean "txt"'),
        ([{"text": "a"}, {"id": "b"}], r'list\[1\]: "text" is empty'),
        ([{"text": "a", "prompt": "b"}], 'both "text" and "prompt"'),
        ([{"text": "a"}, {"text": "b", "id": 0}], r'the id "0" is also that of list\[0\]'),
        ([{"text": "a", "anwsers": {"x": "b"}}], 'did you mean "answers"'),
        ([{"text": "a", "answers": "b"}], '"answer.NAME"'),
        ([{"text": "a", "answers": {"x": "b"}, "answer.x": "c"}], '"x" is given twice'),
        ([{"text": "a", "span.x": "b"}], r"list\[0\]: spans.x: 'b' does not occur"),
        ([{"prompt": [{"role": "user", "content": "a"}]}], 'a chat goes under "messages"'),
        ([{"text": "a", "answer": " "}], "answer: holds only spaces"),
        ([{"text": "a", "bos": "no"}], r"list\[0\]: bos: "),
    ],
)
def test_an_error_names_its_row(rows, message):
    with pytest.raises(InvalidSpec, match=message):
        read_prompts(rows)
