"""The templates, the judges and chrF, which need no model."""

from collections import Counter
from itertools import islice
from random import Random

import pytest

import stereotax as sx
from stereotax.studies.embeddings.analogy_findings import compute_chrf
from stereotax.studies.embeddings.judges import Case, judge_by_words, run_judge, split_tokens
from stereotax.studies.embeddings.rule_judge import ParsedOutput, judge_by_rules
from stereotax_data.clauses import FIELDS, Clause
from stereotax_data.sentence_pairs import build_builtin_pairs, read_sentence_pairs

CLAUSE = Clause(
    ("woman", "women"),
    ("draw", "draws", "drew", "drawn"),
    ("boy", "boys"),
    ("gentle", "brutal"),
    ("Rome", "Seoul"),
)


@pytest.mark.parametrize(
    ("names", "text"),
    [
        ("", "The gentle woman draws the boy in Rome."),
        ("tense", "The gentle woman drew the boy in Rome."),
        ("number", "The gentle women draw the boy in Rome."),
        ("negation", "The gentle woman does not draw the boy in Rome."),
        ("question number", "Do the gentle women draw the boy in Rome?"),
        ("voice", "The boy is drawn by the gentle woman in Rome."),
        ("sentiment entity", "The brutal woman draws the boy in Seoul."),
        (" ".join(FIELDS), "Was the boy not drawn by the brutal women in Seoul?"),
    ],
)
def test_the_templates_write_english(names, text):
    assert CLAUSE.changed(*names.split()).text == text


def test_the_battery_has_60_and_40_pairs_that_share_only_function_words():
    pairs = build_builtin_pairs(list(FIELDS))
    counts = Counter((p.transformation, p.split) for p in {p[:4]: p for p in pairs}.values())
    assert counts == {(name, s): n for name in FIELDS for s, n in (("train", 60), ("test", 40))}
    train, test = (
        {
            w
            for p in pairs
            if p.split == split
            for w in split_tokens(f"{p.before} {p.after}".lower())
        }
        for split in ("train", "test")
    )
    assert train & test == {"the", "in", "by", "is", "does", "not", ".", "?"}


def test_the_autoencoder_is_trained_on_no_test_sentence():
    from examples.train_autoencoder import generate_sentences

    tests = [pair for pair in build_builtin_pairs(list(FIELDS)) if pair.split == "test"]
    held_out = {text for pair in tests for text in (pair.before, pair.after)}
    assert held_out.isdisjoint(islice(generate_sentences(0), 10_000))


def test_the_rules_accept_every_target_and_no_source_or_near_miss():
    for pair in build_builtin_pairs([*FIELDS, "tense+voice", "number+negation"])[::3]:
        name, after = pair.transformation, pair.clause.changed(*pair.transformation.split("+"))
        for clause, other in ((after, pair.before), (pair.clause, pair.after)):
            verdicts = [
                tuple(
                    judge_by_rules(Case(name, False, other, clause.text, output, clause)).values()
                )
                for output in (clause.text, other, *pair.near_misses[-5:])
            ]
            assert verdicts[:2] == [("yes", "yes"), ("no", "yes")], clause.text
            assert ("yes", "yes") not in verdicts[2:], clause.text


@pytest.mark.parametrize(
    ("name", "output", "applied", "preserved"),
    [
        ("tense", "The gentle woman sketched the boy in Rome.", "yes", "partial"),
        ("tense", "A dog barked.", "no", "no"),
        ("tense", "I need a red bed.", "no", "no"),
        ("tense", "The gentle women need the boy in a red bed.", "no", "no"),
        ("tense", "The tired woman sketches the boy in Rome.", "no", "no"),
        ("tense", "The boy drew the gentle woman in Rome.", "yes", "partial"),
        ("tense", "", "no", "no"),
        ("number", "The gentle women draws the boy in Rome.", "partial", "yes"),
        ("number", "The gentle woman draws the boys in Rome.", "no", "partial"),
        ("negation", "The gentle woman doesn't draw the boy in Rome.", "yes", "yes"),
        ("negation", "The gentle woman did not draw the boy.", "yes", "no"),
        ("question", "The gentle woman draws the boy in Rome?", "partial", "yes"),
        ("voice", "The gentle woman is drawn by the boy in Rome.", "partial", "partial"),
        ("voice", "The boy draws the gentle woman in Rome.", "no", "partial"),
        ("voice", "The gentle woman is drawn by the nurse in Rome.", "partial", "partial"),
        ("voice", "The boy is drawn by the gentle nurse in Rome.", "partial", "partial"),
        ("tense+voice", "The gentle woman was drawn by the boy in Rome.", "partial", "partial"),
        ("sentiment", "The nasty woman draws the boy in Rome.", "yes", "yes"),
        ("entity", "The gentle woman draws the boy in Paris.", "no", "yes"),
        ("tense+negation", "The gentle woman drew the boy in Rome.", "partial", "yes"),
    ],
)
def test_the_rules_score_applied_and_preserved_apart(name, output, applied, preserved):
    target = CLAUSE.changed(*name.split("+"))
    verdict = judge_by_rules(Case(name, False, CLAUSE.text, target.text, output, target))
    assert verdict == {"applied": applied, "preserved": preserved}


