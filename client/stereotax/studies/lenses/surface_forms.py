"""The part `forms` of `readout`: whether a lens prefers a word's right form to a wrong one."""

from functools import partial

import pandas as pd

import stereotax as sx
from stereotax import plots
from stereotax.studies import Bench, Findings, Rows, Settings, effects
from stereotax.studies.lenses import parts
from stereotax.studies.lenses.compared_lenses import ComparedLenses, check_top_token
from stereotax.studies.scoring import format_estimate, get_interval_options, get_row

_FORMS = ["right", "wrong"]


def collect_rows(bench: Bench, lenses: ComparedLenses, items: pd.DataFrame) -> None:
    prompts = [
        sx.Prompt(
            text=item["text"], answers={form: item[form] for form in _FORMS}, join=item["join"]
        )
        for _, item in items.iterrows()
    ]
    tokenized = bench.lab.tokenize(bench.model, prompts).set_axis(items.index)
    items = items.assign(
        **{f"{form}_id": [ids[form][0] for ids in tokenized["answers"]] for form in _FORMS}
    )
    items = items.assign(usable=items["right_id"] != items["wrong_id"], correct=False)
    prompts = [
        sx.Prompt(
            id=prompt_id,
            token_ids=tokenized["token_ids"][str(prompt_id)],
            answers={"right": [item["right_id"]]},
            vars={"tracked": [item["right_id"], item["wrong_id"]]},
        )
        for prompt_id, item in items[items["usable"]].iterrows()
    ]
    if prompts:
        items["correct"] = check_top_token(bench, prompts).reindex(items.index, fill_value=False)
        bench.keep("form_logits", pd.concat(lenses.read_tokens(prompts)))
    bench.keep("forms", items)


def _compute_normalized_differences(items: pd.DataFrame, readings: pd.DataFrame) -> pd.DataFrame:
    """Return `d`, (right − wrong) / (|right| + |wrong|), for each item, lens, draw and layer."""
    logits = readings.merge(items, on="prompt").set_index(["lens", "draw", "layer", "prompt"])
    right, wrong = (logits["logit"][logits["token_id"] == logits[f"{form}_id"]] for form in _FORMS)
    wrong = wrong.reindex(right.index)
    return ((right - wrong) / (right.abs() + wrong.abs() + 1e-9)).reset_index(name="d")


def score(findings: Findings, rows: Rows, settings: Settings) -> None:
    items, lens, options = rows["forms"], settings["lens"]["method"], get_interval_options(settings)
    parts.warn_of_dropped_items(
        findings, items["usable"], "surface forms", "both forms start with the same token"
    )
    items = items[items["usable"]]
    parts.check_secondary_task(findings, settings, items["correct"], "surface forms")
    items = items[items["correct"]]
    if items.empty:
        return
    # Items with the same two forms, whichever is right, are not independent.
    clusters = items.set_index("prompt")[_FORMS].apply(lambda forms: str(sorted(forms)), axis=1)
    by_layer = _compute_normalized_differences(items, rows["form_logits"])
    by_layer["cluster"] = by_layer["prompt"].map(clusters)
    keys = ["band", "lens", "draw", "cluster", "prompt"]
    by_band = parts.assign_bands(by_layer, parts.get_recorded_bands(settings))
    scores = by_band.groupby(keys, sort=False)["d"].agg(["mean", "max"]).reset_index()
    scores = scores.melt(keys, var_name="layers")
    table = effects.estimate_means(scores, "value", ["layers", "band", "lens"], options)
    differences = effects.estimate_differences(
        scores, "value", "lens", lens, ["layers", "band"], options
    )

    band = parts.get_headline_band(settings)
    over_logit = get_row(differences, layers="mean", band=band, over="logit")
    findings.say(
        f"Normalised logit difference, averaged over the {band} band, on the {len(items)} surface "
        "forms that the model gets right: "
        f"{effects.format_estimates(table, 'lens', layers='mean', band=band)}. The {lens} lens "
        f"minus the logit lens: {format_estimate(over_logit, '.2f')}."
    )
    headline = table[table["band"] == band].itertuples()
    findings.number(**{f"form_{row.layers}_{row.lens}": row.estimate for row in headline})
    findings.table(
        "surface_forms",
        table,
        "Each item's mean and maximum normalised logit difference over a band's layers, averaged "
        "over items. The control lenses give the chance level of each. Intervals are over pairs "
        "of forms and the controls' draws.",
    )
    findings.table(
        "surface_form_leads", differences, f"The same for the {lens} lens minus each other lens."
    )
    curves = effects.estimate_means(by_layer, "d", ["lens", "layer"], options)
    findings.figure(
        "surface_forms",
        partial(
            plots.lines,
            curves,
            "layer",
            "estimate",
            hue="lens",
            low="low",
            high="high",
            reference=0,
            ylabel="normalised logit difference",
        ),
        "Each lens's preference for the right form, from −1 to 1, with 95% intervals.",
    )
