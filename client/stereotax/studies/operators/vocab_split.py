"""The `vocab-split` study: whether an operator direction does more than boost its answers."""

from collections.abc import Sequence
from itertools import permutations, product
from typing import Unpack

import numpy as np
import pandas as pd

from stereotax.lab import Lab
from stereotax.studies.bench import Bench
from stereotax.studies.factors import FloatArray, factorize
from stereotax.studies.operators.geometry import (
    compute_basis,
    differences,
    draw_in_span,
    match_norms,
    project_onto_span,
    shuffle_operator_labels,
)
from stereotax.studies.operators.pure_marker import run_marker_tests, select_marker_operators
from stereotax.studies.operators.task import Task, make_condition
from stereotax.studies.operators.vocab_findings import score
from stereotax.studies.options import Common
from stereotax.studies.scoring import CONTROL_SIGNS
from stereotax.studies.study import Study
from stereotax.studies.unembedding import fetch_token_directions, normalize_states
from stereotax_data.column_mapping import Columns
from stereotax_data.grids import GridEntry, GridLike, load_grid
from stereotax_schemas.specs.edits import ComposedPatch, Steer

Spans = Sequence[FloatArray]
"""For each operator, its answer tokens' directions [tokens, width]."""


def vocab_split(
    lab: Lab,
    model: str,
    data: GridLike | None = None,
    alpha: float = 4.0,
    draws: int = 10,
    marker: Sequence[str] | None = None,
    columns: Columns | None = None,
    **common: Unpack[Common],
) -> Study:
    """Split each direction into its projection on the answer tokens' span and the remainder.

    Args:
        data: A grid, or the name of a built-in one. The default is `countries`.
        alpha: The overdose, which is run beside the calibrated dose.
        draws: The number of draws of each null of the diagonal contrast.
        marker: The pure marker's two operators, and optionally a third to install it on. The
            default is the two operators whose answers are most often identical.
    """
    data = load_grid(data, columns=columns)
    bench = Bench("vocab-split", lab, model, **common)
    task = Task(bench, data, alpha, quick_size=(4, 4), draws=draws)
    marker_names = select_marker_operators(task.grid, marker)
    layers, middle = bench.band("workspace"), bench.middle()
    states, spans = task.states(layers), _build_answer_spans(task)
    _run_steered_parts(task, states, spans, layers, middle)
    _run_patched_parts(task, states, spans, layers)
    bench.keep(
        "diagonal", _compute_diagonal_table(task, states[:, :, layers.index(middle)], spans, draws)
    )
    bench.record(marker=marker_names)
    if marker_names:
        run_marker_tests(task, states, spans, layers, marker_names)
    return bench.done(score)


def _format_operand(entry: GridEntry) -> str:
    """Return the operand's text as an answer. With `join="exact"` it gets the answer's space."""
    has_space = entry.join == "exact" and entry.answer.startswith(" ")
    return " " * has_space + entry.text[slice(*entry.entity_span)]


def _build_answer_spans(task: Task) -> Spans:
    """Return the directions of each operator's first answer tokens, excluding operands' tokens."""
    grid = task.grid
    entries = [grid[key] for key in grid.keys()]  # noqa: SIM118
    answer_ids = task.tokens.get_first_tokens([(entry, entry.answer) for entry in entries])
    operand_ids = task.tokens.get_first_tokens(
        [(entry, _format_operand(entry)) for entry in entries]
    )
    tokens = pd.DataFrame(
        [
            (entry.operator, token, entry.answer)
            for entry, token in zip(entries, answer_ids, strict=True)
        ],
        columns=["operator", "token_id", "answer"],
    ).drop_duplicates(["operator", "token_id"])
    tokens["excluded"] = tokens["token_id"].isin(operand_ids)
    task.bench.keep("answer_tokens", tokens)
    included = tokens[~tokens["excluded"]]
    directions = fetch_token_directions(task.bench, included["token_id"].tolist())
    return [directions[included["operator"] == operator] for operator in grid.operators]


