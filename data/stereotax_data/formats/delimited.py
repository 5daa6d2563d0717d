"""Reads CSV and TSV. The separator is that which gives the header the most known names."""

import csv
import re
from collections.abc import Sequence
from io import StringIO
from itertools import chain, islice
from typing import NamedTuple

from stereotax_data.formats.files import MAX_BYTES, check_row_count
from stereotax_data.formats.headers import (
    HEADER_SEARCH_ROWS,
    ColumnSpec,
    HeaderScore,
    RawTable,
    Row,
    build_table,
    count_non_empty,
    find_header,
)
from stereotax_schemas.errors import InvalidSpec

_NO_SEPARATOR = "\0"
"""For a table of one column, where a comma is text. `read_text` rejects a file with a NUL."""
_SEPARATORS = f"{_NO_SEPARATOR},;\t|"
_COLUMN_NAME = re.compile(r"(?!\d)[\w.()/#-]+( [\w.()/#-]+){0,2}(?<!\.)")
_QUOTED_CELL = re.compile(r'"([^"]|"")*"')


class _Record(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]


class _HeaderCandidate(NamedTuple):
    score: HeaderScore
    column_count: int
    line_index: int
    separator: str


def read_delimited(text: str, name: str, spec: ColumnSpec, quoting: str | None) -> RawTable:
    """`quoting` is "csv", "literal", or None to reject quotes that are ambiguous."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    check_row_count(text.count("\n") - 1, name)
    lines, separators = StringIO(text).readlines(), _SEPARATORS
    if lines and (match := re.fullmatch(r'"?sep=(.)"?[,;\t]*\n', lines[0], re.IGNORECASE)):
        separators, lines[0] = match[1], "\n"
    non_empty_lines = (item for item in enumerate(lines) if item[1].strip(' ,;\t"\n'))
    first_lines = dict(islice(non_empty_lines, HEADER_SEARCH_ROWS))
    if not first_lines:
        raise InvalidSpec(f"{name}: the file is empty")

    candidates = [_find_header_line(first_lines, separator, spec) for separator in separators]
    header = max(candidates, key=lambda each: (each.score, each.column_count))
    if header.separator == _NO_SEPARATOR:
        body_lines = {i: line for i, line in first_lines.items() if i > header.line_index}
        _check_single_column(body_lines, name)
    return build_table(_parse_rows(lines, header.line_index, header.separator, name, quoting), spec)


def _split_line(line: str, separator: str) -> list[str]:
    """One line is parsed alone, so that a stray quote in a title affects no other."""
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _find_header_line(lines: dict[int, str], separator: str, spec: ColumnSpec) -> _HeaderCandidate:
    rows = [_split_line(lines.get(index, ""), separator) for index in range(max(lines) + 1)]
    if not any(map(count_non_empty, rows)):
        return _HeaderCandidate(HeaderScore(0, 0), 0, min(lines), separator)
    score, line_index = find_header(rows, spec)
    return _HeaderCandidate(score, len(rows[line_index]), line_index, separator)


def _check_single_column(body_lines: dict[int, str], name: str) -> None:
    """A header such as "Prompts" may be the title of a table whose columns have unknown names."""
    for separator in _SEPARATORS[1:]:
        rows = {index: _split_line(line, separator) for index, line in body_lines.items()}
        wide_indices = [index for index, cells in rows.items() if len(cells) > 1]
        if len(wide_indices) < 2 or 2 * len(wide_indices) <= len(rows):
            continue
        index = wide_indices[0]
        names = [cell.strip() for cell in rows[index] if cell.strip()]
        if len(names) > 1 and all(map(_COLUMN_NAME.fullmatch, names)):
            raise InvalidSpec(
                f"{name}, line {index + 1}: {body_lines[index].strip()!r:.60} may be a header "
                "under a title, or a value; remove the title and check the columns' names, or put "
                "the whole line in double quotes"
            )


def _has_spaced_separators(lines: Sequence[str], separator: str) -> bool:
    """Whether the file is typed as `a, b, c` throughout, so that the spaces belong to no value."""
    if not re.fullmatch(r"\S(.*\S)?\n?", lines[0]) or f" {separator}" in lines[0]:
        return False
    text_outside_quotes = re.sub(r'"[^"]*"', " x", "".join(lines))
    unspaced_pattern = re.escape(separator) + f"[^ \n{re.escape(separator)}]"
    return f"{separator} " in lines[0] and not re.search(unspaced_pattern, text_outside_quotes)


def _parse_rows(
    lines: list[str], start: int, separator: str, name: str, quoting: str | None
) -> list[Row]:
    """The rows from the header, which is `lines[start]`."""
    has_tsv_suffix = name.lower().endswith((".tsv", ".tab"))
    is_tsv = separator == "\t" or (separator == _NO_SEPARATOR and has_tsv_suffix)
    is_spaced = _has_spaced_separators(lines[start:], separator)
    reader = csv.reader(
        lines[start:],
        delimiter=separator,
        skipinitialspace=is_spaced,
        strict=True,
        quoting=csv.QUOTE_NONE if quoting == "literal" else csv.QUOTE_MINIMAL,
    )
    records: list[_Record] = []
    line_number = start + 1
    try:
        for cells in reader:
            records.append(_Record(line_number, start + reader.line_num, cells))
            line_number = start + reader.line_num + 1
    except csv.Error:
        if is_tsv and not quoting and _is_unquoted_table(lines[start:], separator):
            return _parse_rows(lines, start, separator, name, "literal")
        raise InvalidSpec(
            f"{name}, line {line_number}: a cell opens with a double quote but does not end with "
            'one; put the whole cell in quotes and double those inside it ("""Hi,"" she said"), '
            f'or read "{name}#quotes=literal" if every quote in the file is text'
        ) from None

    if not quoting and (record := _find_ambiguous_record(records, lines, separator, is_spaced)):
        raise InvalidSpec(
            f"{name}, lines {record.first_line} to {record.last_line}: double quotes make these "
            f'one row, but each is also a valid row by itself; read "{name}#quotes=csv" if they '
            f'are one row, or "{name}#quotes=literal" if the quotes are text'
        )
    if len(records[0].cells) == 1:
        for record in records:
            if record.cells == [""]:
                raise InvalidSpec(
                    f"{name}, line {record.first_line}: the text is empty; fill it in or remove it"
                )
    return [(f"{name}, line {record.first_line}", record.cells) for record in records]


