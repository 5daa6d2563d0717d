"""Score the `analogy` study: its gates, and the success of each offset."""

import re
from functools import lru_cache

import numpy as np
import pandas as pd
from sacrebleu.metrics import CHRF

from stereotax import plots, stats
from stereotax.studies import Findings, Rows, Settings
from stereotax.studies.scoring import IntervalOptions, get_interval_options

WORD_ROLES = ("verb", "agent", "patient")

_PASS_THRESHOLD, _MIN_CEILING, _MAX_BASELINE = 0.6, 0.9, 0.15
_CHRF = CHRF(char_order=6, word_order=0, beta=2, lowercase=False, whitespace=False)
_METRICS = ["applied", "preserved", "exact", "cosine", "chrf"]
_JUDGE_DESCRIPTIONS = {
    "rules": "rules on the templates",
    "words": "the words that each pair's second sentence adds and drops, with no grammar",
}


@lru_cache(maxsize=2**14)
def compute_chrf(output: str, target: str) -> float:
    return float(_CHRF.sentence_score(output, [target]).score)


def score(rows: Rows, settings: Settings) -> Findings:
    findings, outputs, options = Findings(), rows["outputs"], get_interval_options(settings)
    outputs["chrf"] = list(map(compute_chrf, outputs["output"], outputs["target"]))
    outputs["exact"] = outputs["output"] == outputs["target"]
    means = outputs.groupby(["condition", "transformation"], sort=False)[_METRICS].mean()

    _describe_method(findings, outputs, settings)
    gates = _check_gates(findings, outputs, means)
    results = _summarize_condition(outputs, means, "offset", options)
    results["passes"] = (results["success"] > _PASS_THRESHOLD).where(gates["holds"], None)
    results["random"] = means.xs("random")["applied"]
    results["cosine_before"] = means.xs("baseline")["cosine"]
    results["chrf_before"] = means.xs("baseline")["chrf"]
    is_composed = results.index.str.contains("+", regex=False)
    single, composed = _summarize_offsets(rows).join(results[~is_composed]), results[is_composed]
    symmetry = _summarize_condition(outputs, means, "symmetry", options)

    for name, row in single.iterrows():
        verdict = {True: "passes", False: "fails"}.get(row["passes"], "a gate fails")
        findings.say(
            f"{name}: success {row['success']:.2f} ({verdict}; a random offset gives "
            f"{row['random']:.2f}), content preserved {row['preserved']:.2f}, diff_align "
            f"{row['diff_align']:.2f}, and success {symmetry['success'][str(name)]:.2f} in reverse."
        )
    findings.table(
        "transformations",
        single,
        "z(before) + u on the test pairs. Success is the mean of applied, with its 95% interval; "
        f"above {_PASS_THRESHOLD} passes. Random is the success of random offsets of u's norm; the "
        "last two columns are with no offset.",
    )
    if len(composed):
        listing = ", ".join(f"{name} {value:.2f}" for name, value in composed["success"].items())
        findings.say(f"Success of two offsets added together: {listing}.")
        findings.table("composition", composed, "The same for sums of separately fitted offsets.")
    findings.table("symmetry", symmetry, "z(after) − u, judged against the sentence before.")
    _score_argument_order(findings, outputs)
    findings.table("gates", gates, "Success with no offset: on z(after), and on z(before).")
    examples = outputs.query("condition == 'offset' and pair < 3")
    example_columns = ["transformation", "source", "target", "output", "applied", "preserved"]
    findings.table("examples", examples[example_columns], "The first three test pairs of each.")
    findings.number(
        success=results["success"].to_dict(),
        preserved=results["preserved"].to_dict(),
        diff_align=single["diff_align"].to_dict(),
        symmetry=symmetry["success"].to_dict(),
    )
    _check_texts(findings, rows, settings)
    _add_success_figure(findings, outputs, options)
    return findings


