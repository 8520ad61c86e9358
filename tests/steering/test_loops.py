import pytest

from dlmsteer.steering.base import TokenContext
from dlmsteer.steering.prose import stutters


@pytest.mark.parametrize(
    ("before", "token", "after", "expected"),
    [
        (" food and", " and", "", True),
        (" food and,", " and", "", True),
        (" food", " the", " the food", True),
        (" food", ",", ", and", True),
        (" the food and", " the", " food", False),
        (", and", ",", "", False),
        ("C", "C", "C", False),  # a piece of a word, or an atom
    ],
)
def test_a_doubled_word_or_pause_is_a_stutter(model, before, token, after, expected):
    backbone = model._backbone
    left, [own], right = map(backbone.vocabulary.encode, (before, token, after))
    assert stutters(backbone, own, TokenContext(left, right, len(left))) == expected
