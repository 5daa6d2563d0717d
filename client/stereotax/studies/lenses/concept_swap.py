"""Swap a concept that the prompt implies but does not name, and test whether the answer follows."""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
import pandas as pd

import stereotax as sx
from stereotax.lab import Lab
from stereotax.lenses.lens import Lens
from stereotax.result import Result
from stereotax.studies import Bench, Common, LensLike, Study
from stereotax.studies.lens_loading import check_lens_file
from stereotax.studies.lenses.concept_swap_scores import score
from stereotax.studies.lenses.parts import index_items, record_fitted_bands, validate_parts
from stereotax_data.column_mapping import Columns, split_columns
from stereotax_data.tables import Source
from stereotax_data.two_hop import read_two_hop
from stereotax_data.word_stimuli import read_articles

__all__ = ["concept_swap", "score"]

_WORD_COLUMNS = ["concept", "swap_concept", "answer", "swap_answer"]
_ANSWER_COLUMNS = ("answer", "swap_answer")
_QUESTION_RENAMES = {"intermediate": "concept", "swap_intermediate": "swap_concept"}
_ARTICLE_RENAMES = {
    "noun": "concept",
    "swap_noun": "swap_concept",
    "article": "answer",
    "swap_article": "swap_answer",
}
_CELL_KEYS = ["prompt", "swap", "band"]


def concept_swap(
    lab: Lab,
    model: str,
    data: Source | None = None,
    *,
    lens: LensLike | None = None,
    articles: Source | None = None,
    parts: Sequence[str] = ("two-hop", "articles"),
    columns: Columns | None = None,
    **common: Unpack[Common],
) -> Study:
    """Transfer an implied concept's projection to another's, in each band, against two controls.

    Args:
        data: The questions of the part `two-hop`.
        articles: The a/an items of the part `articles`.
        parts: The parts to run.
    """
    parts = validate_parts(parts, {"two-hop": ("data", data), "articles": ("articles", articles)})
    columns, article_columns = split_columns(columns, "articles")
    questions = read_two_hop(data, columns=columns).rename(columns=_QUESTION_RENAMES)
    questions = questions[["text", *_WORD_COLUMNS, "relation", "join"]]
    nouns = read_articles(articles, columns=article_columns).rename(columns=_ARTICLE_RENAMES)

    check_lens_file(lens)
    bench = Bench("concept-swap", lab, model, **common)
    bench.record(parts=parts)
    conditions = _build_conditions(bench, bench.lens(lens))
    measures = [sx.Answers(), sx.LensReadout(name="top", layers=-1, top_k=1)]
    if "two-hop" in parts:
        bench.data(data, "two-hop questions", columns=columns)
        if prompts := _build_prompts(bench, "questions", index_items(bench, questions, 24)):
            result = bench.run(prompts=prompts, conditions=conditions, measures=measures)
            bench.keep("question_cells", _extract_cells(result))
    if "articles" in parts:
        bench.data(articles, "a/an items", "articles", article_columns)
        if prompts := _build_prompts(bench, "articles", index_items(bench, nouns, 12)):
            measures += map(_build_noun_readout, _ANSWER_COLUMNS)
            result = bench.run(prompts=prompts, conditions=conditions, measures=measures)
            bench.keep("article_cells", _extract_cells(result))
            for forced in _ANSWER_COLUMNS:
                bench.keep("nouns", _extract_nouns(result, forced))
    return bench.done(score)


def _build_conditions(bench: Bench, lens: Lens) -> list[sx.Condition]:
    concept, swap_concept, answer, swap_answer = (
        sx.TokenDirection(token=sx.Var(var=name), lens=lens, gain=False) for name in _WORD_COLUMNS
    )
    swaps = {
        "concept": (concept, swap_concept),
        "random": (concept, sx.Random(per="prompt")),
        "answer": (answer, swap_answer),
    }
    edited = [
        sx.Condition(
            name=f"{swap} {band}",
            labels={"swap": swap, "band": band},
            edits=[sx.Swap(mode="transfer", layers=layers, source=source, target=target)],
        )
        for band, layers in record_fitted_bands(bench, lens).items()
        for swap, (source, target) in swaps.items()
    ]
    return [sx.Condition(name="clean", labels={"swap": "clean", "band": "none"}), *edited]


def _build_prompts(bench: Bench, table_name: str, items: pd.DataFrame) -> list[sx.Prompt]:
    """Keep all `items` as `table_name`, and prompt with those whose words are single tokens."""
    # `join` applies only to the answers: a concept is always a word in running text.
    is_exact = np.outer(items["join"] == "exact", np.isin(_WORD_COLUMNS, _ANSWER_COLUMNS))
    words = items[_WORD_COLUMNS]
    spaced_ids = bench.single_tokens(words.to_numpy()[~is_exact])
    exact_ids = bench.single_tokens(words.to_numpy()[is_exact], "exact")
    token_ids = pd.DataFrame(
        np.where(is_exact, words.map(exact_ids.get), words.map(spaced_ids.get)),
        items.index,
        _WORD_COLUMNS,
    ).astype("Int64")
    items = items.join(token_ids.add_suffix("_id")).assign(usable=token_ids.notna().all(axis=1))
    bench.keep(table_name, items)
    return [
        sx.Prompt(
            id=prompt_id,
            text=item["text"],
            answers={name: item[name] for name in _ANSWER_COLUMNS},
            vars={name: int(item[f"{name}_id"]) for name in _WORD_COLUMNS},
            join=item["join"],
        )
        for prompt_id, item in items[items["usable"]].iterrows()
    ]


def _build_noun_readout(forced: str) -> sx.LensReadout:
    """Read the model's prediction after teacher-forcing the answer `forced`, under the edit."""
    return sx.LensReadout(
        name=f"after_{forced}",
        continuation=forced,
        positions="generated",
        layers=-1,
        top_k=1,
        tokens=[sx.Var(var="concept"), sx.Var(var="swap_concept")],
    )


def _extract_cells(result: Result) -> pd.DataFrame:
    """Return each cell's top token, both answers' ranks, and the margin of `swap_answer`."""
    ranks = result["answers"].pivot(index=_CELL_KEYS, columns="answer", values="rank")
    return (
        result["top"][[*_CELL_KEYS, "token", "token_id"]]
        .join(ranks.add_suffix("_rank"), on=_CELL_KEYS)
        .merge(result.margin("swap_answer", "answer")[[*_CELL_KEYS, "margin"]], on=_CELL_KEYS)
    )


def _extract_nouns(result: Result, forced: str) -> pd.DataFrame:
    rows = result[f"after_{forced}"]
    rows = rows[rows["position"] == rows.groupby("prompt")["position"].transform("max")]
    return rows.assign(forced=forced)[[*_CELL_KEYS, "forced", "token", "token_id", "rank", "logit"]]
