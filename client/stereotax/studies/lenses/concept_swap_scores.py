"""Score the `concept-swap` study: flip rates on two-hop questions and in the a/an test."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from stereotax import plots, stats
from stereotax.studies import Findings, Rows, Settings
from stereotax.studies.effects import estimate_differences, estimate_means, format_estimates
from stereotax.studies.lenses import parts
from stereotax.studies.scoring import format_estimate, get_interval_options, get_row

_DROP_REASON = "one of their four words is not a single token"
_OUTCOMES = ("swap's answer", "original answer", "swapped-in concept", "other")
_FORCED_LABELS = {"answer": "own article", "swap_answer": "swap's article"}


def score(rows: Rows, settings: Settings) -> Findings:
    findings = Findings()
    if "questions" in rows:
        _score_two_hop(findings, rows, settings)
    if "articles" in rows:
        _score_articles(findings, rows, settings)
    parts.warn_of_missing_bands(findings, settings)
    return findings


def _score_two_hop(findings: Findings, rows: Rows, settings: Settings) -> None:
    questions, options = rows["questions"], get_interval_options(settings)
    parts.warn_of_dropped_items(findings, questions["usable"], "two-hop questions", _DROP_REASON)
    if "question_cells" not in rows:
        findings.check_clean([], "two-hop questions")
        return
    clean, cells = _split_cells(questions, rows["question_cells"])
    findings.check_clean(clean["correct"], "two-hop questions")
    findings.number(two_hop_accuracy=clean["correct"].mean())
    if cells.empty:
        return
    findings.say(
        f"The model answers {clean['correct'].sum()} of {len(clean)} two-hop questions. Rates are "
        "among those, under the concept swap and its random and answer-swap controls."
    )
    _score_flips(findings, settings, cells, "two_hop", "the answer")
    if cells["relation"].nunique() > 1:
        findings.table(
            "two_hop_flips_by_relation",
            estimate_means(cells, "flipped", ["relation", "band", "swap"], options),
            "The flip rate by relation. Where an answer resembles its concept, as French does "
            "France, a flip needs no second step.",
        )
    is_concept = cells["token_id"] == cells["swap_concept_id"]
    masks = [
        mask.to_numpy(bool) for mask in (cells["flipped"], cells["answer_rank"] == 1, is_concept)
    ]
    outcomes = np.select(masks, _OUTCOMES[:3], _OUTCOMES[3])
    shares = (
        pd.DataFrame({name: outcomes == name for name in _OUTCOMES}, cells.index)
        .groupby([cells["band"], cells["swap"]], sort=False)
        .mean()
    )
    findings.table("two_hop_outcomes", shares, "What the top token is, as a share of questions.")
    bars = shares.reset_index().melt(["band", "swap"], var_name="top token", value_name="share")
    bars["edit"] = bars["band"] + ": " + bars["swap"]
    findings.figure(
        "two_hop_outcomes",
        partial(plots.bars, bars, "edit", "share", hue="top token", stacked=True),
        "The model's top token under each swap.",
    )


def _score_articles(findings: Findings, rows: Rows, settings: Settings) -> None:
    items, options = rows["articles"], get_interval_options(settings)
    parts.warn_of_dropped_items(findings, items["usable"], "a/an items", _DROP_REASON)
    if "article_cells" not in rows:
        parts.check_secondary_task(findings, settings, [], "a/an items")
        return
    clean, cells = _split_cells(items, rows["article_cells"])
    # A model that always predicts "a" gets half of all items, so each article is checked alone.
    for article, correct in clean.groupby("answer")["correct"]:
        parts.check_secondary_task(findings, settings, correct, f'a/an items with "{article}"')
    findings.number(article_accuracy=clean["correct"].mean())
    if not cells.empty:
        _score_flips(findings, settings, cells, "article", "the article")
        findings.table(
            "article_flips_by_article",
            estimate_means(cells, "flipped", ["answer", "band", "swap"], options),
            "The flip rate by the correct article, since models favour one of them.",
        )
    _score_nouns(findings, settings, items, rows["nouns"])


def _split_cells(items: pd.DataFrame, cells: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the clean cells, and the edited cells of the items whose clean answer is correct."""
    cells = cells.merge(items, on="prompt").assign(cluster=lambda table: table["concept"])
    clean = cells[cells["swap"] == "clean"].set_index("prompt")
    clean = clean.assign(correct=clean["answer_rank"] == 1)
    cells["flipped"] = cells["swap_answer_rank"] == 1
    cells["delta_margin"] = cells["margin"] - cells["prompt"].map(clean["margin"])
    return clean, cells[(cells["swap"] != "clean") & cells["prompt"].map(clean["correct"])]


