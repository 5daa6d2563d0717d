from functools import partial
from itertools import permutations, product
from math import comb

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats as scipy_stats

from stereotax import InvalidSpec, stats


def get_only_row(table):
    (row,) = table.to_dict("records")
    return row


def make_grid(operators="abcd", operands=6):
    cells = [(s, t, o) for s, t in permutations(operators, 2) for o in range(operands)]
    table = pd.DataFrame(cells, columns=["source", "target", "operand"])
    noise = np.random.default_rng(0).normal(size=len(table))
    return table.assign(x=noise + (table["source"] == "a") - 0.2)


def make_paired_table(a, b):
    rows = [(i, name, x) for name, xs in (("a", a), ("b", b)) for i, x in enumerate(xs)]
    return pd.DataFrame(rows, columns=["prompt", "condition", "x"])


def test_the_published_bootstrap_resamples_whole_clusters():
    table = pd.DataFrame({"c": [*"aaab"], "x": [0, 0, 0, 4]})
    actual = get_only_row(stats.cluster_bootstrap(table, "x", "c", published=True))
    assert actual == {"estimate": 1, "low": 0, "high": 4, "n": 4, "clusters": 2}
    # Half of the draws hold both clusters, and give the mean of all four rows.
    middle = get_only_row(stats.cluster_bootstrap(table, "x", "c", level=0.2, published=True))
    assert middle["low"] == middle["high"] == 1


def test_resampling_rows_gives_the_binomial_quantiles():
    table = pd.DataFrame({"x": [True, False] * 200})
    actual = get_only_row(stats.cluster_bootstrap(table, "x", None, published=True))
    assert (actual["low"], actual["high"]) == approx((0.45, 0.55), abs=0.0026)


def test_a_nested_mean_weighs_each_level_equally():
    table = pd.DataFrame(
        {"country": [*"iiiij"], "city": [*"rrrmt"], "wording": [1, 1, 2, 1, 1]}
    ).assign(x=[0, 2, 5, 6, 9])
    assert list(stats.nested_mean(table, "x", "city", "wording")["x"]) == [6, 3, 9]
    actual = get_only_row(
        stats.cluster_bootstrap(table, "x", "country", within=["city", "wording"], published=True)
    )
    assert actual == {"estimate": 6, "low": 4.5, "high": 9, "n": 3, "clusters": 2}


@pytest.mark.parametrize(
    ("function", "score"), [(stats.dyadic_bootstrap, float), (stats.flip_fraction, lambda m: m > 0)]
)
def test_the_dyadic_bootstrap_agrees_with_a_reference_loop(function, score):
    table = make_grid().iloc[4:-6]  # one pair is short, and one absent
    pairs = {pair: rows["x"].to_numpy() for pair, rows in table.groupby(["source", "target"])}
    rng, replicates = np.random.default_rng(1), []
    for _ in range(2500):
        drawn = list(rng.choice([*"abcd"], 4))
        weights = [drawn.count(s) * drawn.count(t) for s, t in pairs]
        if sum(weights):
            scores = [score(x[rng.integers(len(x), size=len(x))].mean()) for x in pairs.values()]
            replicates.append(np.average(scores, weights=weights))
    actual = get_only_row(function(table, "x", level=0.8, published=True))
    pair_mean = np.mean([score(x.mean()) for x in pairs.values()])
    assert get_only_row(function(table, "x"))["estimate"] == approx(pair_mean)
    assert actual["estimate"] == approx(table["x"].mean() if score is float else pair_mean)
    for bound, share in ((actual["low"], 0.1), (actual["high"], 0.9)):  # flip fractions tie often
        assert np.mean(np.less(replicates, bound)) < share + 0.02
        assert np.mean(np.less_equal(replicates, bound)) > share - 0.02
    assert (actual["n"], actual["clusters"], actual["pairs"]) == (62, 4, 11)


def test_a_mean_that_is_zero_but_for_rounding_does_not_flip():
    table = make_grid("abc", 3).assign(x=[0.1, 0.2, -0.3] * 5 + [1, 1, -1])
    assert get_only_row(stats.flip_fraction(table, "x"))["flipped"] == 1


