"""Score the `lesion` study: the signature test, and each network's distribution over layers."""

from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import entropy

from stereotax import plots, stats
from stereotax.studies import Findings, Rows, Settings, compute_depth
from stereotax.studies.circuits import gate, units
from stereotax.studies.circuits.accuracy import (
    ANSWER_CLASSES,
    classify_generations,
    estimate_accuracy,
)
from stereotax.studies.circuits.enrichment import compute_enrichment_p
from stereotax.studies.circuits.gate import LESION_KEYS, MAX_PERPLEXITY_RATIO, SET_KEYS
from stereotax.studies.grids import check_entity_position
from stereotax_data.grids import Grid

_ERROR_CLASSES = ("other relation", "other operand")
_TOP_UNIT_COUNTS = {"heads": 16, "neurons": 512}
_RANDOM_SET_COUNT = 100


def score(rows: Rows, settings: Settings) -> Findings:
    findings = Findings()
    cells = classify_generations(rows["generations"], rows["grid"], settings)
    clean_correct = cells["correct"][cells["condition"] == "clean"]
    findings.check_clean(clean_correct, "questions")
    findings.number(clean_accuracy=clean_correct.mean())
    findings.say(
        f"The unedited model answers {clean_correct.sum()} of {len(clean_correct)} questions."
    )
    check_entity_position(findings, Grid.from_rows(rows["grid"]), settings)
    if "neurons" not in rows:
        findings.warn("The model's MLPs are mixtures of experts, so only heads are lesioned.")

    counts = pd.crosstab(cells["condition"], cells["class"])
    counts = counts.reindex(columns=ANSWER_CLASSES, fill_value=0)
    runs = gate.score_gate(findings, rows, settings).join(counts, on="condition")
    verdicts, tests = compute_signatures(runs, settings["published"])
    _report_verdicts(findings, verdicts, tests)

    cells = runs[[*SET_KEYS, "draw", "condition"]].merge(cells[["condition", "operand", "correct"]])
    accuracy = estimate_accuracy(cells, SET_KEYS, settings["published"])
    table = (
        gate.average_draws(runs)
        .merge(accuracy[[*SET_KEYS, "estimate", "low", "high"]])
        .rename(columns={"estimate": "accuracy"})
        .join(runs.groupby(SET_KEYS)[ANSWER_CLASSES].mean(), on=SET_KEYS)
    )
    findings.table(
        "lesions",
        table,
        "Every lesion: the gate, the accuracy and the count of each class. Controls are averaged "
        "over their draws, and intervals are over operands and draws.",
    )
    for kind, kind_rows in table.groupby("kind"):
        findings.figure(
            str(kind),
            partial(_plot_lesions, kind_rows, str(kind), clean_correct.mean()),
            f"Accuracy and perplexity without each network's top {kind}, and without its "
            "controls. The reference lines are the clean accuracy and the gate.",
        )
    score_layer_distribution(findings, rows, settings)
    return findings


