"""How often the 95% intervals of `sx.stats` cover, and how often its tests err, by simulation.

    python -m benchmarks.interval_coverage

A simulated value is a sum of random effects and noise, with mean 0 and variance 1. Thresholds on
it give binary outcomes with a known rate. The sizes are those of the built-in studies, quick runs
included. Each figure is the worst over its sizes and its splits of the variance.
"""

import argparse
from bisect import bisect_left
from functools import partial
from itertools import permutations, product

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtr, ndtri
from scipy.stats import binom, distributions

from benchmarks.report import print_header, print_row
from stereotax import stats
from stereotax.studies.circuits.enrichment import compute_enrichment_p

CLUSTER_SIZES = {
    "2 to 4 clusters": [[3] * 2, [1] * 3, [1] * 4, [3] * 4],
    "5 to 8 clusters": [[2] * 5, [1] * 6, [5] * 6, [3] * 8, [1, 1, 1, 2, 2, 3, 3, 5]],
    "12 to 90 clusters": [[1] * 12, [5] * 12, [2] * 16, [1] * 32, [1, 2, 4] * 15, [1] * 90],
}
"""The row count of each cluster."""
CLUSTER_VARIANCES = [0.0, 0.5, 0.9]
GRID_SIZES = {
    "3 operators, 2 to 8 operands": [(3, 2), (3, 3), (3, 4), (3, 8)],
    "4 operators, 4 to 12 operands": [(4, 4), (4, 12)],
    "5 operators, 6 to 12 operands": [(5, 6), (5, 12)],
}
GRID_VARIANCES = [(0.0, 0.0), (0.8, 0.0), (0.0, 0.8), (0.4, 0.4)]
"""The shares of the operators and of the operands."""
WORD_VARIANCES = [0.0, 0.1, 0.3]
"""The share of each of a sentence's three words."""
DRAW_SIZES = [(3, 4), (5, 6), (5, 24), (10, 12)]
"""The draws of a random control, and the prompts that share each."""
RATES = [0.005, 0.02, 0.05, 0.15, 0.5, 0.9, 0.99]
DISCORDANCES = [(0.01, 0.0), (0.05, 0.0), (0.1, 0.05), (0.3, 0.0), (0.3, 0.3), (0.95, 0.0)]
"""The probabilities of a paired difference of 1 and of −1."""
SKEWED_STUDY_FACTOR = 5
"""Skewed effects cover closest to 93%, so they get more studies and a smaller standard error."""


def draw_standardized(distribution, rng, shape):
    return (distribution.rvs(shape, random_state=rng) - distribution.mean()) / distribution.std()


EFFECTS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "exponential": lambda rng, shape: rng.exponential(size=shape) - 1,
    "log-normal": lambda rng, shape: (
        (rng.lognormal(size=shape) - np.exp(0.5)) / np.sqrt(np.e * (np.e - 1))
    ),
}
"""The distributions of the random effects on which the skewness correction was chosen."""
HELD_OUT_EFFECTS = {
    name: partial(draw_standardized, distribution)
    for name, distribution in {
        "uniform": distributions.uniform(),
        "Student's t, 3 degrees of freedom": distributions.t(3),
        "left-skewed Gumbel": distributions.gumbel_l(),
        "chi-squared, 1 degree of freedom": distributions.chi2(1),
        "Weibull, shape 0.7": distributions.weibull_min(0.7),
        "inverse Gaussian, skewness 4": distributions.invgauss(16 / 9),
        "Pareto, index 4": distributions.pareto(4),
        "log-normal, σ = 1.5": distributions.lognorm(1.5),
        "one unit in 20 has an effect": distributions.bernoulli(0.05),
    }.items()
}
"""Distributions that had no part in that choice. The last two are beyond the method's limit."""


def simulate_factors(rng, study_count, columns, effects, distribution):
    """`effects` pairs each factor's unit indices, [terms, rows], with its share of the variance."""
    row_count = len(next(iter(columns.values())))
    noise_variance = 1 - sum(variance for _, variance in effects)
    values = np.sqrt(noise_variance) * rng.normal(size=(study_count, row_count))
    for units, variance in effects:
        draws = (EFFECTS | HELD_OUT_EFFECTS)[distribution](rng, (study_count, np.max(units) + 1))
        values += np.sqrt(variance / len(units)) * draws[:, units].sum(axis=1)
    tiled = {name: np.tile(column, study_count) for name, column in columns.items()}
    return pd.DataFrame({"study": np.arange(study_count).repeat(row_count), **tiled}).assign(
        x=values.ravel()
    )


def simulate_clusters(rng, study_count, sizes, variance, distribution="normal"):
    cluster = np.arange(len(sizes)).repeat(sizes)
    effects = [(cluster[None], variance)]
    return simulate_factors(rng, study_count, {"cluster": cluster}, effects, distribution)