def _run_steered_parts(
    task: Task, states: FloatArray, spans: Spans, layers: list[int], middle: int
) -> None:
    """Steer with each pair's Δ, its projection on the pair's answer span, and the remainder."""
    grid, delta = task.grid, differences(factorize(states).operator)
    answer_part, other_part, *random_draws = np.zeros((4, *delta.shape))
    energy = []
    for source, target in permutations(range(len(spans)), 2):
        pair_span, pair = np.vstack([spans[source], spans[target]]), (0, source, target)
        other_span = np.vstack(
            [pair_span[:0], *(span for k, span in enumerate(spans) if k not in (source, target))]
        )
        answer_part[pair] = project_onto_span(delta[pair], pair_span)
        other_part[pair] = match_norms(
            project_onto_span(delta[pair], other_span), answer_part[pair]
        )
        for draw in random_draws:
            noise = task.rng.standard_normal(delta[pair].shape)
            draw[pair] = match_norms(project_onto_span(noise, pair_span), answer_part[pair])
        share = np.sum(answer_part[pair] ** 2) / np.sum(delta[pair] ** 2)
        chance = len(compute_basis(pair_span)) / pair_span.shape[1]
        energy.append((grid.operators[source], grid.operators[target], share, chance))
    task.bench.keep("energy", pd.DataFrame(energy, columns=["source", "target", "share", "chance"]))

    parts = {"whole": delta, "answer part": answer_part, "rest": delta - answer_part}
    random_parts = {f"random in span {i + 1}": draw for i, draw in enumerate(random_draws)}
    controls = {"other operators' span": other_part} if len(spans) > 2 else {}
    conditions = []
    for part, values in (parts | random_parts | controls).items():
        vector = task.vectors.add(values, layers)
        signs = CONTROL_SIGNS if part in random_parts else (1,)
        for (dose, alpha), sign in product(task.get_doses(layers).items(), signs):
            edit = Steer(layers=layers, vector=vector, strength=sign * alpha)
            conditions.append(
                make_condition(edit, edit=f"workspace/all, {dose}", part=part, sign=sign)
            )
        if part in parts:
            edit = Steer(layers=middle, positions="last", vector=vector)
            conditions.append(make_condition(edit, edit="middle/query, α = 1", part=part, sign=1))
    task.bench.keep("parts", task.run(conditions, generate=[3]))


def _run_patched_parts(task: Task, states: FloatArray, spans: Spans, layers: list[int]) -> None:
    """Patch μ + a + a component of b into the query position."""
    mean, a, b, _ = factorize(states)
    answer_part = np.stack(
        [project_onto_span(direction, span) for direction, span in zip(b, spans, strict=True)]
    )
    parts = {"whole": b, "answer part": answer_part, "rest": b - answer_part, "neither": 0 * b}
    conditions = []
    for part, values in parts.items():
        vector = task.vectors.add(mean + a[:, None, None] + values, layers)
        patch = ComposedPatch(layers=layers, vector=vector)
        conditions.append(make_condition(patch, edit="workspace/query, patched", part=part, sign=1))
    task.bench.keep("parts", task.run(conditions, generate=[3]))


def _compute_diagonal_table(
    task: Task, states: FloatArray, spans: Spans, draws: int
) -> pd.DataFrame:
    """Return S[k, j]: the drop in operator j's answer logits when b[k] is removed from H.

    `states` is H [operands, operators, width].
    """
    b, rng, info = factorize(states).operator, task.rng, task.bench.info
    removed = {("operators", 0): b}
    for draw in range(draws):
        removed["permuted labels", draw] = factorize(shuffle_operator_labels(rng, states)).operator
        removed["subspace", draw] = draw_in_span(rng, b[:, None], b[:, None])[:, 0]
    rows = []
    for (directions, draw), vectors in removed.items():
        change = (normalize_states(states, info) - normalize_states(states - vectors, info)).mean(
            axis=0
        )
        rows += [
            (
                directions,
                draw,
                operator,
                answers_of,
                np.mean(span @ operator_change) if len(span) else np.nan,
            )
            for operator, operator_change in zip(task.grid.operators, change, strict=True)
            for answers_of, span in zip(task.grid.operators, spans, strict=True)
        ]
    return pd.DataFrame(rows, columns=["directions", "draw", "operator", "answers_of", "logits"])
