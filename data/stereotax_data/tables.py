"""Reads a table of strings from a file, a DataFrame or a list of dicts."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from stereotax_data.cell_values import check_not_serialized, fill_templates, is_exact, unpack_text
from stereotax_data.column_mapping import (
    Columns,
    apply_columns,
    get_source_spec,
    normalize_columns,
)
from stereotax_data.formats.delimited import read_delimited
from stereotax_data.formats.excel import read_workbook
from stereotax_data.formats.files import read_text, split_fragment
from stereotax_data.formats.headers import ColumnSpec, RawTable, count_non_empty
from stereotax_data.formats.records import (
    parse_json,
    read_frame,
    read_items,
    read_json,
    read_parquet,
)
from stereotax_schemas.errors import InvalidSpec

Source = str | PathLike[str] | pd.DataFrame | Sequence[Mapping[str, Any]]
"""A DataFrame, a list of dicts, or a path, which may end in `#Sheet` or `#quotes=…`."""

_EXCEL_SUFFIXES = (".xlsx", ".xlsm")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OTHER_SUFFIXES = (".csv", ".tsv", ".tab", ".parquet")
_UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers", ".gz", ".zip", ".yaml", ".yml")
_MISSING_VALUE_HINT = "; pandas reads NA and None as missing unless keep_default_na=False"


def read_table(
    source: Source,
    required: Sequence[str],
    optional: Sequence[str] = (),
    aliases: Mapping[str, Sequence[str]] | None = None,
    *,
    columns: Columns | None = None,
    text_columns: Collection[str] = ("text", "prompt"),
    answer_columns: Collection[str] = ("answer",),
) -> pd.DataFrame:
    """The `required` columns, the `optional` ones and then all others, with every cell a `str`.

    No required cell is empty, and an optional column that the source lacks is all "". `aliases`
    gives a column's other names, and `columns` is the user's renaming. Those of the required and
    optional columns that are in `text_columns` or `answer_columns` hold one text; in any other, a
    list or an object is its JSON. The index has each row's source location, such as
    `grid.csv, line 7`, for error messages.
    """
    _, names, rows, is_typed = read_raw_table(
        source, ColumnSpec(required, optional, aliases or {}), columns
    )
    scalar_names = {*text_columns, *answer_columns} & {*required, *optional}
    scalar_columns = [(index, name) for index, name in enumerate(names) if name in scalar_names]
    required_columns = [(names.index(name), name) for name in required]
    join_index = names.index("join") if "join" in names else None
    for location, cells in rows:
        is_literal = is_typed or (join_index is not None and is_exact(cells[join_index]))
        try:
            for index, name in scalar_columns:
                cells[index] = unpack_text(cells[index], name)
                if name in answer_columns and not is_literal:
                    check_not_serialized(cells[index], name)
        except InvalidSpec as error:
            raise InvalidSpec(f"{location}: {error}") from None
        for index, name in required_columns:
            # A line break or a tab is an answer, as it is to `read_prompts`.
            if not cells[index].strip(" \xa0" if name in answer_columns else None):
                hint = _MISSING_VALUE_HINT if isinstance(source, pd.DataFrame) else ""
                raise InvalidSpec(
                    f'{location}: "{name}" is empty; fill it in or remove the row{hint}'
                )
    locations = pd.Index([location for location, _ in rows], name="place")
    table = pd.DataFrame([list(map(str, cells)) for _, cells in rows], locations, names, dtype=str)
    column_order = dict.fromkeys([*required, *optional, *names])
    return table.reindex(columns=list(column_order), fill_value="")


def read_raw_table(source: Source, spec: ColumnSpec, columns: Columns | None) -> RawTable:
    """The rows that are not empty, under a header of distinct names that satisfies `spec`."""
    mapping = {old: spec.resolve_names([new])[0] for old, new in normalize_columns(columns).items()}
    has_texts = "text" in spec.names
    original = _read_source(source, get_source_spec(spec, mapping))
    if not any(count_non_empty(cells) for _, cells in original.rows):
        raise InvalidSpec(f"{original.location}: the table has no rows")
    table = apply_columns(original, mapping) if mapping else original
    names = spec.resolve_names(table.header)
    for name, count in Counter(names).most_common(1):
        if count > 1:
            pairs = zip(table.header, names, strict=True)
            duplicates = " and ".join(f'"{spelling}"' for spelling, each in pairs if each == name)
            raise InvalidSpec(
                f'{table.location}: {duplicates} both name the column "{name}"; keep one'
            )
    # Dropping an empty row would give each later one another index, which is its default id.
    is_indexed = has_texts and "id" not in names
    is_non_empty = [bool(count_non_empty(cells)) for _, cells in original.rows]
    row_count = len(is_non_empty) - is_non_empty[::-1].index(True)
    if is_indexed and not all(is_non_empty[:row_count]):
        location = table.rows[is_non_empty.index(False)][0]
        raise InvalidSpec(f"{location}: the text is empty; fill it in or remove it")
    table = table._replace(header=names, rows=list(compress(table.rows, is_non_empty)))
    if has_texts:
        table = fill_templates(table, original)
    spec.check_required(table.header, table.location)
    return table


def read_list(cell: str, location: str) -> list[str]:
    """A cell's items: a JSON list, exactly, or `a | b` without the spaces around each."""
    if not cell.lstrip().startswith("["):
        return [item.strip() for item in cell.split("|") if item.strip()]
    items = parse_json(cell, f'{location}: {cell!r:.60} (write ["a", "b"] or a|b)')
    if not all(isinstance(item, str) and item for item in items):
        raise InvalidSpec(f"{location}: every item of {cell:.60} must be text or a number")
    return [str(item) for item in items]


def is_table_file(path: Path) -> bool:
    """Whether its suffix or fragment is that of a table format, as opposed to plain text."""
    suffixes = _EXCEL_SUFFIXES + _JSON_SUFFIXES + _UNSUPPORTED_SUFFIXES + _OTHER_SUFFIXES
    return path.suffix.lower() in suffixes or split_fragment(path)[1] is not None


def _read_source(source: Source, spec: ColumnSpec) -> RawTable:
    if isinstance(source, pd.DataFrame):
        return read_frame(source)
    if not isinstance(source, str | PathLike):
        if not isinstance(source, Sequence):
            type_name = type(source).__name__
            raise InvalidSpec(f"source: expected a path, a DataFrame or a list, not {type_name}")
        return read_items(source, spec)
    path, fragment = split_fragment(source)
    if path.suffix.lower() in _EXCEL_SUFFIXES:
        return read_workbook(path, fragment, spec)
    if fragment not in (None, "csv", "literal"):
        raise InvalidSpec(f'{path}: #quotes= expects "csv" or "literal", not {fragment!r:.60}')
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise InvalidSpec(f"{path}: {path.suffix} is not read; save it as .csv, .xlsx or .json")
    if path.suffix.lower() == ".parquet":
        return read_parquet(path, spec)
    if path.suffix.lower() in _JSON_SUFFIXES:
        return read_json(read_text(path), str(path), spec)
    return read_delimited(read_text(path), str(path), spec, fragment)
