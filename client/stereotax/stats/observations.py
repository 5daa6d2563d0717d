"""Validation of a table's columns, and grouping that does not depend on row order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stereotax_schemas.errors import InvalidSpec, suggest_name

Columns = str | Sequence[str]
FloatArray = NDArray[np.float64]
IntArray = NDArray[np.intp]

DIFFERENCE_COLUMN = "difference"
"""The result column of `paired_differences`."""


def list_columns(*columns: Columns | None) -> list[str]:
    """Flatten column arguments into one list without duplicates."""
    column_lists = (
        [column_list] if isinstance(column_list, str) else column_list or ()
        for column_list in columns
    )
    return list(dict.fromkeys(name for column_list in column_lists for name in column_list))


def validate_observations(
    table: pd.DataFrame, value: str, keys: Columns | None, by: Columns | None, binary: bool = False
) -> pd.DataFrame:
    """Return the columns `by`, `keys` and `value`, with `value` as finite floats.

    Only `by` may have missing values, which form a group of their own.
    """
    check_columns(table, list_columns(by, keys, value))
    if value in list_columns(by, keys):
        raise InvalidSpec(f'value: "{value}" is also used to group or pair the rows')
    if table.empty:
        raise InvalidSpec("table: it has no rows; check the filter that made it")
    for key in list_columns(keys):
        _check_rows(table, key, table[key].isna().to_numpy(), "is missing", "fill it in")
    column = table[value]
    numeric_dtypes = ("boolean", "integer", "floating", "mixed-integer-float", "empty")
    if (dtype := pd.api.types.infer_dtype(column)) not in numeric_dtypes:
        raise InvalidSpec(f'value: "{value}" holds {dtype} values; convert it to numbers')
    values = column.astype("Float64").to_numpy(np.float64, na_value=np.nan)
    _check_rows(table, value, ~np.isfinite(values), "is missing or infinite", "fill it in")
    if binary:
        _check_rows(table, value, ~np.isin(values, (0, 1)), "is not 0 or 1", "give true or false")
    return table[list_columns(by, keys)].reset_index(drop=True).assign(**{value: values})


def check_columns(table: pd.DataFrame, columns: Sequence[str]) -> None:
    if not isinstance(table, pd.DataFrame):
        raise InvalidSpec(f"table: expected a DataFrame, not {type(table).__name__}")
    for name in columns:
        if name not in table.columns:
            hint = suggest_name(str(name), map(str, table.columns))
            raise InvalidSpec(f'table: no column "{name}"; {hint}')
        if list(table.columns).count(name) > 1:
            raise InvalidSpec(f'table: two columns are named "{name}"; keep one')


def _check_rows(
    table: pd.DataFrame, column: str, is_invalid: NDArray[Any], problem: str, fix: str
) -> None:
    if is_invalid.any():
        raise InvalidSpec(
            f'table: "{column}" {problem} in {is_invalid.sum()} of {len(table)} rows, first at '
            f"index {table.index[int(is_invalid.argmax())]}; {fix}, or drop those rows"
        )


def check_unique_keys(rows: pd.DataFrame, keys: list[str]) -> None:
    if (is_duplicate := rows.duplicated(keys).to_numpy()).any():
        raise InvalidSpec(
            f"table: several rows have {format_row_keys(rows, keys, int(is_duplicate.argmax()))}; "
            "name the column that distinguishes them, or average them first with nested_mean"
        )


def format_row_keys(rows: pd.DataFrame, keys: list[str], row_index: int) -> str:
    return ", ".join(f'{key} "{rows[key].iloc[row_index]}"' for key in keys)


def index_groups(rows: pd.DataFrame, keys: list[str]) -> IntArray:
    """Return each row's group index. Groups are in the sorted order of `keys`, missing last."""
    group_index = np.zeros(len(rows), dtype=np.intp)
    for key in keys:
        # A categorical would sort by its categories, which may be in order of appearance.
        is_category = isinstance(rows[key].dtype, pd.CategoricalDtype)
        codes, uniques = pd.factorize(rows[key].astype(object) if is_category else rows[key], True)
        codes = np.where(codes < 0, len(uniques), codes)
        group_index = pd.factorize(group_index * (len(uniques) + 1) + codes, sort=True)[0]
    return group_index


def sum_by_group(
    rows: pd.DataFrame, value: str, keys: list[str]
) -> tuple[pd.DataFrame, FloatArray, IntArray]:
    """Return the sorted distinct `keys`, and the sum and count of `value` for each."""
    group, values = index_groups(rows, keys), rows[value].to_numpy()
    order = np.lexsort((values, group))  # rounding would otherwise follow the order of rows
    counts = np.bincount(group)
    starts = counts.cumsum() - counts
    distinct_keys = rows[keys].iloc[order[starts]].reset_index(drop=True)
    return distinct_keys, np.add.reduceat(values[order], starts), counts


def add_result_columns(groups: pd.DataFrame, **columns: Any) -> pd.DataFrame:
    if conflicts := [name for name in columns if name in groups.columns]:
        raise InvalidSpec(f'table: "{conflicts[0]}" is also a column of the result; rename it')
    return groups.assign(**columns)
