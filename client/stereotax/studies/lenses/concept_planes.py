"""The part `paths` of `readout`: a lens's trajectory over layers in the plane of two concepts."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray

import stereotax as sx
from stereotax import plots
from stereotax.studies import Bench, Findings, Rows, Settings, effects
from stereotax.studies.lenses import parts
from stereotax.studies.lenses.compared_lenses import ComparedLenses
from stereotax.studies.scoring import get_interval_options
from stereotax.studies.unembedding import fetch_token_directions
from stereotax_schemas.errors import InvalidSpec

_PLANE_KEYS = ["kind", "prompt", "pair"]
_PATH_KEYS = ["kind", "lens", "draw", "prompt", "pair"]
_TOKEN_COLUMNS = ["first_id", "second_id"]
_PLOTTED_PAIR_COUNT = 4
_MIN_SINE = 0.01


def validate_options(random_pairs: int) -> None:
    if random_pairs < 1:
        raise InvalidSpec(f"random_pairs: {random_pairs} leaves no control; give 1 or more")


def collect_rows(
    bench: Bench, lenses: ComparedLenses, items: pd.DataFrame, random_pairs: int
) -> None:
    bench.record(random_pairs=random_pairs)
    token_ids = bench.single_tokens([*items["first"], *items["second"]])
    items = items.assign(usable=items["first"].isin(token_ids) & items["second"].isin(token_ids))
    bench.keep("concept_pairs", items)
    items = items[items["usable"]].reset_index()
    if items.empty:
        return
    rng = np.random.default_rng(bench.seed)
    random_ids = [rng.choice(bench.info.vocab_size, 2, replace=False) for _ in range(random_pairs)]
    random = pd.DataFrame(random_ids, columns=_TOKEN_COLUMNS).reset_index(names="pair")
    concepts = items[["prompt"]].assign(
        pair=0, first_id=items["first"].map(token_ids), second_id=items["second"].map(token_ids)
    )
    planes = pd.concat(
        [
            concepts.assign(kind="concepts"),
            items[["prompt"]].merge(random, how="cross").assign(kind="random tokens"),
        ]
    )
    tracked = planes.set_index("prompt")[_TOKEN_COLUMNS]
    prompts = [
        sx.Prompt(
            id=prompt_id, text=text, vars={"tracked": np.unique(tracked.loc[[prompt_id]]).tolist()}
        )
        for prompt_id, text in zip(items["prompt"], items["text"], strict=True)
    ]
    pairs = tracked.drop_duplicates(ignore_index=True)
    axes = _compute_plane_axes(bench, pairs, pairs.to_numpy())
    for permutation, readings in zip(
        lenses.permutations, lenses.read_tokens(prompts, soft_cap=False), strict=True
    ):
        # The permuted lens scores two other rows of the unembedding, which span another plane.
        permuted_axes = _compute_plane_axes(bench, pairs, permutation[pairs.to_numpy()])
        lens_axes = pd.concat(
            (permuted_axes if name == "permuted" else axes).assign(lens=name)
            for name in readings["lens"].unique()
        )
        bench.keep("points", _compute_points(planes.merge(lens_axes), readings))


def _compute_plane_axes(
    bench: Bench, pairs: pd.DataFrame, row_indices: NDArray[np.int64]
) -> pd.DataFrame:
    """Apply Gram–Schmidt to each pair's unembedding rows, `row_indices` [pairs, 2].

    Adds the first row's `length`, and the second's components `along` and `across` the first.
    `across` is NaN if the rows are parallel.
    """
    directions = fetch_token_directions(bench, row_indices.ravel().tolist(), gain=False)
    first, second = directions[0::2], directions[1::2]
    first_squared, second_squared = np.vecdot(first, first), np.vecdot(second, second)
    length = np.sqrt(np.where(first_squared > 0, first_squared, np.nan))
    along = np.vecdot(first, second) / length
    across_squared = second_squared - along**2
    is_independent = across_squared > _MIN_SINE**2 * second_squared
    across = np.sqrt(np.where(is_independent, across_squared, np.nan))
    return pairs.assign(length=length, along=along, across=across)


def _compute_points(planes: pd.DataFrame, readings: pd.DataFrame) -> pd.DataFrame:
    """A logit is the normed state's inner product with a row, so two logits give `x` and `y`."""
    logits = readings[["prompt", "lens", "draw", "layer", "token_id", "logit"]]
    first, second = (
        logits.rename(columns={"token_id": f"{name}_id", "logit": name})
        for name in ("first", "second")
    )
    points = planes.merge(first).merge(second)
    x = points["first"] / points["length"]
    points = points.assign(x=x, y=(points["second"] - points["along"] * x) / points["across"])
    return points[[*_PATH_KEYS, *_TOKEN_COLUMNS, "layer", "x", "y"]]


