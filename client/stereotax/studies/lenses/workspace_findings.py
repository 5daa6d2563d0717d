"""Score the `workspace` study. The tests that swap concepts are in `workspace_swap_findings`."""

from functools import partial

import numpy as np
import pandas as pd

from stereotax import plots, stats
from stereotax.studies import Findings, Rows, Settings
from stereotax.studies.lenses.workspace_swap_findings import format_title, score_swaps
from stereotax.studies.scoring import IntervalOptions, format_estimate, get_interval_options


def score(rows: Rows, settings: Settings) -> Findings:
    findings, options = Findings(), get_interval_options(settings)
    if dropped := settings["dropped_rows"]:
        counts = ", ".join(f"{count} of {test}" for test, count in dropped.items())
        findings.warn(f"Rows omitted, as a concept is not one token: {counts}.")
    passed = score_swaps(findings, rows["swaps"], options) if "swaps" in rows else {}
    if "intermediates" in rows:
        title = format_title("Intermediate concepts", passed.get("reasoning", False))
        _score_hits(findings, "intermediates", rows["intermediates"], title, options)
    if "modulation" in rows:
        is_copied = rows["copies"]["token_logprobs"].map(np.mean) >= np.log(0.5)
        findings.number(sentences_copied=float(is_copied.mean()))
        can_copy = findings.check_clean(is_copied, "sentences to copy")
        title = format_title("Directed modulation", can_copy)
        _score_hits(findings, "modulation", rows["modulation"], title, options)
    if "planted" in rows:
        _score_planted(findings, rows["planted"], options)
    for test in settings["tests"]:
        if test not in passed and test not in rows:
            findings.check_clean([], f"items of the {test} test")
    return findings


def _score_hits(
    findings: Findings, name: str, readouts: pd.DataFrame, title: str, options: IntervalOptions
) -> None:
    """Compare the first `arm` with the others. A hit is rank 1 at any layer and position."""
    keys = ["arm", "prompt", "question", "concept"]
    items = readouts.groupby(keys, sort=False)["rank"].min().reset_index()
    items = items.assign(
        hit=items["rank"] == 1,
        log_rank=np.log10(items["rank"]),
        item=items.groupby("arm").cumcount(),
    )
    treatment, *controls = arms = list(items["arm"].unique())
    table = stats.cluster_bootstrap(items, "hit", "concept", by="arm", **options).set_index("arm")
    table = table.assign(median_rank=items.groupby("arm")["rank"].median()).loc[arms].reset_index()
    compare_arms = partial(
        stats.paired_bootstrap, items, condition="arm", on="item", cluster="concept", **options
    )
    contrasts = pd.concat(
        compare_arms(measure, treatment, control).assign(measure=measure, against=control)
        for measure in ("hit", "log_rank")
        for control in controls
    )
    findings.table(name, table, f"{title}: the share of hits, and the median of the best ranks.")
    findings.table(
        f"{name}_contrasts",
        contrasts,
        f"{title}: {treatment} minus each other arm, paired, in hits and log₁₀ of the best rank.",
    )
    findings.number(**{f"{name}_hits_{row.arm}": row.estimate for row in table.itertuples()})
    listing = "; ".join(
        f"{row.arm} {format_estimate(row, '.0%')}, {row.median_rank:,g}"
        for row in table.itertuples()
    )
    findings.say(f"{title}, hit rate and median best rank of {table['n'][0]} items: {listing}.")
    by_layer = readouts.groupby(["arm", "layer", "prompt"], sort=False)["rank"].min()
    medians = by_layer.groupby(["arm", "layer"], sort=False).median().reset_index()
    findings.figure(
        name,
        lambda: plots.lines(medians, "layer", "rank", hue="arm", logy=True),
        f"{title}: the median over items of the concept's best rank at any scored position.",
    )


def _score_planted(findings: Findings, answers: pd.DataFrame, options: IntervalOptions) -> None:
    """Score each concept's rank when it is planted, and when another or a random vector is."""
    is_own_concept = answers["answer"] == answers["concept"]
    others = answers[~is_own_concept & (answers["arm"] == "planted")].assign(arm="other concept")
    ranks = pd.concat([answers[is_own_concept], others])
    ranks = ranks.assign(reciprocal=1 / ranks["rank"], first=ranks["rank"] == 1)
    by = ["arm", "dose"]
    table = stats.cluster_bootstrap(ranks, "first", "answer", by=by, **options)
    table = ranks.groupby(by)["reciprocal"].median().reset_index(name="median").merge(table)
    findings.table(
        "planted",
        table,
        "The median of 1/rank of a concept in the reply, and the share ranked first with its 95% "
        "interval, when it is planted, when another is, and under a random vector of that norm.",
    )
    medians = table.pivot(index="dose", columns="arm", values="median")
    clean, dosed = medians["clean"][0], medians.drop(index=0, columns="clean")
    findings.number(
        **{f"planted_median_{dose:g}": median for dose, median in dosed["planted"].items()}
    )
    listing = "; ".join(
        f"at dose {dose:g}, {row['planted']:.2g} ("
        + ", ".join(f"{arm}: {median:.2g}" for arm, median in row.drop("planted").items())
        + ")"
        for dose, row in dosed.iterrows()
    )
    findings.say(f"Planted concepts, median 1/rank in the reply: unedited, {clean:.2g}; {listing}.")
    plotted = table[table["arm"] != "clean"].rename(columns={"median": "median 1/rank"})
    findings.figure(
        "planted",
        lambda: plots.lines(
            plotted, "dose", "median 1/rank", hue="arm", logx=True, logy=True, reference=clean
        ),
        "Planted concepts in the reply. The dashed line is the unedited model.",
    )
