"""Answer containment and classification of generated text."""

import pytest

from stereotax.studies.generations import classify, contains
from stereotax_data.grids import Grid, load_grid

COUNTRIES = load_grid()


@pytest.mark.parametrize(
    ("text", "answer", "is_contained", "is_substring"),
    [
        (" in Europe", "euro", False, True),
        (" the EURO.", "euro", True, True),
        (" South\nAmerica", "South America", True, False),
        (" Brasi\u0301lia", "Brasília", True, True),
        ("東京です", "東京", True, True),
        (" 12", "2", False, True),
        (" 2.5", "2", False, True),
        (" -2", "2", False, True),
        (" 2, or so", "2", True, True),
        (" twenty-two", "two", False, True),
        (" Twenty-two", "twenty", False, True),
        (" twenty two", "twenty", False, True),
        (" twenty-two.", "twenty-two", True, True),
        (" twenty-two, not two", "two", True, True),
        (" twenty, two", "twenty", True, True),
        (" twenty sixes", "twenty", True, True),
        (" two hundred", "two", False, True),
        (" a hundred and six", "six", False, True),
        (" one hundred", "hundred", True, True),
        (" Italian-speaking", "Italian", True, True),
        (" C++ code", "c++", True, True),
    ],
)
def test_containment_is_of_whole_words_unless_published(text, answer, is_contained, is_substring):
    assert (contains(text, answer), contains(text, answer, published=True)) == (
        is_contained,
        is_substring,
    )


def test_a_text_gets_the_first_class_that_matches():
    texts = {
        "Rome, with its euros": "target",
        "Rome, not the yen": "source",
        "Italian yen": "other operand",
        "in Europe": "other relation",
        "of of of": "degraded",
    }
    assert {
        text: classify(text, COUNTRIES, "Italy", "currency", "capital") for text in texts
    } == texts
    assert classify("Rome", COUNTRIES, "Italy", "currency") == "other relation"
    assert classify("in Europe", COUNTRIES, "Italy", "currency", published=True) == "target"


def test_classifying_a_text_does_not_scan_every_operand():
    rows = [
        {"operand": f"o{i}", "operator": k, "answer": f"New {k}" if i == 7 else f"{k}{i}x"}
        | {"aliases": "Große Stadt" if (i, k) == (9, "a") else "", "text": f"The {k} of o{i} is"}
        for i in range(200)
        for k in "ab"
    ]
    lookups = []

    class CountingGrid(Grid):
        def __getitem__(self, key):
            lookups.append(key)
            return super().__getitem__(key)

    grid = CountingGrid(load_grid(rows).entries)
    classify("", grid, "o0", "a")  # indexes the grid once
    lookups.clear()
    texts = ["NEW\n a", "the GROSSE stadt", "a150x.", "newa", "a150xy"]
    classes = [classify(text, grid, "o0", "a") for text in texts]
    assert classes == ["other operand"] * 3 + ["degraded"] * 2
    assert 0 < len(lookups) < 5 * len(texts)
