"""Means of clustered observations, with intervals over clusters."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from stereotax.stats.jackknife import (
    Bounds,
    Factor,
    Scale,
    check_scale,
    compute_bounds,
    infer_scale,
    summarize_deletions,
)
from stereotax.stats.observations import (
    DIFFERENCE_COLUMN,
    Columns,
    FloatArray,
    IntArray,
    add_result_columns,
    index_groups,
    list_columns,
    sum_by_group,
    validate_observations,
)
from stereotax.stats.resampling import DEFAULT_REPLICATES, Bootstrap
from stereotax_schemas.errors import InvalidSpec


def nested_mean(
    table: pd.DataFrame, value: str, keep: Columns, within: Columns = ()
) -> pd.DataFrame:
    """Average `value` in stages, to one mean for each `keep`. `within` runs from outer to inner.

    `keep="city", within="wording"` averages the rows of each wording, then a city's wordings.
    """
    rows = validate_observations(table, value, within, keep)
    levels = list_columns(keep, within)
    for depth in range(len(levels), len(list_columns(keep)) - 1, -1):
        distinct_keys, sums, counts = sum_by_group(rows, value, levels[:depth])
        rows = distinct_keys.assign(**{value: sums / counts})
    return rows


def cluster_bootstrap(
    table: pd.DataFrame,
    value: str,
    cluster: Columns | None,
    *,
    by: Columns | None = None,
    within: Columns = (),
    crossed: Columns = (),
    scale: Scale | None = None,
    level: float = 0.95,
    published: bool = False,
    replicates: int = DEFAULT_REPLICATES,
    seed: int = 0,
) -> pd.DataFrame:
    """Estimate the mean of `value`, with a jackknife interval over the units of `cluster`.

    With `cluster=None` each row is a cluster. `within=["city", "wording"]` first averages the rows
    of each wording and then the wordings of each city, so that the mean is over cities. Each column
    of `crossed` is another sampled factor, whose units recur across clusters.

    `scale` is inferred from the values; pass `"rate"` for scores between 0 and 1. `published`
    selects the percentile bootstrap, the only method that uses `replicates` and `seed`.

    Returns `estimate`, `low`, `high`, `n` and `clusters` for each `by`. The bounds are NaN for a
    group with one cluster.
    """
    bootstrap = Bootstrap(level, replicates, seed)
    if list_columns(within) and list_columns(crossed):
        raise InvalidSpec("crossed: it cannot be combined with within; use nested_mean first")
    rows = validate_observations(table, value, list_columns(cluster, within, crossed), by)
    scale = scale or infer_scale(rows[value], is_difference=value == DIFFERENCE_COLUMN)
    if inner_levels := [name for name in list_columns(within) if name not in list_columns(by)]:
        rows = nested_mean(
            rows, value, list_columns(by, cluster, inner_levels[0]), inner_levels[1:]
        )
    groups, total, row_count = sum_by_group(rows, value, list_columns(by))
    check_scale(scale, estimate := total / row_count)
    factors = [
        _sum_units(rows, value, list_columns(by), unit)
        for unit in (cluster, *list_columns(crossed))
    ]
    if published:
        low, high = _compute_percentile_bounds(factors[0], bootstrap)
    else:
        absolute_mean = (
            sum_by_group(rows.assign(**{value: rows[value].abs()}), value, list_columns(by))[1]
            / row_count
        )
        deletions = [_delete_units(units, total, row_count) for units in factors]
        low, high = compute_bounds(estimate, absolute_mean, row_count, deletions, scale, level)
    cluster_count = np.bincount(factors[0].group)
    return add_result_columns(
        groups, estimate=estimate, low=low, high=high, n=row_count, clusters=cluster_count
    )


class _Units(NamedTuple):
    """One factor's units, sorted by `group`. Each array is [units]."""

    group: IntArray
    sums: FloatArray
    sizes: IntArray


def _sum_units(rows: pd.DataFrame, value: str, by: list[str], unit: Columns | None) -> _Units:
    """Sum `value` within each unit. If `unit` names no column, each row is a unit."""
    if list_columns(unit):
        unit_keys, sums, sizes = sum_by_group(rows, value, list_columns(by, unit))
        return _Units(index_groups(unit_keys, by), sums, sizes)
    group, values = index_groups(rows, by), rows[value].to_numpy()
    order = np.lexsort((values, group))
    return _Units(group[order], values[order], np.ones(len(rows), dtype=np.intp))


def _delete_units(units: _Units, total: FloatArray, row_count: IntArray) -> Factor:
    remaining = row_count[units.group] - units.sizes
    estimates = (total[units.group] - units.sums) / np.where(remaining > 0, remaining, np.nan)
    return summarize_deletions(estimates, units.sizes.astype(float), units.group, len(total))


def _compute_percentile_bounds(clusters: _Units, bootstrap: Bootstrap) -> Bounds:
    counts = np.bincount(clusters.group)
    starts = counts.cumsum() - counts
    bounds = np.full((len(counts), 2), np.nan)
    for count in np.unique(counts[counts > 1]):
        for batch, rng in bootstrap.iter_batches(np.flatnonzero(counts == count)):
            cluster_indices = starts[batch, None] + np.arange(count)
            resampled = bootstrap.draw_sums(
                rng, np.vstack([clusters.sums[cluster_indices], clusters.sizes[cluster_indices]])
            )
            bounds[batch] = bootstrap.compute_percentiles(
                resampled[: len(batch)] / resampled[len(batch) :]
            )
    return bounds[:, 0], bounds[:, 1]
