"""Reads the stimuli of the workspace tests, and pairs each with its swap targets."""

import pandas as pd

from stereotax_data.builtin.workspace import generate_workspace_rows
from stereotax_data.column_mapping import Columns
from stereotax_data.stimuli import (
    check_columns_differ,
    check_no_columns,
    check_no_duplicates,
    check_not_in_text,
    read_study_table,
)
from stereotax_data.tables import Source
from stereotax_data.two_hop import read_two_hop
from stereotax_schemas.errors import InvalidSpec, suggest_name

_REQUIRED_BY_TEST = {
    "report": (),
    "planted": (),
    "modulation": (),
    "reasoning": ("answer", "target", "target_answer"),
    "generalisation": ("answer", "group", "task"),
    "selectivity": ("answer", "group", "task"),
}
TESTS = tuple(_REQUIRED_BY_TEST)
_LATENT_CONCEPT_TESTS = ("report", "planted", "modulation", "reasoning")
_SELECTIVITY_TASKS = ("report", "automatic")
_REQUIRED_COLUMNS = ["test", "concept", "text"]
_OPTIONAL_COLUMNS = ["answer", "group", "task", "target", "target_answer"]
_TWO_HOP_RENAMES = {
    "intermediate": "concept",
    "relation": "task",
    "swap_intermediate": "target",
    "swap_answer": "target_answer",
}


def read_workspace(source: Source | None = None, *, columns: Columns | None = None) -> pd.DataFrame:
    """The built-in rows if `source` is None. A column that a test does not use is ""."""
    if source is None:
        check_no_columns(columns)
        two_hop = read_two_hop().rename(columns=_TWO_HOP_RENAMES).assign(test="reasoning")
        source = pd.concat(
            [pd.DataFrame(generate_workspace_rows()), two_hop.drop(columns="other_intermediates")]
        )
        source = source.reset_index(drop=True)
    items = read_study_table(source, _REQUIRED_COLUMNS, _OPTIONAL_COLUMNS, {}, columns)
    items["test"] = items["test"].str.lower().replace("generalization", "generalisation")
    for location, row in items.iterrows():
        _check_row(str(location), row)
    check_columns_differ(items, "concept", "target")
    check_no_duplicates(items, ["text", "test", "concept", "target"])
    swapped = items[items["test"].isin(["generalisation", "selectivity"])]
    check_no_duplicates(swapped, ["concept", "test", "group", "task"])
    reports = items[items["test"] == "report"]
    for group, keys in ((swapped, ["test", "group", "task"]), (reports, ["text"])):
        if len(unpaired := group[~group.duplicated(keys, keep=False)]):
            raise InvalidSpec(
                f"{unpaired.index[0]}: no other row has the same {', '.join(keys)}, so there is "
                "nothing to swap this concept for; add one"
            )
    return items.reset_index(drop=True)


def pair_with_targets(group: pd.DataFrame, max_targets: int) -> pd.DataFrame:
    """Each row with up to `max_targets` of the following ones as its `target`, wrapping around."""
    shifts = range(1, min(max_targets + 1, len(group)))
    shifted_groups = (
        pd.concat([group[shift:], group[:shift]]).set_axis(group.index) for shift in shifts
    )
    pairs = [
        group.assign(target=targets["concept"], target_answer=targets["answer"])
        for targets in shifted_groups
    ]
    return pd.concat([group[:0], *pairs]).sort_index(kind="stable")


def _check_row(location: str, row: "pd.Series[str]") -> None:
    if (test := row["test"]) not in TESTS:
        raise InvalidSpec(f'{location}: "{test}" is not a test; {suggest_name(test, TESTS)}')
    for column in _REQUIRED_BY_TEST[test]:
        if not row[column]:
            raise InvalidSpec(f'{location}: the test "{test}" needs "{column}"; fill it in')
    for column in ("answer", "target", "target_answer"):
        if row[column] and column not in _REQUIRED_BY_TEST[test]:
            raise InvalidSpec(f'{location}: the test "{test}" takes no "{column}"; leave it empty')
    if test == "selectivity" and (task := row["task"]) not in _SELECTIVITY_TASKS:
        hint = suggest_name(task, _SELECTIVITY_TASKS)
        raise InvalidSpec(f'{location}: "{task}" is not a task of the selectivity test; {hint}')
    if test in _LATENT_CONCEPT_TESTS:
        check_not_in_text(row["concept"], row["text"], location)
