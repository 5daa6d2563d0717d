"""Two-hop questions: their answer needs an intermediate that the prompt does not name.

The built-in ones are model-written, for this project.
"""

import pandas as pd

from stereotax_data.column_mapping import Columns
from stereotax_data.stimuli import (
    check_columns_differ,
    check_no_duplicates,
    check_not_in_text,
    read_stimuli,
)
from stereotax_data.tables import Source, read_list

_QUESTION_COLUMNS = ("text", "intermediate", "answer")
_SWAP_COLUMNS = ("swap_intermediate", "swap_answer")


def read_two_hop(
    source: Source | None = None, swaps: bool = True, *, columns: Columns | None = None
) -> pd.DataFrame:
    """The user's questions, or the built-in ones if `source` is None, indexed by row location.

    `text` leads through the unspoken word `intermediate` to `answer`; with `swap_intermediate` in
    its place, the answer would be `swap_answer`. Without `swaps`, those two may be "". `relation`
    is a label or "", and `other_intermediates` a list of further unspoken words.
    """
    required, optional = (
        (_QUESTION_COLUMNS + _SWAP_COLUMNS, ()) if swaps else (_QUESTION_COLUMNS, _SWAP_COLUMNS)
    )
    items = read_stimuli(
        source,
        "two_hop.csv",
        required,
        (*optional, "relation", "other_intermediates"),
        columns=columns,
    )
    check_columns_differ(items, "intermediate", "answer")
    check_columns_differ(items, "intermediate", "swap_intermediate")
    check_columns_differ(items, "answer", "swap_answer")
    check_no_duplicates(items, ["text", "intermediate", "swap_intermediate"])
    other_intermediates = [
        read_list(cell, str(location)) for location, cell in items["other_intermediates"].items()
    ]
    for (location, item), other_words in zip(items.iterrows(), other_intermediates, strict=True):
        for word in (item["intermediate"], *other_words):
            check_not_in_text(word, item["text"], str(location))
    return items.assign(
        other_intermediates=pd.Series(other_intermediates, items.index, dtype=object)
    )
