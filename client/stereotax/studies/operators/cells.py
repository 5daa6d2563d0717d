"""Cells, with their answer tokens and edit vectors.

A cell is one operand and an ordered pair of operators. It runs the source operator's prompt, and
tests whether an edit produces the target operator's answer.
"""

from collections.abc import Iterable, Sequence
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from stereotax.lab import Lab
from stereotax.studies.bench import Bench
from stereotax.studies.factors import FloatArray
from stereotax_data.grids import Grid, GridEntry
from stereotax_schemas.specs.experiment import Condition, Prompt
from stereotax_schemas.specs.vectors import Random, Stored, Var

Tokens = list[int]
CellIndex = tuple[int, ...]
"""Indices along the operand, source and target axes."""
CELL_COLUMNS = ["source", "target", "operand"]


class Cell(NamedTuple):
    operand: str
    source: str
    target: str
    answer_of: str
    """The operand whose answer is the target. It is `operand`, except in a null."""


def normalize_answer(answer: str) -> str:
    """Normalize an answer for comparison, by removing case and surrounding whitespace."""
    return answer.strip().casefold()


def _share_answer(a: GridEntry, b: GridEntry) -> bool:
    """Return whether either entry's answer is accepted for the other."""

    def accepts(entry: GridEntry, answer: str) -> bool:
        return normalize_answer(answer) in map(normalize_answer, (entry.answer, *entry.aliases))

    return accepts(a, b.answer) or accepts(b, a.answer)


def list_cells(
    grid: Grid, operands: Iterable[str] | None = None, answers_of: dict[str, str] | None = None
) -> list[Cell]:
    """List each operand under every ordered pair of operators whose answers differ.

    `answers_of` maps an operand to another one, whose answer is then the target.
    """
    operands = list(grid.operands if operands is None else operands)
    cells = [
        Cell(operand, source, target, (answers_of or {}).get(operand, operand))
        for source, target in permutations(grid.operators, 2)
        for operand in operands
    ]
    return [
        cell
        for cell in cells
        if not _share_answer(grid[cell.operand, cell.source], grid[cell.answer_of, cell.target])
    ]


class AnswerTokens:
    """Tokenizes and caches answers, so that a job scores only the tokens that a margin needs."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._is_whitespace: dict[int, bool] = {}
        self._tokens: dict[tuple[GridEntry, str], Tokens] = {}

    def tokenize(self, requests: Sequence[tuple[GridEntry, str]]) -> list[Tokens]:
        """Tokenize each (entry, answer) after the entry's prompt, with the entry's `join`."""
        lab, model = self._bench.lab, self._bench.model
        uncached = [request for request in dict.fromkeys(requests) if request not in self._tokens]
        if uncached:
            prompts = [
                Prompt(text=entry.text, answers={"a": answer}, join=entry.join)
                for entry, answer in uncached
            ]
            token_lists = [answers["a"] for answers in lab.tokenize(model, prompts)["answers"]]
            self._tokens |= dict(zip(uncached, token_lists, strict=True))
            if unseen_ids := sorted(set().union(*token_lists) - self._is_whitespace.keys()):
                prompts = [Prompt(token_ids=[token], bos="never") for token in unseen_ids]
                texts = lab.tokenize(model, prompts)["tokens"]
                for token, (text,) in zip(unseen_ids, texts, strict=True):
                    self._is_whitespace[token] = text.isspace()
        return [self._tokens[request] for request in requests]

    def get_first_tokens(self, requests: Sequence[tuple[GridEntry, str]]) -> list[int]:
        """Return each answer's first token that is not whitespace."""
        return [self._truncate(tokens, 0)[-1] for tokens in self.tokenize(requests)]

    def get_margin_tokens(self, grid: Grid, cells: Sequence[Cell]) -> dict[Cell, dict[str, Tokens]]:
        """Return each cell's two answers, up to and including the first token that differs.

        A cell is omitted if one answer's tokens are a prefix of the other's, as it has no margin.
        """
        entries = [grid[cell.operand, cell.source] for cell in cells]
        sources = [grid[cell.operand, cell.source].answer for cell in cells]
        targets = [grid[cell.answer_of, cell.target].answer for cell in cells]
        tokens = self.tokenize(list(zip(entries * 2, sources + targets, strict=True)))
        answers = {}
        for cell, source, target in zip(cells, tokens, tokens[len(cells) :], strict=False):
            differs = [a != b for a, b in zip(source, target, strict=False)]
            if any(differs):
                answers[cell] = {
                    "source": self._truncate(source, differs.index(True)),
                    "target": self._truncate(target, differs.index(True)),
                }
        return answers

    def _truncate(self, tokens: Tokens, start: int) -> Tokens:
        """Truncate `tokens` after the first non-whitespace token at or after index `start`."""
        word_indices = (i for i in range(start, len(tokens)) if not self._is_whitespace[tokens[i]])
        return tokens[: next(word_indices, start) + 1]