def simulate_grid(rng, study_count, size, variances, distribution="normal"):
    """An operator has one effect, as source or target. Every 17th cell is missing."""
    pairs = permutations(range(size[0]), 2)
    cells = np.array([(*pair, operand) for pair in pairs for operand in range(size[1])])
    cells = cells[np.arange(len(cells)) % 17 != 16].T
    columns = dict(zip(("source", "target", "operand"), cells, strict=True))
    effects = [(cells[:2], variances[0]), (cells[2:], variances[1])]
    return simulate_factors(rng, study_count, columns, effects, distribution)


def simulate_sentences(rng, study_count, pair_count, variance, distribution="normal"):
    """As the analogy study's test pairs: two of 20 nouns, and one of 14 verbs."""
    counts = {"agent": 20, "patient": 20, "verb": 14}
    columns = {name: rng.integers(count, size=pair_count) for name, count in counts.items()}
    effects = [(words[None], variance) for words in columns.values()]
    return simulate_factors(rng, study_count, columns, effects, distribution)


def simulate_draws(rng, study_count, size, variances, distribution="normal"):
    """`variances` are the shares of the draws and of the prompts."""
    draw, cluster = np.indices(size).reshape(2, -1)
    effects = [(draw[None], variances[0]), (cluster[None], variances[1])]
    columns = {"draw": draw, "cluster": cluster}
    return simulate_factors(rng, study_count, columns, effects, distribution)


def convert_to_differences(table, positive_rate, negative_rate):
    quantile = ndtr(table["x"])
    return table.assign(x=1 * (quantile > 1 - positive_rate) - (quantile < negative_rate))


def compute_coverage(intervals, true_value):
    return ((intervals["low"] <= true_value) & (true_value <= intervals["high"])).mean()


def measure_design(estimate, simulate, sizes, variances, study_count, published=False):
    """The lowest coverage for each kind of value. Skewed effects are drawn for means only."""
    rng, coverages = np.random.default_rng(0), []
    estimate = partial(estimate, value="x", by="study", published=published, replicates=1000)
    for size, variance in product(sizes, variances):
        table = simulate(rng, study_count, size, variance)
        coverages.append(("normal", compute_coverage(estimate(table), 0)))
        if published:
            continue
        for name in ("exponential", "log-normal"):
            skewed = simulate(rng, SKEWED_STUDY_FACTOR * study_count, size, variance, name)
            coverages.append((name, compute_coverage(estimate(skewed), 0)))
        for rate in RATES:
            outcomes = table.assign(x=table["x"] < ndtri(rate))
            coverages.append(("rate", compute_coverage(estimate(outcomes), rate)))
        for positive, negative in DISCORDANCES:
            estimates = estimate(
                convert_to_differences(table, positive, negative), scale="rate_difference"
            )
            coverages.append(("rate difference", compute_coverage(estimates, positive - negative)))
    return pd.DataFrame(coverages).groupby(0, sort=False)[1].min().to_dict()


def measure_skewed_coverage(distribution, cluster_count, study_count):
    """Return the coverage, the mean width over that of Student's interval, and the factor by which
    Student's interval would have to be widened to cover 93%. Clusters have 90% of the variance."""
    rng = np.random.default_rng(1)
    table = simulate_clusters(rng, study_count, [5] * cluster_count, 0.9, distribution)
    intervals = stats.cluster_bootstrap(table, "x", "cluster", by="study")
    means = table["x"].to_numpy().reshape(study_count, cluster_count, -1).mean(axis=2)
    t = distributions.t.ppf(0.975, cluster_count - 1)
    half_widths = t * means.std(axis=1, ddof=1) / np.sqrt(cluster_count)
    return (
        compute_coverage(intervals, 0),
        (intervals["high"] - intervals["low"]).mean() / (2 * half_widths.mean()),
        np.quantile(np.abs(means.mean(axis=1)) / half_widths, 0.93),
    )


def measure_flip_coverage(sizes, study_count):
    rng, coverages = np.random.default_rng(0), []
    for size, variances in product(sizes, GRID_VARIANCES):
        table = simulate_grid(rng, study_count, size, variances)
        operand_counts = table[table["study"] == 0].groupby(["source", "target"]).size()
        deviations = np.sqrt(variances[0] + (1 - variances[0]) / operand_counts)
        for shift in np.array([0, 1, 1.5, 2.5]) * deviations.mean():
            estimates = stats.flip_fraction(table.assign(x=table["x"] + shift), "x", by="study")
            coverages.append(compute_coverage(estimates, ndtr(shift / deviations).mean()))
    return min(coverages)


def measure_tost_error(sizes, study_count, published=False):
    """The highest rate of equivalence where the true difference is on the bound, 0.05."""
    rng, rates = np.random.default_rng(0), []
    for size, variances in product(sizes, GRID_VARIANCES):
        table = simulate_grid(rng, study_count, size, variances)
        real = table.assign(x=0.05 + 0.01 * table["x"])
        for differences in (
            real,
            convert_to_differences(table, 0.05, 0),
            convert_to_differences(table, 0.07, 0.02),
        ):
            estimates = stats.tost(
                differences, "x", by="study", published=published, replicates=1000
            )
            rates.append(estimates["equivalent"].mean())
    return max(rates)


