"""Test whether a run has more hits than control runs, given the variance between those runs.

Each run's hits are binomial at a run-specific rate, whose log-odds are normal. That distribution's
mean and standard deviation are integrated over a grid, weighted by the controls' likelihood. With
few controls the deviation stays uncertain, and a run needs more hits.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy.special import expit, softmax
from scipy.stats import binom

from stereotax import stats
from stereotax.stats.observations import FloatArray

_LOG_ODDS = np.linspace(-16, 16, 321)
_MEANS, _DEVIATIONS = (
    axis.ravel() for axis in np.meshgrid(np.linspace(-10, 10, 201), np.linspace(0.05, 2.05, 21))
)
# Jeffreys' prior for the median rate, and a uniform one for the deviation.
_LOG_PRIOR = np.log(expit(_MEANS) * expit(-_MEANS)) / 2


def compute_enrichment_p(hits: int, control_hits: Sequence[int], prompt_count: int) -> float:
    """The probability of `hits` or more in one more control run. It is never below Fisher's p."""
    pmf = _tabulate_hit_probabilities(prompt_count)
    log_likelihood = np.log(pmf[list(control_hits)] + np.finfo(float).tiny).sum(axis=0)
    predictive_p = float(pmf[hits:].sum(axis=0) @ softmax(_LOG_PRIOR + log_likelihood))
    pooled_count = len(control_hits) * prompt_count
    pooled_p = stats.fisher_p(hits, prompt_count, sum(control_hits), pooled_count)
    return min(1.0, max(predictive_p, pooled_p))


@cache
def _tabulate_hit_probabilities(prompt_count: int) -> FloatArray:
    """[0 to `prompt_count` hits, grid points]."""
    weights = softmax(-(((_LOG_ODDS[:, None] - _MEANS) / _DEVIATIONS) ** 2) / 2, axis=0)
    hits = np.arange(prompt_count + 1)[:, None]
    return np.asarray(binom.pmf(hits, prompt_count, expit(_LOG_ODDS)) @ weights)