@pytest.mark.parametrize(
    "function",
    [
        stats.dyadic_bootstrap,
        stats.flip_fraction,
        lambda *args, **options: stats.cluster_bootstrap(*args, "operand", **options),
        lambda *args, **options: stats.cluster_bootstrap(*args, None, **options),
    ],
)
@pytest.mark.parametrize("published", [False, True])
def test_a_result_ignores_row_order_and_other_groups(function, published):
    function = partial(function, published=published)
    parts = [
        make_grid().assign(g=2.0),
        make_grid().assign(g=1.0, x=1),
        make_grid("abc", 4).assign(g=np.nan),
    ]
    table = pd.concat(parts)
    actual = function(table, "x", by="g")
    assert list(actual["g"].fillna(0)) == [1, 2, 0]
    assert actual.equals(function(table.sample(frac=1, random_state=0), "x", by="g"))
    assert get_only_row(actual[1:2].drop(columns="g")) == approx(
        get_only_row(function(parts[0], "x"))
    )
    small_bootstrap = {"replicates": 100, "level": 0.5}
    reseeded = function(table, "x", by="g", seed=1, **small_bootstrap)
    assert function(table, "x", by="g", **small_bootstrap).equals(reseeded) is not published


def test_too_few_clusters_give_no_interval_and_no_equivalence():
    for actual in (
        stats.cluster_bootstrap(make_grid().assign(c=1), "x", "c"),
        stats.dyadic_bootstrap(make_grid("ab"), "x"),
    ):
        assert actual[["low", "high"]].isna().all(axis=None) and actual["estimate"].notna().all()
    assert not get_only_row(stats.tost(make_grid("ab").assign(x=0), "x"))["equivalent"]


def test_equivalence_needs_the_90_percent_interval_strictly_inside_the_bound():
    actual = get_only_row(stats.tost(make_grid(), "x"))
    interval_90 = get_only_row(stats.dyadic_bootstrap(make_grid(), "x", level=0.9))
    assert (actual["low"], actual["high"], actual["equivalent"]) == (
        interval_90["low"],
        interval_90["high"],
        False,
    )
    table = make_grid().assign(x=lambda rows: rows["x"] / 1000)
    high = get_only_row(stats.tost(table, "x"))["high"]
    for upper_bound, equivalent in ((0.0499, True), (0.05, False)):
        for sign in (1, -1):
            shifted = table.assign(x=sign * (table["x"] - high + upper_bound))
            assert get_only_row(stats.tost(shifted, "x"))["equivalent"] is equivalent


@pytest.mark.parametrize(("difference", "published"), list(product([0, 0.01], [False, True])))
def test_constant_differences_do_not_show_equivalence(difference, published):
    table = make_grid("abc", 4).assign(x=difference)
    assert not get_only_row(stats.tost(table, "x", published=published))["equivalent"]


def test_a_large_grid_of_similar_outcomes_shows_equivalence():
    table = make_grid("abcdefghij", 40)
    differences = np.sign(table["x"]) * (np.arange(len(table)) % 47 == 0)
    assert get_only_row(stats.tost(table.assign(x=differences), "x"))["equivalent"]


@pytest.mark.parametrize(
    ("cluster_count", "widening"), [(2, 2.5), (6, 1.752), (12, 1.330), (1000, 1.004)]
)
def test_symmetric_clusters_give_students_interval_widened_less_as_they_grow(
    cluster_count, widening
):
    means = np.arange(cluster_count)
    table = pd.DataFrame({"c": np.tile(means, 2), "x": np.concatenate([means - 1, means + 1])})
    actual = get_only_row(stats.cluster_bootstrap(table, "x", "c"))
    student = np.array(scipy_stats.ttest_1samp(means, 0).confidence_interval()) - means.mean()
    bounds = np.array([actual["low"], actual["high"]]) - means.mean()
    assert bounds / student == approx([widening] * 2, abs=1e-3)


