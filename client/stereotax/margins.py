"""The logit difference between two answers, read from an `answers` table."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stereotax.io.frames import to_frame
from stereotax_schemas.errors import InvalidSpec, suggest_name

_NO_TOKEN = -1


def compute_margins(answers: pa.Table, a: str, b: str, baseline: str | None) -> pd.DataFrame:
    if not {"answer", "token_logprobs", "token_is_space"} <= set(answers.column_names):
        raise InvalidSpec('table: a margin needs the table of an "answers" measure')
    rows_a, rows_b = _pair_answers(answers, a, b)
    cells = to_frame(rows_a.select(range(answers.column_names.index("answer"))))
    columns = {"margin": _compute_margin_column(rows_a, rows_b, f'answers "{a}" and "{b}"')}
    if baseline is not None:
        columns["baseline_margin"] = columns["margin"][_find_baseline_rows(cells, baseline)]
        columns["delta_margin"] = columns["margin"] - columns["baseline_margin"]
    if collisions := sorted(columns.keys() & set(cells.columns)):
        raise InvalidSpec(
            f'labels: "{collisions[0]}" is also a column of margins; rename the label'
        )
    return cells.assign(**columns)


def _pair_answers(answers: pa.Table, a: str, b: str) -> tuple[pa.Table, pa.Table]:
    """The two answers' rows, cell by cell. Prompts that have neither answer are omitted."""
    rows = to_frame(answers.select(["prompt", "condition", "answer"])).reset_index(names="row")
    answer_names = list(rows["answer"].unique())
    for field, name in (("a", a), ("b", b)):
        if name not in answer_names:
            hint = suggest_name(str(name), answer_names)
            raise InvalidSpec(f'{field}: no prompt has an answer named "{name}"; {hint}')
    pairs = rows[rows["answer"] == a].merge(
        rows[rows["answer"] == b], on=["prompt", "condition"], how="outer"
    )
    for column, name in (("row_x", a), ("row_y", b)):
        if len(unpaired := pairs["prompt"][pairs[column].isna()]):
            raise InvalidSpec(
                f'margin: prompt "{unpaired.iloc[0]}" has no answer "{name}"; '
                f'give it both "{a}" and "{b}", or neither'
            )
    pairs = pairs.sort_values("row_x")
    return answers.take(pairs["row_x"].to_numpy()), answers.take(pairs["row_y"].to_numpy())


def _compute_margin_column(a: pa.Table, b: pa.Table, description: str) -> NDArray[np.float64]:
    """The difference in log-probability at the first token where `a` and `b` differ.

    Both have the same context there, so the softmax's normalizer cancels. A whitespace token does
    not identify an answer, so the sum continues through the next non-whitespace token.
    """

    def reject_any(is_invalid: NDArray[Any], reason: str) -> None:
        if is_invalid.any():
            prompt = a["prompt"][int(is_invalid.argmax())].as_py()
            raise InvalidSpec(f'margin: {description} of prompt "{prompt}" {reason}')

    fix = 'score them with {"kind": "answers", "tokens": "all"}'
    is_first_token_only = "forced_ids" in a.column_names[a.column_names.index("answer") :]
    if is_first_token_only:
        forced_a, forced_b = _pad_lists(a, b, "forced_ids")
        reject_any((forced_a != forced_b).any(axis=1), f"follow different whitespace; {fix}")
    ids_a, ids_b = _pad_lists(a, b, "token_ids")
    differs = ids_a != ids_b
    same_tokens = (
        f"start with the same token; {fix}" if is_first_token_only else "are the same tokens"
    )
    reject_any(~differs.any(axis=1), same_tokens)
    first_difference = np.arange(len(a)), differs.argmax(axis=1)
    reject_any(
        (ids_a[first_difference] == _NO_TOKEN) | (ids_b[first_difference] == _NO_TOKEN),
        'never differ, as one is the start of the other; end both with a terminator such as "."',
    )
    sides = zip(_pad_lists(a, b, "token_logprobs"), _pad_lists(a, b, "token_is_space"), strict=True)
    sum_a, sum_b = (
        _sum_through_whitespace(logprobs, is_space, first_difference[1])
        for logprobs, is_space in sides
    )
    return sum_a - sum_b


def _sum_through_whitespace(
    logprobs: NDArray[Any], is_space: NDArray[Any], start: NDArray[Any]
) -> NDArray[np.float64]:
    """Each row's sum from `start` through the next non-whitespace token, if there is one."""
    positions = np.arange(logprobs.shape[1])  # [tokens]
    is_from_start = start[:, None] <= positions  # [cells, tokens]
    last = np.maximum(start, ((is_space == 0) & is_from_start).argmax(axis=1))  # [cells]
    return np.asarray(logprobs.sum(axis=1, where=is_from_start & (positions <= last[:, None])))


def _pad_lists(a: pa.Table, b: pa.Table, column: str) -> list[NDArray[Any]]:
    """A list column of both tables as [cells, longest list]."""
    lists = pa.chunked_array(a[column].chunks + b[column].chunks)
    lengths = pc.list_value_length(lists).to_numpy()
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.full(mask.shape, _NO_TOKEN, dtype=np.float64)
    padded[mask] = pc.list_flatten(lists).to_numpy()
    return np.split(padded, 2)


def _find_baseline_rows(cells: pd.DataFrame, baseline: str) -> NDArray[np.intp]:
    """For each cell, the row of the same prompt under the baseline condition."""
    rows = np.flatnonzero(cells["condition"] == baseline)
    if not len(rows):
        hint = suggest_name(str(baseline), cells["condition"].unique())
        raise InvalidSpec(f'baseline: no condition "{baseline}" has these answers; {hint}')
    indices = pd.Index(cells["prompt"].iloc[rows]).get_indexer(pd.Index(cells["prompt"]))
    if (indices < 0).any():
        raise InvalidSpec(
            f'baseline: condition "{baseline}" was not run on prompt '
            f'"{cells["prompt"].iloc[int(indices.argmin())]}"; add it to that condition\'s prompts'
        )
    return np.asarray(rows[indices])
