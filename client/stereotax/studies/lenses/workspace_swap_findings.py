"""Score the swaps of `workspace`: the report, reasoning, generalisation and selectivity tests."""

from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from stereotax import plots, stats
from stereotax.studies import Findings
from stereotax.studies.scoring import IntervalOptions, format_estimate, select_rows

# part -> (title, the name of its prompts)
_PARTS = {
    "report": ("Verbal report", "questions for a one-word report"),
    "reasoning": ("Internal reasoning", "two-hop questions"),
    "generalisation": ("Flexible generalisation", "generalisation prompts"),
    "selectivity, report": ("Selectivity, report", "reports of the selectivity test"),
    "selectivity, automatic": ("Selectivity, automatic", "automatic tasks of the selectivity test"),
}
_CLUSTER_KEYS = ["group", "concept"]
_PAIR_KEYS = ["group", "concept", "target"]


def score_swaps(
    findings: Findings, answers: pd.DataFrame, options: IntervalOptions
) -> dict[str, bool]:
    """Return, for each test that has swaps to score, whether the unedited model passes it."""
    trials = _build_trials(findings, answers)
    if trials.empty:
        return {}
    passed = _score_success_rates(findings, trials, options)
    if "generalisation" in passed:
        title = format_title("Reuse", passed["generalisation"])
        _score_reuse(findings, trials[trials["test"] == "generalisation"], title)
    if "selectivity" in passed:
        title = format_title("Selectivity", passed["selectivity"])
        _score_selectivity(findings, trials[trials["test"] == "selectivity"], title, options)
    return passed


def format_title(title: str, is_interpretable: bool) -> str:
    return title if is_interpretable else f"{title} (not interpretable)"


def _build_trials(findings: Findings, answers: pd.DataFrame) -> pd.DataFrame:
    """Return each cell in the `subset` "all", and again in "correct" if its clean answer is."""
    source, target = (
        answers[answers["answer"] == name].reset_index(drop=True) for name in ("source", "target")
    )
    is_selectivity = source["test"] == "selectivity"
    cells = source.assign(
        part=source["test"].mask(is_selectivity, source["test"] + ", " + source["task"]),
        hit=target["rank"] == 1,
        kept=source["rank"] == 1,
        margin=target["logit"] - source["logit"],
    )
    is_ambiguous = source["token_ids"].map(tuple) == target["token_ids"].map(tuple)
    if is_ambiguous.any():
        count = source["prompt"][is_ambiguous].nunique()
        findings.warn(f"Swaps omitted, as their two answers start with the same token: {count}.")
    cells = cells[~is_ambiguous]
    clean = cells[cells["arm"] == "clean"].set_index("prompt")
    cells = cells.assign(shift=cells["margin"] - cells["prompt"].map(clean["margin"]))
    correct = cells[cells["prompt"].isin(clean.index[clean["kept"]])]
    return pd.concat([cells.assign(subset="all"), correct.assign(subset="correct")])


def _score_success_rates(
    findings: Findings, trials: pd.DataFrame, options: IntervalOptions
) -> dict[str, bool]:
    by = ["part", "subset", "strength"]
    means = trials.groupby([*by, "arm"])[["kept", "shift"]].mean().reset_index()
    rates = stats.cluster_bootstrap(trials, "hit", _CLUSTER_KEYS, by=[*by, "arm"], **options)
    rates = rates.merge(means)
    contrasts = stats.paired_bootstrap(
        trials, "hit", "swap", "random", condition="arm", cluster=_CLUSTER_KEYS, by=by, **options
    )
    gates = []
    for part, (title, prompt_name) in _PARTS.items():
        clean = select_rows(trials, part=part, arm="clean")
        if clean.empty:
            continue
        correct = clean.drop_duplicates(["question", "concept"])["kept"]
        passed = findings.check_clean(correct, prompt_name)
        gates.append((clean["test"].iloc[0], part, int(correct.sum()), len(correct), passed))
        subset = "correct" if correct.any() else "all"
        swaps, controls = (
            list(select_rows(rates, part=part, subset=subset, arm=arm).itertuples())
            for arm in ("swap", "random")
        )
        listing = "; ".join(
            f"at strength {swap.strength:g}, {format_estimate(swap, '.0%')} "
            f"(random: {control.estimate:.0%})"
            for swap, control in zip(swaps, controls, strict=True)
        )
        prompts = "prompts answered correctly" if correct.any() else "prompts, all answered wrongly"
        findings.say(
            f"{format_title(title, passed)}: of {swaps[0].n} swaps on {prompts}, the new "
            f"concept's answer ranks first: {listing}."
        )
        prefix = part.replace(", ", "_")
        findings.number(**{f"{prefix}_rate_{swap.strength:g}": swap.estimate for swap in swaps})
    gate = pd.DataFrame(gates, columns=["test", "part", "correct", "n", "interpretable"])
    findings.table(
        "clean", gate.drop(columns="test"), "Prompts whose answer the unedited model ranks first."
    )
    findings.table(
        "swaps",
        rates,
        "The share of swaps with the new concept's answer first, with 95% intervals. `kept` is the "
        "share with the old answer first, and `shift` the mean change in their logit difference.",
    )
    findings.table(
        "contrasts", contrasts, "That share under the swap minus the random edit's, paired."
    )
    findings.figure(
        "swaps",
        partial(_plot_success_rates, rates[rates["arm"] != "clean"]),
        "How often the new concept's answer ranks first, under the swap and under a random edit of "
        "its norm, with 95% intervals.",
    )
    return {str(test): bool(rows["interpretable"].all()) for test, rows in gate.groupby("test")}


