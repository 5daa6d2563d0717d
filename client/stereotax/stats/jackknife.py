"""The default intervals: a t-jackknife over each sampled factor, such as operators and operands.

Deleting a factor's units one at a time gives the variance that the factor contributes. Each
factor's half-width uses Student's t with its own degrees of freedom, and the half-widths add in
squares. For example, clusters with means 1, 2 and 3 give the deleted estimates 2.5, 2 and 1.5, a
variance of 1/3, and Student's interval 2 ± 4.30 · √(1/3). A few units cannot rule out a long tail,
so t is then widened by a skewness correction.

Near 0 or 1 a sample shows little of a rate's variance, so a rate gets Wilson's interval at the
effective sample size that the half-width implies.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
import pandas as pd

from stereotax.stats.observations import FloatArray, IntArray
from stereotax_schemas.errors import InvalidSpec

Scale = Literal["real", "rate", "rate_difference"]
"""The range of a mean: unbounded, 0 to 1, or −1 to 1."""
Bounds = tuple[FloatArray, FloatArray]

_SCALE_RANGES = {"real": (-np.inf, np.inf), "rate": (0, 1), "rate_difference": (-1, 1)}
_ROUNDING_TOLERANCE = 1e-12
_MAX_WIDENING = 2.5
"""The max_abs multiple of Student's t. The skewness correction diverges for very few units."""


class Factor(NamedTuple):
    """Jackknife statistics of one sampled factor. Each array is [groups]."""

    unit_count: IntArray
    effective_count: FloatArray
    """Kish's (Σw)²/Σw² of the units' weights w, which is below `unit_count` if they differ."""
    variance: FloatArray
    skewness: FloatArray
    """The sample skewness of the units' contributions to the estimate."""


def infer_scale(values: "pd.Series[float]", is_difference: bool) -> Scale:
    """Binary outcomes give a rate, and their paired differences a rate difference."""
    if not values.isin((-1, 0, 1)).all():
        return "real"
    return "rate_difference" if is_difference or (values < 0).any() else "rate"


def check_scale(scale: Scale, estimate: FloatArray) -> None:
    if scale not in get_args(Scale):
        raise InvalidSpec(f"scale: {scale!r} is not one of {', '.join(get_args(Scale))}")
    low, high = _SCALE_RANGES[scale]
    if (
        outside := (estimate < low - _ROUNDING_TOLERANCE) | (estimate > high + _ROUNDING_TOLERANCE)
    ).any():
        raise InvalidSpec(
            f'scale: a mean of {estimate[outside][0]:g} is outside the range of "{scale}", '
            f'{low} to {high}; use scale="real"'
        )


def summarize_deletions(
    deleted_estimates: FloatArray, weights: FloatArray, group: IntArray, group_count: int
) -> Factor:
    """Summarize the estimate without each unit, given its weight and its `group`: all [units].

    An estimate is NaN where its unit is in all of the group's rows. Such a unit is not counted.
    """
    is_defined = ~np.isnan(deleted_estimates)
    estimates = deleted_estimates[is_defined]
    weights, group = weights[is_defined], group[is_defined]
    unit_count = np.bincount(group, minlength=group_count)

    def average_by_group(values: FloatArray) -> FloatArray:
        return np.asarray(np.bincount(group, values, group_count) / np.maximum(unit_count, 1))

    contributions = average_by_group(estimates)[group] - estimates
    contributions[np.abs(contributions) <= _ROUNDING_TOLERANCE * np.abs(estimates)] = 0
    second_moment = average_by_group(contributions**2)
    skewness = _divide(average_by_group(contributions**3), second_moment**1.5)
    count = unit_count.astype(float)
    bias_correction = _divide(np.sqrt(count * (count - 1)), count - 2)
    effective_count = count * _divide(average_by_group(weights) ** 2, average_by_group(weights**2))
    variance = (unit_count - 1) * second_moment
    return Factor(unit_count, effective_count, variance, skewness * bias_correction)


