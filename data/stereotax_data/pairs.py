"""Pairs of prompts to trace, and pairs of replies to contrast.

The built-in ones are model-written, for this project.
"""

from pathlib import Path

import pandas as pd

from stereotax_data.column_mapping import Columns
from stereotax_data.stimuli import check_columns_differ, check_no_duplicates, read_stimuli
from stereotax_data.tables import Source
from stereotax_schemas.errors import InvalidSpec, suggest_name
from stereotax_schemas.validation.spans import find_span

TRACE_DATASETS = {"indirect-objects": "indirect_objects.csv", "landmarks": "landmarks.csv"}
"""The files of the built-in sets: the first has paired prompts, the second subjects to noise."""


def read_traced(
    source: Source = "indirect-objects", *, columns: Columns | None = None
) -> pd.DataFrame:
    """A built-in set by its name, or the user's table, indexed by row location.

    `answer` continues `text`, and `foil` does not. Either every row has a `corrupted` prompt,
    or every row has a `subject`, the part of `text` to noise; the other column is "".
    """
    builtin = TRACE_DATASETS.get(source, "") if isinstance(source, str) else ""
    if isinstance(source, str) and not (builtin or Path(source).suffix or Path(source).exists()):
        raise InvalidSpec(
            f'data: "{source}" is no file or built-in set; {suggest_name(source, TRACE_DATASETS)}'
        )
    items = read_stimuli(
        None if builtin else source,
        builtin,
        ("text", "answer", "foil"),
        ("corrupted", "subject"),
        {"text": ["clean", "prompt"], "corrupted": ["corrupt"], "foil": ["wrong"]},
        columns,
    )
    corruption_column = "corrupted" if (items["corrupted"] != "").any() else "subject"
    for location, item in items.iterrows():
        if not item[corruption_column]:
            raise InvalidSpec(
                f'{location}: "{corruption_column}" is missing or empty; give every row a '
                '"corrupted" prompt, or else every row a "subject" to noise'
            )
        if corruption_column == "subject":
            find_span(item["subject"], [item["text"]], False, f"{location}: subject")
    check_columns_differ(items, "text", "corrupted")
    check_columns_differ(items, "answer", "foil")
    check_no_duplicates(items, ["text", corruption_column, "answer", "foil"])
    return items.assign(subject="") if corruption_column == "corrupted" else items


def read_contrasts(source: Source | None = None, *, columns: Columns | None = None) -> pd.DataFrame:
    """A user's turn `text`, with a `positive` and a `negative` reply, indexed by row location.

    The built-in replies are cheerful and gloomy.
    """
    items = read_stimuli(source, "moods.csv", ("text", "positive", "negative"), columns=columns)
    check_columns_differ(items, "positive", "negative")
    check_no_duplicates(items, ["text"])
    if len(items) < 4:
        raise InvalidSpec(
            f"{items.index[-1]}: the table ends after {len(items)} of the 4 pairs that are needed, "
            "half to build the vector and half to test it; add more"
        )
    return items
