"""`Task`: reads a grid's states, and runs its cells under edits."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field

from stereotax.studies.bench import Bench
from stereotax.studies.factors import FloatArray
from stereotax.studies.grids import get_entity_position, record_grid
from stereotax.studies.operators.cells import (
    CELL_COLUMNS,
    AnswerTokens,
    Cell,
    CellVectors,
    list_cells,
)
from stereotax.studies.options import Count, validate_option
from stereotax.studies.scoring import CONTROL_SIGNS
from stereotax_data.grids import Grid, GridLike
from stereotax_schemas.errors import InvalidSpec
from stereotax_schemas.specs.edits import Edit, Steer
from stereotax_schemas.specs.experiment import Condition, Prompt
from stereotax_schemas.specs.measures import KL, Answers, Capture, Generate
from stereotax_schemas.specs.selectors import Position
from stereotax_schemas.specs.vectors import Var

# Each prompt has a var for every condition, so small batches keep a large grid within the limits
# on cell count and spec size.
_MAX_CONDITIONS_PER_JOB = 16
ARMS = (("swap", 1), *(("random", sign) for sign in CONTROL_SIGNS))
"""The values of the labels `arm` and `sign`."""


def make_condition(*edits: Edit, **labels: Any) -> Condition:
    """Return a condition named after its `labels`, which become columns of the result."""
    name = ",".join(f"{label}={value}" for label, value in labels.items())
    return Condition(name=name, edits=list(edits), labels=labels)


def _make_greedy_measure(tokens: int) -> Generate:
    return Generate(name=f"text{tokens}", max_new_tokens=tokens, ignore_eos=True)


def make_cell_prompt(grid: Grid, cell: Cell, **fields: Any) -> Prompt:
    """Build a cell's prompt. Its id seeds the random control, independently of other cells."""
    operands = map(grid.operands.index, (cell.operand, cell.answer_of))
    operators = map(grid.operators.index, (cell.source, cell.target))
    cell_id = "-".join(map(str, (*operands, *operators)))
    return grid.prompt(cell.operand, cell.source, id=cell_id, labels=cell._asdict(), **fields)


