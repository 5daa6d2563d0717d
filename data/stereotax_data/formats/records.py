"""Reads formats with named fields: JSON, JSON Lines, Parquet, lists of dicts and DataFrames."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from stereotax_data.formats.files import (
    MAX_ROWS,
    check_byte_count,
    check_row_count,
    describe_json_error,
    read_bytes,
)
from stereotax_data.formats.headers import ColumnSpec, RawTable
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.base import build_unique_dict, describe_duplicate_key, to_python

_MAX_SPARSITY = 50
"""The most cells that a large table may have for each value in its records."""


class JsonNumber(str):
    """A JSON number as it was written."""


class JsonCell(str):
    """The JSON text of a list or an object, as opposed to a string that looks like one."""


_DECODER = json.JSONDecoder(
    object_pairs_hook=build_unique_dict, parse_float=JsonNumber, parse_int=JsonNumber
)


def parse_json(text: str, location: str, is_whole_file: bool = False) -> Any:
    """Numbers are returned as `JsonNumber`, so that `1.50` keeps its spelling."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        location += f", line {error.lineno}" * is_whole_file
        raise InvalidSpec(f"{location}: {describe_json_error(error)}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidSpec(f"{location}: not valid JSON: {error}") from None


def read_json(text: str, name: str, spec: ColumnSpec) -> RawTable:
    """One JSON document, or one on each line, whatever the file's suffix."""
    lines = text.split("\n")
    line_indices = [i for i, line in enumerate(lines) if line.strip()]
    if not line_indices:
        raise InvalidSpec(f"{name}: the file is empty")
    if len(line_indices) > 1 and _is_json(lines[line_indices[0]]):
        check_row_count(len(line_indices), name)
        locations = [f"{name}, line {i + 1}" for i in line_indices]
        items = [
            _spell_constants(parse_json(lines[i], location))
            for i, location in zip(line_indices, locations, strict=True)
        ]
        return _build_table(items, locations, name, spec)
    document = parse_json(text, name, is_whole_file=True)
    items = _extract_rows(document, name, spec) if isinstance(document, dict) else document
    items = list(map(_spell_constants, items if isinstance(items, list) else [items]))
    check_row_count(len(items), name)
    return _build_table(items, [f"{name}, item {i + 1}" for i in range(len(items))], name, spec)


def _spell_constants(item: Any) -> Any:
    """Python would spell a row's `true` as `True`, and its `Infinity` as `inf`."""
    if not isinstance(item, dict):
        return item
    return {
        key: json.dumps(value) if isinstance(value, bool) or value in (inf, -inf) else value
        for key, value in item.items()
    }


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _extract_rows(document: dict[str, Any], name: str, spec: ColumnSpec) -> list[Any]:
    """`document` wraps a list of rows, maps names to columns, or is the only row."""
    list_keys = [key for key, value in document.items() if isinstance(value, list)]
    table_keys = [key for key in list_keys if _has_known_rows(document[key], spec)]
    other_names = spec.resolve_names(key for key in document if key not in table_keys)
    is_wrapper = table_keys and {*other_names}.isdisjoint([*spec.required, "text"])
    if is_wrapper or not spec.count_known(document):
        if document.keys() >= {"columns", "data"}:
            raise InvalidSpec(f'{name}: rows without field names; save with orient="records"')
        list_keys = table_keys or list_keys
        if len(list_keys) > 1:
            raise InvalidSpec(
                f'{name}: "{list_keys[0]}" and "{list_keys[1]}" are both lists; keep one'
            )
        return list(document[list_keys[0]]) if list_keys else [document]
    columns = [
        dict(enumerate(value)) if isinstance(value, list) else value for value in document.values()
    ]
    is_chat_or_ids = document.keys() & {"messages", "token_ids"}  # their lists are not columns
    if is_chat_or_ids or not all(isinstance(column, dict) for column in columns):
        for key, value in zip(spec.resolve_names(document), document.values(), strict=True):
            if key in (*spec.required[:1], "text") and isinstance(value, list | dict):
                raise InvalidSpec(f'{name}: "{key}" holds many values; save a list of objects')
        return [document]
    if any(column.keys() != columns[0].keys() for column in columns):
        raise InvalidSpec(f"{name}: its columns differ in length; save a list of objects")
    return [
        {key: column[row] for key, column in zip(document, columns, strict=True)}
        for row in columns[0]
    ]


def _has_known_rows(items: list[Any], spec: ColumnSpec) -> bool:
    return any(isinstance(item, dict) and spec.count_known(item) for item in items[:1])


def read_items(items: Sequence[Any], spec: ColumnSpec) -> RawTable:
    check_row_count(len(items), "list")
    return _build_table(items, [f"list[{i}]" for i in range(len(items))], "list", spec)


def read_parquet(path: Path, spec: ColumnSpec) -> RawTable:
    try:
        file = pq.ParquetFile(pa.BufferReader(read_bytes(path)))
        metadata = file.metadata
        check_row_count(metadata.num_rows, str(path))
        sizes = (metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
        check_byte_count(sum(sizes), f"{path}, unpacked")
        items = list(map(_spell_constants, file.read().to_pylist()))
    except (pa.ArrowException, OSError) as error:
        raise InvalidSpec(f"{path}: not a readable Parquet file ({error!s:.100})") from None
    locations = [f"{path}, row {i + 1}" for i in range(len(items))]
    return _build_table(items, locations, str(path), spec)


def _build_table(
    items: Sequence[Any], locations: list[str], name: str, spec: ColumnSpec
) -> RawTable:
    """A string item is a row's `text`, if `spec` has that column."""
    records = []
    names_by_keys: dict[tuple[str, ...], list[str]] = {}
    for item, location in zip(items, locations, strict=True):
        if isinstance(item, str) and spec.count_known(["text"]):
            item = {"text": item}
        if not isinstance(item, Mapping):
            raise InvalidSpec(f"{location}: expected an object with named fields, not {item!r:.60}")
        if (keys := tuple(map(str, item))) not in names_by_keys:
            names_by_keys[keys] = spec.resolve_names(keys)
        fields = zip(names_by_keys[keys], item.values(), strict=True)
        record = {column: format_cell(value, location) for column, value in fields}
        if len(record) < len(item):
            duplicate_name = Counter(names_by_keys[keys]).most_common(1)[0][0]
            raise InvalidSpec(f"{location}: {describe_duplicate_key(duplicate_name)}")
        records.append(record)
    header = list(dict.fromkeys(key for record in records for key in record))
    if len(header) * len(records) > max(_MAX_SPARSITY * sum(map(len, records)), MAX_ROWS):
        raise InvalidSpec(f"{name}: {len(header):,} different fields; give the rows the same ones")
    rows = [[record.get(key, "") for key in header] for record in records]
    return RawTable(name, header, list(zip(locations, rows, strict=True)), is_typed=True)


def read_frame(frame: pd.DataFrame) -> RawTable:
    """An index with a name is a column too."""
    check_row_count(len(frame), "DataFrame")
    locations = [f"DataFrame.iloc[{i}]" for i in range(len(frame))]
    if index_names := [name for name in frame.index.names if name not in (None, *frame.columns)]:
        frame = frame.reset_index(index_names)
    columns = []
    header = [str(name) for name in frame.columns]
    for _, column in frame.items():
        # A missing value makes pandas store integers as floats.
        if column.dtype.kind == "f" and column.hasnans and (column.dropna() % 1 == 0).all():
            column = column.map("{:.0f}".format, na_action="ignore")
        columns.append(list(map(format_cell, column.array, locations)))
    rows = [(location, cells) for location, *cells in zip(locations, *columns, strict=True)]
    return RawTable("DataFrame", header, rows)


def format_cell(value: Any, location: str) -> str:
    if isinstance(value, Mapping | list | tuple | np.ndarray | BaseModel):
        try:
            return JsonCell(_dump_json(value))
        except (TypeError, RecursionError) as error:
            raise InvalidSpec(f"{location}: a cell cannot be written as JSON: {error}") from None
    if isinstance(value, bytes | set | frozenset):
        raise InvalidSpec(f"{location}: {value!r:.60} is not text; give a str or a list")
    text = str(value) if isinstance(value, str) or not pd.isna(value) else ""
    if not text.isascii() and text.encode(errors="ignore").decode() != text:
        raise InvalidSpec(f"{location}: {text!r:.60} holds half of a Unicode character; remove it")
    return text


def _dump_json(value: Any) -> str:
    value = value.model_dump(mode="json") if isinstance(value, BaseModel) else to_python(value)
    if isinstance(value, Mapping):
        entries = (f"{_dump_json(str(key))}: {_dump_json(item)}" for key, item in value.items())
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_dump_json, value)) + "]"
    return str(value) if isinstance(value, JsonNumber) else json.dumps(value, ensure_ascii=False)
