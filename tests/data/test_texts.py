"""`read_texts`, on plain text, tables and lists."""

import numpy as np
import pandas as pd
import pytest

from stereotax_data.texts import read_texts
from stereotax_schemas.errors import InvalidSpec

TEXTS = ["One, two.", " # three", "007"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.txt", "One, two.\n # three\n007"),
        ("t.txt", "\ufeffOne, two.\r\n\r\n # three\r\n007\r\n \r\n"),
        ("t.txt", "ID\tText\n1\tOne, two.\n2\t # three\n3\t007\n"),
        ("t.txt", "Set 2\nid\ttext\tanswer\n1\tOne, two.\ta\n2\t # three\tb\n3\t007\tc\n"),
        ("t.txt", "Prompts:\ntext\nOne, two.\n # three\n007\n"),
        ("t.txt", "My prompts\n\ntext\nOne, two.\n # three\n007\n"),
        ("t.csv", "Prompt\nOne, two.\n # three\n007\n"),
        ("t.csv", "Prompts\n\ntext\nOne, two.\n # three\n007\n"),
        ("t.json", '["One, two.", " # three", "007"]'),
        ("t.json", '{"texts": ["One, two.", " # three", "007"]}'),
        ("t.jsonl", '{"text": "One, two."}\n{"text": " # three"}\n{"text": "007"}\n'),
    ],
)
def test_every_kind_of_file_gives_the_same_texts(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_texts(tmp_path / name) == TEXTS


@pytest.mark.parametrize("container_type", [list, tuple, pd.Series, np.array])
def test_texts_in_memory_are_unchanged(container_type):
    assert read_texts(container_type(TEXTS)) == TEXTS


@pytest.mark.parametrize("blocks", [["Q: a\nA:", "Q: b\nA:"], ["It ran on\nand on.", "End."]])
def test_ambiguous_paragraphs_require_the_split_option(tmp_path, blocks):
    path = tmp_path / "t.txt"
    path.write_text("\n\n".join(blocks))
    with pytest.raises(InvalidSpec, match="lines 1 to 2: blank lines set these apart"):
        read_texts(path)
    assert read_texts(path, split="paragraphs") == blocks
    assert read_texts(path, split="lines") == "\n".join(blocks).split("\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sentence\tanswer\nItaly's is\tRome", "line 1: every line from here holds a tab"),
        ("Set 2\nsentence\tanswer\nItaly's is\tRome", "line 2: every line from here holds a tab"),
        ("apple\ntext\npear", 'line 2: "text" may be a header or one of the texts'),
    ],
)
def test_text_that_resembles_a_table_requires_the_split_option(tmp_path, content, message):
    (path := tmp_path / "t.txt").write_text(content)
    with pytest.raises(InvalidSpec, match=message):
        read_texts(path)
    assert read_texts(path, split="lines") == content.split("\n")


@pytest.mark.parametrize("name", ["t.csv", "t.txt"])
@pytest.mark.parametrize("separator", [",", ", ", ";", "\t", "|"])
def test_a_title_over_an_unknown_header_is_not_a_column(tmp_path, name, separator):
    content = "Prompts\nsentence,answer\nThe capital of Italy is,Rome\n"
    (tmp_path / name).write_text(content.replace(",", separator))
    with pytest.raises(InvalidSpec, match=r"line 2: .* may be a header under a title"):
        read_texts(tmp_path / name)


def test_sentences_that_all_hold_a_comma_are_one_column(tmp_path):
    texts = ["Today, the capital of Italy is", "Well, then", "Yes, it is."]
    (tmp_path / "t.csv").write_text("\n".join(["Prompts", *texts]))
    assert read_texts(tmp_path / "t.csv") == texts


def test_an_empty_list_is_refused():
    with pytest.raises(InvalidSpec, match="no rows"):
        read_texts([])


@pytest.mark.parametrize("empty_value", ["", None])
def test_an_empty_item_in_a_list_is_refused_so_that_no_text_changes_its_index(empty_value):
    for container_type in (list, pd.Series):
        with pytest.raises(InvalidSpec, match=r"\[1\]: "):
            read_texts(container_type(["a", empty_value, "b"]))
