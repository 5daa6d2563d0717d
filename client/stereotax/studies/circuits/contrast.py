"""Contrastive steering: build a vector from pairs of replies, and sweep its layer and dose."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from pydantic import FiniteFloat

import stereotax as sx
from stereotax import plots, stats
from stereotax.studies import Bench, Common, Findings, NotApplicable, Rows, Settings, Study
from stereotax.studies.factors import FloatArray
from stereotax.studies.options import validate_list_option
from stereotax.studies.passages import make_passage_prompts, record_corpus
from stereotax.studies.scoring import CONTROL_SIGNS, format_estimate, get_interval_options, get_row
from stereotax_data.column_mapping import Columns, split_columns
from stereotax_data.pairs import read_contrasts
from stereotax_data.stimuli import read_passages
from stereotax_data.tables import Source
from stereotax_data.texts import Texts
from stereotax_schemas.specs.base import Int

_POLARITIES = ("positive", "negative")
_SWEPT_LAYER_COUNT = 7
_EXAMPLE_COUNT = 4
_HEADLINE_DOSES = (1, 4)


def contrast(
    lab: "sx.Lab",
    model: str,
    *,
    data: Source | None = None,
    corpus: "Texts | None" = None,
    layers: Sequence[int] | None = None,
    doses: Sequence[float] = (-2, -1, 0.5, 1, 2, 4),
    columns: Columns | None = None,
    **common: Unpack[Common],
) -> Study:
    """Build a steering vector on half of the pairs, and test it on the other half.

    Args:
        data: Questions with a positive and a negative reply.
        corpus: The passages for the off-task KL divergence.
        layers: The layers to steer, one at a time; the findings lead with the middle one. The
            default is seven evenly spaced layers and the workspace's middle layer.
        doses: The multiples of the vector to add.
    """
    columns, corpus_columns = split_columns(columns, "corpus")
    pairs = read_contrasts(data, columns=columns)
    passages = read_passages(corpus, corpus_columns)
    bench = Bench("contrast", lab, model, **common)
    if not bench.info.chat:
        raise NotApplicable(f"model: {model} has no chat template; use an instruction-tuned one")
    doses = validate_list_option("doses", doses, FiniteFloat)
    layers, lead_layer = _resolve_layers(bench, layers)
    bench.data(data, "moods", columns=columns)
    pairs = pairs.sample(frac=1, random_state=np.random.default_rng(bench.seed))
    texts = [text[:600] for text in record_corpus(bench, passages)[:8]]
    if bench.quick:
        pairs, texts = pairs[:8], texts[:2]
        doses = [dose for dose in doses if dose in _HEADLINE_DOSES] or doses[:2]
    pairs = pairs.reset_index(drop=True).assign(built=np.arange(len(pairs)) < len(pairs) // 2)
    bench.keep("pairs", pairs.assign(prompt=pairs.index.astype(str)))
    bench.record(lead_layer=lead_layer)

    positive, negative = (
        _measure_mean_state(bench, pairs[pairs["built"]], polarity, layers)
        for polarity in _POLARITIES
    )
    vector = positive - negative
    norms = np.linalg.norm(vector, axis=1)
    bench.keep("vector", pd.DataFrame({"layer": layers, "norm": norms, "values": vector.tolist()}))
    vectors = {
        "contrast": sx.Values(values=dict(zip(layers, vector.tolist(), strict=True))),
        "random": sx.Random(like="contrast", per="prompt"),
    }

    def run_sweep(
        prompts: list[sx.Prompt],
        steered_layers: list[int],
        measure: Any,
        control_signs: Sequence[int] = (1,),
    ) -> "sx.Result":
        conditions = [sx.Condition(name="clean")]
        for name, signs in ("contrast", [1]), ("random", control_signs):
            conditions += sx.sweep(
                lambda vector, layer, dose, sign: sx.Steer(
                    layers=layer, vector=vector, strength=sign * dose
                ),
                vector=[name],
                layer=steered_layers,
                dose=doses,
                sign=list(signs),
            )
        return bench.run(
            prompts=prompts, vectors=vectors, conditions=conditions, measures=[measure]
        )

    held_out = [
        sx.Prompt(
            id=str(index),
            messages=_build_messages(pair["text"], ""),
            answers={polarity: pair[polarity] for polarity in _POLARITIES},
            join=pair["join"],
        )
        for index, pair in pairs[~pairs["built"]].iterrows()
    ]
    result = run_sweep(held_out, layers, sx.Answers(), CONTROL_SIGNS)
    bench.keep("margins", result.margin(*_POLARITIES, baseline="clean"))
    off_task = make_passage_prompts(bench, texts, 32 if bench.quick else 64)
    bench.keep("off_task", run_sweep(off_task, layers, sx.KL(positions="prompt"))["kl"])
    generate = sx.Generate(max_new_tokens=8 if bench.quick else 24)
    result = run_sweep(held_out[:_EXAMPLE_COUNT], [lead_layer], generate)
    bench.keep("generations", result["generate"])
    return bench.done(score)


def _resolve_layers(bench: Bench, layers: Sequence[int] | None) -> tuple[list[int], int]:
    """Return the layers to sweep, and the lead layer, which is fixed before any measurement."""
    if layers is None:
        all_layers, lead_layer = bench.band("all"), bench.middle()
        count = 1 if bench.quick else _SWEPT_LAYER_COUNT
        indices = np.linspace(0, len(all_layers) - 1, count + 2)[1:-1]
        swept = sorted({lead_layer, *(all_layers[round(index)] for index in indices)})
    else:
        layers = validate_list_option("layers", layers, Int)
        swept = sorted({bench.info.resolve_layer(layer, "layers") for layer in layers})
        lead_layer = swept[len(swept) // 2]
    return bench.layers("steered", swept), lead_layer


def _build_messages(question: str, reply: str) -> list[sx.Message]:
    return [sx.Message(role="user", content=question), sx.Message(role="assistant", content=reply)]


def _measure_mean_state(
    bench: Bench, pairs: pd.DataFrame, polarity: str, layers: list[int]
) -> FloatArray:
    """Return [layers, width]: the mean residual over each reply's tokens, then over replies."""
    prompts = [
        sx.Prompt(
            messages=_build_messages(question, reply), spans={"reply": sx.MessageSpan(message=-1)}
        )
        for question, reply in pairs[["text", polarity]].to_numpy()
    ]
    capture = sx.Capture(layers=layers, positions="reply", reduce="mean")
    means = bench.run(prompts=prompts, measures=[capture]).array()
    return np.asarray(means.reshape(len(prompts), len(layers), -1).mean(axis=0, dtype=float))


