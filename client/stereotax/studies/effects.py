"""Means, paired differences and ratios whose intervals include the variation between draws.

A table may have the column `draw`, which numbers the draws of a random control that all prompts
share. Draws are then a second sampled factor of the interval, crossed with the clusters. A
condition that is not random has only draw 0, which adds no variance.
"""

from collections.abc import Sequence

import pandas as pd

from stereotax import stats
from stereotax.stats.jackknife import Scale
from stereotax.studies.bench import Bench
from stereotax.studies.findings import Settings
from stereotax.studies.options import Count, validate_option
from stereotax.studies.scoring import IntervalOptions, format_estimate, get_row

_QUICK_DRAW_COUNT = 3


def get_default_draw_count(settings: Settings, full_count: int) -> int:
    """The published studies used one draw of each control."""
    if settings.get("published"):
        return 1
    return _QUICK_DRAW_COUNT if settings.get("quick") else full_count


def record_draw_count(bench: Bench, draws: int | None, full_count: int) -> int:
    """Validate the option `draws` or take its default, and record it."""
    if draws is None:
        settings = {"published": bench.published, "quick": bench.quick}
        draws = get_default_draw_count(settings, full_count)
    bench.record(draws=(draw_count := int(validate_option("draws", draws, Count))))
    return draw_count


def estimate_means(
    rows: pd.DataFrame,
    value: str,
    by: Sequence[str],
    options: IntervalOptions,
    scale: Scale | None = None,
    cluster: str = "cluster",
    crossed: Sequence[str] = (),
) -> pd.DataFrame:
    """Return the mean of `value` with its interval for each `by`, in order of appearance."""
    factors = [*crossed, "draw"] if "draw" in rows else crossed
    table = stats.cluster_bootstrap(
        rows, value, cluster, by=by, crossed=factors, scale=scale, **options
    )
    return rows[list(by)].drop_duplicates().merge(table, on=list(by), how="left")


def estimate_differences(
    rows: pd.DataFrame,
    value: str,
    condition: str,
    treatment: str,
    by: Sequence[str],
    options: IntervalOptions,
    scale: Scale | None = None,
    cluster: str = "cluster",
) -> pd.DataFrame:
    """Estimate `treatment` minus each other value of the column `condition`, paired by prompt.

    The result names the other condition in `over`. A treatment with a single draw is paired with
    every draw of a control.
    """
    rows = rows.astype({value: float})
    is_treatment = rows[condition] == treatment
    treated, keys = rows[is_treatment], [*by, "prompt"]
    if "draw" in rows and treated["draw"].nunique() > 1:
        keys.append("draw")
    pairs = rows[~is_treatment].merge(
        treated[[*keys, value]], "left", keys, suffixes=("", "_treated"), validate="many_to_one"
    )
    pairs = pairs.assign(difference=pairs[f"{value}_treated"] - pairs[value], over=pairs[condition])
    pairs = rows[list(by)].drop_duplicates().merge(pairs, on=list(by))
    return estimate_means(pairs, "difference", [*by, "over"], options, scale, cluster)


def estimate_ratio(
    rows: pd.DataFrame, numerator: str, denominator: str, by: list[str], options: IntervalOptions
) -> pd.DataFrame:
    """Estimate mean(`numerator`) / mean(`denominator`) for each `by`, sorted by `by`.

    The interval, over prompts, is that of the rows' linearised terms (the delta method). Their
    mean is the ratio itself, and they carry the uncertainty of both means.
    """
    means = rows.groupby(by)[[numerator, denominator]].transform("mean")
    ratio = means[numerator] / means[denominator]
    terms = ratio + (rows[numerator] - ratio * rows[denominator]) / means[denominator]
    table = estimate_means(rows.assign(term=terms), "term", by, options, "real", "prompt")
    return table.drop(columns="clusters").sort_values(by, ignore_index=True)


def format_estimates(table: pd.DataFrame, column: str, **values: object) -> str:
    """Format the rows with `values`, named by `column`, as `jacobian 0.42 [0.30, 0.55], …`."""
    return ", ".join(
        f"{name} {format_estimate(get_row(table, **values, **{column: name}), '.2f')}"
        for name in table[column].unique()
    )
