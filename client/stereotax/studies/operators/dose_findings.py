"""Scoring of the `dose` study."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from stereotax import plots
from stereotax.studies.findings import Findings, Rows, Settings
from stereotax.studies.generations import ANSWER_CLASSES, classify
from stereotax.studies.grids import check_entity_position
from stereotax.studies.operators.cells import CELL_COLUMNS, normalize_answer
from stereotax.studies.operators.scoring import (
    compute_unedited_rate,
    estimate_contrasts,
    estimate_dyadic_mean,
    format_dose,
    mark_containment,
    start_findings,
)
from stereotax.studies.scoring import format_estimate, get_row, plot_panels, select_rows
from stereotax_data.grids import Grid

SWEPT_SITES = (("workspace", "all"), ("workspace", "query"), ("middle", "query"))
SWEEP_ALPHAS = [0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0]
CALIBRATION_ALPHAS = [0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 4.0, 8.0]

_EDIT_COLUMNS = ["arm", "band", "positions", "alpha"]
_HEADLINE_MEASURES = ("delta_margin", "says_target", "on_task_kl", "off_task_kl")
_SITE_COLUMNS = ["band", "positions"]


def score(rows: Rows, settings: Settings) -> Findings:
    findings, grid = start_findings(rows, settings)
    check_entity_position(findings, grid, settings)
    cells = rows["swaps"]
    cells = cells.assign(says_target=mark_containment(cells, "text3", grid, settings))
    dose_rows = [
        (band, dose, alpha)
        for band, doses in settings["alphas"].items()
        for dose, alpha in doses.items()
    ]
    doses = pd.DataFrame(dose_rows, columns=["band", "dose", "alpha"])
    doses = pd.concat(select_rows(doses, dose=dose) for dose in settings["doses"])
    sites = pd.DataFrame(SWEPT_SITES, columns=_SITE_COLUMNS)
    headline = doses.merge(sites)

    clean_rate_3, clean_rate_8 = (
        compute_unedited_rate(rows, cells, grid, settings, column) for column in ("text3", "text8")
    )
    findings.number(unedited_says_target=clean_rate_3, unedited_says_target_in_8=clean_rate_8)
    effects = _summarize_effects(cells, rows["off_task"])
    _report_positions(
        findings,
        doses.merge(select_rows(effects, arm="swap")).drop(columns="arm"),
        settings,
        clean_rate_3,
    )
    table = estimate_contrasts(headline.merge(cells), ["dose", *_SITE_COLUMNS], settings)
    findings.table("contrast", table, "Swap minus random margin, with dyadic intervals.")
    swept = sites.merge(select_rows(effects, arm="swap")).dropna(subset="off_task_kl")
    _report_sweep(findings, swept.sort_values([*_SITE_COLUMNS, "alpha"]).drop(columns="arm"))
    _report_classes(findings, headline.merge(cells), grid, settings, clean_rate_8)
    _report_forced_choice(findings, rows["choices"], headline, grid, settings)
    _report_out_of_sample(
        findings, sites.merge(select_rows(cells, arm="swap")), grid, settings, clean_rate_8
    )
    return findings


def _summarize_effects(cells: pd.DataFrame, off_task: pd.DataFrame) -> pd.DataFrame:
    cells = cells.assign(
        relative=cells["delta_margin"] / (cells["clean_margin"].abs() + 1e-9),
        top1=cells["rank"] == 1,
        positive=cells["margin"] > 0,
    )
    table = cells.groupby(_EDIT_COLUMNS, sort=False).agg(
        delta_margin=("delta_margin", "mean"),
        median_relative=("relative", "median"),
        median_rank=("rank", "median"),
        top1=("top1", "mean"),
        positive=("positive", "mean"),
        says_target=("says_target", "mean"),
        on_task_kl=("kl", "mean"),
    )
    table["off_task_kl"] = off_task.groupby(_EDIT_COLUMNS)["kl"].mean()
    is_last = off_task["position"] == off_task.groupby("passage")["position"].transform("max")
    undiluted = (
        select_rows(off_task[is_last], positions="query").groupby(_EDIT_COLUMNS)["kl"].mean()
    )
    return table.assign(undiluted_kl=undiluted).reset_index()


def _report_positions(
    findings: Findings, table: pd.DataFrame, settings: Settings, clean_rate: float
) -> None:
    for dose in settings["doses"]:
        all_positions, query = (
            get_row(table, dose=dose, band="workspace", positions=positions)
            for positions in ("all", "query")
        )
        findings.say(
            f"At {format_dose(dose)}, over the workspace and all positions, the margin moves by "
            f"{all_positions['delta_margin']:+.2f} and {all_positions['says_target']:.1%} of cells "
            f"say the target in three tokens ({clean_rate:.1%} unedited); KL is "
            f"{all_positions['on_task_kl']:.3g} nats on task and "
            f"{all_positions['off_task_kl']:.3g} off it. At the query alone these are "
            f"{query['delta_margin']:+.2f}, {query['says_target']:.1%}, {query['on_task_kl']:.3g} "
            f"and {query['off_task_kl']:.3g} ({query['undiluted_kl']:.3g} at the edited token)."
        )
    headline = select_rows(table, band="workspace", positions="all").set_index("dose")
    findings.number(**{measure: headline[measure].to_dict() for measure in _HEADLINE_MEASURES})
    caption = "Means and medians over cells. `says_target` is containment in three tokens."
    findings.table("positions", table, caption)
    cells = table.assign(text=table["delta_margin"].map("{:+.1f}".format))
    columns = "positions", "band", "delta_margin"
    findings.figure(
        "positions",
        lambda: plot_panels(cells, "dose", plots.heatmap, *columns, text="text", diverging=True),
        "The change in margin, by the layers and positions that are edited.",
    )


def _report_sweep(findings: Findings, table: pd.DataFrame) -> None:
    findings.table("sweep", table, "The same measures by dose.")

    def draw() -> Figure:
        figure, axes = plots.panels(4, size=(5.0, 3.2))
        points = table.assign(site=_format_sites(table), alpha=table["alpha"].round(3))
        curve = partial(plots.lines, points, "alpha", hue="site", logx=True)
        for ax, measure in zip(axes, _HEADLINE_MEASURES, strict=True):
            curve(measure, ax=ax, xlabel="α", legend=ax is axes[1])
        return figure

    findings.figure("sweep", draw, "The margin, containment and both KLs, by dose.")


def _report_classes(
    findings: Findings, cells: pd.DataFrame, grid: Grid, settings: Settings, clean_rate: float
) -> None:
    texts = cells[["text8", "operand", "target", "source"]].itertuples(index=False)
    classes = pd.Series(
        [
            classify(text, grid, operand, target, source, settings["published"])
            for text, operand, target, source in texts
        ]
    )
    by = ["dose", *_SITE_COLUMNS, "arm"]
    indicators = cells[by].assign(**{name: (classes == name).to_numpy() for name in ANSWER_CLASSES})
    table = indicators.groupby(by, sort=False).mean().reset_index()
    for dose in settings["doses"]:
        row = get_row(table, dose=dose, band="workspace", positions="all", arm="swap")
        class_shares = ", ".join(f"{row[name]:.0%} {name}" for name in ANSWER_CLASSES)
        findings.say(
            f"At {format_dose(dose)}, the workspace and all positions' eight-token texts are "
            f"{class_shares}. Unedited, {clean_rate:.0%} say the target."
        )
    findings.table("classes", table, "What the eight-token texts say: the first class that fits.")
    tidy = table.assign(edit=_format_sites(table) + ", " + table["arm"])
    tidy = tidy.melt(["dose", "edit"], list(ANSWER_CLASSES), "class", "share")
    findings.figure(
        "classes",
        lambda: plot_panels(tidy, "dose", plots.bars, "edit", "share", hue="class", stacked=True),
        "The classes of eight-token texts, under the swap and its random control.",
    )


def _report_forced_choice(
    findings: Findings,
    options: pd.DataFrame,
    headline: pd.DataFrame,
    grid: Grid,
    settings: Settings,
) -> None:
    def get_answers(rows: pd.DataFrame, operator: str) -> list[str]:
        keys = zip(rows["operand"], rows[operator], strict=True)
        return [normalize_answer(grid[key].answer) for key in keys]

    options = options.assign(answer=get_answers(options, "option"))
    options = options.iloc[np.argsort(options["option"].map(grid.operators.index), kind="stable")]
    distinct = options.drop_duplicates([*_EDIT_COLUMNS, *CELL_COLUMNS, "answer"])
    winners = distinct.loc[
        distinct.groupby([*_EDIT_COLUMNS, *CELL_COLUMNS])["mean_logprob"].idxmax()
    ].sort_index()
    winners = winners.assign(wins=np.equal(winners["answer"], get_answers(winners, "target")))
    labelled = pd.concat(
        [select_rows(winners, arm="clean").assign(dose="none"), headline.merge(winners)]
    )
    table = estimate_dyadic_mean(labelled, "wins", ["dose", *_SITE_COLUMNS, "arm"], settings)
    dose = settings["doses"][0]
    swap, random = (
        get_row(table, dose=dose, band="workspace", positions="all", arm=arm)
        for arm in ("swap", "random")
    )
    findings.number(forced_choice=swap["estimate"])
    findings.say(
        "Forced to choose among the operand's answers, the model takes the target in "
        f"{format_estimate(swap, '.0%')} at {format_dose(dose)}, {random['estimate']:.0%} under "
        f"the random control and {get_row(table, arm='clean')['estimate']:.0%} unedited."
    )
    findings.table(
        "forced_choice", table, "How often the target has the best mean log-probability."
    )


def _report_out_of_sample(
    findings: Findings, cells: pd.DataFrame, grid: Grid, settings: Settings, clean_rate: float
) -> None:
    rng, splits = np.random.default_rng(settings["seed"]), []
    cells = cells[cells["alpha"].isin(settings["calibration"])]
    cells = cells.assign(said=mark_containment(cells, "text8", grid, settings))
    for split in range(1, settings["splits"] + 1):
        selection_operands = rng.permutation(list(grid.operands))[: len(grid.operands) // 2]
        for (band, positions), site_rows in cells.groupby(_SITE_COLUMNS, sort=False):
            is_selection = site_rows["operand"].isin(selection_operands)
            selection_rates, test_rates = (
                site_rows[mask].groupby("alpha")["said"].mean()
                for mask in (is_selection, ~is_selection)
            )
            if len(selection_rates) and len(test_rates):
                alpha = selection_rates.index[
                    int(selection_rates.argmax())
                ]  # ties go to the smallest alpha
                splits.append(
                    (band, positions, split, alpha, selection_rates[alpha], test_rates[alpha])
                )
    table = pd.DataFrame(
        splits, columns=[*_SITE_COLUMNS, "split", "alpha", "in_sample", "held_out"]
    )
    held_out = {}
    for site, site_rows in table.groupby(_format_sites(table), sort=False):
        held_out[site] = site_rows["held_out"].mean()
        selected_alphas = ", ".join(f"{alpha:g}" for alpha in sorted(set(site_rows["alpha"])))
        findings.say(
            f"For {site}, half of the operands pick α = {selected_alphas}, and "
            f"{held_out[site]:.1%} of the others' cells then say the target in eight tokens "
            f"({clean_rate:.1%} of all unedited)."
        )
    findings.number(out_of_sample=held_out)
    caption = "The dose with the best eight-token containment on half the operands, on the rest."
    findings.table("out_of_sample", table.sort_values([*_SITE_COLUMNS, "split"]), caption)


def _format_sites(table: pd.DataFrame) -> "pd.Series[str]":
    return table["band"] + "/" + table["positions"]