def score(rows: Rows, settings: Settings) -> Findings:
    findings, options = Findings(), get_interval_options(settings)
    margins, by = rows["margins"], ["vector", "layer", "dose"]
    clean = margins["margin"][margins["condition"] == "clean"]
    steered = margins[margins["condition"] != "clean"].astype({"layer": int})
    findings.say(
        f"Unsteered, the positive reply leads on {(clean > 0).sum()} of {len(clean)} "
        f"held-out prompts, and the mean margin is {clean.mean():+.2f}."
    )
    # This averages the random vector's two signs.
    cells = steered.groupby([*by, "prompt"])[["margin", "delta_margin"]].mean().reset_index()
    positive_shares = steered.assign(positive=steered["margin"] > 0).groupby(by)["positive"].mean()
    sweep = (
        stats.cluster_bootstrap(cells, "delta_margin", "prompt", by=by, **options)
        .drop(columns="clusters")
        .join(positive_shares, on=by)
        .join(rows["off_task"].groupby(by)["kl"].mean(), on=by)
    )
    contrasts = stats.paired_bootstrap(
        cells, "margin", "contrast", "random", condition="vector", by=["layer", "dose"], **options
    ).drop(columns="clusters")

    lead_layer, doses = settings["lead_layer"], list(steered["dose"].unique())
    for dose in [dose for dose in _HEADLINE_DOSES if dose in doses] or doses[:1]:
        treated = get_row(sweep, vector="contrast", layer=lead_layer, dose=dose)
        control = get_row(sweep, vector="random", layer=lead_layer, dose=dose)
        difference = get_row(contrasts, layer=lead_layer, dose=dose)
        findings.say(
            f"At layer {lead_layer} and dose {dose:g}, the vector moves the margin by "
            f"{format_estimate(treated)} and the random one by {format_estimate(control)}: a "
            f"contrast of {format_estimate(difference)}. Off-task KL is {treated['kl']:.3g} nats, "
            f"against {control['kl']:.3g}."
        )
        findings.number(**{f"contrast_at_{dose:g}": difference["estimate"]})
    findings.number(lead_layer=lead_layer, clean_margin=clean.mean())
    dosed = contrasts[contrasts["dose"] != 0]
    is_significant = np.where(dosed["dose"] > 0, dosed["low"] > 0, dosed["high"] < 0)
    findings.say(
        f"In {is_significant.sum()} of {len(dosed)} layers and doses, the contrast has the dose's "
        "sign and an interval that excludes zero."
    )

    questions = rows["pairs"][["prompt", "text"]].rename(columns={"text": "question"})
    replies = rows["generations"].rename(columns={"text": "reply"}).merge(questions, on="prompt")
    findings.table(
        "sweep",
        sweep,
        "The change in the positive reply's margin, the share of prompts on which it then leads, "
        "and off-task KL in nats.",
    )
    findings.table(
        "contrast", contrasts, "The margin under the vector minus that under the random one."
    )
    findings.table(
        "generations",
        replies[["question", "vector", "dose", "reply"]],
        f"Greedy replies, unsteered and steered at layer {lead_layer}.",
    )
    findings.figure(
        "contrast",
        lambda: plots.lines(
            contrasts,
            "layer",
            "estimate",
            hue="dose",
            low="low",
            high="high",
            reference=0,
            ylabel="margin over the random vector's",
        ),
        "The contrast on held-out prompts, by layer and dose.",
    )
    findings.figure(
        "dose",
        lambda: _plot_doses(sweep[sweep["layer"] == lead_layer]),
        f"The on-task and off-task effect of each dose at layer {lead_layer}.",
    )
    return findings


def _plot_doses(sweep: pd.DataFrame) -> Figure:
    figure, (left, right) = plots.panels(2)
    plots.lines(
        sweep,
        "dose",
        "estimate",
        hue="vector",
        low="low",
        high="high",
        reference=0,
        ylabel="change in margin",
        legend=False,
        ax=left,
    )
    plots.lines(sweep, "dose", "kl", hue="vector", ylabel="off-task KL (nats)", ax=right)
    return figure
