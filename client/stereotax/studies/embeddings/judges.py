"""The interface of an analogy judge, and the word-overlap judge for pairs without a template."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from stereotax_data.clauses import Clause

GRADE_SCORES = {"yes": 1.0, "partial": 0.5, "no": 0.0}


@dataclass(frozen=True)
class Case:
    """One output to judge."""

    transformation: str
    """Such as `tense`, or `tense+negation` for a composition."""
    reverse: bool
    """Whether the transformation was to be undone."""
    source: str
    target: str
    """The expected output."""
    output: str
    clause: Clause | None = None
    """The template's fields for `target`; None for your own pairs."""


Judge = Callable[[Case], Mapping[str, Any] | str]
"""Returns `applied` and `preserved`, each yes, partial or no, in a dict or its JSON."""


def run_judge(judge: Judge, case: Case) -> dict[str, Any]:
    """Return both scores and the raw `judgement`. If that does not parse, the scores are NaN."""
    response: Any = None
    try:
        response = judge(case)
        fields = json.loads(response) if isinstance(response, str) else response
        scores = {key: _parse_grade(fields[key]) for key in ("applied", "preserved")}
    except Exception as error:  # one failure must not discard the other, possibly costly, results
        message = f"{type(error).__name__}: {error}" + f" in {response!r}" * (response is not None)
        return {"applied": float("nan"), "preserved": float("nan"), "judgement": message}
    return scores | {"judgement": response if isinstance(response, str) else repr(response)}


def _parse_grade(grade: Any) -> float:
    score: Any = GRADE_SCORES.get(grade.strip().lower()) if isinstance(grade, str) else grade
    if score not in GRADE_SCORES.values():
        raise ValueError(f"{grade!r} is not yes, partial or no")
    return float(score)


def grade_completion(actual: float, expected: float) -> str:
    return "yes" if actual == expected else "partial" if actual else "no"


def grade_preservation(error_count: int) -> str:
    return ("yes", "partial", "no")[min(error_count, 2)]


def split_tokens(text: str) -> list[str]:
    """Split `text` into words and punctuation marks."""
    return re.findall(r"\w+|[^\w\s]", text)


def _drop_punctuation(counts: Counter[str]) -> Counter[str]:
    return Counter({token: count for token, count in counts.items() if re.search(r"\w", token)})


def _count_characters(words: Counter[str]) -> int:
    """As a weight, the length favours content words over function words."""
    return sum(map(len, words.elements()))


def judge_by_words(case: Case) -> dict[str, str]:
    """Grade `applied` on the tokens that the target adds and drops, and `preserved` on the rest."""
    texts = [case.source, case.target, case.output]
    if case.source.casefold() != case.target.casefold():
        texts = [text.casefold() for text in texts]
    token_lists = [split_tokens(text) for text in texts]
    source, target, output = map(Counter, token_lists)
    error_count = max(((source & target) - output).total(), (output - (source | target)).total())
    common = _drop_punctuation(source & target)
    is_related = 2 * _count_characters(common & output) >= _count_characters(common)
    preserved = grade_preservation(error_count) if is_related or common & output else "no"
    if source == target:  # only the order changes, so compare bigrams
        source, target, output = (
            Counter(map(" ".join, pairwise(tokens))) for tokens in token_lists
        )
    added, dropped = target - source, source - target
    gained = added & (output - source)
    # Any unrelated text lacks the dropped words, and may have an added one such as "not".
    is_attempt = is_related and bool(_drop_punctuation(gained) or not _drop_punctuation(added))
    actual_changes = gained.total() + (dropped & (source - output)).total() if is_attempt else 0
    if expected_changes := added.total() + dropped.total():
        applied = grade_completion(actual_changes, expected_changes)
    else:
        applied = "yes" if texts[2] == texts[1] else "no"
    if applied == "yes" and output == target and token_lists[2] != token_lists[1]:
        applied = "partial"  # the target's words in another order
    return {"applied": applied, "preserved": preserved}
