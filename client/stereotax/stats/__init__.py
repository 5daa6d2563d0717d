"""Confidence intervals and tests on tidy tables. Each returns a table with one row per group."""

from stereotax.stats.clustered import cluster_bootstrap, nested_mean
from stereotax.stats.dyadic import dyadic_bootstrap, flip_fraction, tost
from stereotax.stats.pairing import paired_bootstrap, paired_differences
from stereotax.stats.proportions import fisher, fisher_p, mcnemar, wilson

__all__ = [
    "cluster_bootstrap",
    "dyadic_bootstrap",
    "fisher",
    "fisher_p",
    "flip_fraction",
    "mcnemar",
    "nested_mean",
    "paired_bootstrap",
    "paired_differences",
    "tost",
    "wilson",
]
