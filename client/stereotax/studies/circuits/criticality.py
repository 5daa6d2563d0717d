"""Find the heads whose lesion raises perplexity most: each alone, then by a greedy joint search."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Unpack

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import stereotax as sx
from stereotax import plots
from stereotax.studies import Bench, Common, Findings, Rows, Settings, Study
from stereotax.studies.circuits import units
from stereotax.studies.circuits.corpus import (
    PASSAGE_TOKENS,
    estimate_perplexity,
    read_corpus,
    split_corpus,
)
from stereotax.studies.circuits.gate import MAX_PERPLEXITY_RATIO, Fill
from stereotax.studies.effects import record_draw_count
from stereotax.studies.options import Count, validate_option
from stereotax.studies.passages import make_passage_prompts
from stereotax.studies.scoring import IntervalOptions, get_interval_options
from stereotax_data.column_mapping import Columns
from stereotax_data.texts import Texts

_SINK_THRESHOLD = 0.5
_SCORED_PASSAGE_COUNT = 6
_JOINT_CONDITION = r"(?P<heads>\d+) (?P<set>\w+)(?:, draw (?P<draw>\d+))?"


def criticality(
    lab: "sx.Lab",
    model: str,
    *,
    data: "Texts | None" = None,
    rounds: int = 8,
    shortlist: int | None = None,
    draws: int | None = None,
    tokens: int = PASSAGE_TOKENS,
    fill: Fill = "mean",
    columns: Columns | None = None,
    **common: Unpack[Common],
) -> Study:
    """Lesion every head alone, then greedily add the head that raises perplexity most.

    Args:
        data: The corpus for the lesions' means and the perplexity.
        rounds: The number of heads that the joint search selects.
        shortlist: Limits the joint search to this many heads, those most harmful alone.
        draws: The draws of each control set: 5, or 3 with `quick`, or 1 with `published`.
        tokens: The length of the passages that give the perplexity.
        fill: What replaces a lesioned head's output.
    """
    passages = read_corpus(data, columns)
    bench = Bench("criticality", lab, model, **common)
    rounds, fill = validate_option("rounds", rounds, Count), validate_option("fill", fill, Fill)
    shortlist = validate_option("shortlist", shortlist, Count | None)
    draw_count = record_draw_count(bench, draws, units.DRAW_COUNT)
    shape = bench.info.n_layers, bench.info.n_heads
    heads = {units.format_head(*head): head for head in product(range(shape[0]), range(shape[1]))}
    if bench.quick:
        rounds, shortlist = min(rounds, 3), shortlist or 8
    rounds = min(rounds, shortlist or rounds, len(heads))
    corpus = split_corpus(bench, passages, tokens)
    search_prompts, test_prompts = _split_prompts(bench, corpus.held_out)
    bench.record(rounds=rounds, shortlist=shortlist, fill=fill, scored_passages=len(search_prompts))

    def measure_loss(
        lesions: Mapping[str, Sequence[units.Unit]], prompts: list[sx.Prompt]
    ) -> pd.DataFrame:
        conditions = [
            sx.Condition(
                name=name,
                edits=[sx.LesionSet(heads=list(lesioned), fill=fill, reference=corpus.reference)],
            )
            for name, lesioned in {"clean": [], **lesions}.items()
        ]
        return bench.run(prompts=prompts, conditions=conditions, measures=[sx.Loss()])["loss"]

    selected: list[units.Unit] = []
    candidates = list(heads)
    for size in range(1, rounds + 1):
        loss = measure_loss({name: [*selected, heads[name]] for name in candidates}, search_prompts)
        bench.keep("search", loss.assign(round=size))
        ranking = _rank_lesions(loss, {"published": bench.published, "seed": bench.seed})
        worst, *candidates = ranking.index[: shortlist if size == 1 else None]
        selected.append(heads[worst])

    joint_lesions = {
        f"{size} {role}" + (f", draw {draw}" if draw else ""): lesioned
        for size in range(1, rounds + 1)
        for role, draw, lesioned in units.draw_unit_sets(selected[:size], shape, bench, draw_count)
        if test_prompts or role != "targeted"
    }
    bench.keep("controls", measure_loss(joint_lesions, test_prompts or search_prompts))
    bench.record(controls=joint_lesions)

    prompts = make_passage_prompts(bench, corpus.passages[:8], 32 if bench.quick else 256)
    result = bench.run(prompts=prompts, measures=[sx.Attention(keys=0, queries="prompt")])
    bench.keep("sink", result["attention"].merge(result["prompts"][["prompt", "n_tokens"]]))
    return bench.done(score)


def _split_prompts(
    bench: Bench, held_out: list[sx.Prompt]
) -> tuple[list[sx.Prompt], list[sx.Prompt]]:
    """Return the passages that select the heads, and the others that score the selection."""
    count = 1 if bench.quick else _SCORED_PASSAGE_COUNT
    if bench.published:
        return held_out[:count], []
    count = min(count, max(1, len(held_out) // 2))
    return held_out[:count], held_out[count : 2 * count]


def score(rows: Rows, settings: Settings) -> Findings:
    findings, options = Findings(), get_interval_options(settings)
    rankings = [_rank_lesions(loss, options) for _, loss in rows["search"].groupby("round")]
    heads = rankings[0].join(_compute_sink_mass(rows["sink"])).rename_axis("name")
    critical = list(heads.index[heads["ratio"] > MAX_PERPLEXITY_RATIO])
    worst = heads.iloc[0]
    clean_perplexity = worst["perplexity"] / worst["ratio"]
    findings.say(
        f"{len(critical)} of {len(heads)} heads more than double the perplexity of "
        f"{clean_perplexity:.1f} alone{': ' + ', '.join(critical) if critical else ''}. The worst "
        f"is {worst.name}, at ×{worst['ratio']:.2f}; the median head gives "
        f"×{heads['ratio'].median():.3f}."
    )
    findings.number(
        clean_perplexity=clean_perplexity,
        critical=critical,
        worst_head=worst.name,
        worst_ratio=worst["ratio"],
    )
    findings.table("heads", heads, "Each head lesioned alone, worst first, with its sink mass.")
    findings.figure(
        "heads",
        lambda: _plot_heads(heads),
        "The loss that each head's lesion adds, and the head's attention on position 0.",
    )
    _score_joint_lesions(findings, rows, settings, [ranking.index[0] for ranking in rankings])
    findings.say(
        f"{(heads['sink'] > _SINK_THRESHOLD).sum()} heads put over half of their attention on the "
        f"first token. The mean is {heads['sink'].mean():.2f}, and {worst.name} has "
        f"{worst['sink']:.2f}."
    )
    findings.number(mean_sink=heads["sink"].mean())
    return findings


def _score_joint_lesions(
    findings: Findings, rows: Rows, settings: Settings, selected: list[str]
) -> None:
    loss, added_heads = rows["controls"], dict(enumerate(selected, 1))
    is_held_out = "1 targeted" in settings["controls"]
    if not is_held_out:  # the search has the losses of the targeted sets on these passages
        search = rows["search"]
        search = search[search["condition"] == search["round"].map(added_heads)]
        targeted = search.assign(condition=search["round"].astype(str) + " targeted")
        loss = pd.concat([targeted, loss], ignore_index=True)
    labels = loss["condition"].str.extract(_JOINT_CONDITION).fillna("0")
    loss = loss.join(labels.astype({"heads": int, "draw": int}))
    table = estimate_perplexity(loss, ["heads", "set"], get_interval_options(settings))
    table = table.drop(index=0, level="heads").reset_index()
    table = table.sort_values(["heads", "set"], ascending=[True, False])
    table.insert(2, "added", table["heads"].map(added_heads).where(table["set"] == "targeted", ""))

    ratios = table[table["heads"] == len(selected)].set_index("set")["ratio"]
    passages = "other passages than" if is_held_out else "the same passages as"
    findings.say(
        f"Together, on {passages} the search used, {', '.join(selected)} give "
        f"×{ratios['targeted']:.2f}; as many random heads give ×{ratios['random']:.2f}, and others "
        f"of the same layers ×{ratios['layer']:.2f}."
    )
    findings.number(joint_heads=selected, joint_ratio=ratios["targeted"])
    units.check_layer_matched_sizes(
        findings,
        (("heads", len(settings["controls"][f"{size} layer"]), size) for size in added_heads),
    )
    if settings["shortlist"]:
        findings.warn(
            f"The joint search tried only the {settings['shortlist']} heads that are most harmful "
            "alone, so it misses heads that matter only once another is lesioned."
        )
    findings.table(
        "joint",
        table,
        f"The greedy search's sets and their controls, scored on {passages} the search used. "
        "Intervals are over passages and the controls' draws.",
    )
    findings.figure(
        "joint",
        lambda: plots.lines(
            table,
            "heads",
            "ratio",
            hue="set",
            low="low",
            high="high",
            logy=True,
            reference=MAX_PERPLEXITY_RATIO,
            xlabel="heads lesioned",
            ylabel="perplexity ratio",
        ),
        "Perplexity as heads are added greedily, against as many random or layer-matched heads.",
    )


def _rank_lesions(loss: pd.DataFrame, options: IntervalOptions) -> pd.DataFrame:
    """Return each lesion's perplexity, highest first."""
    table = estimate_perplexity(loss, ["condition"], options).drop(index="clean")
    return table.sort_values("ratio", ascending=False, kind="stable")


def _compute_sink_mass(attention: pd.DataFrame) -> pd.DataFrame:
    """Return each head's token-weighted mean attention on position 0, indexed by its name."""
    weighted = attention.assign(total=attention["weight"] * attention["n_tokens"])
    sums = weighted.groupby(["layer", "head"])[["total", "n_tokens"]].sum()
    heads = (sums["total"] / sums["n_tokens"]).rename("sink").reset_index()
    return heads.set_axis(list(map(units.format_head, heads["layer"], heads["head"])))


def _plot_heads(heads: pd.DataFrame) -> Figure:
    figure, (left, right) = plots.panels(2, size=(4.2, 4.6))
    heads = heads.assign(nats=np.log(heads["ratio"]))
    plots.heatmap(heads, "head", "layer", "nats", diverging=True, title="Loss added", ax=left)
    plots.heatmap(heads, "head", "layer", "sink", limits=(0, 1), title="Sink mass", ax=right)
    return figure