def compute_bounds(
    estimate: FloatArray,
    absolute_mean: FloatArray,
    observation_count: IntArray,
    factors: Sequence[Factor],
    scale: Scale,
    level: float,
) -> Bounds:
    """Return each group's interval. `absolute_mean` is `estimate` of the absolute values.

    A factor with under two units is treated as fixed. If it is the first, the bounds are NaN.
    """
    from scipy.special import ndtri, stdtrit

    # Each is [factors, groups].
    unit_count, effective_count, variance, skewness = map(np.array, zip(*factors, strict=True))
    is_sampled, quantile = unit_count > 1, (1 + level) / 2
    t = stdtrit(np.maximum(unit_count - 1, 1), quantile)
    if scale == "real":
        critical_values = _compute_skewed_critical_values(skewness, effective_count, quantile)
        critical_values = np.minimum(critical_values, _MAX_WIDENING * t)  # [2, factors, groups]
        below, above = np.sqrt((critical_values**2 * variance).sum(axis=1))
        low, high = estimate - below, estimate + above
    else:
        # Few hits cannot show how strongly a unit's rows are correlated, so one pseudo-hit is
        # added with perfect correlation. With no hits, the effective size is the unit count.
        pseudo_rate = 1 / observation_count
        min_unit_count = np.where(is_sampled, unit_count, observation_count).min(axis=0)
        row_variance = np.maximum(absolute_mean - estimate**2, 0) + pseudo_rate
        inflated_variance = (t / ndtri(quantile)) ** 2 * variance
        mean_variances = (
            np.sum([variance, inflated_variance], axis=1) + pseudo_rate / min_unit_count
        )
        effective_size, wilson_size = np.minimum(row_variance / mean_variances, observation_count)
        correction = 0.5 / effective_size
        if scale == "rate":
            low, high = compute_wilson_bounds(estimate, wilson_size, correction, level)
        else:
            low, high = _compute_difference_bounds(
                estimate, absolute_mean, wilson_size, correction, level
            )
    return np.where(is_sampled[0], low, np.nan), np.where(is_sampled[0], high, np.nan)


def _compute_skewed_critical_values(
    skewness: FloatArray, effective_count: FloatArray, quantile: float
) -> FloatArray:
    """Return the critical values for the lower and the upper bound, stacked on a new first axis.

    Student's interval misses the mean when the sample lacks the distribution's long tail, and such
    a sample also understates the skewness. So the Cornish–Fisher term of the t statistic is
    doubled, and evaluated one standard error beyond the sample skewness on each side. It tends to 0
    as `effective_count` grows.
    """
    from scipy.special import stdtrit

    count = np.maximum(effective_count, 2)
    t = stdtrit(count - 1, quantile)
    skewness_bounds = np.maximum(np.array([-skewness, skewness]) + np.sqrt(6 / count), 0)
    cornish_fisher_terms = skewness_bounds * (2 * t**2 + 1) / (6 * np.sqrt(count))
    return np.asarray(t + 2 * cornish_fisher_terms)


def compute_wilson_bounds(
    rate: FloatArray, size: FloatArray, correction: FloatArray, level: float
) -> Bounds:
    """Return Wilson's interval for `size` independent rows, with a continuity `correction`."""
    from statsmodels.stats.proportion import proportion_confint

    rates = np.clip([rate - correction, rate + correction], 0, 1)
    (low, _), (_, high) = proportion_confint(rates * size, size, 1 - level, method="wilson")
    # Rounding must not put a rate of 0 or 1 outside its own interval.
    return np.where(rates[0] == 0, 0.0, low), np.where(rates[1] == 1, 1.0, high)


def _compute_difference_bounds(
    estimate: FloatArray,
    absolute_mean: FloatArray,
    size: FloatArray,
    correction: FloatArray,
    level: float,
) -> Bounds:
    """Newcombe's combination of the Wilson intervals of the positive and the negative part."""
    rates = np.clip([absolute_mean + estimate, absolute_mean - estimate], 0, 2) / 2  # [2, groups]
    lows, highs = compute_wilson_bounds(rates, size, correction / 2, level)
    anticorrelation = np.sqrt(np.minimum(_divide(rates.prod(axis=0), (1 - rates).prod(axis=0)), 1))
    # The difference falls with the positive part's lower bound and the negative part's upper one.
    down, up = rates - lows, (highs - rates)[::-1]
    below, above = np.sqrt(down**2 + up**2 + 2 * anticorrelation * down * up)
    return np.maximum(estimate - below, -1), np.minimum(estimate + above, 1)


def _divide(numerator: FloatArray, denominator: FloatArray) -> FloatArray:
    """Divide, with a result of 0 where `denominator` is not positive."""
    return np.asarray(numerator / np.where(denominator > 0, denominator, np.inf))
