"""`read_table` gives the same rows for every format, or an error with the file and line."""

import datetime
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stereotax_data.formats import files
from stereotax_data.tables import read_list, read_table
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.table_formats import convert_table

CLEAN = 'operand,answer,note\n007,1.50,NA\n Côte,"a, b; ""c""",\n'
ROWS = [
    {"operand": "007", "answer": "1.50", "note": "NA"},
    {"operand": " Côte", "answer": 'a, b; "c"', "note": ""},
]
SEMICOLONS = 'operand;answer;note\n007;1.50;NA\n Côte;"a, b; ""c""";\n'
OBJECTS = [
    '{"Operand": "007", "answer": 1.50, "note": "NA"}',
    r'{"operand": " Côte", "answer": "a, b; \"c\"", "note": null}',
]


def read_grid_table(source):
    return read_table(source, ["operand", "answer"], aliases={"operand": ["entity name"]})


def write_file(directory, name, content):
    path = directory / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_workbook(directory, **sheets):
    """A cell is a value, or a value and its number format."""
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row_number, row in enumerate(rows, 1):
            for column_number, cell in enumerate(row, 1):
                value, number_format = cell if isinstance(cell, tuple) else (cell, None)
                sheet.cell(row_number, column_number, value)
                if number_format:
                    sheet.cell(row_number, column_number).number_format = number_format
    book.save(directory / "t.xlsx")
    return directory / "t.xlsx"


FILE_VARIANTS = {
    "clean.csv": CLEAN,
    "mark.CSV": "\ufeff" + CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "sep.csv": "\ufeffsep=;\r\n" + SEMICOLONS,
    "tabs.txt": 'operand\tanswer\tnote\n007\t1.50\tNA\n Côte\ta, b; "c"\t',
    "empty-rows.csv": "\n,,\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "empty-columns.csv": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "header.csv": CLEAN.replace("operand,answer,note", " OPERAND , Answer,Note "),
    "alias.csv": CLEAN.replace("operand", "Entity-Name"),
    "title.csv": '"My grid, 2nd; draft\nAnswer\n\n' + CLEAN,
    "row-numbers.csv": "".join(f"{i or ''},{x}\n" for i, x in enumerate(CLEAN.splitlines())),
    "list.json": f"\ufeff[{','.join(OBJECTS)}]",
    "wrapped.json": f'{{"version": 1, "tags": ["a"], "rows": [{",".join(OBJECTS)}]}}',
    "columns.json": pd.DataFrame(ROWS).to_json(),
    "lines.jsonl": "\r\n\r\n".join(OBJECTS),
    "lines.json": "\n".join(OBJECTS),
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name):
    assert (
        read_grid_table(write_file(tmp_path, name, FILE_VARIANTS[name])).to_dict("records") == ROWS
    )


@pytest.mark.parametrize("separator", [", ", "; "])
def test_a_space_after_every_separator_belongs_to_no_value(tmp_path, separator):
    text = 'operand|answer\na|"b, c"\nd|e\n'.replace("|", separator)
    text += f'f{separator[0]}"g"'
    assert list(read_grid_table(write_file(tmp_path, "t.csv", text))["answer"]) == [
        "b, c",
        "e",
        "g",
    ]


def test_a_space_before_every_answer_stays_under_a_plain_header(tmp_path):
    assert list(
        read_grid_table(write_file(tmp_path, "t.csv", "operand,answer\na, b\n"))["answer"]
    ) == [" b"]


def test_in_a_single_column_a_comma_is_text(tmp_path):
    path = write_file(tmp_path, "t.csv", 'text\nOne, two; three\n"Four, five"\n')
    assert list(read_table(path, ["text"])["text"]) == ["One, two; three", "Four, five"]


def test_a_value_that_looks_like_a_column_name_is_not_taken_for_the_header(tmp_path):
    path = write_file(tmp_path, "t.csv", "sentence,kind\nHello,text\nBye,image\n")
    with pytest.raises(InvalidSpec, match='line 1: no column "text"; it has sentence, kind'):
        read_table(path, ["text"])


def test_the_index_is_each_rows_location_and_absent_optional_columns_are_empty(tmp_path):
    path = write_file(tmp_path, "t.csv", 'Title\nmore,answer\nx,"two\r\nlines"\n\ny,b\n')
    table = read_table(path, ["answer"], ["aliases"])
    assert list(table.index) == [f"{path}, line 3", f"{path}, line 6"]
    assert list(table.columns) == ["answer", "aliases", "more"]
    assert table.to_numpy().tolist() == [["two\nlines", "", "x"], ["b", "", "y"]]