def _describe_method(findings: Findings, outputs: pd.DataFrame, settings: Settings) -> None:
    if settings["readout"] == "retrieval":
        low, high = outputs["candidates"].agg(["min", "max"])
        findings.warn(
            "This model has no decoder, so nothing was decoded. Each output was retrieved: it is "
            f"the nearest by cosine of {low if low == high else f'{low} to {high}'} candidates, "
            "which are the unchanged sentence, the target, any near misses and the other test "
            "sentences. That is easier than generating it, and the ceiling and baseline gates show "
            "only that the model distinguishes the candidates."
        )
    judge = _JUDGE_DESCRIPTIONS.get(settings["judge"], settings["judge"])
    findings.say(f"Outputs were judged by {judge}.")


def _check_gates(findings: Findings, outputs: pd.DataFrame, means: pd.DataFrame) -> pd.DataFrame:
    """Gate the study on all single transformations pooled, then return each one's own gates."""
    single = outputs[~outputs["transformation"].str.contains("+", regex=False)]
    pooled = single.groupby("condition")["applied"].mean()
    ceiling, baseline = pooled["ceiling"], pooled["baseline"]
    unparsed = outputs[outputs["applied"].isna()]
    unstable_count = int((outputs["output"] != outputs["repeat"]).sum())
    if ceiling < _MIN_CEILING:
        findings.invalidate(
            f"Ceiling gate: z(after) itself has success {ceiling:.2f}, under {_MIN_CEILING}."
        )
    if baseline > _MAX_BASELINE:
        findings.invalidate(
            f"Baseline gate: z(before) with no offset has success {baseline:.2f}, over "
            f"{_MAX_BASELINE}."
        )
    if len(unparsed):
        findings.invalidate(
            f"Judgement gate: {len(unparsed)} of {len(outputs)} judgements did not parse, and are "
            f"omitted from the means. The first: {unparsed['judgement'].iloc[0]:.200}"
        )
    if unstable_count:
        findings.invalidate(
            f"Determinism gate: {unstable_count} of {len(outputs)} outputs changed on a rerun."
        )
    if not findings.uninterpretable:
        findings.say(
            f"The gates hold: ceiling {ceiling:.2f}, baseline {baseline:.2f}, every judgement "
            "parsed, and a second run gave the same outputs."
        )
    findings.number(
        ceiling=ceiling, baseline=baseline, unparsed=len(unparsed), unstable=unstable_count
    )
    gates = pd.DataFrame({name: means.xs(name)["applied"] for name in ("ceiling", "baseline")})
    gates["holds"] = (gates["ceiling"] >= _MIN_CEILING) & (gates["baseline"] <= _MAX_BASELINE)
    gates["ceiling_exact"] = means.xs("ceiling")["exact"]
    if failing := ", ".join(gates.index[~gates["holds"]]):
        findings.warn(
            f"Taken alone, these fail the ceiling or baseline gate, so get no verdict: {failing}."
        )
    return gates


def _summarize_offsets(rows: Rows) -> pd.DataFrame:
    training = rows["training"].groupby("transformation", sort=False)
    table = training.agg(diff_align=("align", "mean"), embedding_norm=("before_norm", "mean"))
    offsets = rows["offsets"].set_index("transformation")["offset"]
    table.insert(1, "offset_norm", [np.linalg.norm(offsets[name]) for name in table.index])
    return table


def _summarize_condition(
    outputs: pd.DataFrame, means: pd.DataFrame, condition: str, options: IntervalOptions
) -> pd.DataFrame:
    results = pd.DataFrame(means.xs(condition)).rename(columns={"applied": "success"})
    parsed = outputs[(outputs["condition"] == condition) & outputs["applied"].notna()]
    intervals = pd.DataFrame(columns=["low", "high", "n"], dtype=float)
    if len(parsed):
        estimates = _estimate_scores(parsed, "applied", ["transformation"], options)
        intervals = estimates.set_index("transformation")[["low", "high", "n"]]
    return results[["success"]].join(intervals).join(results[_METRICS[1:]])


