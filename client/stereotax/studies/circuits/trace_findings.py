"""Score the `trace` study: the share of the corruption's effect that each patch undoes."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from stereotax import plots, stats
from stereotax.studies import Findings, Rows, Settings
from stereotax.studies.circuits.units import check_layer_matched_sizes, format_head
from stereotax.studies.effects import estimate_ratio
from stereotax.studies.scoring import IntervalOptions, format_estimate, get_interval_options

_TOKEN_ROLES = ("first changed", "middle changed", "last changed", "next", "later", "query")
_MIN_CLEAN_ACCURACY = 0.75  # chance is 0.5
_LISTED_COUNT = 5

_EffectEstimator = Callable[[pd.DataFrame, list[str]], pd.DataFrame]


def score(rows: Rows, settings: Settings) -> Findings:
    findings, options = Findings(), get_interval_options(settings)
    clean = rows["clean"].set_index("prompt")["margin"]
    corrupted = rows["heads"].groupby("prompt")["baseline_margin"].first().reindex(clean.index)
    drops = (clean - corrupted).rename("drop").to_frame()
    drop = stats.cluster_bootstrap(drops, "drop", None, **options).iloc[0]
    findings.check_clean(clean > 0, "choices between answer and foil", _MIN_CLEAN_ACCURACY)
    findings.number(clean_margin=clean.mean(), corrupted_margin=corrupted.mean(), pairs=len(clean))
    cause = "noise" if "noise" in settings else "corruption"
    findings.say(
        f"Over {len(clean)} prompts, the {cause} takes the margin from {clean.mean():+.2f} to "
        f"{corrupted.mean():+.2f}, a drop of {format_estimate(drop, '.2f')}. An effect is "
        "the share of that drop which a patch undoes."
    )
    if drop["estimate"] <= 0 or drop["low"] <= 0:
        findings.invalidate(
            f"The {cause} does not reliably lower the margin, so there is nothing to undo."
        )
    if unequal := settings["unequal"]:
        findings.warn(
            f"{len(unequal)} of the pairs are omitted, as their two prompts differ in length on "
            f'this model. The first is "{unequal[0]}"; the setting "unequal" lists all.'
        )
    if (clean == corrupted).all():
        return findings

    estimate_effects = partial(_estimate_effects, clean, options)
    _score_positions(findings, rows, estimate_effects)
    heads = estimate_effects(rows["heads"], ["layer", "head"])
    heads.insert(0, "name", list(map(format_head, heads["layer"], heads["head"])))
    heads = _sort_by_magnitude(heads)
    positive, negative = heads[heads["effect"] > 0], heads[heads["effect"] < 0]
    findings.say(f"The heads that restore most: {_format_effects(positive, 'name')}.")
    findings.say(f"Those that work against the answer: {_format_effects(negative, 'name')}.")
    findings.number(top_head=heads["name"].iloc[0], top_head_effect=heads["effect"].iloc[0])
    findings.table("heads", heads, "The effect of restoring one head at all positions.")
    findings.figure(
        "heads",
        lambda: plots.heatmap(heads, "head", "layer", "effect", diverging=True),
        "The effect of restoring each head's output, at all positions.",
    )
    if "together" in rows:
        joint = estimate_effects(rows["together"], ["set"])
        by_set = joint.set_index("set").rename(columns={"effect": "estimate"})
        texts = {role: format_estimate(row) for role, row in by_set.iterrows()}
        selected_on = "the other half of the" if "fold" in rows["together"] else "the same"
        findings.say(
            f"The heads with a positive effect, selected on {selected_on} prompts, restore "
            f"{texts['targeted']} together. As many random heads restore {texts['random']}, and "
            f"others of the same layers {texts['layer']}."
        )
        sizes = {role: len(units) for role, units in settings["together"].items()}
        check_layer_matched_sizes(findings, [("heads", sizes["layer"], sizes["targeted"])])
        findings.table(
            "together",
            joint,
            "The heads with a positive effect restored jointly, and two controls. Intervals are "
            "over prompts and the controls' draws.",
        )
    if "paths" in rows:
        paths = estimate_effects(rows["paths"], ["sender", "receiver", "input"])
        _report_paths(findings, _sort_by_magnitude(paths), heads)
    return findings


def _estimate_effects(
    clean_margins: "pd.Series[float]", options: IntervalOptions, rows: pd.DataFrame, by: list[str]
) -> pd.DataFrame:
    """Estimate (patched − corrupted) / (clean − corrupted) on the mean margins of each `by`."""
    keys = [*by, *rows.columns.intersection(["prompt", "draw"])]
    cells = rows.groupby(keys, as_index=False)[["delta_margin", "baseline_margin"]].mean()
    cells["drop"] = cells["prompt"].map(clean_margins) - cells["baseline_margin"]
    table = estimate_ratio(cells, "delta_margin", "drop", by, options)
    return table.rename(columns={"estimate": "effect"})


def _score_positions(findings: Findings, rows: Rows, estimate_effects: _EffectEstimator) -> None:
    pairs = rows["pairs"]
    cells = rows["positions"].merge(pairs[["prompt", "first", "last"]])
    position, first, last = cells["position"], cells["first"], cells["last"]
    role_masks = {
        "query": position == -1,
        "last changed": position == last,
        "first changed": position == first,
        "middle changed": position < last,
        "next": position == last + 1,
    }
    cells["place"] = np.select(list(role_masks.values()), list(role_masks), "later")
    by_role = estimate_effects(cells, ["site", "place", "layer"]).sort_values(
        "place", key=lambda roles: roles.map(_TOKEN_ROLES.index), kind="stable"
    )
    sites = list(cells["site"].unique())
    for site in sites:
        site_rows = by_role[by_role["site"] == site]
        if site == "resid":
            layers = site_rows.query("place == 'query' and effect > 0.5")["layer"]
            onset = f"from layer {layers.min()}" if len(layers) else "at no layer"
            findings.say(f"The query's residual alone restores over half {onset}.")
        else:
            best = site_rows.nlargest(1, "effect").rename(columns={"effect": "estimate"}).iloc[0]
            findings.say(
                f"The largest effect of {site} is {format_estimate(best)}, at layer "
                f"{best['layer']} and the {best['place']} token."
            )
    findings.table("places", by_role, "The effect of restoring one state, by its token's role.")
    findings.figure(
        "places",
        partial(_plot_sites, by_role, sites, "place", None),
        "The effect of restoring one state. Tokens with the same role are patched one at a time "
        "and averaged; those before the first changed one have no effect.",
    )

    same_layout = max((group for _, group in pairs.groupby(["first", "last"])), key=len)
    cells = cells[cells["prompt"].isin(same_layout["prompt"])]
    by_position = estimate_effects(cells, ["site", "position", "layer"])
    tokens = same_layout["tokens"].iloc[0]
    by_position.insert(2, "token", [tokens[index] for index in by_position["position"]])
    caption = (
        f"By position from the end, for the {len(same_layout)} prompts with the most common "
        "layout. The tokens are those of the first."
    )
    findings.table("positions", by_position, caption)
    findings.figure(
        "positions", partial(_plot_sites, by_position, sites, "position", "token"), caption
    )


def _report_paths(findings: Findings, paths: pd.DataFrame, heads: pd.DataFrame) -> None:
    is_direct = paths["receiver"] == "logits"
    direct, indirect = paths[is_direct], paths[~is_direct]
    findings.say(f"Through no other head to the logits: {_format_effects(direct, 'sender')}.")
    findings.table(
        "paths",
        paths,
        "The effect of one head on one input of another, or on the logits, with all other heads "
        "frozen and the MLPs recomputed.",
    )
    totals = heads[heads["name"].isin(paths["sender"])].sort_values(["layer", "head"])
    routes = pd.concat(
        [totals.assign(route="all"), direct.assign(name=direct["sender"], route="direct")]
    )
    findings.figure(
        "direct",
        lambda: plots.intervals(routes, "name", "effect", hue="route"),
        "Each top head's total effect, and the part that passes through no other head.",
    )
    if len(indirect):
        names = indirect["sender"] + " → " + indirect["receiver"] + " " + indirect["input"]
        indirect = indirect.assign(path=names)
        findings.say(f"The strongest paths between heads: {_format_effects(indirect, 'path')}.")
        findings.figure(
            "paths",
            lambda: plots.intervals(indirect.head(24), "path", "effect"),
            "The strongest paths from a head to another's query, key or value.",
        )


def _sort_by_magnitude(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values("effect", key=abs, ascending=False, kind="stable")


def _format_effects(table: pd.DataFrame, label_column: str) -> str:
    listed = table.head(_LISTED_COUNT)[[label_column, "effect"]].to_numpy()
    return ", ".join(f"{label} ({effect:+.2f})" for label, effect in listed) or "none"


def _plot_sites(table: pd.DataFrame, sites: list[str], x: str, xnames: str | None) -> Figure:
    figure, axes = plots.panels(len(sites), columns=3, size=(3.2, 4.2))
    for site, ax in zip(sites, axes, strict=True):
        rows = table[table["site"] == site]
        plots.heatmap(rows, x, "layer", "effect", diverging=True, xnames=xnames, title=site, ax=ax)
        ax.tick_params(axis="x", labelrotation=90)
    return figure