INVALID_FILES = [
    ("t.csv", CLEAN.encode("cp1252"), "line 3: not UTF-8"),
    ("t.csv", CLEAN.encode("utf-16"), "line 1: not UTF-8"),
    ("t.csv", "operand,answer".encode("utf-16-le"), "line 1: not UTF-8"),
    ("t.csv", "\n", "the file is empty"),
    ("t.csv", "operand,answer\n", "line 1: the table has no rows"),
    ("t.csv", CLEAN + "a,b,c,d\n", "line 4: cell 4, 'd', is under no column name"),
    ("t.csv", CLEAN + "a,b\n", "line 4: only 2 of the header's 3 cells"),
    ("t.csv", CLEAN + 'a,"b,c\nd,e,f\n', "line 4: a cell opens with a double quote"),
    ("t.csv", CLEAN + "a, ,c\n", 'line 4: "answer" is empty'),
    ("t.csv", CLEAN + CLEAN, "line 4: the header again"),
    ("t.csv", CLEAN.replace("note", "Answer"), '"answer" and "Answer" both name the column'),
    ("t.csv", CLEAN.replace("answer", "anwser"), 'no column "answer"; did you mean "anwser"'),
    ("t.csv", CLEAN + "a\0,b,c\n", "line 4: not UTF-8 text .byte 0x00"),
    ("t.csv", f"```csv\n{CLEAN}```\n", "inside a Markdown fence"),
    ("t.json", '[\n{"operand": "a",}]', "line 2: not valid JSON: .*trailing comma"),
    ("t.jsonl", "\n".join(["// mine", *OBJECTS]), "line 1: not valid JSON: JSON has no comments"),
    ("t.json", str(ROWS), "strings take double quotes"),
    ("t.json", '[{"operand": "a", "operand": "b"}]', 'the key "operand" is given twice'),
    ("t.json", '[{"operand": "a", "Operand": "b"}]', 'item 1: the key "operand" is given twice'),
    ("t.json", '{"operand": ["a", "b"], "answer": ["c"]}', "columns differ in length"),
    ("t.json", r'[{"operand": "\ud83d", "answer": "b"}]', "half of a Unicode character"),
    ("t.json", "[" * 100_000, "not valid JSON"),
    ("t.jsonl", OBJECTS[0] + "\n\n[1]", "line 3: expected an object"),
    ("t.xlsx", CLEAN, "not a readable Excel workbook"),
    ("t.xls", CLEAN, "save it as .csv, .xlsx or .json"),
]


@pytest.mark.parametrize(
    ("name", "content", "message"), INVALID_FILES, ids=[case[2] for case in INVALID_FILES]
)
def test_an_error_names_its_file_and_line(tmp_path, name, content, message):
    path = write_file(tmp_path, name, content)
    with pytest.raises(InvalidSpec, match=message) as error:
        read_grid_table(path)
    assert str(error.value).startswith(str(path))


def test_the_error_for_a_missing_file_has_its_path(tmp_path):
    with pytest.raises(InvalidSpec, match=r"none\.csv: No such file"):
        read_grid_table(tmp_path / "none.csv")


def test_frames_and_dicts_become_text():
    assert read_grid_table(ROWS).to_dict("records") == ROWS
    assert read_grid_table(pd.DataFrame(ROWS).set_index("operand")).to_dict("records") == ROWS
    frame = pd.DataFrame({"operand": [1, 2], "answer": [["a"], 0.5], "note": [7, None]})
    assert read_grid_table(frame).to_numpy().tolist() == [["1", "a", "7"], ["2", "0.5", ""]]
    assert list(read_grid_table(frame.assign(note=[["b"], None]))["note"]) == ['["b"]', ""]
    with pytest.raises(InvalidSpec, match=r'iloc\[1\]: "answer" is empty.*keep_default_na'):
        read_grid_table(frame.assign(answer=["a", None]))


def test_a_workbook_gives_the_text_that_excel_shows(tmp_path):
    grid = [
        ["My grid", datetime.date(2020, 1, 2)],
        [],
        [None, "Operand", "Answer", None, "note"],
        [None, (7, "000"), (1.5, "0.00"), None, "NA"],
        [],
        [None, " Côte", 'a, b; "c"'],
        [None, (1234.5, "#,##0.00"), (-0.25, "0%"), None, 0.1 + 0.2],
        [None, 12, True, None, 100.0],
    ]
    table = read_grid_table(write_workbook(tmp_path, Notes=[["Read me"]], Grid=grid))
    assert table[:2].to_dict("records") == ROWS
    assert table[2:].to_numpy().tolist() == [["1,234.50", "-25%", "0.3"], ["12", "TRUE", "100"]]
    assert table.index[1].endswith('t.xlsx, sheet "Grid", row 6')


