"""Compares a result's tables with the reference's: every row, every column, in order."""

from collections import defaultdict
from itertools import groupby

import numpy as np
import pandas as pd

TOLERANCE = 1e-4

ABSOLUTE = ("logit", "logprob", "token_logprobs", "nll", "kl", "weight", "cosine", "explained")
SCALED = ("value", "delta_norm", "state_norm", "dot", "coefficient")
"""States have no natural unit, so their errors are relative where their magnitude exceeds 1."""


def get_tables(result):
    """Convert a result to the reference's format: a list of row dicts for each table."""
    tables = {}
    for name in result:
        frame = result[name]
        if "artifact" in frame:
            frame = frame.drop(columns=["artifact", "key", "index"])
            frame["value"] = list(result.array(name))
        if name != "prompts":
            tables[name] = frame.to_dict("records")
    return tables


def assert_matches(actual, expected, tolerances=None):
    """`tolerances` overrides `TOLERANCE` by column. Returns `find_worst_errors`."""
    limits = defaultdict(lambda: TOLERANCE, tolerances or {})
    errors = find_worst_errors(actual, expected, tie=2 * limits["logit"])
    for column, (error, location) in errors.items():
        assert error <= limits[column], f"{column} is off by {error:.2e} in {location}"
    return errors


def find_worst_errors(actual, expected, tie):
    """The largest error and its location, by numeric column. Other columns must be equal.

    Ranks may differ only among logits that lie within `tie` of each other.
    """
    assert list(actual) == list(expected)
    errors = {}
    for table in expected:
        actual_rows = _sort_edit_size_rows(actual[table])
        expected_rows = _sort_edit_size_rows(expected[table])
        assert len(actual_rows) == len(expected_rows), (
            f"{table}: {len(actual_rows)} rows, not {len(expected_rows)}"
        )
        for index, (row, expected_row) in enumerate(zip(actual_rows, expected_rows, strict=True)):
            location = f"{table}[{index}] ({row['prompt']}, {row['condition']})"
            expected_row = _allow_ties(row, expected_row, tie)
            for column in (row.keys() | expected_row.keys()) - {"all_logits"}:
                actual_value, expected_value = row[column], expected_row.get(column)
                if column in ABSOLUTE + SCALED:
                    error = (_compute_error(column, actual_value, expected_value), location)
                    errors[column] = max(errors.get(column, error), error)
                elif expected_value is None:
                    assert pd.isna(actual_value), (
                        f"{column} of {location} is {actual_value!r}, not null"
                    )
                else:
                    assert actual_value == expected_value, (
                        f"{column} of {location} is {actual_value!r}, not {expected_value!r}"
                    )
    return errors


def _sort_edit_size_rows(table):
    """The order of `edit_size` rows within a cell is unspecified."""
    if not table or "edit" not in table[0]:
        return table
    columns = ("sample", "edit", "site", "layer", "position")
    return [
        row
        for _, cell in groupby(table, lambda row: (row["prompt"], row["condition"]))
        for row in sorted(cell, key=lambda row: [row.get(column) or 0 for column in columns])
    ]


def _allow_ties(row, expected_row, tie):
    """`expected_row`, with the rank and token of `row` where a near tie explains them."""
    if "all_logits" not in expected_row:
        return expected_row
    logits, logit, accepted = expected_row["all_logits"], expected_row["logit"], {}
    if (logits > logit + tie).sum() < row["rank"] <= (logits >= logit - tie).sum():
        accepted["rank"] = row["rank"]
    if (
        row.get("token_id") != expected_row.get("token_id")
        and abs(logits[row["token_id"]] - logit) < tie
    ):
        accepted |= {column: row[column] for column in ("token_id", "token", "tracked")}
    return {**expected_row, **accepted}


def _compute_error(column, actual_value, expected_value):
    actual_value, expected_value = (
        np.asarray(value).astype(np.float64) for value in (actual_value, expected_value)
    )
    if column == "cosine" and np.isnan(actual_value) and np.isnan(expected_value):
        return 0.0
    assert actual_value.shape == expected_value.shape and np.isfinite(actual_value).all(), (
        f"{column} is {actual_value}, not {expected_value}"
    )
    scale = max(1.0, np.abs(expected_value).max()) if column in SCALED else 1.0
    return float(np.abs(actual_value - expected_value).max() / scale)