def _is_unquoted_table(lines: list[str], separator: str) -> bool:
    """Whether all rows have one width and no cell is quoted, as in a TSV file of `cut` or `awk`."""
    rows = [line.removesuffix("\n").split(separator) for line in lines]
    is_rectangular = len({len(cells) for cells in rows if count_non_empty(cells)}) == 1
    return is_rectangular and not any(map(_QUOTED_CELL.fullmatch, chain.from_iterable(rows)))


def _find_ambiguous_record(
    records: list[_Record], lines: list[str], separator: str, is_spaced: bool
) -> _Record | None:
    """The first multi-line record that may be several rows, merged by two stray quotes.

    Its lines must split into rows that resemble the file's others: as wide, and with a leading
    space only in a column that has one elsewhere. So `a, b` in prose is not taken for two cells.
    """
    multiline_records = [each for each in records[1:] if each.last_line > each.first_line]
    column_count = len(records[0].cells)
    if not multiline_records or (column_count == 1 and _is_quoted_consistently(records, lines)):
        return None
    spaced_columns = {
        index
        for record in records
        for index, cell in enumerate(record.cells)
        if is_spaced or separator == "\t" or not index or cell.startswith(" ")
    }
    for record in multiline_records:
        for index, cell in enumerate(record.cells):
            rows = [line.split(separator) for line in cell.split("\n")]
            rows[0][:0] = record.cells[:index]
            rows[-1] += record.cells[index + 1 :]
            rows = [row for row in rows if len(row) > 1 or row[0].strip()]
            is_split = len(rows) > 1 and all(len(row) == column_count for row in rows)
            if is_split and spaced_columns.issuperset(
                column for row in rows for column, text in enumerate(row) if text.startswith(" ")
            ):
                return record
    return None


def _is_quoted_consistently(records: list[_Record], lines: list[str]) -> bool:
    """For one column, where any line is a valid row: whether a CSV writer produced the quotes.

    A writer leaves no quote in an unquoted cell, and one pair of quotes alone is no evidence.
    """
    quote_count = 0
    for first_line, _, cells in records:
        is_quoted, inner_count = lines[first_line - 1].startswith('"'), "".join(cells).count('"')
        if inner_count and not is_quoted:
            return False
        quote_count += 2 * (is_quoted + inner_count)
    return quote_count > 2
