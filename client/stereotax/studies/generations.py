"""Scoring of generated text: whether it contains an answer, and which class of answer."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from stereotax_data.grids import Grid

ANSWER_CLASSES = ("target", "source", "other operand", "other relation", "degraded")

# Thai to Myanmar, Khmer, kana and Han are written without spaces, so a word may end anywhere.
_LETTER = re.compile(r"[^\W_\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")

_UNIT = "one|two|three|four|five|six|seven|eight|nine"
_ORDINAL = "first|second|third|fourth|fifth|sixth|seventh|eighth|ninth"
_TEEN = "ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen"
_TENS = "(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
_SEPARATOR = "[-\u2010\u2011 ]"
_BELOW_HUNDRED = rf"(?:{_TENS}(?:{_SEPARATOR}(?:{_UNIT}|{_ORDINAL})\b)?|{_TEEN}|{_UNIT})\b"
_MAGNITUDE = (
    rf"{_SEPARATOR}(?:hundred|thousand|million|billion)\b(?:(?: and)?{_SEPARATOR}{_BELOW_HUNDRED})?"
)
_NUMBER = re.compile(rf"\b(?:{_BELOW_HUNDRED}|a(?={_MAGNITUDE}))(?:{_MAGNITUDE})*")
"""An integer spelled in English words."""


def contains(text: str, answer: str, aliases: Iterable[str] = (), published: bool = False) -> bool:
    """Return whether `text` has `answer` or an alias as whole words, ignoring case.

    With `published`, return whether `answer` is a substring, and ignore `aliases`.
    """
    if published:
        return (_fold_case(answer).strip() or answer) in _fold_case(text)
    return any(
        _matches_whole_words(_fold_case(text), candidate) for candidate in (answer, *aliases)
    )


def contains_grid_answer(
    text: str, grid: Grid, operand: str, operator: str, published: bool = False
) -> bool:
    """Return whether `text` contains the answer of `grid[operand, operator]`."""
    entry = grid[operand, operator]
    return contains(text, entry.answer, entry.aliases, published)


def classify(
    text: str,
    grid: Grid,
    operand: str,
    target: str,
    source: str | None = None,
    published: bool = False,
) -> str:
    """Return the first of `ANSWER_CLASSES` that matches `text`.

    `source` is None if the prompt asks for `target` itself.
    """
    folded = _fold_case(text)
    candidate_operands = (
        other for word, other in _list_first_words(grid, target) if word in folded
    )
    entries: dict[str, Iterable[tuple[str, str]]] = {
        "target": [(operand, target)],
        "source": [] if source is None else [(operand, source)],
        "other operand": ((other, target) for other in candidate_operands if other != operand),
        "other relation": [
            (operand, operator) for operator in grid.operators if operator not in (target, source)
        ],
    }
    for name, keys in entries.items():
        if any(contains_grid_answer(text, grid, *key, published) for key in keys):
            return name
    return "degraded"


@lru_cache(maxsize=256)
def _list_first_words(grid: Grid, operator: str) -> list[tuple[str, str]]:
    """Return (first word, operand) for each answer and alias: a prefilter for `classify`."""
    return [
        (next(iter(_fold_case(answer).split()), ""), operand)
        for operand in grid.operands
        for answer in (grid[operand, operator].answer, *grid[operand, operator].aliases)
    ]


def _matches_whole_words(text: str, answer: str) -> bool:
    """Match `answer` as whole words. A spelled number is one word: "two" is not in "twenty-two"."""
    numbers = _NUMBER.finditer(text) if _NUMBER.search(_fold_case(answer)) else ()
    inner_offsets = {
        offset for number in numbers for offset in range(number.start() + 1, number.end())
    }
    return any(
        inner_offsets.isdisjoint(match.span())
        for match in _compile_answer_pattern(answer).finditer(text)
    )


def _fold_case(text: str) -> str:
    return unicodedata.normalize("NFC", text.casefold())


@lru_cache(maxsize=4096)
def _compile_answer_pattern(answer: str) -> re.Pattern[str]:
    if not (words := _fold_case(answer).strip()):  # a line break or a tab
        return re.compile(re.escape(answer))
    left_boundary = f"(?<!{_LETTER.pattern})" if _LETTER.match(words[0]) else ""
    right_boundary = f"(?!{_LETTER.pattern})" if _LETTER.match(words[-1]) else ""
    # 2 is not in 2.5, 1,2 or -2.
    left_boundary += r"(?<!\d[.,])(?<!(?<!\w)[-−])" * words[0].isdecimal()
    right_boundary += r"(?![.,]\d)" * words[-1].isdecimal()
    return re.compile(left_boundary + r"\s+".join(map(re.escape, words.split())) + right_boundary)