def test_the_dyadic_jackknife_agrees_with_a_reference_loop():
    table = make_grid().iloc[5:-6]  # one pair has one operand, and one is absent

    def average_pairs(rows):
        return rows.groupby(["source", "target"])["x"].mean().mean()

    without_operator = [table[(table["source"] != k) & (table["target"] != k)] for k in "abcd"]
    without_operand = [table[table["operand"] != operand] for operand in range(6)]
    squares = np.zeros(2)
    cell_weights = 1 / table.groupby(["source", "target"])["x"].transform("size")
    for deletions in without_operator, without_operand:
        estimates, count = np.array([average_pairs(rows) for rows in deletions]), len(deletions)
        weights = np.array([cell_weights.drop(rows.index).sum() for rows in deletions])
        n = weights.sum() ** 2 / (weights**2).sum()
        t, limit = scipy_stats.t.ppf(0.975, [n - 1, count - 1]) * [1, 2.5]
        skewness = scipy_stats.skew(-estimates, bias=False) * np.array([-1, 1]) + (6 / n) ** 0.5
        critical_values = np.clip(t + skewness * (2 * t**2 + 1) / (3 * n**0.5), t, limit)
        squares += critical_values**2 * (count - 1) * estimates.var()
    actual = get_only_row(stats.dyadic_bootstrap(table, "x"))
    expected = average_pairs(table) + np.array([-1, 1]) * squares**0.5
    assert [actual["low"], actual["high"]] == approx(expected)


def test_a_rate_of_zero_or_one_has_the_interval_of_its_cluster_count():
    table = pd.DataFrame({"c": np.arange(60) % 12, "x": False})
    expected = scipy_stats.binomtest(0, 12).proportion_ci(method="wilsoncc").high
    zero, full = (
        get_only_row(stats.cluster_bootstrap(table.assign(x=x), "x", "c")) for x in (0, 1)
    )
    assert [zero["low"], zero["high"]] == approx([0, expected])
    assert [full["low"], full["high"]] == approx([1 - expected, 1])


def test_equal_binary_outcomes_leave_their_difference_uncertain_in_both_directions():
    table = make_paired_table([1, 0] * 6, [1, 0] * 6)
    actual = get_only_row(stats.paired_bootstrap(table, "x", "a", "b"))
    assert -actual["low"] == approx(actual["high"]) and actual["high"] > 0.24
    differences = stats.paired_differences(table, "x", "a", "b")
    assert get_only_row(stats.cluster_bootstrap(differences, "difference", None)) == actual


def test_pairs_are_matched_by_name_and_subtracted_before_resampling():
    table = make_paired_table([1, 101, 1001], [0, 100, 1000]).iloc[[5, 0, 3, 2, 1, 4]]
    differences = stats.paired_differences(table, "x", "b", "a")
    assert differences.to_dict("list") == {"prompt": [0, 1, 2], "difference": [-1, -1, -1]}
    actual = get_only_row(stats.paired_bootstrap(table, "x", "a", "b"))
    assert actual == {"estimate": 1, "low": 1, "high": 1, "n": 3, "clusters": 3}
    table = table.assign(c=table["prompt"] > 0)
    assert get_only_row(stats.paired_bootstrap(table, "x", "a", "b", cluster="c"))["clusters"] == 2


@pytest.mark.parametrize("hits", [0, 1, 5, 10])
def test_wilson_has_a_continuity_correction(hits):
    actual = get_only_row(stats.wilson(pd.DataFrame({"x": np.arange(10) < hits}), "x"))
    expected = scipy_stats.binomtest(hits, 10).proportion_ci(method="wilsoncc")
    assert (actual["low"], actual["high"]) == approx(tuple(expected), abs=1e-4)


def test_published_wilson_follows_its_formula_with_z_of_1_96():
    table = pd.DataFrame({"g": [0] * 10 + [1] * 10, "x": [0] * 15 + [1] * 5})
    actual = stats.wilson(table, "x", by="g", published=True)
    half_width = 1.96 / 2 / (10 + 1.96**2) ** 0.5
    assert list(actual["low"]) == approx([0, 0.5 - half_width], abs=1e-12)
    assert list(actual["high"]) == approx([1.96**2 / (10 + 1.96**2), 0.5 + half_width], abs=1e-12)


@pytest.mark.parametrize(
    ("x", "n", "y", "m"), [(3, 4, 1, 4), (0, 5, 3, 9), (0, 3, 0, 3), (60, 60, 5, 900), (2, 2, 2, 2)]
)
def test_fisher_is_the_exact_upper_tail(x, n, y, m):
    combination_count = sum(comb(n, i) * comb(m, x + y - i) for i in range(x, x + y + 1))
    assert stats.fisher_p(x, n, y, m) == approx(
        combination_count / comb(n + m, x + y), rel=1e-9, abs=0
    )


