import pytest

from dlmsteer.text.sentences import sentence_ends


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("It rained. We left.", "It rained."),
        ('He said "go!" Then he left.', 'He said "go!"'),
        ("Dr. Lee paid 3.5 dollars in the U.S. Treasury. Why?", "Dr. Lee paid 3.5 dollars in the U.S. Treasury."),
        ("J. Smith and so do I. Fine.", "J. Smith and so do I."),
    ],
)
def test_first_sentence(text, first):
    assert text[: next(sentence_ends(text))] == first