def compute_signatures(
    runs: pd.DataFrame, published: bool = False
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the verdict on each targeted lesion, and the enrichment tests behind the verdicts.

    `runs` has a row for each lesion and each draw of a control, with the gate's columns and the
    count of each answer class.
    """
    runs = runs.assign(accuracy=runs["target"] / runs[ANSWER_CLASSES].sum(axis=1))
    targeted, controls = runs[runs["set"] == "targeted"], runs[runs["set"] != "targeted"]
    control_hits = controls.groupby(SET_KEYS)[ANSWER_CLASSES].sum()
    control_accuracy = control_hits["target"] / control_hits.sum(axis=1)
    worst_control = control_accuracy.groupby(LESION_KEYS).min().rename("worst_control")
    # The test takes control runs as independent, and draws of a matched control share many units.
    is_pooled = (controls["draw"] == 0) & (controls["ratio"] < MAX_PERPLEXITY_RATIO)
    pool = controls[is_pooled].drop_duplicates("condition")
    threshold = 0.05 / (len(_ERROR_CLASSES) * len(targeted))
    verdicts, tests = [], []
    for _, row in targeted.join(worst_control, on=LESION_KEYS).iterrows():
        p_values: dict[str, float] = {}
        control_runs = pool[pool["kind"] == row["kind"]]
        for error in _ERROR_CLASSES if len(control_runs) else ():
            test = _test_enrichment(
                row[error], control_runs[error].tolist(), row[ANSWER_CLASSES].sum(), published
            )
            tests.append({**row[LESION_KEYS], "error": error, **test, "threshold": threshold})
            p_values[error] = test["p"]
        min_p = min(p_values.values(), default=np.nan)
        if not row["passes"]:
            verdict = "uninterpretable"
        elif not row["accuracy"] < row["worst_control"]:
            verdict = "null"
        elif not p_values:
            verdict = "untestable"
        else:
            verdict = (
                min(p_values, key=p_values.__getitem__) if min_p < threshold else "unstructured"
            )
        fields = row[[*LESION_KEYS, "ratio", "arithmetic", "passes", "accuracy", "worst_control"]]
        verdicts.append({**fields, "verdict": verdict, "p": min_p})
    return pd.DataFrame(verdicts), pd.DataFrame(tests)


def _test_enrichment(
    hits: int, control_hits: list[int], prompt_count: int, published: bool
) -> dict[str, Any]:
    """`published` uses Fisher's test against the pooled controls, which ignores run variance."""
    pooled_hits, pooled_count = sum(control_hits), len(control_hits) * prompt_count
    if published:
        p = stats.fisher_p(hits, prompt_count, pooled_hits, pooled_count)
    else:
        p = compute_enrichment_p(hits, control_hits, prompt_count)
    return {
        "estimate": hits / prompt_count,
        "n": prompt_count,
        "hits": hits,
        "control_estimate": pooled_hits / pooled_count,
        "control_n": pooled_count,
        "control_hits": pooled_hits,
        "control_runs": len(control_hits),
        "control_max_hits": max(control_hits),
        "p": p,
    }


def _report_verdicts(findings: Findings, verdicts: pd.DataFrame, tests: pd.DataFrame) -> None:
    verdict_counts = verdicts["verdict"].value_counts()
    findings.number(verdicts=verdict_counts.to_dict())
    findings.say(
        f"Of {len(verdicts)} targeted lesions: "
        f"{', '.join(f'{count} {verdict}' for verdict, count in verdict_counts.items())}."
    )
    for row in verdicts[~verdicts["verdict"].isin(["null", "uninterpretable"])].to_dict("records"):
        errors = {
            "untestable": "not tested, as every control doubles the perplexity",
            "unstructured": f"of no single class (p = {row['p']:.2g})",
        }.get(row["verdict"], f'of the class "{row["verdict"]}" (p = {row["p"]:.2g})')
        findings.say(
            f"Without the top {row['size']} {row['network']} {row['kind']}, accuracy is "
            f"{row['accuracy']:.0%}, and {row['worst_control']:.0%} under the worst control. "
            f"The errors are {errors}."
        )
    if len(tests):
        findings.say(f"An error class is significant at p < {tests['threshold'].iloc[0]:.2g}.")
    if not verdicts["passes"].any():
        findings.invalidate("Every targeted lesion fails the gate.")
    findings.table("signatures", verdicts, "The verdict on each targeted lesion.")
    findings.table(
        "enrichment",
        tests,
        "The share of each error class under the lesion and the control runs, and its test.",
    )


def score_layer_distribution(findings: Findings, rows: Rows, settings: Settings) -> None:
    """Report the entropy over layers, mean depth and overlap of each network's top units."""
    layer_count = settings["model"]["n_layers"]
    draw_count = 1 if settings["published"] else _RANDOM_SET_COUNT
    seeds = range(settings["seed"] * draw_count, (settings["seed"] + 1) * draw_count)
    summaries, overlaps, layer_shares = [], [], []
    for kind in (kind for kind in _TOP_UNIT_COUNTS if kind in rows):
        scores = rows[kind].set_index(["layer", "unit"]).sort_index().drop(columns="magnitude")
        count = min(_TOP_UNIT_COUNTS[kind], len(scores) // 4)
        shape = layer_count, len(scores) // layer_count
        top_units = {
            str(network): units.select_top_units(values.to_numpy().reshape(shape), count)
            for network, values in scores.items()
        }
        for a, b in combinations(top_units, 2):
            first, second = set(top_units[a]), set(top_units[b])
            jaccard = len(first & second) / len(first | second)
            overlaps.append((kind, a, b, jaccard, scores[a].equals(-scores[b])))
        draws = {network: [selected] for network, selected in top_units.items()}
        draws["random"] = [units.draw_random_units(count, shape, seed) for seed in seeds]
        for network, unit_sets in draws.items():
            layers = np.array(unit_sets)[..., 0]  # [draws, units]
            shares = np.array([np.bincount(row, minlength=layer_count) for row in layers]) / count
            normalized_entropy = np.mean(entropy(shares, axis=1)) / np.log(layer_count)
            mean_depth = compute_depth(layers, layer_count).mean()
            summaries.append((kind, network, count, normalized_entropy, mean_depth))
            layer_shares += [(kind, network, *entry) for entry in enumerate(shares.mean(axis=0))]
    findings.table(
        "layers",
        pd.DataFrame(summaries, columns=["kind", "network", "units", "entropy", "centre"]),
        "The entropy of each network's top units over layers (1 is uniform), and their mean depth.",
    )
    findings.table(
        "overlap",
        pd.DataFrame(overlaps, columns=["kind", "a", "b", "jaccard", "opposite"]),
        "The overlap of those sets. Opposite scores are disjoint by construction.",
    )
    share_table = pd.DataFrame(layer_shares, columns=["kind", "network", "layer", "share"])
    findings.figure(
        "layers",
        partial(_plot_layer_shares, share_table),
        "The share of each network's top units in each layer.",
    )


def _plot_lesions(lesions: pd.DataFrame, kind: str, clean_accuracy: float) -> Figure:
    networks = lesions.groupby("network", sort=False)
    figure, axes = plots.panels(2 * len(networks), size=(4.2, 2.3))
    for (network, rows), left, right in zip(networks, axes[::2], axes[1::2], strict=True):
        plot = partial(
            plots.lines, rows, "size", hue="set", logx=True, xlabel=kind, title=str(network)
        )
        plot("accuracy", low="low", high="high", reference=clean_accuracy, legend=False, ax=left)
        plot(
            "ratio", logy=True, reference=MAX_PERPLEXITY_RATIO, ylabel="perplexity ratio", ax=right
        )
    return figure


def _plot_layer_shares(shares: pd.DataFrame) -> Figure:
    figure, axes = plots.panels(shares["kind"].nunique(), columns=1, size=(7.5, 2.2))
    for (kind, rows), ax in zip(shares.groupby("kind"), axes, strict=True):
        plots.heatmap(rows, "layer", "network", "share", title=str(kind), ylabel="", ax=ax)
    return figure
