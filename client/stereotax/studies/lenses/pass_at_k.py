"""The part `pass` of `readout`: how often a lens ranks a question's intermediate in its top k."""

from collections.abc import Sequence
from functools import partial

import pandas as pd

import stereotax as sx
from stereotax import plots
from stereotax.studies import Bench, Findings, Rows, Settings, effects
from stereotax.studies.lenses.compared_lenses import ComparedLenses, check_top_token
from stereotax.studies.lenses.parts import warn_of_dropped_items
from stereotax.studies.scoring import format_estimate, get_interval_options, get_row
from stereotax_schemas.errors import InvalidSpec


def validate_options(ks: Sequence[int]) -> None:
    if not len(ks) or any(k < 1 or k % 1 for k in ks):
        raise InvalidSpec(f"ks: {list(ks)} is not a list of ranks; give some such as [1, 5, 10]")


def collect_rows(
    bench: Bench, lenses: ComparedLenses, items: pd.DataFrame, ks: Sequence[int]
) -> None:
    bench.record(ks=sorted({int(k) for k in ks}))
    word_lists = items["intermediate"].map(lambda word: [word]) + items["other_intermediates"]
    words = word_lists.explode()
    token_ids = words.map(bench.single_tokens(words)).dropna().astype(int)
    items = items[["text", "intermediate", "answer", "relation", "join"]]
    items = items.assign(usable=items.index.isin(token_ids.index), correct=False)
    prompts = [
        sx.Prompt(
            id=prompt_id,
            text=item["text"],
            answers={"answer": item["answer"]},
            join=item["join"],
            vars={"tracked": token_ids[[str(prompt_id)]].tolist()},
        )
        for prompt_id, item in items[items["usable"]].iterrows()
    ]
    if prompts:
        items["correct"] = check_top_token(bench, prompts).reindex(items.index, fill_value=False)
        bench.keep("intermediates", pd.concat(lenses.read_tokens(prompts)))
    bench.keep("questions", items)


def score(findings: Findings, rows: Rows, settings: Settings) -> None:
    items, lens = rows["questions"], settings["lens"]["method"]
    options = get_interval_options(settings)
    warn_of_dropped_items(
        findings, items["usable"], "two-hop questions", "no intermediate is one token"
    )
    items = items[items["usable"]]
    findings.check_clean(items["correct"], "two-hop questions")
    if items.empty:
        return
    readings, keys = rows["intermediates"], ["lens", "draw", "prompt"]
    best_ranks = readings.groupby([*keys, "token_id"], sort=False)["rank"].min().reset_index()
    hits = best_ranks.merge(pd.DataFrame({"k": settings["ks"]}), how="cross")
    hits["share"] = hits["rank"] <= hits["k"]
    scores = hits.groupby(["k", *keys], sort=False)["share"].mean().reset_index()
    scores = scores.merge(items.rename(columns={"intermediate": "cluster"}), on="prompt")
    scores = pd.concat(
        [scores.assign(questions="all"), scores[scores["correct"]].assign(questions="correct")]
    ).sort_values(["questions", "k"], kind="stable")
    rates = effects.estimate_means(scores, "share", ["questions", "k", "lens"], options, "rate")
    differences = effects.estimate_differences(
        scores, "share", "lens", lens, ["questions", "k"], options, "rate_difference"
    )

    k, overall = max(settings["ks"]), rates[rates["questions"] == "all"]
    over_logit = get_row(differences, questions="all", k=k, over="logit")
    findings.say(
        f"pass@{k} for the intermediates of {len(items)} two-hop questions, of which the model "
        f"answers {items['correct'].sum()}: {effects.format_estimates(overall, 'lens', k=k)}. The "
        f"{lens} lens minus the logit lens: {format_estimate(over_logit, '.2f')}."
    )
    findings.number(
        two_hop_accuracy=items["correct"].mean(),
        **{f"pass_at_{row.k}_{row.lens}": row.estimate for row in overall.itertuples()},
    )
    findings.table(
        "pass_at_k",
        rates,
        "The share of intermediates whose best rank over layers is at most k, on all questions and "
        "on those answered correctly. Intervals are over intermediates and the controls' draws.",
    )
    findings.table(
        "pass_at_k_leads", differences, f"pass@k of the {lens} lens minus each other lens's."
    )
    labelled = overall.assign(k="pass@" + overall["k"].astype(str))
    findings.figure(
        "pass_at_k",
        partial(plots.intervals, labelled, "k", "estimate", hue="lens", xlabel="share"),
        "How often a lens has the intermediate in its top k at some layer, with 95% intervals.",
    )
    medians = readings.groupby(["lens", "layer"], sort=False)["rank"].median().reset_index()
    findings.figure(
        "intermediate_rank",
        partial(plots.lines, medians, "layer", "rank", hue="lens", logy=True, ylabel="median rank"),
        "The median rank of the intermediate at the query.",
    )
