"""Build lesions with their controls, and test whether a lesion leaves the model functional.

A lesion passes the gate if it less than doubles the perplexity and keeps 80% of the model's
correct arithmetic answers. The effects of a lesion that fails are not specific to a task.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

import pandas as pd
from scipy.stats import gmean

import stereotax as sx
from stereotax.studies.bench import Bench
from stereotax.studies.circuits import units
from stereotax.studies.circuits.accuracy import classify_generations
from stereotax.studies.circuits.corpus import Corpus, estimate_perplexity
from stereotax.studies.factors import FloatArray
from stereotax.studies.findings import Findings, Rows, Settings
from stereotax.studies.scoring import get_interval_options
from stereotax_data.grids import load_grid

Fill = Literal["mean", "zero", "resample"]

MAX_PERPLEXITY_RATIO = 2
LESION_KEYS = ["kind", "network", "size"]
SET_KEYS = [*LESION_KEYS, "set"]
_MIN_ARITHMETIC_KEPT = 0.8


def build_lesions(
    bench: Bench,
    kind: units.UnitKind,
    scores: Mapping[str, FloatArray],
    magnitudes: FloatArray,
    sizes: Sequence[int],
    draw_count: int,
) -> pd.DataFrame:
    """Return a row for each network's top units at each size, and for each draw of each control.

    Rows with the same units share a `condition`, which is run once.
    """
    rows, condition_names = [], dict[frozenset[units.Unit], str]()
    for network, score in scores.items():
        for size in sizes:
            targets = units.select_top_units(score, size)
            unit_sets = units.draw_unit_sets(targets, score.shape, bench, draw_count, magnitudes)
            for role, draw, selected in unit_sets:
                name = f"{network}, {size} {kind}, {role}" + (f", draw {draw}" if draw else "")
                name = condition_names.setdefault(frozenset(selected), name)
                rows.append((kind, network, size, role, draw, name, list(map(list, selected))))
    return pd.DataFrame(rows, columns=[*SET_KEYS, "draw", "condition", "units"])


def run_gate(bench: Bench, lesions: pd.DataFrame, corpus: Corpus, fill: Fill) -> list[sx.Condition]:
    """Keep the tables that `score_gate` reads. Return the clean condition, then the lesions'."""
    conditions = [sx.Condition(name="clean")]
    for row in lesions.drop_duplicates("condition").to_dict("records"):
        edit = {row["kind"]: row["units"], "fill": fill, "reference": corpus.reference}
        conditions.append(sx.Condition(name=row["condition"], edits=[sx.LesionSet.parse(edit)]))
    arithmetic = load_grid("arithmetic").first(2 if bench.quick else None)
    bench.record(fill=fill)
    bench.keep("lesions", lesions)
    bench.keep("arithmetic_grid", arithmetic.to_rows())
    result = bench.run(prompts=corpus.held_out, conditions=conditions, measures=[sx.Loss()])
    bench.keep("loss", result["loss"])
    generate = sx.Generate(max_new_tokens=4, ignore_eos=True)
    result = bench.run(prompts=arithmetic.prompts(), conditions=conditions, measures=[generate])
    bench.keep("arithmetic", result["generate"])
    return conditions


def score_gate(findings: Findings, rows: Rows, settings: Settings) -> pd.DataFrame:
    """Add `n_units`, the perplexity `ratio`, `arithmetic` accuracy and `passes` to the lesions."""
    answers = classify_generations(rows["arithmetic"], rows["arithmetic_grid"], settings)
    hits, prompt_count = answers.groupby("condition")["correct"].sum(), answers["prompt"].nunique()
    clean_hits = hits["clean"]
    perplexity = estimate_perplexity(rows["loss"], ["condition"], get_interval_options(settings))
    findings.number(
        clean_perplexity=perplexity.loc["clean", "perplexity"],
        clean_arithmetic=clean_hits / prompt_count,
    )
    gate = pd.DataFrame({"ratio": perplexity["ratio"], "arithmetic": hits / prompt_count})
    gate["passes"] = gate["ratio"] < MAX_PERPLEXITY_RATIO

    is_competent = clean_hits >= prompt_count / 2
    uses_arithmetic = is_competent or (settings["published"] and clean_hits > 0)
    if uses_arithmetic:
        gate["passes"] &= hits / clean_hits >= _MIN_ARITHMETIC_KEPT
    if not is_competent:
        consequence = "can fail by chance" if uses_arithmetic else "tests only perplexity"
        findings.warn(
            f"The unedited model answers {clean_hits} of {prompt_count} arithmetic prompts "
            f"correctly, so the gate {consequence}."
        )

    lesions = rows["lesions"]
    lesions = lesions.assign(draw=lesions.get("draw", 0), n_units=lesions["units"].map(len))
    layer_matched = lesions.query("set == 'layer' and draw == 0").to_dict("records")
    units.check_layer_matched_sizes(
        findings,
        ((f"{row['network']} {row['kind']}", row["n_units"], row["size"]) for row in layer_matched),
    )
    return lesions.join(gate, on="condition")


def average_draws(lesions: pd.DataFrame) -> pd.DataFrame:
    """Reduce the result of `score_gate` to a row for each set, which passes if all draws do."""
    return lesions.groupby(SET_KEYS, sort=False, as_index=False).agg(
        n_units=("n_units", "min"),
        ratio=("ratio", gmean),
        arithmetic=("arithmetic", "mean"),
        passes=("passes", "all"),
    )