class Task:
    """A grid on a `Bench`. Keeps the raw tables `grid` and `clean`."""

    def __init__(
        self,
        bench: Bench,
        data: GridLike | None,
        alpha: float = 4.0,
        quick_size: tuple[int, int] = (4, 3),
        **counts: int,
    ) -> None:
        """`alpha` is the overdose, and `quick_size` the operands and operators of a quick run.

        `counts` are the study's `draws` or `splits`, which are validated before any job runs.
        """
        self.alpha = validate_option(
            "alpha", alpha, Annotated[float, Field(gt=0, allow_inf_nan=False)]
        )
        counts = {name: validate_option(name, count, Count) for name, count in counts.items()}
        self.bench, self.grid = bench, record_grid(bench, data, quick_size)
        self.rng = np.random.default_rng(bench.seed)
        self.vectors, self.tokens = CellVectors(bench.lab, self.grid), AnswerTokens(bench)
        self._prefix_answers: set[tuple[str, str]] = set()
        bench.record(doses=list(self.get_doses([0])), undecided=[], **counts)
        self.run_clean(self.grid)

    def run_clean(self, grid: Grid) -> None:
        """Append the unedited model's greedy text for each prompt to the raw table `clean`."""
        result = self.bench.run(
            prompts=grid.prompts(), measures=[_make_greedy_measure(3), _make_greedy_measure(8)]
        )
        texts = result["text8"][["operand", "operator"]].assign(**grid.phrasings[0]._asdict())
        self.bench.keep(
            "clean", texts.assign(**{name: result[name]["text"] for name in ("text3", "text8")})
        )

    def get_doses(self, layers: Sequence[int]) -> dict[str, float]:
        """Return the calibrated dose and the overdose by name, the headline dose first."""
        doses = [("calibrated", 1 / len(layers)), (f"α = {self.alpha:g}", self.alpha)]
        return dict(doses[::-1] if self.bench.published else doses)

    def get_position(self, name: str) -> Position:
        """Return the position selector for `query`, `entity`, `all` or `0`."""
        entity = get_entity_position(self.bench)
        selectors: dict[str, Position] = {"query": "last", "entity": entity, "all": "all", "0": 0}
        return selectors[name]

    def states(
        self, layers: Sequence[int], at: str = "query", grid: Grid | None = None
    ) -> FloatArray:
        """Return H [operands, operators, layers, width] at the position `at`. `layers` ascend."""
        grid = grid or self.grid
        capture = Capture(layers=list(layers), positions=self.get_position(at))
        states = self.bench.run(prompts=grid.prompts(), measures=[capture]).array()
        shape = len(grid.operands), len(grid.operators), len(layers), -1
        return np.asarray(states.reshape(shape), np.float64)

    def contrasted(self, vector: Var, layers: Sequence[int], **labels: Any) -> list[Condition]:
        """Return conditions that add `vector`, or either sign of its control, at both doses."""
        vectors = {"swap": vector, "random": self.vectors.make_control(vector)}
        return [
            make_condition(
                Steer(layers=list(layers), vector=vectors[arm], strength=sign * alpha),
                **labels,
                dose=dose,
                arm=arm,
                sign=sign,
            )
            for dose, alpha in self.get_doses(layers).items()
            for arm, sign in ARMS
        ]

    def run(
        self,
        conditions: Sequence[Condition],
        cells: Sequence[Cell] | None = None,
        grid: Grid | None = None,
        generate: Sequence[int] = (),
        kl: bool = False,
    ) -> pd.DataFrame:
        """Return a row for each cell and condition, with its margins and the target's `rank`.

        Each token count in `generate` adds a column of greedy text, such as `text8`.
        """
        grid = grid or self.grid
        answers = self.select_scorable(grid, list_cells(grid) if cells is None else cells)
        if not answers:
            raise InvalidSpec(
                f"data: no operand of {grid.name} has two answers that differ in a token; "
                "a swap needs operators with different answers"
            )
        batches = (
            conditions[start : start + _MAX_CONDITIONS_PER_JOB]
            for start in range(0, len(conditions), _MAX_CONDITIONS_PER_JOB)
        )
        tables = [self._run_batch(batch, answers, grid, generate, kl) for batch in batches]
        return pd.concat(tables, ignore_index=True)

    def _run_batch(
        self,
        conditions: Sequence[Condition],
        answers: Mapping[Cell, Mapping[str, list[int]]],
        grid: Grid,
        generate: Sequence[int],
        kl: bool,
    ) -> pd.DataFrame:
        cell_vars, vectors = self.vectors.bind(answers, conditions)
        prompts = [
            make_cell_prompt(grid, cell, answers=answers[cell], vars=variables)
            for cell, variables in zip(answers, cell_vars, strict=True)
        ]
        result = self.bench.run(
            prompts=prompts,
            vectors=vectors,
            conditions=[Condition(name="clean"), *conditions],
            measures=[Answers(), *map(_make_greedy_measure, generate), *[KL()] * kl],
        )
        rows = result.margin("target", "source", baseline="clean")
        scores = result["answers"]
        rows["rank"] = scores["rank"][scores["answer"] == "target"].to_numpy()
        for name in (_make_greedy_measure(tokens).table for tokens in generate):
            rows[name] = result[name]["text"]
        if kl:
            rows["kl"] = result["kl"]["kl"]
        return drop_clean_rows(rows).rename(columns={"baseline_margin": "clean_margin"})

    def select_scorable(
        self, grid: Grid, cells: Sequence[Cell]
    ) -> dict[Cell, dict[str, list[int]]]:
        """Return the cells that have a margin, with their answer tokens, and record the others."""
        answers = self.tokens.get_margin_tokens(grid, cells)
        for cell in set(cells) - answers.keys():
            pair = grid[cell.operand, cell.source].answer, grid[cell.answer_of, cell.target].answer
            self._prefix_answers.add((min(pair), max(pair)))
        self.bench.record(undecided=sorted(self._prefix_answers))
        return answers


def drop_clean_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Drop the clean condition, and restore the integer labels that it made nullable."""
    rows = rows[rows["condition"] != "clean"].drop(columns=["prompt", "condition"])
    integer_labels = [name for name in ("draw", "block", "sign") if name in rows]
    key_columns = [name for name in CELL_COLUMNS if name in rows]
    return rows.astype(dict.fromkeys(integer_labels, int))[
        [*key_columns, *rows.columns.difference(key_columns, False)]
    ]
