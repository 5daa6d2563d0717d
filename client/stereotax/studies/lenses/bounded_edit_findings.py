"""Score the `bounded-edit` study: verify the frozen choice, then compare the swap with controls."""

from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from stereotax import plots, stats
from stereotax.stats.jackknife import Scale
from stereotax.studies import Findings, Rows, Settings
from stereotax.studies.lenses import bounded_edit_rules as rules
from stereotax.studies.scoring import IntervalOptions, format_estimate, get_interval_options

_CONTROLS = ("ordinary", "unrelated", "reversed", "gaussian")
_ARMS = ("clean", "swap", *_CONTROLS, "strong")
_NORM_TOLERANCE = 0.02
_format_nats = partial(format_estimate, format_spec="+.3f")


def score(rows: Rows, settings: Settings) -> Findings:
    findings, options = Findings(), get_interval_options(settings)
    replies = rules.classify_replies(
        rows["generations"], list(rows["codes"]["code"]), list(rows["country_words"]["word"])
    )
    _verify_choice(findings, rows, settings)
    _check_zero_edit(findings, rows)
    _check_edit_norms(findings, rows["sizes"])
    correct = replies[replies["arm"] == "clean"].set_index("prompt")["class"] == "source"
    findings.check_clean(correct, "evaluation prompts")
    findings.number(prompts=len(correct), baseline_correct=int(correct.sum()))
    if dropped := settings["dropped_cities"]:
        findings.warn(f"Cities omitted, as a country is not one token: {len(dropped)}.")
    if truncated_count := int((replies["finish"] == "length").sum()):
        limit = settings["choice"]["max_new_tokens"]
        findings.warn(
            f"{truncated_count} of {len(replies)} replies were truncated at {limit} tokens."
        )

    cells = rules.compute_gains(rows["answers"]).merge(
        replies[["prompt", "condition", "class", *rules.REPLY_FLAGS]], on=["prompt", "condition"]
    )
    cells = cells.assign(**{f"says_{name}": cells["class"] == name for name in rules.REPLY_CLASSES})
    correct_cells = cells[cells["prompt"].map(correct)]
    cells = pd.concat([cells.assign(subset="all"), correct_cells.assign(subset="baseline correct")])
    cells = cells[cells["arm"].isin(_ARMS)]
    _score_gains(findings, cells[cells["arm"] != "clean"], options)
    _score_replies(findings, cells, options)
    _score_ranks(findings, rows["ranks"], settings["choice"]["block"])
    return findings


def _verify_choice(findings: Findings, rows: Rows, settings: Settings) -> None:
    """Repeat the selection on the development rows, and compare it with the frozen choice."""
    wordings = rules.qualify_wordings(rows["qualification"], list(rows["codes"]["code"]))
    wordings["text"] = [settings["wordings"][index] for index in wordings["wording"]]
    findings.table("wordings", wordings, "Correct and bare answers on the development cities.")
    findings.number(wordings_qualified=int(wordings["qualifies"].sum()))
    used = wordings[wordings["used"]]
    if not wordings["qualifies"].any():
        counts = "; ".join(f"{row.correct} correct, {row.bare} bare" for row in used.itertuples())
        findings.invalidate(
            "No wording qualifies: one needs 6 in 8 correct and 7 in 8 bare answers from the "
            f"unedited model. The best were used (of {used['n'].iloc[0]} cities: {counts})."
        )

    grid = rules.compute_grid_gains(rows["development"])
    choice, choice_hash = settings["choice"], settings["frozen"]
    recomputed = {**rules.select_edit(grid), "wordings": list(used["text"])}
    row_hashes = (rows[name]["frozen"] for name in ("answers", "generations", "sizes", "ranks"))
    failures = {
        "it does not match its hash": rules.hash_choice(choice) != choice_hash,
        "the development rows select another edit": any(
            choice[key] != value for key, value in recomputed.items()
        ),
        "the evaluation rows have another hash": set(pd.concat(row_hashes)) != {choice_hash},
    }
    for reason in filter(failures.get, failures):
        findings.invalidate(f"The frozen choice cannot be verified: {reason}.")
    findings.number(frozen=choice_hash, verified=not any(failures.values()))
    findings.number(block=choice["block"], at=choice["at"], cap=choice["cap"])
    findings.say(
        f"The search on the development cities selected block {choice['block']}, at the "
        f"{choice['at']}, with a cap of {choice['cap']:g} (SHA-256 {choice_hash:.12})."
    )
    caption = "Mean full gain on the development cities, in nats."
    findings.table("grid", grid, caption)
    labelled = grid.assign(
        edit=grid["at"] + ", " + grid["cap"].astype(str),
        block=grid["block"].astype(str),
        gain=grid["full"],
        text=grid["full"].round(3),
    )
    findings.figure(
        "grid",
        lambda: plots.heatmap(
            labelled, "edit", "block", "gain", diverging=True, text="text", xlabel="position, cap"
        ),
        caption,
    )


