"""The analogy battery's templates: one transitive clause, in every form that it is tested in.

The words and the templates are model-written, for this project.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from random import Random
from typing import Any, Literal, NamedTuple, Self

Split = Literal["train", "test"]

FIELDS = {
    "tense": "past",
    "number": "plural",
    "negation": "negated",
    "question": "asked",
    "voice": "passive",
    "sentiment": "unfavourable",
    "entity": "moved",
}
"""The field of a `Clause` that each transformation toggles."""
SPLIT_SIZES: dict[Split, int] = {"train": 60, "test": 40}

_DO = {(False, False): "does", (False, True): "do", (True, False): "did", (True, True): "did"}
_BE = {False: "is", True: "was"}


class Words(NamedTuple):
    nouns: list[tuple[str, ...]]
    """Singular and plural."""
    verbs: list[tuple[str, ...]]
    """Base, third person, past and participle."""
    adjectives: list[tuple[str, ...]]
    """Favourable and unfavourable."""
    places: list[tuple[str, ...]]


@dataclass(frozen=True)
class Clause:
    """Such as "The kind farmer follows the doctor in Paris."."""

    agent: tuple[str, ...]
    verb: tuple[str, ...]
    patient: tuple[str, ...]
    adjectives: tuple[str, ...] = ()
    places: tuple[str, ...] = ()
    """The place name, and the one that replaces it if `moved`."""
    past: bool = False
    plural: bool = False
    """Of the agent."""
    negated: bool = False
    asked: bool = False
    passive: bool = False
    unfavourable: bool = False
    moved: bool = False

    @property
    def adjective(self) -> str:
        return self.adjectives[self.unfavourable] if self.adjectives else ""

    @property
    def place(self) -> str:
        return self.places[self.moved] if self.places else ""

    @property
    def text(self) -> str:
        agent = f"the {self.adjective} {self.agent[self.plural]}"
        patient = f"the {self.patient[0]}"
        base, third, past, participle = self.verb
        if self.passive:
            subject, auxiliary, rest = patient, _BE[self.past], f"{participle} by {agent}"
        elif self.negated or self.asked:
            subject, auxiliary, rest = agent, _DO[self.past, self.plural], f"{base} {patient}"
        else:
            finite = past if self.past else base if self.plural else third
            subject, auxiliary, rest = agent, "", f"{finite} {patient}"
        opening = f"{auxiliary} {subject}" if self.asked else f"{subject} {auxiliary}"
        location = self.place and f"in {self.place}"
        text = " ".join(f"{opening} {'not' * self.negated} {rest} {location}".split())
        return text[0].upper() + text[1:] + ("?" if self.asked else ".")

    def changed(self, *transformations: str) -> Self:
        fields = [FIELDS[name] for name in transformations]
        toggled_fields: dict[str, Any] = {field: not getattr(self, field) for field in fields}
        return replace(self, **toggled_fields)

    def reversed(self) -> Self:
        """With the agent and the patient exchanged."""
        return replace(self, agent=self.patient, patient=self.agent)


@cache
def words(*splits: Split) -> Words:
    text = files("stereotax_data.builtin").joinpath("clause_words.json").read_text(encoding="utf-8")
    word_lists = json.loads(text)
    return Words(
        *(
            [tuple(entry.split()) for split in splits for entry in word_lists[split][part]]
            for part in Words._fields
        )
    )


def draw(rng: Random, vocabulary: Words, transformations: Sequence[str] = ()) -> Clause:
    """Half have an adjective and half a place; all do, where a transformation needs it."""
    agent, patient = rng.sample(vocabulary.nouns, 2)
    has_adjective = rng.random() < 0.5 or "sentiment" in transformations
    has_place = rng.random() < 0.5 or "entity" in transformations
    adjectives = rng.choice(vocabulary.adjectives) if has_adjective else ()
    places = tuple(place for (place,) in rng.sample(vocabulary.places, 2)) if has_place else ()
    return Clause(agent, rng.choice(vocabulary.verbs), patient, adjectives, places)


def clauses(transformations: Sequence[str], split: Split) -> list[Clause]:
    """The battery's unchanged clauses for a transformation or a composition. They are fixed."""
    rng = Random(f"{'+'.join(sorted(transformations))} {split}")
    clauses_by_key: dict[tuple[object, ...], Clause] = {}
    while len(clauses_by_key) < SPLIT_SIZES[split]:
        clause = draw(rng, words(split), transformations)
        clauses_by_key.setdefault((frozenset({clause.agent, clause.patient}), clause.verb), clause)
    return list(clauses_by_key.values())


def build_near_misses(clause: Clause, transformations: Sequence[str]) -> list[str]:
    """Sentences one step from the test clause or from its changed form, other than those two."""
    vocabulary, changed = words("test"), clause.changed(*transformations)
    rng = Random(clause.text)
    noun = rng.choice(
        [each for each in vocabulary.nouns if each not in (clause.agent, clause.patient)]
    )
    verb = rng.choice([each for each in vocabulary.verbs if each != clause.verb])
    misses = [each.changed(name) for each in (clause, changed) for name in FIELDS]
    misses += [clause.reversed(), changed.reversed()]
    misses += [replace(changed, patient=noun), replace(changed, verb=verb)]
    if "entity" in transformations:
        other_place = rng.choice(
            [each for (each,) in vocabulary.places if each not in clause.places]
        )
        misses.append(replace(changed, places=(clause.place, other_place)))
    texts = dict.fromkeys(miss.text for miss in misses)
    return [text for text in texts if text not in (clause.text, changed.text)]