def compute_path_lengths(points: pd.DataFrame) -> pd.DataFrame:
    """Sum the Euclidean steps between consecutive layers. `length` is NaN if there is no plane."""
    steps = points.sort_values("layer").groupby(_PATH_KEYS)[["x", "y"]].diff()
    points = points.assign(length=np.hypot(steps["x"], steps["y"]))
    return points.groupby(_PATH_KEYS, sort=False)["length"].sum(min_count=1).reset_index()


def score(findings: Findings, rows: Rows, settings: Settings) -> None:
    items, lens = rows["concept_pairs"], settings["lens"]["method"]
    parts.warn_of_dropped_items(
        findings, items["usable"], "concept pairs", "a word is not one token"
    )
    if "points" not in rows or rows["points"]["layer"].nunique() < 2:
        parts.check_secondary_task(findings, settings, [], "paths of two or more layers")
        return
    paths = compute_path_lengths(rows["points"])
    is_valid = paths.groupby(_PLANE_KEYS)["length"].transform(lambda lengths: (lengths > 0).all())
    parts.warn_of_dropped_items(
        findings, is_valid[paths["lens"] == lens], "paths", "two rows span no plane"
    )
    paths = paths[is_valid]
    # All prompts share the random token pairs, so those are a factor of the interval.
    estimate_means = partial(
        effects.estimate_means,
        by=["kind", "lens"],
        options=get_interval_options(settings),
        cluster="prompt",
        crossed=["pair"],
    )
    logit_lengths = paths[paths["lens"] == "logit"].set_index(_PLANE_KEYS)["length"]
    paired = paths[paths["lens"] != "logit"].join(logit_lengths.rename("logit"), on=_PLANE_KEYS)
    ratios = estimate_means(paired.assign(ratio=paired["length"] / paired["logit"]), "ratio")

    findings.say(
        f"The {lens} lens's path is this many times as long as the logit lens's, in the plane of "
        f"two: {effects.format_estimates(ratios, 'kind', lens=lens)}."
    )
    number_names = {"concepts": "path_ratio", "random tokens": "path_ratio_random_tokens"}
    headline = ratios[ratios["lens"] == lens]
    findings.number(
        **dict(zip(headline["kind"].map(number_names), headline["estimate"], strict=True))
    )
    findings.table(
        "path_lengths",
        estimate_means(paths, "length"),
        "The mean length of a path. Intervals are over prompts, random token pairs and the "
        "controls' draws.",
    )
    findings.table("path_ratios", ratios, "The mean of each path's length over the logit lens's.")
    findings.figure(
        "path_ratios",
        partial(
            plots.intervals,
            ratios,
            "lens",
            "estimate",
            hue="kind",
            reference=1,
            xlabel="path length / the logit lens's",
        ),
        "A ratio that random tokens share is a property of the lens, and not of the concepts.",
    )
    plotted_items = items[items["usable"]].head(_PLOTTED_PAIR_COUNT)
    findings.figure(
        "paths",
        partial(_plot_paths, plotted_items, rows["points"], lens),
        "The first pairs' paths, from the first layer (hollow) to the last.",
    )


def _plot_paths(items: pd.DataFrame, points: pd.DataFrame, lens: str) -> Figure:
    points = points[(points["kind"] == "concepts") & points["lens"].isin([lens, "logit"])]
    figure, axes = plots.panels(len(items))
    for ax, (_, item) in zip(axes, items.iterrows(), strict=True):
        plots.scatter(
            points[points["prompt"] == item["prompt"]],
            "x",
            "y",
            hue="lens",
            path=True,
            ax=ax,
            legend=ax is axes[min(1, len(axes) - 1)],
            title="…" * (len(item["text"]) > 40) + item["text"][-40:],
            xlabel=item["first"],
            ylabel=f"{item['second']}, orthogonal to {item['first']}",
        )
    return figure
