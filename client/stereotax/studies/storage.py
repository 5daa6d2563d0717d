"""A study's directory: `study.json`, the raw tables in `rows/`, the summary and the report."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field, ValidationError

from stereotax_schemas.errors import InvalidSpec

Directory = str | os.PathLike[str]
STUDY_FILE = "study.json"
PROGRAMME_FILE = "programme.json"
SUMMARY_FILE = "summary.json"
REPORT_FILE = "report.html"

_FILE_NAME_PATTERN = r"^\w[\w-]*$"
FileName = Annotated[str, Field(pattern=_FILE_NAME_PATTERN)]
_Model = TypeVar("_Model", bound=BaseModel)


class StudyRecord(BaseModel):
    """The contents of `study.json`: everything that scoring needs except the raw tables."""

    study: str
    scored_by: str
    """The module of its `score`. It is compared with the catalogue's, and never imported."""
    version: str
    ended: datetime
    seconds: float
    settings: dict[str, Any]
    jobs: list[dict[str, Any]]
    rows: list[FileName]


def validate_table_name(name: str) -> None:
    if not re.fullmatch(_FILE_NAME_PATTERN, name):
        raise InvalidSpec(
            f'rows: "{name}" is not a valid table name; use letters, digits, "_" and "-"'
        )


def to_json_value(value: Any) -> Any:
    """Convert `value` to strict JSON: NaN becomes None, and infinities "inf" or "-inf"."""
    if isinstance(value, np.generic | np.ndarray | pd.Index | pd.Series):
        value = value.tolist()
    elif isinstance(value, BaseModel):
        value = value.model_dump(mode="json")
    if value is None or value is pd.NA:
        return None
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [to_json_value(item) for item in value]
    raise InvalidSpec(f"a {type(value).__name__} cannot be saved as JSON; give numbers or text")


def serialize_table(name: str, rows: pd.DataFrame) -> bytes:
    rows = rows.rename(columns=str)
    try:
        dict_columns = [column_name for column_name, column in rows.items() if _has_dicts(column)]
        table = pa.Table.from_pandas(rows.drop(columns=dict_columns), preserve_index=False)
        for column_name in dict_columns:
            table = table.add_column(
                list(rows).index(column_name), column_name, _to_arrow_map(rows[column_name])
            )
        pq.write_table(table, file := BytesIO())
    except (pa.ArrowException, ValueError) as error:
        raise InvalidSpec(f'rows: "{name}" cannot be saved as Parquet: {error}') from None
    return file.getvalue()


def _has_dicts(column: "pd.Series[Any]") -> bool:
    return column.dtype == object and any(isinstance(cell, dict) for cell in column)


def _to_arrow_map(column: "pd.Series[Any]") -> pa.Array:
    """Convert dicts to an Arrow map. An inferred struct would give every row all the keys."""
    values = pa.array([value for cell in column.dropna() for value in cell.values()])
    return pa.array(column, pa.map_(pa.string(), values.type), from_pandas=True)


@contextmanager
def _translate_write_errors(path: Directory) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidSpec(f"out: cannot write {os.fspath(path)}: {error.strerror}") from None


def prepare_output_directory(output_directory: Directory, index_file: str) -> Path:
    """Create `output_directory`, and check that it is writable and holds no foreign report.

    `index_file` is `STUDY_FILE` or `PROGRAMME_FILE`.
    """
    path = Path(output_directory).expanduser()
    with _translate_write_errors(output_directory):
        path.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=path).close()
    if not (path / index_file).exists():
        for name in (STUDY_FILE, PROGRAMME_FILE, SUMMARY_FILE, REPORT_FILE):
            if (path / name).exists():
                raise InvalidSpec(
                    f"out: {path} has a {name} that does not belong to a saved "
                    f"{Path(index_file).stem}; choose another directory"
                )
    elif index_file == STUDY_FILE:
        read_index(path / STUDY_FILE, StudyRecord)
    return path


def write_rows(directory: Path, record: StudyRecord, rows: Mapping[str, bytes]) -> None:
    """Replace any previous study's files. `study.json` is deleted first and written last."""
    previous_tables = (
        read_index(directory / STUDY_FILE, StudyRecord).rows
        if (directory / STUDY_FILE).exists()
        else []
    )
    with _translate_write_errors(directory):
        (directory / "rows").mkdir(exist_ok=True)
        for stale_file in (
            SUMMARY_FILE,
            REPORT_FILE,
            STUDY_FILE,
            *map(_get_table_path, previous_tables),
        ):
            (directory / stale_file).unlink(missing_ok=True)
        for name, parquet in rows.items():
            (directory / _get_table_path(name)).write_bytes(parquet)
    write_json(directory / STUDY_FILE, record)


def read_rows(directory: Path) -> tuple[StudyRecord, dict[str, bytes]]:
    record = read_index(directory / STUDY_FILE, StudyRecord)
    return record, {name: _read_bytes(directory / _get_table_path(name)) for name in record.rows}


def read_index(path: Path, model_class: type[_Model]) -> _Model:
    try:
        return model_class.model_validate_json(_read_bytes(path))
    except ValidationError:
        raise InvalidSpec(f"folder: {path} is corrupt, or was not written by Stereotax") from None


def write_json(path: Path, value: object) -> None:
    write_text(
        path, json.dumps(to_json_value(value), indent=2, ensure_ascii=False, allow_nan=False) + "\n"
    )


def write_text(path: Path, text: str) -> None:
    with _translate_write_errors(path):
        path.write_text(text, encoding="utf-8")


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidSpec(
            f"folder: cannot read {path}: {error.strerror}; expected a saved study's directory"
        ) from None


def _get_table_path(name: str) -> str:
    return f"rows/{name}.parquet"
