"""A positive control for lesions: localize the induction heads, and test that they do copying."""

from collections.abc import Sequence
from typing import Unpack

import numpy as np

import stereotax as sx
from stereotax import plots, stats
from stereotax.studies import Bench, Common, Findings, Rows, Settings, Study, effects
from stereotax.studies.circuits import gate, units
from stereotax.studies.circuits.corpus import PASSAGE_TOKENS, read_corpus, split_corpus
from stereotax.studies.options import validate_option
from stereotax.studies.scoring import format_estimate, get_interval_options, get_row
from stereotax_data.column_mapping import Columns
from stereotax_data.texts import Texts

_SEQUENCE_LENGTH = 32
_MIN_COPYING_SCORE = 1.0
"""Nats per token by which a repeated sequence must exceed a fresh one to count as copied."""
_COLLAPSE_THRESHOLD = 0.5


def induction(
    lab: "sx.Lab",
    model: str,
    *,
    data: "Texts | None" = None,
    sizes: Sequence[int] | None = None,
    draws: int | None = None,
    tokens: int = PASSAGE_TOKENS,
    fill: gate.Fill = "mean",
    columns: Columns | None = None,
    **common: Unpack[Common],
) -> Study:
    """Rank heads by their activity on repeated tokens, and lesion the top ones.

    Args:
        data: The corpus for the lesions' means and the gate's perplexity.
        sizes: The numbers of heads to lesion. By default they scale with the model.
        draws: The draws of each control set: 5, or 3 with `quick`, or 1 with `published`.
        tokens: The length of the passages that give the perplexity.
        fill: What replaces a lesioned head's output.
    """
    passages = read_corpus(data, columns)
    bench = Bench("induction", lab, model, **common)
    sizes = units.resolve_sizes(bench, "heads", sizes, "sizes")
    fill = validate_option("fill", fill, gate.Fill)
    draw_count = effects.record_draw_count(bench, draws, units.DRAW_COUNT)
    corpus = split_corpus(bench, passages, tokens)
    vocab_size, pair_count = bench.info.vocab_size, 12 if bench.quick else 24
    id_range = min(1000, vocab_size // 2), min(vocab_size, 30_000)
    rng = np.random.default_rng(bench.seed)
    xs, ys = rng.integers(*id_range, (2, pair_count, _SEQUENCE_LENGTH)).tolist()

    prompts = [sx.Prompt(token_ids=x + z) for zs in (xs, ys) for x, z in zip(xs, zs, strict=True)]
    activity = units.measure_activity(bench, prompts, "heads", sx.Range(start=-_SEQUENCE_LENGTH))
    scores, magnitudes = units.compute_effect_sizes(*np.split(activity, 2)), activity.mean(axis=0)
    bench.keep("heads", units.build_unit_table("head", score=scores, magnitude=magnitudes))

    networks = {"induction": scores}
    lesions = gate.build_lesions(bench, "heads", networks, magnitudes, sizes, draw_count)
    conditions = gate.run_gate(bench, lesions, corpus, fill)
    prompts = [
        sx.Prompt(token_ids=x, answers={"repeat": x, "fresh": y})
        for x, y in zip(xs, ys, strict=True)
    ]
    result = bench.run(prompts=prompts, conditions=conditions, measures=[sx.Answers()])
    bench.keep("copying", result["answers"])
    return bench.done(score)


def score(rows: Rows, settings: Settings) -> Findings:
    findings, options = Findings(), get_interval_options(settings)
    answers = rows["copying"]
    answers = answers.assign(mean=answers["logprob"] / answers["token_ids"].map(len))
    copying = stats.paired_differences(
        answers, "mean", "repeat", "fresh", condition="answer", by="condition"
    ).rename(columns={"difference": "score"})
    clean = copying[copying["condition"] == "clean"].set_index("prompt")["score"]
    findings.check_clean(clean > _MIN_COPYING_SCORE, "repeated sequences")
    baseline = stats.cluster_bootstrap(clean.reset_index(), "score", "prompt", **options).iloc[0]
    findings.number(clean_score=baseline["estimate"])
    findings.say(
        f"The unedited induction score is {format_estimate(baseline, '.2f')} nats per token."
    )

    lesions = gate.score_gate(findings, rows, settings)
    cells = lesions[["size", "set", "draw", "condition"]].merge(copying)
    cells["clean"] = cells["prompt"].map(clean)
    kept = effects.estimate_ratio(cells, "score", "clean", ["size", "set"], options)
    table = gate.average_draws(lesions).merge(kept)
    table["score"] = table["estimate"] * baseline["estimate"]
    differences = effects.estimate_differences(
        cells, "score", "set", "targeted", ["size"], options, "real", "prompt"
    ).rename(columns={"over": "control"})

    anchored_sizes = []
    for size, sets in table.groupby("size"):
        targeted = get_row(sets, set="targeted")
        controls_kept = sets["estimate"][sets["set"] != "targeted"]
        is_specific = (differences["high"][differences["size"] == size] < 0).all()
        collapses = targeted["estimate"] < _COLLAPSE_THRESHOLD <= controls_kept.min()
        if targeted["passes"] and is_specific and collapses:
            anchored_sizes.append(size)
        findings.say(
            f"Without the top {size} of the heads, {format_estimate(targeted, '.0%')} of the score "
            f"is left; the controls leave {controls_kept.min():.0%} to {controls_kept.max():.0%}. "
            f"Perplexity is ×{targeted['ratio']:.2f}, and the lesion "
            f"{'passes' if targeted['passes'] else 'fails'} the gate."
        )
    size_list = f"size {', '.join(map(str, anchored_sizes))}" if anchored_sizes else "no size"
    findings.say(
        f"The anchor holds at {size_list}: it needs a lesion that passes the gate and leaves under "
        "half of the score, while each control leaves half or more, and reliably more than the "
        "lesion."
    )
    top_heads = rows["heads"].nlargest(int(table["size"].max()), "score")
    head_names = list(map(units.format_head, top_heads["layer"], top_heads["head"]))
    findings.say(f"The heads, best first: {', '.join(head_names)}.")
    findings.number(anchored_sizes=anchored_sizes, heads=head_names)

    table = table.rename(columns={"estimate": "kept"})
    score_columns = ["size", "set", "n_units", "score", "kept", "low", "high"]
    findings.table(
        "lesions",
        table[[*score_columns, "ratio", "arithmetic", "passes"]],
        "The score, the share of it kept, and the gate. Controls are averaged over their draws, "
        "and intervals are over sequences and draws.",
    )
    findings.table(
        "against_controls",
        differences[["size", "control", "estimate", "low", "high", "n"]],
        "The targeted lesion's score minus each control's, paired by sequence.",
    )
    findings.table("heads", top_heads, "The top heads, with their localizer scores and mean norms.")
    findings.figure(
        "kept",
        lambda: plots.intervals(
            table,
            "size",
            "kept",
            hue="set",
            reference=1,
            xlabel="share of the score kept",
            ylabel="heads lesioned",
        ),
        "The induction score under each lesion, as a share of the unedited one.",
    )
    findings.figure(
        "localizer",
        lambda: plots.heatmap(rows["heads"], "head", "layer", "score", diverging=True),
        "How much more active each head is on repeated tokens than on fresh ones.",
    )
    return findings