def test_a_merged_cell_counts_for_each_of_its_rows(tmp_path):
    path = write_workbook(tmp_path, Grid=[["operand", "answer"], ["a", "b"], [None, "c"]])
    book = openpyxl.load_workbook(path)
    book["Grid"].merge_cells("A2:A3")
    book.save(path)
    assert list(read_grid_table(path)["operand"]) == ["a", "a"]


def test_a_formula_gives_its_saved_value(tmp_path):
    path = write_workbook(tmp_path, Grid=[["operand", "answer"], ["a", "=1+1"]])
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "new.xlsx", "w") as new:
        for name in old.namelist():
            part = old.read(name).replace(b"<v />", b"<v></v>").replace(b"<v/>", b"<v></v>")
            new.writestr(name, part.replace(b"<v></v>", b"<v>2</v>"))
    assert list(read_grid_table(tmp_path / "new.xlsx")["answer"]) == ["2"]


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (datetime.date(2020, 1, 2), "turned cell B2 into a date"),
        ("=1+1", "cell B2 is a formula with no saved value"),
        ("#N/A", "cell B2 holds Excel's error #N/A"),
        ((1.234, "0.00"), "holds 1.234, which its format '0.00' shows as something else"),
        ((0.5, "# ?/?"), "shows as something else"),
        (12345678901234567, "past Excel's 15 digits"),
    ],
)
def test_a_cell_that_excel_changed_is_refused(tmp_path, cell, message):
    with pytest.raises(InvalidSpec, match=f"row 2: .*{message}"):
        read_grid_table(write_workbook(tmp_path, Grid=[["operand", "answer"], ["a", cell]]))


def test_two_matching_sheets_require_a_sheet_name(tmp_path):
    header = ["operand", "answer"]
    path = write_workbook(tmp_path, Old=[header, ["a", "b"]], New=[header, ["c", "d"]])
    with pytest.raises(InvalidSpec, match='sheets "Old" and "New" both have the columns'):
        read_grid_table(path)
    assert list(read_grid_table(f"{path}#New")["answer"]) == ["d"]
    with pytest.raises(InvalidSpec, match='no sheet "Neww"; did you mean "New"'):
        read_grid_table(f"{path}#Neww")


def test_input_past_the_limits_is_refused(tmp_path, monkeypatch):
    with pytest.raises(InvalidSpec, match="limit of 1,000,000 rows"):
        read_grid_table(write_file(tmp_path, "t.csv", "operand,answer\n" + "a,b\n" * 1_000_001))
    monkeypatch.setattr(files, "MAX_BYTES", 2**20)
    with pytest.raises(InvalidSpec, match="limit of 1 MiB"):
        read_grid_table(tmp_path / "t.csv")
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("sheet.xml", " " * 2**21)
    with pytest.raises(InvalidSpec, match="unpacked: larger than the limit"):
        read_grid_table(tmp_path / "t.xlsx")


def test_a_list_is_json_or_split_at_bars(tmp_path):
    assert read_list("US | U.S.A., the|", "here") == ["US", "U.S.A., the"]
    assert read_list("", "here") == []
    path = write_file(tmp_path, "t.json", '[{"aliases": [" a|b", 1.50]}]')
    assert read_list(read_table(path, ["aliases"])["aliases"].iloc[0], "here") == [" a|b", "1.50"]
    for cell in ("['a', 'b']", "[null]"):
        with pytest.raises(InvalidSpec, match=r"^here: "):
            read_list(cell, "here")


def test_an_exported_csv_keeps_its_escapes_and_exported_json_is_exact(tmp_path):
    texts = ["=1+1", "'Tis", " Rome"]
    pq.write_table(pa.table({"text": texts}), tmp_path / "t.parquet")
    for table_format, expected in (("csv", ["'=1+1", "''Tis", " Rome"]), ("json", texts)):
        data = b"".join(convert_table((tmp_path / "t.parquet").read_bytes(), table_format))
        assert (
            list(read_table(write_file(tmp_path, f"t.{table_format}", data), ["text"])["text"])
            == expected
        )
