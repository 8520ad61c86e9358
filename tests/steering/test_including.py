import re

import pytest

from dlmsteer import InputError


@pytest.mark.parametrize("kind", ["modernbert", "llada", "causal", "chat"])
def test_words_and_phrases_are_included_whole(load_tiny, kind):
    results = load_tiny(kind).generate(["I", "The"], include=["sadly", "happy day"], max_new_tokens=32, samples=2)
    assert [each.error for each in results] == [None] * 4
    assert all(re.search(r"\bsadly(?![a-zA-Z])", each.text) and "happy day" in each.text for each in results)


def test_a_row_with_no_room_for_its_word_says_so(model):
    [result] = model.generate("I", include="greatness", max_new_tokens=2)
    assert result.text is None
    assert "ended without 'greatness'" in result.error


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"include": "Cheap", "ban": "cheap"}, "both included and banned"),
        ({"include": "\N{ZEBRA FACE}"}, "never writes"),
        ({"include": " "}, "1 to 100 characters"),
        ({"include": [f"word{number}" for number in range(17)]}, "at most 16"),
    ],
)
def test_refusals(model, options, cause):
    with pytest.raises(InputError, match=cause):
        model.generate("I", **options)


def test_the_flag_repeats(cli, checkpoint):
    ran = cli("generate", "I", "--model", checkpoint(), "--include", "sadly", "--include", "lovely", "--sentences", 1)
    assert "sadly" in ran.out and "lovely" in ran.out
