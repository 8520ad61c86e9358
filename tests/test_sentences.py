import pytest
from hypothesis import given, settings, strategies

from dlmsteer.text.sentences import grade_level, sentence_ends, sentences


@pytest.mark.parametrize(
    "expected",
    [
        ["It rained.", "We left."],
        ['He said "go!"', "Then he left."],
        ['"Go home!" she said.'],
        ["She said, “It is late.", "We must go.”", "Nobody moved."],
        ["Dr. Lee paid 3.5 dollars in the U.S. Treasury.", "Why?"],
        ["J. Smith left and so did I.", "Then it rained."],
        ["The dam broke.[12]", "The valley flooded."],
        ["**The dam broke.**", "The valley flooded."],
        ["_The dam broke._", "The valley flooded."],
        ["The dam broke.", "300 homes flooded."],
        ["They wrote to Sgt. Okafor and Lt. Diaz."],
        ["Lindqvist et al. (Fig. 4) disagree."],
        ["It is approx. five miles away."],
        ["the dam broke.", "the valley flooded ."],
        ["这很好。", "那不好。"],
        ["A bad byte \udcff stays.", "So does this."],
    ],
)
def test_sentences(expected):
    assert sentences(" ".join(expected)) == expected


@settings(derandomize=True, deadline=None)
@given(strategies.lists(strategies.sampled_from([*'.!?"“”()[]*\n é😀', "Dr", "the", " The", " 4"])).map("".join))
def test_ends_rise_and_leave_no_sentence_empty(text):
    ends = list(sentence_ends(text))
    assert ends == sorted(set(ends))
    assert not ends or all(any(map(str.isalnum, each)) for each in sentences(text))


@pytest.mark.parametrize("layout", ["- {}\n", "* {}.\n", "• {}\n", "1. {}\n", "{}.\n", "{}\n\n", "lower"])
def test_layout_and_case_leave_the_grade_as_it_is(layout):
    items = ["We fed the hens", "Rain fell all day", "The barn is red", "Tom went to town"]
    prose = " ".join(f"{item}." for item in items)
    assert grade_level(prose.lower() if layout == "lower" else "".join(map(layout.format, items))) == grade_level(prose)
