"""Converts a result table from Parquet to JSON or CSV."""

import csv
from collections.abc import Iterable, Iterator
from io import StringIO
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic_core import to_json

from stereotax_schemas.gc_pause import pause_gc

TableFormat = Literal["json", "parquet", "csv"]

MEDIA_TYPES: dict[TableFormat, str] = {
    "json": "application/json",
    "parquet": "application/vnd.apache.parquet",
    "csv": "text/csv; charset=utf-8",
}
_BATCH_ROWS = 4096
_MATRIX_TYPES = (pa.int64(), pa.float64(), pa.bool_())


def convert_table(parquet: bytes, table_format: TableFormat) -> Iterator[bytes]:
    """Stream the table in batches of rows."""
    if table_format == "parquet":
        return iter([parquet])
    file = pq.ParquetFile(pa.BufferReader(parquet))
    batches = file.iter_batches(_BATCH_ROWS)
    return (
        _iter_json(batches)
        if table_format == "json"
        else _iter_csv(file.schema_arrow.names, batches)
    )


def to_python_values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Lists become plain lists, and maps plain dicts."""
    matrix = _to_matrix(column)  # NumPy converts twice as fast
    # Asking Arrow for dicts would be four times slower.
    values: list[Any] = column.to_pylist() if matrix is None else matrix.tolist()
    if pa.types.is_map(column.type):
        return [None if pairs is None else dict(pairs) for pairs in values]
    return values


def _to_matrix(column: pa.Array | pa.ChunkedArray) -> NDArray[Any] | None:
    """[rows, length], if `column` has lists of one length, of numbers or booleans and no nulls."""
    if not pa.types.is_list(column.type) or column.type.value_type not in _MATRIX_TYPES:
        return None
    items, lengths = pc.list_flatten(column), pc.unique(pc.list_value_length(column))
    if column.null_count or items.null_count or len(lengths) != 1:
        return None
    return np.asarray(items).reshape(len(column), lengths[0].as_py())


def _iter_json(batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
    yield b"["
    for index, batch in enumerate(batches):
        yield b"," * (index > 0) + _format_json_rows(batch)
    yield b"]"


@pause_gc()
def _format_json_rows(batch: pa.RecordBatch) -> bytes:
    names, rows = batch.schema.names, zip(*map(to_python_values, batch.columns), strict=True)
    records = [dict(zip(names, row, strict=True)) for row in rows]
    return to_json(records, inf_nan_mode="strings")[1:-1]


def _iter_csv(columns: list[str], batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
    yield _format_csv_rows([map(_format_csv_cell, columns)])
    for batch in batches:
        with pause_gc():
            lines = _format_csv_rows(zip(*map(_format_csv_column, batch.columns), strict=True))
        yield lines


def _format_csv_rows(rows: Iterable[Iterable[Any]]) -> bytes:
    text = StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def _format_csv_column(column: pa.Array) -> Iterable[Any]:
    values = to_python_values(column)
    return values if pa.types.is_primitive(column.type) else map(_format_csv_cell, values)


def _format_csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return to_json(value, inf_nan_mode="strings").decode()
    # A spreadsheet would run such text as a formula. Escaping ' too keeps the change reversible.
    if isinstance(value, str) and (
        value.startswith(("'", "\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))
    ):
        return f"'{value}"
    return value
