"""Test whether a transformation of sentences is a constant offset between their embeddings."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import combinations
from pkgutil import resolve_name
from typing import Any, Unpack

import pandas as pd

from stereotax.lab import Lab
from stereotax.studies import Common, Study
from stereotax.studies.embeddings.analogy_findings import WORD_ROLES, score
from stereotax.studies.embeddings.judges import Case, Judge, judge_by_words, run_judge
from stereotax.studies.embeddings.offsets import OffsetBench
from stereotax.studies.embeddings.rule_judge import ParsedOutput, judge_by_rules
from stereotax_data.clauses import FIELDS
from stereotax_data.column_mapping import Columns
from stereotax_data.sentence_pairs import SentencePair, build_builtin_pairs, read_sentence_pairs
from stereotax_data.stimuli import check_no_columns
from stereotax_data.tables import Source
from stereotax_schemas.errors import InvalidSpec, suggest_name
from stereotax_schemas.specs.base import to_list
from stereotax_schemas.specs.sentences import Decode

__all__ = ["analogy", "score"]

_COMPOSED_BY_DEFAULT = ("tense", "number", "negation", "question")
_QUICK_PAIR_COUNTS = {"train": 8, "test": 4}


def analogy(
    lab: Lab,
    model: str,
    data: Source | None = None,
    *,
    transformations: Sequence[str] | None = None,
    judge: Judge | str | None = None,
    normalize: bool = False,
    language: str | None = None,
    beams: int = 1,
    max_new_tokens: int = 48,
    columns: Columns | None = None,
    **common: Unpack[Common],
) -> Study:
    """Fit each transformation's offset on its training pairs, and add it to its test sentences.

    Args:
        data: Pairs of sentences, before and after a transformation.
        transformations: Those to test, including compositions such as `tense+voice`. The default
            is all of them, and each two of tense, number, negation and question.
        judge: A function that grades an output, or its name as `module:function`.
        normalize: Whether to fit and add the offsets among unit-norm embeddings.
        language: The language code, for a model that takes one. The default is `eng_Latn`.
        beams: The beam count, for a model with a decoder.
        max_new_tokens: The longest output, for a model with a decoder.
    """
    judge = _resolve_judge(judge, judge_by_rules if data is None else judge_by_words)
    decode = Decode(beams=beams, max_new_tokens=max_new_tokens)
    pairs = _load_pairs(data, columns, transformations, common.get("seed", 0))
    bench = OffsetBench(lab, model, decode, normalize, language, **common)
    bench.data(data, "clause templates", columns=columns)
    judge_name = getattr(judge, "__qualname__", type(judge).__qualname__)
    builtin = "rules" if judge is judge_by_rules else "words" if judge is judge_by_words else None
    bench.record(judge=builtin or f"the function {judge_name}")

    groups: dict[tuple[str, str], list[SentencePair]] = {}
    for pair in pairs:
        group = groups.setdefault((pair.transformation, pair.split), [])
        if not bench.quick or len(group) < _QUICK_PAIR_COUNTS[pair.split]:
            group.append(pair)
    for (name, split), group in groups.items():
        if split == "train":
            bench.fit_offset(name, group)
    run_cached_judge = cache(partial(run_judge, judge))
    for (name, split), group in groups.items():
        if split == "test":
            rows = bench.apply_offset(name, group)
            cases = [_build_case(group[row["pair"]], row) for row in rows.to_dict("records")]
            grades = pd.DataFrame(
                [run_cached_judge(case) | _parse_voice(case) | _get_words(case) for case in cases]
            )
            bench.keep("outputs", pd.concat([rows, grades], axis=1))
    return bench.done(score, floor=False)


def _resolve_judge(judge: Judge | str | None, default: Judge) -> Judge:
    try:
        function: Judge | None = resolve_name(judge) if isinstance(judge, str) else judge
    except (ValueError, ImportError, AttributeError) as error:
        raise InvalidSpec(
            f'judge: cannot import "{judge}" ({error}); name it as module:function, with the '
            "module on PYTHONPATH"
        ) from None
    if function is not None and not callable(function):
        raise InvalidSpec(f"judge: expected a function of a Case, not {function!r:.60}")
    return default if function is None else function


def _load_pairs(
    data: Source | None, columns: Columns | None, transformations: Sequence[str] | None, seed: int
) -> list[SentencePair]:
    """Return the pairs of `transformations`, including those of each composition's parts."""
    if data is None:
        check_no_columns(columns)
    user_pairs = [] if data is None else read_sentence_pairs(data, seed, columns=columns)
    if transformations is None:
        compositions = map("+".join, combinations(_COMPOSED_BY_DEFAULT, 2))
        return user_pairs or build_builtin_pairs([*FIELDS, *compositions])
    available = list(dict.fromkeys(pair.transformation for pair in user_pairs))
    available = available or [*FIELDS, *(f"{a}+{b}" for a in FIELDS for b in FIELDS if a != b)]
    names = [str(name) for name in to_list(transformations)]
    for name in names or [""]:
        if name not in available:
            hint = suggest_name(name, available)
            raise InvalidSpec(f'transformations: there is no "{name}"; {hint}')
    names = list(dict.fromkeys([*(part for name in names for part in name.split("+")), *names]))
    selected = [pair for pair in user_pairs if pair.transformation in names]
    return selected or build_builtin_pairs(names)


def _build_case(pair: SentencePair, row: dict[Any, Any]) -> Case:
    reverse, clause = row["condition"] == "symmetry", pair.clause
    if clause and not reverse:
        clause = clause.changed(*pair.transformation.split("+"))
    return Case(pair.transformation, reverse, row["source"], row["target"], row["output"], clause)


def _parse_voice(case: Case) -> dict[str, str]:
    """Parse by rule, whatever the judge. Both fields are empty unless the voice is transformed."""
    if case.clause is None or "voice" not in case.transformation.split("+"):
        return {"voice": "", "argument_order": ""}
    parsed = ParsedOutput(case.output, case.clause)
    voice = "passive" if parsed.is_passive else "active"
    return {"voice": voice, "argument_order": parsed.argument_order}


def _get_words(case: Case) -> dict[str, str]:
    """Return the template's words, which recur across pairs and so are factors of the intervals."""
    return {role: getattr(case.clause, role)[0] for role in WORD_ROLES if case.clause}
