"""Stimuli about single words: their forms, their number, their articles, and pairs of them.

The built-in ones are model-written, for this project. Each reader returns them if `source` is None.
Tables are indexed by row location.
"""

import pandas as pd

from stereotax_data.column_mapping import Columns
from stereotax_data.stimuli import (
    check_columns_differ,
    check_no_duplicates,
    check_not_in_text,
    read_stimuli,
)
from stereotax_data.tables import Source


def read_surface_forms(
    source: Source | None = None, *, columns: Columns | None = None
) -> pd.DataFrame:
    """`text` continues with the form `right`, not with `wrong`. `kind` is a label or ""."""
    items = read_stimuli(
        source, "surface_forms.csv", ["text", "right", "wrong"], ["kind"], columns=columns
    )
    check_columns_differ(items, "right", "wrong")
    check_no_duplicates(items, ["text", "right", "wrong"])
    return items


def read_nouns(source: Source | None = None, *, columns: Columns | None = None) -> pd.DataFrame:
    """`noun` and its `plural`, which adds an s unless it is given."""
    items = read_stimuli(source, "nouns.csv", ["noun"], ["plural"], columns=columns)
    items["plural"] = items["plural"].where(items["plural"] != "", items["noun"] + "s")
    check_columns_differ(items, "noun", "plural")
    check_no_duplicates(items, ["noun"])
    check_no_duplicates(items, ["plural"])
    return items


def read_concept_pairs(
    source: Source | None = None, *, columns: Columns | None = None
) -> pd.DataFrame:
    """`text` evokes two concepts, `first` and `second`."""
    items = read_stimuli(source, "concept_pairs.csv", ["text", "first", "second"], columns=columns)
    check_columns_differ(items, "first", "second")
    check_no_duplicates(items, ["text", "first", "second"])
    return items


def read_articles(source: Source | None = None, *, columns: Columns | None = None) -> pd.DataFrame:
    """`text` continues with `article` and the unspoken `noun`; `swap_noun` takes `swap_article`."""
    required = ["text", "noun", "article", "swap_noun", "swap_article"]
    items = read_stimuli(source, "articles.csv", required, columns=columns)
    check_columns_differ(items, "noun", "swap_noun")
    check_columns_differ(items, "article", "swap_article")
    check_no_duplicates(items, ["text", "noun", "swap_noun"])
    for location, item in items.iterrows():
        check_not_in_text(item["noun"], item["text"], str(location))
    return items