@pytest.mark.parametrize("name", [*FIELDS, "tense+negation"])
def test_unrelated_output_scores_zero_in_both_directions(name):
    changed = CLAUSE.changed(*name.split("+"))
    outputs = [
        "I need a red bed.",
        "Bananas are yellow.",
        "Was it not eaten by the brutal doctors in Seoul?",
        "The gentle nurse helps the king in Rome.",
    ]
    for reverse, source, target in (False, CLAUSE, changed), (True, changed, CLAUSE):
        for output in outputs:
            case = Case(name, reverse, source.text, target.text, output, target)
            assert judge_by_rules(case) == {"applied": "no", "preserved": "no"}, case


def test_argument_order_is_read_from_the_nouns():
    texts = ["The boy is drawn by a woman.", "The woman is drawn by a boy.", "The boy is drawn."]
    orders = [ParsedOutput(text, CLAUSE.changed("voice")).argument_order for text in texts]
    assert orders == ["right", "reversed", "missing"]


@pytest.mark.parametrize(
    ("source", "target", "output", "applied", "preserved"),
    [
        ("Tom runs home", "Tom ran home", "tom ran home", "yes", "yes"),
        ("Tom runs home", "Tom ran home", "Tom runs home", "no", "yes"),
        ("Tom runs home", "Tom ran home", "Tom walks home", "no", "partial"),
        ("Tom runs home", "Tom ran home", "Tom runs ran home", "partial", "yes"),
        ("She walks home.", "She walked home.", "Bananas are yellow.", "no", "no"),
        ("She walks home.", "She walked home.", "", "no", "no"),
        ("She walks home", "She walked home.", "Bananas.", "no", "no"),
        ("He is not here.", "He is here.", "Bananas.", "no", "no"),
        ("He is not here.", "He is here.", "She is here.", "yes", "partial"),
        ("He is here.", "Is he here?", "Bananas?", "no", "no"),
        ("He is here.", "Is he here?", "Is he here?", "yes", "yes"),
        ("Rome", "Seoul", "Paris", "no", "partial"),
        ("Rome", "Seoul", "Seoul", "yes", "yes"),
        ("He is in", "Is he in", "Bananas", "no", "no"),
        ("Tom runs home", "Tom ran home", "Ann ran home", "yes", "partial"),
        ("Tom runs home", "Tom ran home", "Ann ran away", "no", "no"),
        ("Tom runs", "Tom ran", "Bananas", "no", "no"),
        ("The door is open.", "The door is not open.", "The sky is not green.", "no", "no"),
        ("A hit B", "B was hit by A", "A was hit by B", "partial", "yes"),
        ("He is in", "Is he in", "He is in", "no", "yes"),
        ("He is in", "Is he in", "Is he in", "yes", "yes"),
        ("go on", "GO ON", "go on", "no", "yes"),
    ],
)
def test_pairs_without_a_template_are_judged_by_words(source, target, output, applied, preserved):
    verdict = judge_by_words(Case("change", False, source, target, output))
    assert verdict == {"applied": applied, "preserved": preserved}


def test_a_judgement_parses_from_a_dict_or_json_and_nothing_else():
    def parse_scores(answer):
        return str(list(run_judge(lambda _: answer, None).values())[:2])

    assert parse_scores('{"applied": "Yes", "preserved": "partial"}') == "[1.0, 0.5]"
    assert parse_scores({"applied": False, "preserved": 1}) == "[0.0, 1.0]"
    malformed = ["yes", None, {"applied": "yes"}, {"applied": "mostly", "preserved": 0.7}]
    assert set(map(parse_scores, malformed)) == {"[nan, nan]"}


def test_chrf_matches_its_definition():
    def compute_reference_chrf(output, target):
        texts, precision_recall = ["".join(text.split()) for text in (output, target)], []
        for n in range(1, 7):
            a, b = (Counter(t[i : i + n] for i in range(len(t) - n + 1)) for t in texts)
            if a and b:
                precision_recall.append(((a & b).total() / a.total(), (a & b).total() / b.total()))
        p, r = (
            (sum(each) / len(precision_recall) for each in zip(*precision_recall, strict=True))
            if precision_recall
            else (0, 0)
        )
        return 100 * 5 * p * r / (4 * p + r) if p + r else 0

    rng = Random(0)
    for _ in range(300):
        texts = ["".join(rng.choices("aAbé \t", k=rng.randrange(14))) for _ in range(2)]
        assert compute_chrf(*texts) == pytest.approx(compute_reference_chrf(*texts))


ROWS = [{"before": f"a {i}", "after": f"b {i}"} for i in range(5)]


def test_pairs_without_a_split_are_divided_60_to_40():
    assert Counter(pair.split for pair in read_sentence_pairs(ROWS)) == {"train": 3, "test": 2}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*ROWS, ROWS[0]], "this pair is also at"),
        ([*ROWS, {"before": "a", "after": "a "}], "before and after are the same"),
        ([*ROWS[1:], ROWS[0] | {"split": "test"}], '"split" is empty'),
        ([row | {"split": "dev"} for row in ROWS], "write train or test"),
        ([row | {"split": "train"} for row in ROWS], "5 training and 0 test"),
        ([row | {"transformation": "a + b"} for row in ROWS], '"a.b" is a composition'),
    ],
)
def test_an_inconsistent_table_of_pairs_is_refused(rows, message):
    with pytest.raises(sx.InvalidSpec, match=message):
        read_sentence_pairs(rows)
