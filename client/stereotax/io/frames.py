"""Converts a job's Parquet tables to DataFrames."""

from itertools import islice

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stereotax_schemas.gc_pause import pause_gc
from stereotax_schemas.limits import LABEL_CHARACTERS
from stereotax_schemas.table_formats import to_python_values

_MIN_ROWS_FOR_THREADS = 2**17
_MAX_DECODED_BYTES, _MAX_MEAN_BYTES = 2**28, 128


def read_parquet(data: bytes) -> pa.Table:
    """A string column stays dictionary-encoded if one copy per row would be too large."""
    file = pq.ParquetFile(pa.BufferReader(data))
    row_count = file.metadata.num_rows
    if row_count * LABEL_CHARACTERS <= _MAX_DECODED_BYTES:
        return file.read(use_threads=False)
    string_columns = [field.name for field in file.schema_arrow if pa.types.is_string(field.type)]
    file = pq.ParquetFile(
        pa.BufferReader(data), metadata=file.metadata, read_dictionary=string_columns
    )
    table = file.read(use_threads=row_count >= _MIN_ROWS_FOR_THREADS)
    for name in string_columns:
        if _count_decoded_bytes(table[name]) <= _MAX_DECODED_BYTES + _MAX_MEAN_BYTES * row_count:
            column = table[name].cast(pa.string())
            table = table.set_column(table.column_names.index(name), name, column)
    return table


def _count_decoded_bytes(column: pa.ChunkedArray) -> int:
    lengths = (pc.binary_length(chunk.dictionary).take(chunk.indices) for chunk in column.chunks)
    return sum(pc.sum(chunk).as_py() or 0 for chunk in lengths)


def read_preview(data: bytes, count: int) -> tuple[pd.DataFrame, int]:
    """Return the first `count` rows, and the table's row count."""
    file = pq.ParquetFile(pa.BufferReader(data))
    head = pa.Table.from_batches(islice(file.iter_batches(count), 1), file.schema_arrow)
    return to_frame(head), file.metadata.num_rows


@pause_gc()
def to_frame(table: pa.Table) -> pd.DataFrame:
    """Lists become plain lists, and maps plain dicts. Integers with nulls become `Int64`."""
    nested_columns = [field.name for field in table.schema if pa.types.is_nested(field.type)]
    use_threads = len(table) >= _MIN_ROWS_FOR_THREADS
    frame: pd.DataFrame = table.drop_columns(nested_columns).to_pandas(use_threads=use_threads)
    for name in nested_columns:
        values = pd.Series(to_python_values(table[name]), dtype=object)
        frame.insert(table.column_names.index(name), name, values)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.null_count and pa.types.is_integer(column.type):
            frame[name] = column.to_pandas(types_mapper=lambda _: pd.Int64Dtype())
        elif pa.types.is_dictionary(column.type):  # rows share each Python string
            frame[name] = frame[name].astype(object)
    return frame
