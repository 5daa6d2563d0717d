"""Localize operator, operand and language units, and lesion them against three controls."""

from collections.abc import Sequence
from typing import Literal, Unpack

import numpy as np
import pandas as pd

import stereotax as sx
from stereotax.studies import Bench, Common, Study
from stereotax.studies.circuits import units
from stereotax.studies.circuits.corpus import PASSAGE_TOKENS, read_corpus, split_corpus
from stereotax.studies.circuits.gate import Fill, build_lesions, run_gate
from stereotax.studies.circuits.lesion_findings import score
from stereotax.studies.effects import record_draw_count
from stereotax.studies.factors import FloatArray, factorize
from stereotax.studies.grids import get_entity_position, record_grid
from stereotax.studies.options import validate_list_option, validate_option
from stereotax.studies.passages import make_passage_prompts
from stereotax_data.column_mapping import Columns, split_columns
from stereotax_data.grids import Grid, GridLike, load_grid
from stereotax_data.passages import load_symbolic_prompts
from stereotax_data.texts import Texts

__all__ = ["lesion", "score"]

Network = Literal[
    "operator-query", "operand-query", "operator-entity", "operand-entity", "text", "symbolic"
]


def lesion(
    lab: "sx.Lab",
    model: str,
    *,
    data: GridLike | None = None,
    corpus: "Texts | None" = None,
    networks: Sequence[Network] = ("operator-query", "operand-query", "operand-entity", "text"),
    heads: Sequence[int] | None = None,
    neurons: Sequence[int] | None = None,
    draws: int | None = None,
    tokens: int = PASSAGE_TOKENS,
    fill: Fill = "mean",
    columns: Columns | None = None,
    **common: Unpack[Common],
) -> Study:
    """Lesion the top heads and neurons of each network, and classify the model's errors.

    Args:
        data: A grid, or the name of a built-in one. The default is `countries`.
        corpus: The passages for the lesions' means, the `text` localizer and the gate.
        networks: The networks to lesion.
        heads: The numbers of heads to lesion. By default they scale with the model.
        neurons: The numbers of neurons to lesion. By default they scale with the model.
        draws: The draws of each control set: 5, or 3 with `quick`, or 1 with `published`.
        tokens: The length of the passages that give the perplexity.
        fill: What replaces a lesioned unit's output.
    """
    columns, corpus_columns = split_columns(columns, "corpus")
    data, passages = load_grid(data, columns=columns), read_corpus(corpus, corpus_columns)
    bench = Bench("lesion", lab, model, **common)
    networks = validate_list_option("networks", networks, Network)[: 2 if bench.quick else None]
    fill = validate_option("fill", fill, Fill)
    draw_count = record_draw_count(bench, draws, units.DRAW_COUNT)
    sizes: dict[units.UnitKind, list[int]] = {}
    sizes["heads"] = units.resolve_sizes(bench, "heads", heads, "heads")
    if bench.info.n_neurons is not None or neurons is not None:
        sizes["neurons"] = units.resolve_sizes(bench, "neurons", neurons, "neurons")
    grid = record_grid(bench, data)
    bench.data(None, "arithmetic and logic prompts", "symbolic")
    splits = split_corpus(bench, passages, tokens)
    symbolic = [
        sx.Prompt(text=text) for text in load_symbolic_prompts()[: 8 if bench.quick else None]
    ]
    median_length = round(lab.tokenize(model, symbolic)["n_tokens"].median())
    prose = make_passage_prompts(bench, splits.passages, median_length)

    lesions = []
    for kind, kind_sizes in sizes.items():
        scores, magnitudes = _localize_networks(bench, kind, grid, prose, symbolic)
        bench.keep(kind, units.build_unit_table("unit", magnitude=magnitudes, **scores))
        selected = {network: scores[network] for network in networks}
        lesions.append(build_lesions(bench, kind, selected, magnitudes, kind_sizes, draw_count))

    conditions = run_gate(bench, pd.concat(lesions), splits, fill)
    generate = sx.Generate(max_new_tokens=8, ignore_eos=True)
    result = bench.run(prompts=grid.prompts(), conditions=conditions, measures=[generate])
    bench.keep("generations", result["generate"])
    bench.layers("searched", range(bench.info.n_layers))
    return bench.done(score)


def _localize_networks(
    bench: Bench,
    kind: units.UnitKind,
    grid: Grid,
    prose: list[sx.Prompt],
    symbolic: list[sx.Prompt],
) -> tuple[dict[str, FloatArray], FloatArray]:
    """Return each network's scores and the units' magnitudes, all [layers, units]."""
    grid_activity = {
        "query": units.measure_activity(bench, grid.prompts(), kind, "last"),
        "entity": units.measure_activity(bench, grid.prompts(), kind, get_entity_position(bench)),
    }
    scores = {}
    for position, activity in grid_activity.items():
        crossed = activity.reshape(len(grid.operands), len(grid.operators), *activity.shape[1:])
        squares = factorize(crossed).compute_sums_of_squares()
        scores[f"operator-{position}"] = squares["operator"] - squares["operand"]
        scores[f"operand-{position}"] = squares["operand"] - squares["operator"]
    scores["text"] = units.compute_effect_sizes(
        *(units.measure_activity(bench, prompts, kind, "last") for prompts in (prose, symbolic))
    )
    scores["symbolic"] = -scores["text"]
    return scores, np.abs(grid_activity["query"]).mean(axis=0)