def _plot_success_rates(rates: pd.DataFrame) -> Figure:
    rates = rates.assign(edit=rates["arm"] + rates["strength"].map(", strength {:g}".format))
    rates = rates.sort_values(["arm", "strength"], ascending=[False, True])
    rates = rates.sort_values("part", key=lambda parts: parts.map([*_PARTS].index), kind="stable")
    figure, axes = plots.panels(rates["subset"].nunique(), 1, size=(7, 3.3))
    for ax, (subset, rows) in zip(axes, rates.groupby("subset"), strict=True):
        title = f"{subset} prompts"
        plots.intervals(rows, "part", "estimate", hue="edit", title=title, xlabel="share", ax=ax)
        ax.set_xlim(-0.03, 1.03)
    return figure


def _score_reuse(findings: Findings, trials: pd.DataFrame, title: str) -> None:
    """Count the pairs of concepts whose swap redirects several tasks."""
    swaps = select_rows(trials, arm="swap", subset="correct")
    if swaps.empty:
        return
    tasks = swaps.groupby(["group", "task", "strength"]).agg(hits=("hit", "sum"), n=("hit", "size"))
    findings.table(
        "tasks", tasks, "Flexible generalisation by task, on prompts answered correctly."
    )
    pairs = swaps.groupby(["strength", *_PAIR_KEYS])["hit"].agg(hits="sum", n="size").query("n > 1")
    if len(pairs):
        reused = (pairs["hits"] > 1).groupby("strength").agg(["sum", "size"])
        listing = "; ".join(
            f"{count} of {total} at strength {strength:g}"
            for strength, count, total in reused.itertuples()
        )
        findings.say(
            f"{title}: of the pairs of concepts with two or more tasks answered correctly, one "
            f"swap redirects at least two tasks in {listing}."
        )


def _score_selectivity(
    findings: Findings, trials: pd.DataFrame, title: str, options: IntervalOptions
) -> None:
    """Test whether the same swap changes a report more than it changes an automatic task."""
    swaps, by = trials[trials["arm"] == "swap"], ["subset", "strength"]
    paired = swaps[swaps.duplicated([*by, *_PAIR_KEYS], keep=False)]
    if paired.empty:
        findings.warn("No swap of the selectivity test has both a report and an automatic task.")
        return
    compare_tasks = partial(
        stats.paired_bootstrap,
        paired.assign(lost=~paired["kept"]),
        condition="task",
        on=_PAIR_KEYS,
        cluster=_CLUSTER_KEYS,
        by=by,
        **options,
    )
    table = pd.concat(
        compare_tasks(measure, "report", "automatic").assign(measure=measure)
        for measure in ("hit", "lost")
    )
    findings.table(
        "selectivity",
        table,
        "The report minus the automatic task, under the same swap: in how often the new answer "
        "ranks first (`hit`), and in how often the old one does not (`lost`).",
    )
    if len(correct := table[table["subset"] == "correct"]):
        listing = "; ".join(
            f"{'new answer first' if row.measure == 'hit' else 'old answer lost'} at strength "
            f"{row.strength:g}, {format_estimate(row, '+.0%')}"
            for row in correct.itertuples()
        )
        findings.say(
            f"{title}: report minus automatic task, on the {correct['n'].iloc[0]} swaps where "
            f"both are answered correctly: {listing}."
        )
