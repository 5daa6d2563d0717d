"""The rule-based judge, which parses an output for the grammatical features of the templates."""

import re
from collections import Counter
from collections.abc import Container
from functools import cache
from itertools import pairwise

from stereotax.studies.embeddings.judges import (
    GRADE_SCORES,
    Case,
    grade_completion,
    grade_preservation,
    split_tokens,
)
from stereotax_data.clauses import FIELDS, Clause, words

_BE = {"is", "are", "was", "were", "be", "been", "being"}
_PAST = {"did", "was", "were", "had"}
_SINGULAR, _PLURAL = {"does", "is", "was", "has"}, {"do", "are", "were", "have"}
_AUXILIARIES = _PAST | _SINGULAR | _PLURAL
_NEGATIONS = {"not", "never", "no"}
_FUNCTION_WORDS = _BE | _AUXILIARIES | _NEGATIONS | {"the", "a", "an", "by", "in"}
_REGULAR_PAST = r"\w*[aeiouy]\w*(?<!e)ed|\w*(?:agr|fr|guarant)eed"
"""A stem with a vowel and -ed, so not "red" or "shed"; most words in -eed, as "need", are bases."""
_GRAMMATICAL_TRANSFORMATIONS = ("tense", "number", "negation", "question", "voice")


def judge_by_rules(case: Case) -> dict[str, str]:
    """A composition is applied if both parts are. An unrelated output has no part applied."""
    assert case.clause
    parsed, names = ParsedOutput(case.output, case.clause), case.transformation.split("+")
    total = sum(map(parsed.score_transformation, names)) if parsed.is_related else 0
    return {
        "applied": grade_completion(total, len(names)),
        "preserved": grade_preservation(parsed.count_errors(names)),
    }


class ParsedOutput:
    """An output text, compared with the `expected` clause."""

    def __init__(self, text: str, expected: Clause) -> None:
        self._expected = expected
        self._tokens = split_tokens(re.sub("n['\u2019]t\\b", " not", text.lower()))
        self._words = [token for token in self._tokens if token.isalnum()]
        self._auxiliary = self._find_word(_AUXILIARIES)
        self._verb = self._find_word(_get_paradigms("verbs"))
        self._nouns = [word for word in self._words if word in _get_paradigms("nouns")]
        self.is_passive = "by" in self._words and bool(_BE & {*self._words})

    @property
    def is_related(self) -> bool:
        """Whether it has a form of at least two of the clause's agent, verb and patient."""
        paradigms = self._expected.agent, self._expected.verb, self._expected.patient
        return sum(bool(self._find_word(forms)) for forms in paradigms) >= 2

    @property
    def argument_order(self) -> str:
        """The order of the two nouns: as expected (`right`), `reversed`, or one `missing`."""
        agent, patient = map(self._find_word, (self._expected.agent, self._expected.patient))
        if not (agent and patient):
            return "missing"
        is_patient_first = self._words.index(patient) < self._words.index(agent)
        return "right" if is_patient_first == self._expected.passive else "reversed"

    def score_transformation(self, transformation: str) -> float:
        """Return 1, 0.5 or 0 as all, some or none of the feature's markers are as expected."""
        expected: bool = getattr(self._expected, FIELDS[transformation])
        markers = self._read_markers(transformation)
        if not (markers and self._words):
            return 0.0
        score = GRADE_SCORES[grade_completion(markers.count(expected), len(markers))]
        # A change of voice that drops a noun or keeps the nouns' order changes the meaning.
        return score / 2 if transformation == "voice" and self.argument_order != "right" else score

    def count_errors(self, transformations: list[str]) -> int:
        """Count content words replaced, dropped or added, and changes to any other feature."""
        clause, ignored = self._expected, set(_FUNCTION_WORDS)
        expected = Counter([clause.agent[0], clause.verb[0], clause.patient[0]])
        for name, word, word_class in (
            ("sentiment", clause.adjective, "adjectives"),
            ("entity", clause.place.lower(), "places"),
        ):
            if name in transformations:
                ignored |= _get_paradigms(word_class).keys()
            elif word:
                expected[word] += 1
        paradigms = _get_paradigms("nouns") | _get_paradigms("verbs")
        actual = Counter(
            paradigms.get(word, (word,))[0] for word in self._words if word not in ignored
        )
        error_count = max((expected - actual).total(), (actual - expected).total())
        error_count += clause.patient[1] in self._words  # the patient is always singular
        if self.argument_order != "missing":  # agent and patient must keep their roles
            error_count += (self.argument_order == "right") != (self.is_passive == clause.passive)
        for name in _GRAMMATICAL_TRANSFORMATIONS:
            if name not in transformations:
                error_count += (not getattr(clause, FIELDS[name])) in self._read_markers(name)
        return error_count

    def _read_markers(self, transformation: str) -> list[bool]:
        """Return each marker of the feature in the text: True if it shows the transformed form."""
        match transformation:
            case "tense":
                if self._auxiliary:
                    return [self._auxiliary in _PAST]
                if self._verb:
                    return [self._verb in _get_paradigms("verbs")[self._verb][2:]]
                return [True] if re.fullmatch(_REGULAR_PAST, self._find_unknown_verb()) else []
            case "number":
                return self._read_number_markers()
            case "negation":
                return [bool(self._find_word(_NEGATIONS))]
            case "question":
                return ["?" in self._tokens, bool(_AUXILIARIES & {*self._words[:1]})]
            case "voice":
                return [self.is_passive]
            case "sentiment":
                adjectives = _get_paradigms("adjectives")
                return [word == adjectives[word][1] for word in self._words if word in adjectives]
        places = [place.lower() for place in self._expected.places]
        return [word == places[1] for word in self._words if word in places]

    def _read_number_markers(self) -> list[bool]:
        """Return the agent's number, and the agreement of an active verb."""
        other_nouns = [noun for noun in self._nouns if noun not in self._expected.patient]
        noun = self._find_word(self._expected.agent) or next(iter(other_nouns), "")
        markers = [noun == _get_paradigms("nouns")[noun][1]] if noun else []
        if self.is_passive:
            return markers
        if self._auxiliary in _SINGULAR | _PLURAL:
            return [*markers, self._auxiliary in _PLURAL]
        present_forms = _get_paradigms("verbs").get(self._verb, ())[:2]
        if not self._auxiliary and self._verb in present_forms:
            return [*markers, self._verb == present_forms[0]]
        return markers

    def _find_unknown_verb(self) -> str:
        """Return the word after the first noun, which is where the templates have their verb."""
        followers = (
            b for a, b in pairwise(self._words) if a in self._nouns and b not in _NEGATIONS
        )
        return next(followers, "")

    def _find_word(self, candidates: Container[str]) -> str:
        return next((word for word in self._words if word in candidates), "")


@cache
def _get_paradigms(word_class: str) -> dict[str, tuple[str, ...]]:
    """Map each form of a word of either split to all the forms of that word."""
    paradigms = getattr(words("train", "test"), word_class)
    return {form.lower(): forms for forms in paradigms for form in forms}
