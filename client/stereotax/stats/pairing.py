"""Paired comparisons of two conditions measured on the same items."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from stereotax.stats.clustered import cluster_bootstrap
from stereotax.stats.jackknife import Scale
from stereotax.stats.observations import (
    DIFFERENCE_COLUMN,
    Columns,
    add_result_columns,
    check_columns,
    check_unique_keys,
    format_row_keys,
    index_groups,
    list_columns,
    validate_observations,
)
from stereotax.stats.resampling import DEFAULT_REPLICATES
from stereotax_schemas.errors import InvalidSpec, suggest_name


def select_conditions(
    table: pd.DataFrame, condition: str, a: Hashable, b: Hashable
) -> pd.DataFrame:
    """Return the rows whose `condition` is `a` or `b`, and check that both occur."""
    check_columns(table, [condition])
    if a == b:
        raise InvalidSpec(f"b: {b!r} is the same as a; compare two different conditions")
    for field, name in (("a", a), ("b", b)):
        if not table[condition].isin([name]).any():
            hint = suggest_name(str(name), map(str, table[condition].unique()))
            raise InvalidSpec(f"{field}: no row has {condition} {name!r}; {hint}")
    return table[table[condition].isin([a, b])]


def paired_differences(
    table: pd.DataFrame,
    value: str,
    a: Hashable,
    b: Hashable,
    *,
    condition: str = "condition",
    on: Columns = "prompt",
    by: Columns | None = None,
) -> pd.DataFrame:
    """Return `difference`, the `value` under `a` minus that under `b`, for each `by` and `on`.

    Each item must have exactly one row under each condition. Other conditions' rows are ignored.
    """
    keys = list_columns(by, on)
    if condition in keys:
        raise InvalidSpec(f'condition: "{condition}" is also in on or by, so no rows would pair')
    rows = validate_observations(
        select_conditions(table, condition, a, b), value, list_columns(on, condition), by
    )
    check_unique_keys(rows, [*keys, condition])
    pair_index, is_a = index_groups(rows, keys), rows[condition].isin([a]).to_numpy()
    if (is_unpaired := np.bincount(pair_index)[pair_index] == 1).any():
        row_index = int(is_unpaired.argmax())
        present, missing = (a, b) if is_a[row_index] else (b, a)
        raise InvalidSpec(
            f"table: {format_row_keys(rows, keys, row_index)} has {condition} {present!r} but not "
            f"{missing!r} ({is_unpaired.sum()} unpaired in all); add the missing rows, or drop the "
            "unpaired ones"
        )
    rows_b, rows_a = np.lexsort((is_a, pair_index)).reshape(-1, 2).T
    values = rows[value].to_numpy()
    pairs = rows[keys].iloc[rows_a].reset_index(drop=True)
    return add_result_columns(pairs, difference=values[rows_a] - values[rows_b])


def paired_bootstrap(
    table: pd.DataFrame,
    value: str,
    a: Hashable,
    b: Hashable,
    *,
    condition: str = "condition",
    on: Columns = "prompt",
    cluster: Columns | None = None,
    by: Columns | None = None,
    scale: Scale | None = None,
    level: float = 0.95,
    published: bool = False,
    replicates: int = DEFAULT_REPLICATES,
    seed: int = 0,
) -> pd.DataFrame:
    """Estimate the mean of `paired_differences` with `cluster_bootstrap`.

    By default each pair is a cluster.
    """
    pairs = paired_differences(
        table, value, a, b, condition=condition, on=list_columns(on, cluster), by=by
    )
    is_binary = select_conditions(table, condition, a, b)[value].astype(float).isin((0, 1)).all()
    return cluster_bootstrap(
        pairs,
        DIFFERENCE_COLUMN,
        cluster or on,
        by=by,
        scale=scale or ("rate_difference" if is_binary else "real"),
        level=level,
        published=published,
        replicates=replicates,
        seed=seed,
    )
