"""The `dose` study: an operator swap by dose, position and band width, with its side effects."""

from collections.abc import Sequence
from itertools import islice, permutations
from typing import Unpack

import pandas as pd

from stereotax.lab import Lab
from stereotax.studies.bench import Bench
from stereotax.studies.factors import factorize
from stereotax.studies.operators.cells import Cell, list_cells
from stereotax.studies.operators.dose_findings import (
    CALIBRATION_ALPHAS,
    SWEEP_ALPHAS,
    SWEPT_SITES,
    score,
)
from stereotax.studies.operators.geometry import differences
from stereotax.studies.operators.task import (
    ARMS,
    Task,
    drop_clean_rows,
    make_cell_prompt,
    make_condition,
)
from stereotax.studies.options import Common
from stereotax.studies.passages import make_passage_prompts, record_corpus
from stereotax.studies.study import Study
from stereotax_data.column_mapping import Columns, split_columns
from stereotax_data.grids import GridLike, load_grid
from stereotax_data.stimuli import read_passages
from stereotax_schemas.specs.edits import Steer
from stereotax_schemas.specs.experiment import Condition, Prompt
from stereotax_schemas.specs.measures import KL, Answers


def dose(
    lab: Lab,
    model: str,
    data: GridLike | None = None,
    alpha: float = 4.0,
    splits: int = 5,
    corpus: str | Sequence[str] | None = None,
    columns: Columns | None = None,
    **common: Unpack[Common],
) -> Study:
    """Sweep the swap's strength, positions and layers, and measure its side effects.

    Args:
        data: A grid, or the name of a built-in one. The default is `countries`.
        alpha: The overdose, which is run beside the calibrated dose.
        splits: How many times half of the operands select a dose that the other half tests.
        corpus: Texts for the off-task KL, which uses up to 64 tokens of each of the first eight.
    """
    columns, corpus_columns = split_columns(columns, "corpus")
    data, corpus_passages = load_grid(data, columns=columns), read_passages(corpus, corpus_columns)
    bench = Bench("dose", lab, model, **common)
    texts = record_corpus(bench, corpus_passages)
    task = Task(bench, data, alpha, quick_size=(3, 3), splits=splits)
    layers = bench.band("workspace")
    bands = {"workspace": layers, "half": bench.half(), "middle": [bench.middle()]}
    doses = {band: task.get_doses(band_layers) for band, band_layers in bands.items()}
    sweep, calibration = ([0.1, 1.0],) * 2 if bench.quick else (SWEEP_ALPHAS, CALIBRATION_ALPHAS)
    bench.record(alphas=doses, sweep=sweep, calibration=calibration)
    delta = task.vectors.add(differences(factorize(task.states(layers)).operator), layers)
    arms = {"swap": delta, "random": task.vectors.make_control(delta)}

    def make_steer_condition(
        arm: str, band: str, positions: str, alpha: float, on_task: bool = True, sign: int = 1
    ) -> Condition:
        # A passage has no entity, so use the entity's position in "The capital of Italy is".
        selector = task.get_position(positions) if on_task or positions != "entity" else -2
        edit = Steer(
            layers=bands[band], positions=selector, vector=arms[arm], strength=sign * alpha
        )
        return make_condition(
            edit, arm=arm, band=band, positions=positions, alpha=float(alpha), sign=sign
        )

    headline = [
        (arm, *site, strength)
        for arm in arms
        for site in SWEPT_SITES
        for strength in doses[site[0]].values()
    ]
    crossed = [
        ("swap", band, positions, strength)
        for band in bands
        for positions in ("all", "query", "entity", "0")
        for strength in doses[band].values()
    ]
    swept = [("swap", *site, strength) for site in SWEPT_SITES for strength in sweep]
    reported = list(dict.fromkeys(crossed + headline + swept))
    all_edits = dict.fromkeys(
        reported + [("swap", *site, strength) for site in SWEPT_SITES for strength in calibration]
    )

    for is_swept, token_counts in (True, [3, 8]), (False, [3]):
        conditions = [
            make_steer_condition(*edit_key, sign=sign)
            for edit_key in all_edits
            for arm, sign in ARMS
            if edit_key[0] == arm and (edit_key[1:3] in SWEPT_SITES) == is_swept
        ]
        bench.keep("swaps", task.run(conditions, generate=token_counts, kl=True))
    clean = make_condition(arm="clean", band="none", positions="none", alpha=0.0, sign=1)
    choice_conditions = [
        clean,
        *(make_steer_condition(*edit_key) for edit_key in dict.fromkeys(headline)),
    ]
    bench.keep("choices", _run_forced_choice(task, choice_conditions))
    bench.keep(
        "off_task",
        _measure_off_task_kl(
            task, [make_steer_condition(*edit_key, False) for edit_key in reported], texts
        ),
    )
    return bench.done(score)


def _run_forced_choice(task: Task, conditions: list[Condition]) -> pd.DataFrame:
    """Return the mean log-probability of the operand's answer for each `option`, in each cell."""
    grid = task.grid
    cells = list(task.select_scorable(grid, list_cells(grid)))
    cell_vars, vectors = task.vectors.bind(cells, conditions)
    prompts = []
    for cell, variables in zip(cells, cell_vars, strict=True):
        options = {operator: grid[cell.operand, operator].answer for operator in grid.operators}
        prompts.append(make_cell_prompt(grid, cell, answers=options, vars=variables))
    result = task.bench.run(
        prompts=prompts, vectors=vectors, conditions=conditions, measures=[Answers()]
    )
    rows = result["answers"].rename(columns={"answer": "option"})
    rows["mean_logprob"] = rows["logprob"] / rows["token_ids"].map(len)
    labels = [*Cell._fields[:3], *conditions[0].labels]
    return rows[[*labels, "option", "mean_logprob"]]


def _measure_off_task_kl(
    task: Task, conditions: list[Condition], texts: Sequence[str]
) -> pd.DataFrame:
    """Return the KL at every position of `texts`, under the first three operator pairs' edits."""
    bench, grid = task.bench, task.grid
    passage_count, max_tokens = (1, 16) if bench.quick else (8, 64)
    passage_prompts = make_passage_prompts(
        bench, [text[:600] for text in texts[:passage_count]], max_tokens
    )
    operand = grid.operands[0]
    cells = [Cell(operand, *pair, operand) for pair in islice(permutations(grid.operators, 2), 3)]
    cell_vars, vectors = task.vectors.bind(cells, conditions)
    prompts = [
        Prompt(
            token_ids=passage.token_ids,
            bos="never",
            vars=dict(variables),
            labels={"passage": index, "source": cell.source, "target": cell.target},
        )
        for index, passage in enumerate(passage_prompts)
        for cell, variables in zip(cells, cell_vars, strict=True)
    ]
    result = bench.run(
        prompts=prompts, vectors=vectors, conditions=conditions, measures=[KL(positions="prompt")]
    )
    return drop_clean_rows(result["kl"])
