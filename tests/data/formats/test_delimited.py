"""Quotes in CSV and TSV files: multi-line cells are read, and stray quotes merge no rows."""

import pandas as pd
import pytest

from stereotax_data.prompt_files import read_prompts
from stereotax_data.stimuli import read_passages
from stereotax_data.tables import read_table
from stereotax_data.texts import read_texts
from stereotax_schemas.errors import InvalidSpec


@pytest.mark.parametrize(
    ("name", "content", "literal_texts"),
    [
        ("t.tsv", 'text\tanswer\n"Hello\ta\nIt is 5"\tb\n', ['"Hello', 'It is 5"']),
        ("t.txt", 'text\tanswer\nOpen with\t"\nClose with\t"\n', ["Open with", "Close with"]),
        ("t.tsv", 'text\n"Hello\nIt is 5"\n', ['"Hello', 'It is 5"']),
        ("t.csv", 'text\n"Hello\nIt is 5"\nBye\n', ['"Hello', 'It is 5"', "Bye"]),
        ("t.csv", 'text\n"A\nB"\n"C\nD"\nE "F"\n', ['"A', 'B"', '"C', 'D"', 'E "F"']),
        ("t.csv", 'text,answer\n"A,a\nB,b\nC",c\n', ['"A', "B", 'C"']),
        ("t.csv", 'text,answer\n"Hello,a\nIt is 5",c\n', ['"Hello', 'It is 5"']),
        ("t.csv", 'text,answer\n"Hello, a\n\nIt is 5", c\n', ['"Hello', 'It is 5"']),
        ("t.csv", 'text; answer\n"Hello; a\nIt is 5"; c\n', ['"Hello', 'It is 5"']),
        ("t.csv", 'text,answer\nOpen with,"\nClose with,"\n', ["Open with", "Close with"]),
        ("t.csv", 'text,answer\nA,"a\nIt is 5",\n', ["A", 'It is 5"']),
    ],
)
def test_stray_quotes_never_merge_rows(tmp_path, name, content, literal_texts):
    path = tmp_path / name
    path.write_text(content)
    with pytest.raises(InvalidSpec, match=r"lines 2 to \d: double quotes .*#quotes=literal"):
        read_prompts(path)
    assert read_texts(f"{path}#quotes=literal") == literal_texts


def test_a_cell_that_resembles_merged_rows_is_read_with_csv_quotes(tmp_path):
    path = tmp_path / "t.csv"
    pd.DataFrame({"text": ["1,2\n3"], "answer": ["4"]}).to_csv(path, index=False)
    with pytest.raises(InvalidSpec, match="#quotes=csv"):
        read_texts(path)
    corpus = read_passages(f"{path}#quotes=csv")
    assert corpus.texts == ["1,2\n3"] and "SHA-256" in corpus.origin
    with pytest.raises(InvalidSpec, match='expects "csv" or "literal"'):
        read_texts(f"{path}#quotes=none")


@pytest.mark.parametrize(
    "columns",
    [
        {"text": ["Dear Sam, hello\nBye", "a"], "answer": ["b", "c"]},
        {"text": ["Q: a\nA:", "b\n"], "answer": [" b", "\n"]},
        {"text": ["Q: a\nA:", "Q: b\nA:", "c"]},
        {"text": ["One\ntwo", "Three, four"]},
        {"text": ['She said "hi"\nand left']},
    ],
)
def test_a_multiline_cell_that_pandas_wrote_is_read(tmp_path, columns):
    pd.DataFrame(columns).to_csv(tmp_path / "t.csv", index=False)
    assert read_table(tmp_path / "t.csv", list(columns)).to_dict("list") == columns


def test_a_quote_is_text_in_a_tsv_file_without_quoted_cells(tmp_path):
    texts = ['"Hi," she said', '"Hello', "Good day"]
    (tmp_path / "t.tsv").write_text("text\tanswer\n" + "".join(f"{text}\ta\n" for text in texts))
    assert read_texts(tmp_path / "t.tsv") == texts


@pytest.mark.parametrize("separator", "\t,")
def test_quoted_cells_keep_their_line_breaks(tmp_path, separator):
    frame = pd.DataFrame({"text": ["Q: a, b\nA: c, d\nQ:", '"Hi"\n'], "answer": ["x\ty", "z"]})
    frame.to_csv(tmp_path / "t.txt", sep=separator, index=False)
    table = read_table(tmp_path / "t.txt", ["text", "answer"])
    assert table.to_dict("list") == frame.to_dict("list")
