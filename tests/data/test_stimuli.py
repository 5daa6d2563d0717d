"""The lens studies' stimuli, built in and from a user's table."""

import re

import pytest

from stereotax_data.two_hop import read_two_hop
from stereotax_data.word_stimuli import (
    read_articles,
    read_concept_pairs,
    read_nouns,
    read_surface_forms,
)
from stereotax_schemas.errors import InvalidSpec

QUESTION = {
    "text": "The web spinner has legs numbering",
    "intermediate": "spider",
    "answer": "eight",
    "swap_intermediate": "ant",
    "swap_answer": "six",
}


def test_each_built_in_swap_is_a_fact_that_another_question_asks():
    items = read_two_hop()
    facts = set(zip(items.relation, items.intermediate, items.answer, strict=True))
    swaps = set(zip(items.relation, items.swap_intermediate, items.swap_answer, strict=True))
    assert len(facts) == len(items) == 90
    assert swaps == facts


def test_no_built_in_question_contains_an_answer_or_its_swap():
    for item in read_two_hop().itertuples():
        words = set(re.findall(r"\w+", item.text))
        assert not words & {item.answer, item.swap_answer, item.swap_intermediate}, item.text


def test_the_built_in_articles_match_their_nouns_and_are_balanced():
    items = read_articles()
    for noun, article in [("noun", "article"), ("swap_noun", "swap_article")]:
        assert (items[noun].str.match("[aeiou]|hour") == (items[article] == "an")).all()
    assert items["article"].value_counts().to_dict() == {"a": 24, "an": 24}


def test_the_other_built_in_sets_have_their_documented_sizes():
    readers = read_surface_forms, read_nouns, read_concept_pairs
    assert [len(read_items()) for read_items in readers] == [80, 40, 20]


def test_a_users_questions_keep_their_text_and_need_no_swap_for_a_readout(tmp_path):
    file = tmp_path / "mine.csv"
    file.write_text("Prompt;Intermediate;Answer;Other intermediates\nIt spins ;spider ;8;web|leg\n")
    (item,) = read_two_hop(file, swaps=False).itertuples()
    assert item[1:] == ("It spins ", "spider", "8", "", "", "", ["web", "leg"], "auto")
    with pytest.raises(InvalidSpec, match='no column "swap_intermediate"'):
        read_two_hop(file)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text": "A Spider's legs number"}, "'spider' is in the text"),
        ({"text": "A web has", "other_intermediates": "silk|web"}, "'web' is in the text"),
        ({"swap_answer": "eight"}, '"answer" and "swap_answer" are both'),
        ({"swap_intermediate": "spider "}, '"intermediate" and "swap_intermediate" are both'),
        ({"answer": "spider"}, '"intermediate" and "answer" are both'),
        ({"relation": "again"}, "an earlier row has the same text"),
    ],
)
def test_a_question_that_would_mislead_is_refused_with_its_location(change, message):
    with pytest.raises(InvalidSpec, match=rf"list\[1\]: {message}"):
        read_two_hop([QUESTION, QUESTION | change])


def test_a_plural_adds_s_unless_it_is_given():
    nouns = read_nouns([{"noun": "dog"}, {"noun": "mouse", "plural": "mice"}])
    assert nouns["plural"].tolist() == ["dogs", "mice"]
    with pytest.raises(InvalidSpec, match='"noun" and "plural" are both \'sheep\''):
        read_nouns([{"noun": "sheep", "plural": "sheep"}])
