"""Means over ordered pairs of operators. Pairs that share an operator are not independent."""

import numpy as np
import pandas as pd

from stereotax.stats.jackknife import Scale, check_scale, compute_bounds, infer_scale
from stereotax.stats.observations import (
    DIFFERENCE_COLUMN,
    Columns,
    add_result_columns,
    list_columns,
    validate_observations,
)
from stereotax.stats.pair_cells import PairCells
from stereotax.stats.resampling import DEFAULT_REPLICATES, Bootstrap
from stereotax_schemas.errors import InvalidSpec

# With two operators every pair contains both, so their variance cannot be estimated.
_MIN_OPERATORS = 3


def dyadic_bootstrap(
    table: pd.DataFrame,
    value: str,
    *,
    source: str = "source",
    target: str = "target",
    operand: Columns = "operand",
    by: Columns | None = None,
    scale: Scale | None = None,
    level: float = 0.95,
    published: bool = False,
    replicates: int = DEFAULT_REPLICATES,
    seed: int = 0,
) -> pd.DataFrame:
    """Estimate the mean of pair means, with a jackknife interval over operators and operands.

    `table` has one row for each source, target and operand. `published` selects the mean over cells
    and the dyadic percentile bootstrap, the only method that uses `replicates` and `seed`.

    Returns `estimate`, `low`, `high`, `n`, `clusters` (the operator count) and `pairs` for each
    `by`. The bounds are NaN for a group with fewer than three operators.
    """
    bootstrap = Bootstrap(level, replicates, seed)
    rows = validate_observations(table, value, list_columns(source, target, operand), by)
    cells = PairCells(
        rows, value, source, target, list_columns(operand), list_columns(by), flips=False
    )
    scale = scale or infer_scale(rows[value], is_difference=value == DIFFERENCE_COLUMN)
    return _summarize_pairs(cells, scale, bootstrap, published)


def flip_fraction(
    table: pd.DataFrame,
    value: str,
    *,
    source: str = "source",
    target: str = "target",
    operand: Columns = "operand",
    by: Columns | None = None,
    level: float = 0.95,
    published: bool = False,
    replicates: int = DEFAULT_REPLICATES,
    seed: int = 0,
) -> pd.DataFrame:
    """Estimate the share of pairs whose mean is positive.

    Returns the columns of `dyadic_bootstrap`, and the count `flipped`.
    """
    bootstrap = Bootstrap(level, replicates, seed)
    rows = validate_observations(table, value, list_columns(source, target, operand), by)
    cells = PairCells(
        rows, value, source, target, list_columns(operand), list_columns(by), flips=True
    )
    summary = _summarize_pairs(cells, "rate", bootstrap, published)
    return add_result_columns(
        summary, flipped=(summary["estimate"] * summary["pairs"]).round().astype(int)
    )


def tost(
    table: pd.DataFrame,
    value: str,
    *,
    bound: float = 0.05,
    source: str = "source",
    target: str = "target",
    operand: Columns = "operand",
    by: Columns | None = None,
    scale: Scale | None = None,
    published: bool = False,
    replicates: int = DEFAULT_REPLICATES,
    seed: int = 0,
) -> pd.DataFrame:
    """Test equivalence by two one-sided tests, on a table of per-cell differences.

    Returns the columns of `dyadic_bootstrap` at a level of 90%, `bound`, and `equivalent`: whether
    the interval has a nonzero width and lies strictly inside ±`bound`.
    """
    if not 0 < bound < np.inf:
        raise InvalidSpec(f"bound: {bound} is not a positive number")
    bootstrap = Bootstrap(0.9, replicates, seed)
    rows = validate_observations(table, value, list_columns(source, target, operand), by)
    cells = PairCells(
        rows, value, source, target, list_columns(operand), list_columns(by), flips=False
    )
    scale = scale or infer_scale(rows[value], is_difference=True)
    summary = _summarize_pairs(cells, scale, bootstrap, published)
    tolerance = bound * 1e-9  # for rounding
    is_inside = (summary["low"] > tolerance - bound) & (summary["high"] < bound - tolerance)
    has_width = summary["high"] - summary["low"] > tolerance
    return add_result_columns(summary, bound=bound, equivalent=is_inside & has_width)


def _summarize_pairs(
    cells: PairCells, scale: Scale, bootstrap: Bootstrap, published: bool
) -> pd.DataFrame:
    estimate = cells.average_pairs(cells.scores)
    check_scale(scale, estimate)
    has_interval = cells.operator_count >= _MIN_OPERATORS
    if published:
        estimate = estimate if cells.flips else cells.cell_mean
        low, high = cells.compute_percentile_bounds(bootstrap, np.flatnonzero(has_interval))
    else:
        factors = [cells.delete_operators(), cells.delete_operands()]
        count = cells.pair_count if cells.flips else cells.cell_count
        absolute_mean = estimate if cells.flips else cells.compute_absolute_mean()
        low, high = compute_bounds(estimate, absolute_mean, count, factors, scale, bootstrap.level)
    return add_result_columns(
        cells.groups,
        estimate=estimate,
        low=np.where(has_interval, low, np.nan),
        high=np.where(has_interval, high, np.nan),
        n=cells.cell_count,
        clusters=cells.operator_count,
        pairs=cells.pair_count,
    )
