"""The part `number` of `readout`: a linear probe of grammatical number on a lens's logits."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import stereotax as sx
from stereotax import plots
from stereotax.stats.jackknife import Scale
from stereotax.studies import Bench, Findings, Rows, Settings, effects
from stereotax.studies.factors import FloatArray
from stereotax.studies.lenses import parts
from stereotax.studies.lenses.compared_lenses import DRAW_COUNT, ComparedLenses
from stereotax.studies.scoring import get_interval_options
from stereotax_schemas.errors import InvalidSpec

_VERBS = ("is", "are", "was", "were", "has", "have", "do", "does")
_FOLD_COUNT = 5


def validate_options(nouns: pd.DataFrame, frames: Sequence[str]) -> None:
    if len(nouns) < _FOLD_COUNT:
        raise InvalidSpec(
            f"nouns: {len(nouns)} cannot fill {_FOLD_COUNT} folds; give {_FOLD_COUNT} or more"
        )
    if isinstance(frames, str) or not frames or not all("{}" in frame for frame in frames):
        raise InvalidSpec(
            f"frames: {frames!r:.80} is not a list of prompts with {{}} for the noun; "
            'give one such as ["The {} near the door"]'
        )


def collect_rows(
    bench: Bench, lenses: ComparedLenses, nouns: pd.DataFrame, frames: Sequence[str]
) -> None:
    frames = list(dict.fromkeys(frame.strip() for frame in frames))
    bench.record(frames=frames)
    feature_ids = bench.single_tokens([*_VERBS, *nouns["noun"], *nouns["plural"]])
    folds = np.random.default_rng(bench.seed).permutation(len(nouns)) % _FOLD_COUNT
    items = pd.DataFrame(
        {"text": frame.replace("{}", word), "noun": noun, "plural": word != noun, "fold": fold}
        for noun, plural, fold in zip(nouns["noun"], nouns["plural"], folds, strict=True)
        for frame in frames
        for word in (noun, plural)
    )
    bench.keep("subjects", items.rename(index=str).rename_axis("prompt"))
    if not feature_ids:
        return
    variables = {"tracked": list(feature_ids.values())}
    words = {token_id: word for word, token_id in feature_ids.items()}
    keys = ["band", "lens", "draw", "prompt", "token_id"]
    for readings in lenses.read_tokens([sx.Prompt(text=t, vars=variables) for t in items["text"]]):
        by_band = parts.assign_bands(readings, lenses.bands)
        features = by_band.groupby(keys, sort=False)["logit"].mean().reset_index()
        bench.keep("features", features.assign(word=features["token_id"].map(words)))


def compute_held_out_scores(
    features: FloatArray,
    is_plural: NDArray[np.bool_],
    folds: NDArray[np.intp],
    shuffle_seed: int | None = None,
) -> FloatArray:
    """Return each row's log-odds from a probe fitted on the other folds.

    With `shuffle_seed`, the training labels are shuffled.
    """
    from sklearn.linear_model import LogisticRegression

    scores = np.empty(len(is_plural))
    for fold in np.unique(folds):
        is_train = folds != fold
        mean, deviation = features[is_train].mean(axis=0), features[is_train].std(axis=0)
        scaled = (features - mean) / (deviation + 1e-6)
        labels = is_plural[is_train]
        if shuffle_seed is not None:
            labels = np.random.default_rng([shuffle_seed, fold]).permutation(labels)
        # scikit-learn minimises C · cross-entropy + ‖w‖² / 2.
        probe = LogisticRegression(C=0.5, solver="newton-cholesky", tol=1e-8)
        scores[~is_train] = probe.fit(scaled[is_train], labels).decision_function(scaled[~is_train])
    return scores


def compute_auc_terms(scores: FloatArray, is_plural: NDArray[np.bool_]) -> FloatArray:
    """Return a term for each row. With balanced classes, their mean and its variance are the AUC's.

    A row's placement is the share of the other class against which it is ordered correctly. Each
    class's placements average to the AUC and add their own variance, hence the factor of two.
    """
    concordance = (1 + np.sign(scores[is_plural, None] - scores[~is_plural])) / 2
    placements = np.empty(len(scores))
    placements[is_plural] = concordance.mean(axis=1)
    placements[~is_plural] = concordance.mean(axis=0)
    return np.asarray(2 * placements - concordance.mean())


def _fit_probes(rows: Rows, settings: Settings) -> pd.DataFrame:
    """Return AUC terms by band, lens, draw and subject. Each draw shuffles the labels afresh.

    A lens with one draw serves all of them, and `is_repeat` marks its repeated `auc`.
    """
    items = rows["subjects"]
    is_plural, folds = items["plural"].to_numpy(bool), items["fold"].to_numpy(np.intp)
    draw_count = settings.get("draws") or effects.get_default_draw_count(settings, DRAW_COUNT)
    tables = []
    for (band, lens), lens_rows in rows["features"].groupby(["band", "lens"], sort=False):
        logits = lens_rows.pivot(index=["draw", "prompt"], columns="token_id", values="logit")
        labelled = items.assign(band=str(band), lens=str(lens), cluster=items["noun"])
        for draw in range(draw_count):
            if not (is_repeat := draw not in logits.index):
                features = logits.xs(draw).loc[items["prompt"]].to_numpy()
                auc = compute_auc_terms(
                    compute_held_out_scores(features, is_plural, folds), is_plural
                )
            seed = settings["seed"] * draw_count + draw
            shuffled_scores = compute_held_out_scores(features, is_plural, folds, seed)
            shuffled = compute_auc_terms(shuffled_scores, is_plural)
            terms = {"auc": auc, "shuffled": shuffled, "selectivity": auc - shuffled}
            tables.append(labelled.assign(draw=draw, is_repeat=is_repeat, **terms))
    return pd.concat(tables)


def score(findings: Findings, rows: Rows, settings: Settings) -> None:
    if "features" not in rows:
        parts.check_secondary_task(findings, settings, [], "features of the number probe")
        return
    lens, options = settings["lens"]["method"], get_interval_options(settings)
    scores, by = _fit_probes(rows, settings), ["measure", "band"]
    mean_tables, difference_tables = [], []
    for measure in ("auc", "shuffled", "selectivity"):
        terms = (scores[~scores["is_repeat"]] if measure == "auc" else scores).assign(
            measure=measure
        )
        scale: Scale = "real" if measure == "selectivity" else "rate"
        mean_tables.append(effects.estimate_means(terms, measure, [*by, "lens"], options, scale))
        if measure != "shuffled":
            scale = "rate_difference" if measure == "auc" else "real"
            difference_tables.append(
                effects.estimate_differences(terms, measure, "lens", lens, by, options, scale)
            )
    table = pd.concat(mean_tables, ignore_index=True)
    is_auc = table["measure"] != "selectivity"
    table.loc[is_auc, ["low", "high"]] = table.loc[is_auc, ["low", "high"]].clip(0, 1)

    band = parts.get_headline_band(settings)
    format_measure = partial(effects.format_estimates, table, "lens", band=band)
    findings.say(
        f"A probe of grammatical number on {rows['features']['token_id'].nunique()} logits in the "
        f"{band} band, tested on held-out nouns, has an AUC of: {format_measure(measure='auc')}. "
        f"Its selectivity: {format_measure(measure='selectivity')}."
    )
    headline = table[table["band"] == band].itertuples()
    findings.number(**{f"probe_{row.measure}_{row.lens}": row.estimate for row in headline})
    findings.table(
        "number_probe",
        table,
        "The AUC of pooled out-of-fold scores, the AUC with the training labels shuffled, and "
        "their difference. Intervals are over nouns, shuffles and the controls' draws.",
    )
    findings.table(
        "number_probe_leads",
        pd.concat(difference_tables),
        f"The same for the {lens} lens minus each other lens.",
    )
    findings.figure(
        "number_probe",
        partial(
            plots.intervals,
            table[~is_auc],
            "band",
            "estimate",
            hue="lens",
            xlabel="selectivity (AUC − shuffled AUC)",
        ),
        "How well number is decoded from each lens's logits. Selectivity that the control lenses "
        "also reach comes from the state, not from the fitted lens.",
    )
