"""A small, seeded run of `benchmarks.interval_coverage`."""

from functools import partial

import numpy as np
import pytest

from benchmarks import interval_coverage as simulation
from stereotax import stats

STUDY_COUNT = 400
BY_CLUSTER = partial(stats.cluster_bootstrap, cluster="cluster")
BY_WORD = partial(stats.cluster_bootstrap, cluster="verb", crossed=["agent", "patient"])


@pytest.mark.parametrize(
    ("estimate", "simulate", "size", "variance"),
    [
        (BY_CLUSTER, simulation.simulate_clusters, [3] * 4, 0.5),
        (BY_CLUSTER, simulation.simulate_clusters, [5] * 6, 0.5),
        (BY_CLUSTER, simulation.simulate_clusters, [1, 1, 1, 2, 2, 3, 3, 5], 0.9),
        (BY_CLUSTER, simulation.simulate_clusters, [5] * 12, 0.9),
        (partial(BY_CLUSTER, crossed=["draw"]), simulation.simulate_draws, (5, 6), (0.8, 0.0)),
        (BY_WORD, simulation.simulate_sentences, 40, 0.3),
        (stats.dyadic_bootstrap, simulation.simulate_grid, (3, 4), (0.8, 0.0)),
        (stats.dyadic_bootstrap, simulation.simulate_grid, (5, 6), (0.0, 0.8)),
    ],
)
def test_default_intervals_cover_normal_and_skewed_means_rates_and_rate_differences(
    estimate, simulate, size, variance
):
    coverage = simulation.measure_design(estimate, simulate, [size], [variance], STUDY_COUNT)
    assert len(coverage) == 5 and min(coverage.values()) >= 0.93


def test_the_simulation_detects_the_percentile_bootstraps_undercoverage():
    table = simulation.simulate_grid(np.random.default_rng(0), STUDY_COUNT, (5, 12), (0.8, 0.0))
    estimate = partial(stats.dyadic_bootstrap, table, "x", by="study", replicates=500)
    assert simulation.compute_coverage(estimate(), 0) >= 0.93
    assert simulation.compute_coverage(estimate(published=True), 0) < 0.86


def test_flip_intervals_cover():
    assert simulation.measure_flip_coverage([(4, 4)], STUDY_COUNT) >= 0.93


def test_wilson_covers_at_every_rate():
    assert simulation.compute_wilson_coverage([4, 12, 24, 60]) >= 0.93


def test_tost_holds_its_level():
    standard_error = np.sqrt(0.05 * 0.95 / STUDY_COUNT)  # of each simulated error rate
    assert simulation.measure_tost_error([(3, 4), (5, 6)], STUDY_COUNT) <= 0.05 + standard_error


def test_the_lesion_test_holds_its_level_where_runs_differ():
    default, fisher = simulation.measure_enrichment_error(30, 0.5, 20, threshold=0.001)
    assert default <= 0.001 < fisher / 5