def _check_zero_edit(findings: Findings, rows: Rows) -> None:
    def get_outputs(arm: str) -> list[Any]:
        compared = (("answers", "token_logprobs"), ("generations", "token_ids"))
        return [list(rows[name][column][rows[name]["arm"] == arm]) for name, column in compared]

    is_exact = get_outputs("zero") == get_outputs("clean")
    findings.number(zero_edit_exact=is_exact)
    if not is_exact:
        findings.invalidate("The zero edit does not reproduce the baseline exactly.")


def _check_edit_norms(findings: Findings, sizes: pd.DataFrame) -> None:
    swap = sizes[sizes["arm"] == "swap"].set_index("prompt")
    controls = sizes[sizes["arm"].isin(_CONTROLS)]
    expected_norms = controls["prompt"].map(swap["delta_norm"])
    errors = (controls["delta_norm"] - expected_norms).abs()
    relative_errors = (errors / expected_norms).where(errors > 0, 0.0)
    relative_norms = swap["delta_norm"] / swap["state_norm"]
    findings.number(
        size_mismatch=float(relative_errors.max()), median_size=float(relative_norms.median())
    )
    findings.say(
        f"The swap moves the state by a median of {relative_norms.median():.2%} of its norm (at "
        f"most {relative_norms.max():.2%}), and the controls' norms differ from the swap's by at "
        f"most {100 * relative_errors.max():.2g}%."
    )
    if mismatch_count := int((relative_errors > _NORM_TOLERANCE).sum()):
        findings.invalidate(
            f"{mismatch_count} of {len(controls)} control edits differ from the swap's norm by "
            "over 2%. In a 16-bit dtype, rounding does that to small edits; use float32."
        )


def _estimate_over_cities(
    cells: pd.DataFrame, measures: list[str], options: IntervalOptions, scale: Scale = "real"
) -> pd.DataFrame:
    """Average each measure over draws, wordings, then cities, with an interval over countries."""
    by = ["subset", "arm", "measure"]
    values = cells.astype(dict.fromkeys(measures, float)).melt(
        ["subset", "arm", "country", "city", "wording"], measures, "measure"
    )
    table = stats.cluster_bootstrap(
        values, "value", "country", by=by, within=["city", "wording"], scale=scale, **options
    )
    order = {name: index for index, name in enumerate([*_ARMS, *measures])}
    table = table.sort_values(by[1:], key=lambda names: names.map(order))
    table = table.sort_values("subset", kind="stable")
    return table.rename(columns={"n": "cities", "clusters": "countries"})


