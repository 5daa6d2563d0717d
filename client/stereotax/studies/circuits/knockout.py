"""Attention knockout: find the layers in which the query must attend to the entity."""

from collections import defaultdict
from typing import Any, Unpack

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import stereotax as sx
from stereotax import plots, stats
from stereotax.studies import Bench, Common, Findings, Rows, Settings, Study, compute_depth
from stereotax.studies.circuits.accuracy import (
    ANSWER_CLASSES,
    classify_generations,
    estimate_accuracy,
)
from stereotax.studies.grids import record_grid
from stereotax.studies.scoring import IntervalOptions, format_estimate, get_interval_options
from stereotax_data.column_mapping import Columns
from stereotax_data.grids import GridLike, load_grid

_CONTROLS = ("operator", "filler")
_WINDOW_KEYS = ["start", "width"]


def knockout(
    lab: "sx.Lab",
    model: str,
    *,
    data: GridLike | None = None,
    columns: Columns | None = None,
    **common: Unpack[Common],
) -> Study:
    """In each window of layers, block attention to the entity, the operator or filler tokens.

    Args:
        data: A grid whose prompts contain the operator's words. The default is `countries`.
    """
    data = load_grid(data, columns=columns)
    data.check_operator_spans()
    bench = Bench("knockout", lab, model, **common)
    prompts, layer_count = record_grid(bench, data).prompts(), bench.info.n_layers
    tokenized = bench.lab.tokenize(bench.model, prompts)
    rng = np.random.default_rng(bench.seed)
    keys = pd.DataFrame(
        {"prompt": prompt, **spans, "filler": _draw_filler(length, spans, rng, bench.published)}
        for prompt, length, spans in tokenized[["prompt", "n_tokens", "spans"]].to_numpy()
    )
    bench.keep("keys", keys.assign(tokens=tokenized["tokens"]))

    # Positions cannot be vars, so prompts with the same key positions share a condition.
    prompts_by_keys = defaultdict[tuple[str, tuple[int, ...]], list[str]](list)
    for role in ("entity", *_CONTROLS):
        for prompt, positions in keys[["prompt", role]].to_numpy():
            if positions:
                prompts_by_keys[role, tuple(positions)].append(prompt)
    widths = sorted({max(1, layer_count // 5), max(1, layer_count // 3)})
    conditions = [
        sx.Condition(
            name=f"{role} {list(positions)}, layers {start}–{start + width - 1}",
            edits=[
                sx.KnockoutWindow(layers=list(range(start, start + width)), keys=list(positions))
            ],
            prompts=prompt_ids,
            labels={"keys": role, "start": start, "width": width},
        )
        for width in (widths[-1:] if bench.quick else widths)
        for start in range(0, layer_count - width + 1, max(1, width // 2))
        for (role, positions), prompt_ids in prompts_by_keys.items()
    ]
    result = bench.run(
        prompts=prompts,
        conditions=[sx.Condition(name="clean", labels={"keys": "none"}), *conditions],
        measures=[sx.Generate(max_new_tokens=8, ignore_eos=True)],
    )
    bench.keep("generations", result["generate"])
    bench.layers("swept", range(layer_count))
    return bench.done(score)


def _draw_filler(
    length: int, spans: dict[str, list[int]], rng: np.random.Generator, published: bool
) -> list[int]:
    """Sample as many positions as the entity has, outside the spans, position 0 and the query.

    A prompt with too few gets no filler control, since a smaller one would be weaker. With
    `published` it gets the smaller one.
    """
    candidates = sorted(set(range(1, length - 1)).difference(*spans.values()))
    positions: list[int] = sorted(rng.permutation(candidates)[: len(spans["entity"])].tolist())
    return positions if published or len(positions) == len(spans["entity"]) else []


def score(rows: Rows, settings: Settings) -> Findings:
    findings = Findings()
    cells = classify_generations(rows["generations"], rows["grid"], settings)
    clean = cells[cells["keys"] == "none"]
    edited = cells[cells["keys"] != "none"].astype(dict.fromkeys(_WINDOW_KEYS, int))
    findings.check_clean(clean["correct"], "questions")
    findings.number(clean_accuracy=clean["correct"].mean())
    _check_keys(findings, rows["keys"])

    sweep = estimate_accuracy(edited, ["width", "start", "keys"], settings["published"])
    window_centre = sweep["start"] + sweep["width"] / 2
    sweep.insert(2, "depth", compute_depth(window_centre, settings["model"]["n_layers"]))
    operands = rows["grid"]["operand"].unique()
    is_first_half = edited["operand"].isin(operands[: len(operands) // 2])
    splits = {"held out": (edited[is_first_half], edited[~is_first_half]), "all": (edited, edited)}
    accuracies, tests, class_counts = [], [], []
    for split, (selection_cells, test_cells) in splits.items():
        entity_cells = selection_cells[selection_cells["keys"] == "entity"]
        window: Any = entity_cells.groupby(_WINDOW_KEYS)["correct"].mean().idxmin()
        tested = test_cells[(test_cells[_WINDOW_KEYS] == list(window)).all(axis=1)]
        tested = pd.concat([clean[clean["prompt"].isin(tested["prompt"])], tested])
        labels = {"operands": split, "layers": f"{window[0]}–{sum(window) - 1}"}
        accuracy, paired = _compare_keys(findings, tested, get_interval_options(settings), **labels)
        accuracies.append(accuracy)
        tests.append(paired)
        counts = pd.crosstab(tested["keys"], tested["class"]).rename_axis(columns=None)
        counts = counts.reindex(columns=ANSWER_CLASSES, fill_value=0)
        class_counts.append(counts.reset_index().assign(**labels))

    accuracy = pd.concat(accuracies).reset_index()
    findings.table("accuracy", accuracy, "Accuracy in the selected window, with 95% intervals.")
    findings.table(
        "paired", pd.concat(tests), "Accuracy without the entity minus that without the other keys."
    )
    findings.table("classes", pd.concat(class_counts), "The answer classes in the selected window.")
    findings.table("sweep", sweep, "Accuracy on all operands, in every window.")
    findings.figure(
        "sweep",
        lambda: _plot_sweep(sweep, clean["correct"].mean()),
        "Accuracy with each set of keys blocked, by the window's depth. The reference line is the "
        "clean accuracy.",
    )
    findings.figure(
        "window",
        lambda: plots.intervals(
            accuracy,
            "keys",
            "estimate",
            hue="operands",
            reference=None,
            xlabel="accuracy",
            ylabel="keys blocked",
        ),
        "Accuracy in the window where blocking the entity lowers it most.",
    )
    return findings


def _compare_keys(
    findings: Findings, cells: pd.DataFrame, options: IntervalOptions, operands: str, layers: str
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return each key set's accuracy in one window, and the entity's test against each control."""
    table = estimate_accuracy(cells, ["keys"], options["published"])
    cluster = None if options["published"] else "operand"
    accuracy, tests = table.set_index("keys")["estimate"], []
    selection = "Selected and tested on all operands"
    if operands != "all":
        selection = "Selected on half of the operands and tested on the rest"
    sentence = (
        f"{selection}, blocking the entity in layers {layers} takes accuracy from "
        f"{accuracy['none']:.0%} to {accuracy['entity']:.0%}."
    )
    for control in accuracy.index.intersection(list(_CONTROLS)):
        pairs = cells[cells["prompt"].isin(cells["prompt"][cells["keys"] == control])]
        test = stats.mcnemar(
            pairs, "correct", "entity", control, condition="keys", cluster=cluster, **options
        )
        tests.append(test.drop(columns="clusters").assign(against=control))
        sentence += (
            f" Blocking the {control} leaves {accuracy[control]:.0%} (entity minus {control}: "
            f"{format_estimate(test.iloc[0], '+.0%')}, McNemar p = {test['p'].iloc[0]:.2g})."
        )
    findings.say(sentence)
    prefix = operands.replace(" ", "_")
    findings.number(**{f"{prefix}_layers": layers, f"{prefix}_accuracy": accuracy.to_dict()})
    paired = pd.concat(tests).assign(operands=operands, layers=layers)
    return (
        table.assign(operands=operands, layers=layers).set_index(["operands", "layers"]),
        paired.set_index(["operands", "layers", "against"]),
    )


def _check_keys(findings: Findings, keys: pd.DataFrame) -> None:
    filler_sizes = keys["filler"].map(len)
    is_short = filler_sizes < keys["entity"].map(len)
    if is_short.any():
        weakened_count = (is_short & (filler_sizes > 0)).sum()
        findings.warn(
            f"{is_short.sum()} of {len(keys)} prompts have fewer filler tokens than entity tokens. "
            f"The filler control omits {is_short.sum() - weakened_count} of them"
            + (f", and is weaker on {weakened_count}." if weakened_count else ".")
        )
    for role in ("entity", "operator"):
        if sink_count := sum(positions[0] == 0 for positions in keys[role]):
            findings.warn(
                f"In {sink_count} prompts the {role} starts at position 0, so blocking it also "
                "blocks the attention sink. Put a word before it."
            )


def _plot_sweep(sweep: pd.DataFrame, clean_accuracy: float) -> Figure:
    figure, axes = plots.panels(sweep["width"].nunique(), sharey=True)
    for (width, rows), ax in zip(sweep.groupby("width"), axes, strict=True):
        plots.lines(
            rows,
            "depth",
            "estimate",
            hue="keys",
            low="low",
            high="high",
            reference=clean_accuracy,
            title=f"{width} layers",
            ylabel="accuracy",
            legend=ax is axes[-1],
            ax=ax,
        )
    return figure
