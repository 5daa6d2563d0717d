"""The built-in reference passages."""

from stereotax_data.passages import read_reference_passages


def test_there_are_48_passages_with_distinct_prefixes():
    assert len({passage[:20] for passage in read_reference_passages()}) == 48
    assert len(read_reference_passages()) == 48


def test_each_passage_is_whole_sentences_of_600_characters_or_more():
    for passage in read_reference_passages():
        assert len(passage) >= 600, passage
        assert passage[0].isupper() and passage.rstrip('"').endswith("."), passage