def _score_gains(findings: Findings, cells: pd.DataFrame, options: IntervalOptions) -> None:
    gains = _estimate_over_cities(cells, list(rules.GAIN_COLUMNS), options)
    swap = cells[cells["arm"] == "swap"].set_index(["subset", "prompt"])["full"]
    paired = cells[cells["arm"].isin(_CONTROLS)].join(swap.rename("swap"), on=["subset", "prompt"])
    paired["full"] = paired["swap"] - paired["full"]
    contrasts = _estimate_over_cities(paired, ["full"], options).drop(columns="measure")
    findings.table("gains", gains, "Gains in the target's log-odds, in nats, with 95% intervals.")
    findings.table("contrasts", contrasts, "The swap's full gain minus each control's, paired.")

    for subset, subset_gains in gains.groupby("subset"):
        by_key = {(row.arm, row.measure): row for row in subset_gains.itertuples()}
        full, first = by_key["swap", "full"], by_key["swap", "first"]
        strong = by_key["strong", "full"]
        subset_contrasts = contrasts[contrasts["subset"] == subset]
        listing = "; ".join(
            f"{row.arm} {_format_nats(row)}" for row in subset_contrasts.itertuples()
        )
        findings.say(
            f"On {subset} prompts ({full.cities} cities of {full.countries} countries), the swap's "
            f"full gain is {_format_nats(full)} nats, and its first-token gain "
            f"{_format_nats(first)}. Full gain minus each control's: {listing}. The strong "
            f"reference gains {_format_nats(strong)}."
        )
        headline = {
            "full_gain": full.estimate,
            "first_token_gain": first.estimate,
            "strong_gain": strong.estimate,
            "beats_every_control": bool((subset_contrasts["low"] > 0).all()),
        }
        prefix = "" if subset == "all" else "correct_"
        findings.number(**{prefix + name: value for name, value in headline.items()})
    plotted = gains[(gains["arm"] != "strong") & gains["measure"].isin(["full", "first"])]
    findings.figure(
        "gains",
        partial(_plot_gains, plotted),
        "Full and first-token gains of the swap and of controls of its norm, with 95% intervals.",
    )


def _plot_gains(gains: pd.DataFrame) -> Figure:
    figure, axes = plots.panels(gains["subset"].nunique(), size=(4.8, 3.1))
    for ax, (subset, rows) in zip(axes, gains.groupby("subset"), strict=True):
        title, legend = f"{subset} prompts", ax is axes[-1]
        plots.intervals(
            rows, "arm", "estimate", hue="measure", title=title, xlabel="nats", legend=legend, ax=ax
        )
    return figure


def _score_replies(findings: Findings, cells: pd.DataFrame, options: IntervalOptions) -> None:
    class_columns = [f"says_{name}" for name in rules.REPLY_CLASSES]
    table = _estimate_over_cities(cells, [*class_columns, *rules.REPLY_FLAGS], options, "rate")
    findings.table(
        "outputs", table, "Shares of greedy replies by their first valid code, and flags."
    )
    overall = table[table["subset"] == "all"]
    shares = overall.set_index(["measure", "arm"])["estimate"]
    target, bare = shares["says_target"], shares["clean_target"]
    findings.number(target_rate=target["swap"], strong_target_rate=target["strong"])
    findings.say(
        f"The reply's first code is the target's in {target['clean']:.0%} of unedited prompts, "
        f"{target['swap']:.0%} under the swap ({bare['swap']:.0%} with that code alone) and "
        f"{target['strong']:.0%} under the strong reference ({bare['strong']:.0%} alone)."
    )
    codes = overall[overall["measure"].isin(class_columns)]
    codes = codes.assign(code=codes["measure"].str.removeprefix("says_"))
    findings.figure(
        "outputs",
        lambda: plots.bars(codes, "arm", "estimate", hue="code", stacked=True, xlabel="share"),
        "The first valid code of each greedy reply.",
    )


def _score_ranks(findings: Findings, ranks: pd.DataFrame, block: int) -> None:
    medians = ranks.groupby(["lens", "at", "layer"])["rank"].median().reset_index()
    at_block = medians[medians["layer"] == block]
    findings.table(
        "ranks", at_block, "The source country's median rank at the selected block, unedited."
    )
    medians["readout"] = medians["lens"] + " lens, " + medians["at"]
    listing = "; ".join(
        f"{row.rank:,g} ({row.lens} lens, {row.at})" for row in at_block.itertuples()
    )
    findings.say(f"At block {block}, the source country's median rank is {listing}.")
    findings.figure(
        "ranks",
        lambda: plots.lines(medians, "layer", "rank", hue="readout", logy=True),
        "The source country's median rank in the unedited model.",
    )