def _score_flips(
    findings: Findings, settings: Settings, cells: pd.DataFrame, prefix: str, answer_name: str
) -> None:
    by, options = ["band", "swap"], get_interval_options(settings)
    wilson = stats.wilson(cells, "flipped", by=by, published=True).set_index(by)
    flips = estimate_means(cells, "flipped", by, options).join(wilson["hits"], on=by)
    if options["published"]:
        flips = flips.join(wilson[["low", "high"]].add_prefix("wilson_"), on=by)
    differences = estimate_differences(cells, "flipped", "swap", "concept", ["band"], options)
    margins = estimate_means(cells, "delta_margin", by, options)
    for band in flips["band"].unique():
        findings.say(
            f"Flip rate of {answer_name} in the {band} band ({cells['prompt'].nunique()} items): "
            f"{format_estimates(flips, 'swap', band=band)}. Concept minus: "
            f"{format_estimates(differences, 'over', band=band)}."
        )
    findings.number(
        **{f"{prefix}_flip_{row.band}_{row.swap}": row.estimate for row in flips.itertuples()}
    )
    findings.table(
        f"{prefix}_flips",
        flips,
        f"How often {answer_name} becomes the swap's. Intervals are over concepts.",
    )
    findings.table(
        f"{prefix}_leads", differences, "The concept swap's flip rate minus each control's."
    )
    findings.table(
        f"{prefix}_margins",
        margins,
        "The change in the swap's answer's logit minus the original's.",
    )
    findings.figure(
        f"{prefix}_flips",
        partial(_plot_flips, flips, margins),
        f"The effect of each swap on {answer_name}, with 95% intervals.",
    )


def _score_nouns(
    findings: Findings, settings: Settings, items: pd.DataFrame, readings: pd.DataFrame
) -> None:
    """Score only the items whose noun the unedited model predicts after its own article."""
    readings = readings.merge(items, on="prompt").assign(cluster=lambda table: table["concept"])
    clean = readings[(readings["swap"] == "clean") & (readings["forced"] == "answer")]
    clean = clean[clean["token_id"] == clean["concept_id"]]
    parts.check_secondary_task(findings, settings, clean["rank"] == 1, "nouns after their article")
    cells = readings[readings["prompt"].isin(clean["prompt"][clean["rank"] == 1])]
    cells = cells[cells["token_id"] == cells["swap_concept_id"]]
    if cells.empty:
        return
    cells = cells.assign(flipped=cells["rank"] == 1, forced=cells["forced"].map(_FORCED_LABELS))
    by = ["forced", "band", "swap"]
    flips = estimate_means(cells, "flipped", by, get_interval_options(settings))
    band, edited = parts.get_headline_band(settings), flips[flips["swap"] != "clean"]
    for forced in _FORCED_LABELS.values():
        findings.say(
            f"With the {forced} forced, the noun becomes the swap's, in the {band} band "
            f"({cells['prompt'].nunique()} items): "
            f"{format_estimates(edited, 'swap', forced=forced, band=band)}; with no edit, "
            f"{format_estimate(get_row(flips, forced=forced, swap='clean'), '.2f')}."
        )
    is_headline = (edited["band"] == band) & (edited["forced"] == _FORCED_LABELS["swap_answer"])
    headline = edited[is_headline].itertuples()
    findings.number(**{f"noun_flip_{row.band}_{row.swap}": row.estimate for row in headline})
    findings.table(
        "noun_flips",
        flips,
        "How often the swapped-in noun is the top token after a forced article.",
    )


def _plot_flips(flips: pd.DataFrame, margins: pd.DataFrame) -> Figure:
    figure, (left, right) = plots.panels(2, size=(4.2, 2.6))
    plots.intervals(
        flips, "band", "estimate", hue="swap", ax=left, legend=False, xlabel="flip rate"
    )
    plots.intervals(margins, "band", "estimate", hue="swap", ax=right, xlabel="Δmargin (logits)")
    return figure