def test_bonferroni_divides_by_the_number_of_tests():
    table = make_paired_table([1] * 4, [0] * 4)
    actual = get_only_row(stats.fisher(table, "x", "a", "b"))
    assert (actual["p"], actual["significant"], actual["control_hits"]) == (approx(1 / 70), True, 0)
    assert not get_only_row(stats.fisher(table, "x", "a", "b", tests=4))["significant"]
    groups = pd.concat([table.assign(g=g) for g in range(4)])
    assert list(stats.fisher(groups, "x", "a", "b", by="g")["threshold"]) == [0.0125] * 4


@pytest.mark.parametrize(("b", "c", "p"), [(8, 1, 20 / 512), (0, 5, 1 / 16), (2, 2, 1), (0, 0, 1)])
def test_mcnemar_counts_only_discordant_pairs(b, c, p):
    table = make_paired_table([1] * b + [0] * c + [1, 0], [0] * b + [1] * c + [1, 0])
    actual = get_only_row(stats.mcnemar(table, "x", "a", "b"))
    assert (actual["only_a"], actual["only_b"], actual["p"]) == (b, c, approx(p))
    assert actual["estimate"] == approx((b - c) / (b + c + 2))


def test_mcnemar_with_clusters_flips_whole_clusters():
    table = make_paired_table([1, 1, 1, 1, 1, 0, 1], [0, 0, 0, 0, 0, 1, 0])
    table["c"] = table["prompt"].map(dict(enumerate("aaabbcd")))
    sums = [abs(np.dot(signs, [3, 2, -1, 1])) for signs in product([1, -1], repeat=4)]
    actual = get_only_row(stats.mcnemar(table, "x", "a", "b", cluster="c"))
    assert (actual["clusters"], actual["p"]) == (4, approx(np.mean(np.array(sums) >= 5)))


PAIRED_TABLE = make_paired_table([1, 0], [0, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stats.wilson(PAIRED_TABLE[:0], "x"), "no rows"),
        (lambda: stats.wilson(PAIRED_TABLE, "x", by="promt"), 'did you mean "prompt"'),
        (lambda: stats.wilson(PAIRED_TABLE.assign(x=0.5), "x"), "is not 0 or 1"),
        (lambda: stats.wilson(PAIRED_TABLE.assign(x="1"), "x"), "holds string values"),
        (lambda: stats.wilson(PAIRED_TABLE.assign(x=[True, None] * 2), "x"), "in 2 of 4 rows"),
        (
            lambda: stats.wilson(PAIRED_TABLE.assign(n=1), "x", by="n"),
            "also a column of the result",
        ),
        (
            lambda: stats.cluster_bootstrap(PAIRED_TABLE.assign(x=np.inf), "x", None),
            "missing or infinite",
        ),
        (lambda: stats.cluster_bootstrap(PAIRED_TABLE.assign(c=None), "x", "c"), '"c" is missing'),
        (lambda: stats.cluster_bootstrap(PAIRED_TABLE, "x", None, level=95), "level: 95"),
        (
            lambda: stats.cluster_bootstrap(PAIRED_TABLE, "x", None, scale="share"),
            "scale: 'share' is not",
        ),
        (
            lambda: stats.cluster_bootstrap(PAIRED_TABLE.assign(x=2), "x", None, scale="rate"),
            "a mean of 2",
        ),
        (
            lambda: stats.paired_bootstrap(PAIRED_TABLE[1:], "x", "a", "b"),
            "has condition 'b' but not 'a'",
        ),
        (
            lambda: stats.mcnemar(pd.concat([PAIRED_TABLE, PAIRED_TABLE]), "x", "a", "b"),
            "several rows have prompt",
        ),
        (lambda: stats.mcnemar(PAIRED_TABLE, "x", "a", "c"), "b: no row has condition 'c'"),
        (
            lambda: stats.fisher(PAIRED_TABLE[1:], "x", "a", "b", by="prompt"),
            "no row with condition 'a'",
        ),
        (lambda: stats.fisher_p(5, 4, 0, 4), "hits: 5 of 4"),
        (
            lambda: stats.tost(pd.concat([make_grid(), make_grid()]), "x"),
            "several rows have source",
        ),
        (lambda: stats.tost(make_grid("ab").assign(source="b"), "x"), "an operator with itself"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(call, message):
    with pytest.raises(InvalidSpec, match=message):
        call()