def _estimate_scores(
    rows: pd.DataFrame, value: str, by: list[str], options: IntervalOptions
) -> pd.DataFrame:
    """The interval is over the templates' words, or over pairs if `rows` has no such columns."""
    roles = [role for role in WORD_ROLES if role in rows and not options["published"]]
    return stats.cluster_bootstrap(
        rows, value, roles[:1], by=by, crossed=roles[1:], scale="rate", **options
    )


def _score_argument_order(findings: Findings, outputs: pd.DataFrame) -> None:
    rows = outputs.query("transformation == 'voice' and argument_order != ''")
    if rows.empty:
        return
    counts = rows.groupby(["condition", "voice", "argument_order"]).size().rename("outputs")
    caption = "The voice of each output, and the order of its two nouns against the target's."
    findings.table("argument_order", counts.to_frame(), caption)
    forward = rows[rows["condition"] == "offset"]
    passive_orders = forward.loc[forward["voice"] == "passive", "argument_order"]
    order_counts = {name: int((passive_orders == name).sum()) for name in ("right", "reversed")}
    findings.say(
        f"Argument order: {len(passive_orders)} of {len(forward)} voice outputs are passive. Of "
        f"those, {order_counts['right']} exchange the nouns as they should, "
        f"{order_counts['reversed']} keep their order, which reverses who acts, and "
        f"{(passive_orders == 'missing').sum()} drop one."
    )
    findings.number(argument_order={"passive": len(passive_orders), **order_counts})


def _check_texts(findings: Findings, rows: Rows, settings: Settings) -> None:
    """Warn of unknown tokens, truncated outputs, and words shared by training and test pairs."""
    outputs, training = rows["outputs"], rows["training"]
    unedited = outputs[outputs["condition"].isin(["baseline", "ceiling"])]
    if unknown_count := int(unedited["n_unknown"].sum() + training["n_unknown"].sum()):
        findings.warn(f"The model reads {unknown_count} tokens of these sentences as unknown.")
    if "finish" in outputs and (truncated_count := int((outputs["finish"] == "length").sum())):
        limit = settings["max_new_tokens"]
        findings.warn(f"{truncated_count} outputs were truncated at max_new_tokens={limit}.")
    if "(built in" in settings["data"]["stimuli"]:
        return
    overlaps = []
    for name, train_rows in training.groupby("transformation", sort=False):
        test_rows = unedited[unedited["transformation"] == name]
        train_words = _collect_words(train_rows["before"], train_rows["after"])
        test_words = _collect_words(test_rows["source"], test_rows["target"])
        overlaps.append(f"{name} {len(train_words & test_words)} of {len(test_words)}")
    findings.warn(
        "The method requires training and test pairs to share no content word. Test words that are "
        f"also in training, function words included: {', '.join(overlaps)}."
    )


def _collect_words(*columns: "pd.Series[str]") -> set[str]:
    return {word for texts in columns for word in re.findall(r"\w+", " ".join(texts).casefold())}


def _add_success_figure(
    findings: Findings, outputs: pd.DataFrame, options: IntervalOptions
) -> None:
    rows = outputs.query("condition == 'offset'").dropna(subset="applied")
    if rows.empty:
        return
    keys = ["transformation", *rows.columns.intersection(list(WORD_ROLES))]
    rows = rows.melt(keys, ["applied", "preserved"], "judged")
    estimates = _estimate_scores(rows, "value", ["transformation", "judged"], options)
    estimates = rows[["transformation"]].drop_duplicates().merge(estimates)  # in the study's order
    findings.figure(
        "success",
        lambda: plots.intervals(
            estimates,
            "transformation",
            "estimate",
            hue="judged",
            reference=_PASS_THRESHOLD,
            xlabel="mean score",
        ),
        "Whether the transformation was applied, and the other content preserved. The line is at "
        f"{_PASS_THRESHOLD}.",
    )