class CellVectors:
    """Vectors that differ between cells. Each is a `Var`, so one condition serves all cells."""

    def __init__(self, lab: Lab, grid: Grid) -> None:
        self._lab, self._grid = lab, grid
        self._specs: dict[str, dict[CellIndex, Stored | Random]] = {}
        self._shapes: dict[str, CellIndex] = {}

    def add(self, values: FloatArray, layers: Sequence[int]) -> Var:
        """Upload `values` [operands, sources, targets, layers, width], and return their `Var`.

        Any of the first three axes may have length 1, and is then broadcast.
        """
        shape = values.shape[:3]
        keys = {index: _format_key(index) for index in np.ndindex(shape)}
        arrays = {key: values[index].astype(np.float32) for index, key in keys.items()}
        artifact = self._lab.upload(arrays, dict.fromkeys(arrays, layers), temporary=True)
        stored = {index: Stored(artifact=artifact, key=key) for index, key in keys.items()}
        return self._register(f"v{len(self._specs)}", shape, dict(stored))

    def make_control(self, vector: Var) -> Var:
        """Return a Gaussian control for each layer and prompt id, with the joint norm of `vector`.

        All controls have the same draws, so splits and phrasings differ only in their norms.
        """
        name = f"random-{vector.var}"
        random_specs: dict[CellIndex, Stored | Random] = {
            index: Random(like=spec, norm="joint", per="prompt", seed=0)
            for index, spec in self._specs[vector.var].items()
        }
        return self._register(name, self._shapes[vector.var], random_specs)

    def bind(
        self, cells: Iterable[Cell], conditions: Iterable[Condition]
    ) -> tuple[list[dict[str, str]], dict[str, Any]]:
        """Return each cell's `vars`, and the `vectors` they refer to, for these `conditions`."""
        edit_vectors = (
            getattr(edit, "vector", None) for condition in conditions for edit in condition.edits
        )
        var_names = dict.fromkeys(vector.var for vector in edit_vectors if isinstance(vector, Var))
        operands, operators = self._grid.operands, self._grid.operators
        cell_vars, vectors = [], {}
        for cell in cells:
            source, target = operators.index(cell.source), operators.index(cell.target)
            cell_index, variables = (operands.index(cell.operand), source, target), {}
            for name in var_names:
                shape = self._shapes[name]  # an axis of length 1 is broadcast
                index = tuple(i % size for i, size in zip(cell_index, shape, strict=True))
                variables[name] = f"{name}/{_format_key(index)}"
                vectors[variables[name]] = self._specs[name][index]
            cell_vars.append(variables)
        return cell_vars, vectors

    def _register(
        self, name: str, shape: CellIndex, specs: dict[CellIndex, Stored | Random]
    ) -> Var:
        self._specs[name], self._shapes[name] = specs, shape
        return Var(var=name)


def _format_key(index: CellIndex) -> str:
    return "-".join(map(str, index))
