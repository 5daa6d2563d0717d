"""Reads Excel workbooks. A cell gives the text that Excel displays."""

import re
import warnings
from collections import defaultdict
from decimal import Decimal
from io import BytesIO
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from stereotax_data.formats.files import check_byte_count, read_bytes
from stereotax_data.formats.headers import (
    ColumnSpec,
    InvalidCell,
    RawTable,
    Row,
    build_table,
    count_non_empty,
    find_header,
)
from stereotax_schemas.errors import InvalidSpec, suggest_name

_EXCEL_PRECISION = 15  # significant digits
_NUMBER_FORMAT = re.compile(r"(?P<commas>#,##)?(?P<integer>0+)(\.(?P<decimals>0+))?(?P<percent>%?)")
_FORMAT_AS_TEXT_HINT = "format the column as Text and type it again"


def read_workbook(path: Path, sheet: str | None, spec: ColumnSpec) -> RawTable:
    """The named sheet, or else the one visible sheet that has the columns of `spec`."""
    data = read_bytes(path)
    workbook = _load_workbook(data, path, data_only=False)
    sheets = [
        each
        for each in workbook.worksheets
        if (each.title == sheet if sheet else each.sheet_state == "visible")
    ]
    if sheet and not sheets:
        raise InvalidSpec(f'{path}: no sheet "{sheet}"; {suggest_name(sheet, workbook.sheetnames)}')
    has_formulas = any(
        cell.data_type == "f" for each in sheets for cell in _list_non_empty_cells(each)
    )
    cached_values = _load_workbook(data, path, data_only=True) if has_formulas else workbook

    tables: dict[str, list[Row]] = {}
    for each in sheets:
        if rows := _read_rows(each, cached_values[each.title], f'{path}, sheet "{each.title}"'):
            tables[each.title] = rows[find_header([cells for _, cells in rows], spec)[1] :]
    if not tables:
        raise InvalidSpec(f"{path}: the {'sheet' if sheet else 'workbook'} is empty")
    matching_titles = [
        title
        for title, ((_, header), *_) in tables.items()
        if {*spec.required} <= {*spec.resolve_names(header)}
        and (spec.count_known(header) or not spec.optional)
    ]
    if len(matching_titles) > 1:
        raise InvalidSpec(
            f'{path}: sheets "{matching_titles[0]}" and "{matching_titles[1]}" both have the '
            f'columns; name one, as in "{path}#{matching_titles[0]}"'
        )
    closest_title = max(tables, key=lambda title: spec.count_known(tables[title][0][1]))
    return build_table(tables[matching_titles[0] if matching_titles else closest_title], spec)


def _load_workbook(data: bytes, path: Path, data_only: bool) -> Any:
    from openpyxl import load_workbook

    try:
        with ZipFile(BytesIO(data)) as archive:
            unpacked_size = sum(part.file_size for part in archive.infolist())
        check_byte_count(unpacked_size, f"{path}, unpacked")
        with warnings.catch_warnings(action="ignore"):  # about styling that openpyxl leaves out
            return load_workbook(BytesIO(data), data_only=data_only, keep_links=False)
    except InvalidSpec:
        raise
    except Exception as error:  # a damaged file raises any error of the zip or XML parser
        raise InvalidSpec(
            f"{path}: not a readable Excel workbook ({error!s:.100}); "
            "save it as .xlsx without a password, or as CSV"
        ) from None


def _list_non_empty_cells(sheet: Any) -> list[Any]:
    # iter_rows would create every cell up to the farthest one that was ever coloured.
    return [cell for cell in sheet._cells.values() if cell.value is not None]


def _read_rows(sheet: Any, cached_values: Any, name: str) -> list[Row]:
    texts: defaultdict[int, dict[int, str]] = defaultdict(dict)
    for cell in _list_non_empty_cells(sheet):
        texts[cell.row][cell.column] = _format_cell(cell, cached_values[cell.coordinate])
    for merged in sheet.merged_cells.ranges:  # a merged cell has its value in each of its rows
        text = texts[merged.min_row].get(merged.min_col, "")
        for row in range(merged.min_row + 1, merged.max_row + 1):
            if count_non_empty(texts.get(row, {}).values()):
                texts[row][merged.min_col] = text
    columns = sorted({column for cells in texts.values() for column in cells})
    rows = [
        (f"{name}, row {row}", [texts[row].get(column, "") for column in columns])
        for row in sorted(texts)
    ]
    return [row for row in rows if count_non_empty(row[1])]


def _format_cell(formula_cell: Any, cell: Any) -> str:
    value, cell_name = cell.value, f"cell {cell.coordinate}"
    if value is None:
        if cell.data_type == "str":  # a formula whose value is empty text
            return ""
        return InvalidCell(
            f"{cell_name} is a formula with no saved value, {formula_cell.value!s:.60}; open the "
            f"file in Excel and save it, or if it is meant as text, {_FORMAT_AS_TEXT_HINT}"
        )
    if cell.data_type == "e":
        return InvalidCell(
            f"{cell_name} holds Excel's error {value}; correct it, or {_FORMAT_AS_TEXT_HINT}"
        )
    if isinstance(value, str):
        return value.replace("_x000D_\n", "\n").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return InvalidCell(
            f"Excel has turned {cell_name} into a date or time, {value}; {_FORMAT_AS_TEXT_HINT}"
        )
    return _format_number(Decimal(f"{value:.{_EXCEL_PRECISION}g}"), cell.number_format, cell_name)


def _format_number(number: Decimal, number_format: str, cell_name: str) -> str:
    if number.adjusted() >= _EXCEL_PRECISION:
        return InvalidCell(
            f"{cell_name} is a number past Excel's {_EXCEL_PRECISION} digits, {number}; "
            f"{_FORMAT_AS_TEXT_HINT}"
        )
    if number_format.lower() in ("general", "@"):
        return f"{number:f}"
    if parts := _NUMBER_FORMAT.fullmatch(number_format):
        magnitude = abs(number) * (100 if parts["percent"] else 1)
        text = f"{magnitude:{',' if parts['commas'] else ''}.{len(parts['decimals'] or '')}f}"
        if Decimal(text.replace(",", "")) == magnitude:
            integer_part, point, decimals = text.partition(".")
            integer_part = integer_part.zfill(len(parts["integer"]))
            return f"{'-' * (number < 0)}{integer_part}{point}{decimals}{parts['percent']}"
    return InvalidCell(
        f"{cell_name} holds {number:f}, which its format {number_format!r:.40} shows as something "
        f"else; {_FORMAT_AS_TEXT_HINT}"
    )
