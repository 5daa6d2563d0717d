"""Pairs of sentences for the analogy study: the built-in battery, or a user's table."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from stereotax_data.clauses import SPLIT_SIZES, Clause, Split, build_near_misses, clauses
from stereotax_data.column_mapping import Columns
from stereotax_data.stimuli import read_study_table
from stereotax_data.tables import Source, read_list
from stereotax_schemas.errors import InvalidSpec

_ALIASES = {
    "before": ["source"],
    "after": ["target"],
    "transformation": ["transform"],
    "near_misses": ["near_miss"],
}
_SPLITS: dict[str, Split] = {"train": "train", "training": "train", "test": "test"}


class SentencePair(NamedTuple):
    transformation: str
    """Two joined by `+` are a composition, which has only test pairs."""
    split: Split
    before: str
    after: str
    near_misses: Sequence[str] = ()
    clause: Clause | None = None
    """The clause of `before`, for a built-in pair."""


def build_builtin_pairs(transformations: Sequence[str]) -> list[SentencePair]:
    pairs = []
    for name in transformations:
        parts = name.split("+")
        for split in list(SPLIT_SIZES)[len(parts) > 1 :]:
            for clause in clauses(parts, split):
                near_misses = build_near_misses(clause, parts) if split == "test" else []
                after = clause.changed(*parts).text
                pairs.append(SentencePair(name, split, clause.text, after, near_misses, clause))
    return pairs


def read_sentence_pairs(
    source: Source, seed: int = 0, *, columns: Columns | None = None
) -> list[SentencePair]:
    """With no `split`, 40% of each transformation's pairs are drawn for its test."""
    table = read_study_table(
        source, ["before", "after"], ["transformation", "split", "near_misses"], _ALIASES, columns
    )
    for column in ("transformation", "split"):
        if (empty := table[column] == "").any() and not empty.all():
            raise InvalidSpec(
                f'{table.index[empty][0]}: "{column}" is empty; fill it in for every row or none'
            )
    names = table["transformation"].str.replace(r"\s*\+\s*", "+", regex=True).replace("", "change")
    pairs: list[SentencePair] = []
    for name, rows in table.groupby(names.to_numpy(), sort=False):
        test_indices = set(Random(seed).sample(range(len(rows)), max(round(0.4 * len(rows)), 1)))
        pair_locations: dict[tuple[str, str], str] = {}
        for index, (label, row) in enumerate(rows.iterrows()):
            location, texts = str(label), (row["before"], row["after"])
            key = texts[0].strip(), texts[1].strip()
            if key[0] == key[1]:
                raise InvalidSpec(f"{location}: before and after are the same; remove the row")
            if key in pair_locations:
                raise InvalidSpec(
                    f"{location}: this pair is also at {pair_locations[key]}; keep one"
                )
            pair_locations[key] = location
            split = row["split"].lower() or (
                "test" if index in test_indices or "+" in str(name) else "train"
            )
            if split not in _SPLITS:
                raise InvalidSpec(f'{location}: the split is "{split:.60}"; write train or test')
            near_misses = [
                text for text in read_list(row["near_misses"], location) if text.strip() not in key
            ]
            pairs.append(SentencePair(str(name), _SPLITS[split], *texts, near_misses))
        _check_group(str(name), pairs[-len(rows) :], set(names), str(rows.index[0]))
    return pairs


def _check_group(name: str, pairs: list[SentencePair], names: set[str], location: str) -> None:
    training_count = sum(pair.split == "train" for pair in pairs)
    if "+" in name:
        if training_count or not names.issuperset(name.split("+")):
            raise InvalidSpec(
                f'{location}: "{name}" is a composition, so its pairs are all test pairs and each '
                "of its parts is a transformation of the table; add those, or rename it without +"
            )
    elif training_count < 2 or training_count == len(pairs):
        raise InvalidSpec(
            f'{location}: "{name}" has {training_count} training and {len(pairs) - training_count} '
            "test pairs; give at least 2 and 1"
        )
