"""Intervals and exact tests for binary outcomes."""

from collections.abc import Hashable
from math import erf, sqrt

import numpy as np
import pandas as pd

from stereotax.stats.clustered import cluster_bootstrap
from stereotax.stats.jackknife import compute_wilson_bounds
from stereotax.stats.observations import (
    DIFFERENCE_COLUMN,
    Columns,
    IntArray,
    add_result_columns,
    format_row_keys,
    index_groups,
    list_columns,
    sum_by_group,
    validate_observations,
)
from stereotax.stats.pairing import paired_differences, select_conditions
from stereotax.stats.resampling import DEFAULT_REPLICATES
from stereotax_schemas.errors import InvalidSpec

_WILSON_LEVEL = erf(1.96 / sqrt(2))
"""The level at which z is 1.96."""


def wilson(
    table: pd.DataFrame, value: str, *, by: Columns | None = None, published: bool = False
) -> pd.DataFrame:
    """Estimate the share of true rows, with a 95% Wilson interval. Rows must be independent.

    `published` omits the continuity correction. Returns `estimate`, `low`, `high`, `n`, `clusters`
    (equal to `n`) and `hits` for each `by`.
    """
    groups, hits, row_count = sum_by_group(
        validate_observations(table, value, None, by, binary=True), value, list_columns(by)
    )
    correction = (0 if published else 0.5) / row_count
    low, high = compute_wilson_bounds(
        hits / row_count, row_count.astype(float), correction, _WILSON_LEVEL
    )
    return add_result_columns(
        groups,
        estimate=hits / row_count,
        low=low,
        high=high,
        n=row_count,
        clusters=row_count,
        hits=hits.astype(int),
    )


def fisher_p(hits: int, n: int, control_hits: int, control_n: int) -> float:
    """Return Fisher's one-sided p: that of `hits` or more in `n`, if both samples have one rate."""
    from scipy.stats import hypergeom

    for field, hit_count, total in (("hits", hits, n), ("control_hits", control_hits, control_n)):
        if not (0 <= hit_count <= total and total > 0 and hit_count % 1 == total % 1 == 0):
            raise InvalidSpec(
                f"{field}: {hit_count} of {total} is invalid; expected integers with "
                "0 ≤ hits ≤ n and n ≥ 1"
            )
    log_p = hypergeom.logsf(hits - 1, n + control_n, hits + control_hits, n)
    return min(1.0, float(np.exp(log_p)))


def fisher(
    table: pd.DataFrame,
    value: str,
    a: Hashable,
    b: Hashable,
    *,
    condition: str = "condition",
    by: Columns | None = None,
    tests: int | None = None,
    alpha: float = 0.05,
    published: bool = False,
) -> pd.DataFrame:
    """Test whether `value` is true more often under `a` than under `b`, on unpaired rows.

    Returns the columns of `wilson` for `a`, the same for `b` as `control_estimate` and so on, `p`,
    `threshold` (`alpha` / `tests`, by default the number of groups) and `significant`.
    """
    if not 0 < alpha < 1:
        raise InvalidSpec(f"alpha: {alpha} is not between 0 and 1")
    if condition in list_columns(by):
        raise InvalidSpec(f'condition: "{condition}" is also in by, so no group would have both')
    rows = validate_observations(
        select_conditions(table, condition, a, b), value, condition, by, binary=True
    )
    group, is_a = index_groups(rows, list_columns(by)), rows[condition].isin([a]).to_numpy()
    for name, mask in ((a, is_a), (b, ~is_a)):
        if (is_missing := ~np.isin(group, group[mask])).any():
            group_name = format_row_keys(rows, list_columns(by), int(is_missing.argmax()))
            raise InvalidSpec(f"table: {group_name} has no row with {condition} {name!r}; add some")
    summary, control = (
        wilson(rows[mask], value, by=by, published=published) for mask in (is_a, ~is_a)
    )
    if tests is not None and not tests >= len(summary):
        raise InvalidSpec(f"tests: {tests} is less than the number of groups, {len(summary)}")
    counts = zip(summary["hits"], summary["n"], control["hits"], control["n"], strict=True)
    p = np.array([fisher_p(*group_counts) for group_counts in counts])
    threshold = alpha / (tests or len(summary))
    control_columns = {
        f"control_{column}": control[column] for column in ("estimate", "low", "high", "n", "hits")
    }
    return add_result_columns(
        summary, **control_columns, p=p, threshold=threshold, significant=p < threshold
    )


def mcnemar(
    table: pd.DataFrame,
    value: str,
    a: Hashable,
    b: Hashable,
    *,
    condition: str = "condition",
    on: Columns = "prompt",
    cluster: Columns | None = None,
    by: Columns | None = None,
    published: bool = False,
    replicates: int = DEFAULT_REPLICATES,
    seed: int = 0,
) -> pd.DataFrame:
    """Run the exact two-sided test of paired outcomes. With `cluster`, whole clusters change sign.

    Returns the columns of `paired_bootstrap` for the difference in rates, the discordant counts
    `only_a` and `only_b`, and `p`.
    """
    validate_observations(select_conditions(table, condition, a, b), value, on, by, binary=True)
    pairs = paired_differences(
        table, value, a, b, condition=condition, on=list_columns(on, cluster), by=by
    )
    group = index_groups(pairs, list_columns(by))
    only_a, only_b = (
        np.bincount(group, pairs[DIFFERENCE_COLUMN] == sign).astype(int) for sign in (1, -1)
    )
    summary = cluster_bootstrap(
        pairs,
        DIFFERENCE_COLUMN,
        cluster or on,
        by=by,
        published=published,
        replicates=replicates,
        seed=seed,
    )
    _, sums, _ = sum_by_group(pairs, DIFFERENCE_COLUMN, list_columns(by, cluster or on))
    by_group = np.split(sums.astype(np.intp), summary["clusters"].to_numpy().cumsum()[:-1])
    p = [_compute_sign_flip_p(cluster_sums) for cluster_sums in by_group]
    return add_result_columns(summary, only_a=only_a, only_b=only_b, p=p)


def _compute_sign_flip_p(cluster_sums: IntArray) -> float:
    """Return the two-sided p if each of `cluster_sums` is equally likely to have either sign."""
    from scipy.stats import binom

    distribution = np.ones(1)  # of the total of the positive sums
    sizes, counts = np.unique(np.abs(cluster_sums[cluster_sums != 0]), return_counts=True)
    for size, count in zip(sizes, counts, strict=True):
        size_distribution = np.zeros(size * count + 1)
        size_distribution[::size] = binom.pmf(np.arange(count + 1), count, 0.5)
        distribution = np.convolve(distribution, size_distribution)
    smaller_total = (np.abs(cluster_sums).sum() - abs(cluster_sums.sum())) // 2
    return min(1.0, 2 * float(distribution[: smaller_total + 1].sum()))