def compute_wilson_coverage(row_counts, published=False):
    """Exact: the lowest over `row_counts` and over rates from 0.001 to 0.999."""
    rates, coverages = np.linspace(0.001, 0.999, 999)[:, None], []
    for count in row_counts:
        hits, row = np.indices((count + 1, count)).reshape(2, -1)
        table = pd.DataFrame({"study": hits, "x": row < hits})
        estimates = stats.wilson(table, "x", by="study", published=published)
        covers = (estimates["low"].to_numpy() <= rates) & (rates <= estimates["high"].to_numpy())
        coverages.append((binom.pmf(np.arange(count + 1), count, rates) * covers).sum(axis=1).min())
    return min(coverages)


def measure_enrichment_error(control_count, deviation, study_count, threshold):
    """How often a control run of 60 prompts passes the lesion study's test, and Fisher's.

    The log-odds of each run's rate are normal around those of 0.05, with this `deviation`.
    """
    rng = np.random.default_rng(0)
    passed = np.zeros(2)
    for _ in range(study_count):
        rates = expit(logit(0.05) + deviation * rng.normal(size=control_count + 10_000))
        hits = rng.binomial(60, rates)
        controls, new_runs = hits[:control_count].tolist(), hits[control_count:]
        tests = (
            partial(compute_enrichment_p, control_hits=controls, prompt_count=60),
            partial(stats.fisher_p, n=60, control_hits=sum(controls), control_n=60 * control_count),
        )
        for index, test in enumerate(tests):
            min_hits = bisect_left(range(61), True, key=lambda x, f=test: f(x) < threshold)
            passed[index] += (new_runs >= min_hits).mean()
    return passed / study_count


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--studies", type=int, default=2000, help="simulated for each configuration"
    )
    study_count = parser.parse_args().studies
    estimate_by_cluster = partial(stats.cluster_bootstrap, cluster="cluster")
    estimate_by_word = partial(
        stats.cluster_bootstrap, cluster="verb", crossed=["agent", "patient"]
    )
    designs = {
        **{
            name: (estimate_by_cluster, simulate_clusters, sizes, CLUSTER_VARIANCES)
            for name, sizes in CLUSTER_SIZES.items()
        },
        **{
            name: (stats.dyadic_bootstrap, simulate_grid, sizes, GRID_VARIANCES)
            for name, sizes in GRID_SIZES.items()
        },
        "3 to 10 draws of a control": (
            partial(estimate_by_cluster, crossed=["draw"]),
            simulate_draws,
            DRAW_SIZES,
            GRID_VARIANCES,
        ),
        "4 or 40 sentences that share words": (
            estimate_by_word,
            simulate_sentences,
            [4, 40],
            WORD_VARIANCES,
        ),
    }
    kinds = ["normal", "exponential", "log-normal", "rate", "rate difference"]
    print_header("Design", *kinds, "normal, published", caption="Lowest coverage")
    for name, design in designs.items():
        default = measure_design(*design, study_count)
        published = measure_design(*design, study_count, published=True)["normal"]
        print_row(name, *(f"{default[kind]:.1%}" for kind in kinds), f"{published:.1%}")

    counts = (3, 4, 6, 12, 32, 90)
    caption = "Coverage (width, and the width needed for 93%, as multiples of Student's interval)"
    print_header("Effects", *(f"{count} clusters" for count in counts), caption=caption)
    for name in EFFECTS | HELD_OUT_EFFECTS:
        figures = [
            measure_skewed_coverage(name, count, SKEWED_STUDY_FACTOR * study_count)
            for count in counts
        ]
        print_row(name, *("{:.1%} ({:.2f}, {:.2f})".format(*each) for each in figures))

    print_header("Design", "lowest flip coverage", "highest TOST error", "the same, published")
    for name, sizes in GRID_SIZES.items():
        errors = [measure_tost_error(sizes, study_count, published) for published in (False, True)]
        figures = measure_flip_coverage(sizes, study_count), *errors
        print_row(name, *(f"{figure:.1%}" for figure in figures))

    print_header("Wilson, 1 to 100 rows", "published", caption="Lowest coverage")
    print_row(*(f"{compute_wilson_coverage(range(1, 101), p):.1%}" for p in (False, True)))

    threshold = 0.05 / 56
    caption = f"Control runs that pass the lesion study's threshold of {threshold:.3%}"
    print_header("Controls", "deviation of log-odds", "default", "Fisher", caption=caption)
    for count, deviation in product((5, 30), (0, 0.5, 1)):
        errors = measure_enrichment_error(count, deviation, study_count // 20, threshold)
        print_row(str(count), f"{deviation:g}", *(f"{error:.3%}" for error in errors))


if __name__ == "__main__":
    main()
