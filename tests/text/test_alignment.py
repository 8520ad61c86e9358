"""Which sentences of a text and of its rewrite correspond."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlmsteer.text.sentences import aligned_sentences


@pytest.mark.parametrize(
    "parts",
    [
        [("The van is late.", "The van is late."), ("Send the box.", "Please send the box.")],
        [("The van is late. Typical.", "The van is late."), ("Send the box.", "Please send the box.")],
        [("The fort, built in 1900, fell.", "The fort was built in 1900. It fell."), ("Few came.", "Few came.")],
        [("Pay now. Or leave.", "Pay now or leave.")],
        [("Nothing matches. At all.", "Every word is new. Truly.")],
    ],
)
def test_a_rewrite_is_cut_where_its_source_is(parts):
    source, rewrite = (" ".join(side) for side in zip(*parts, strict=True))
    assert aligned_sentences(source, rewrite) == parts


TEXTS = st.lists(st.sampled_from(["Tea is hot.", "Rain fell.", "Tea, rain.", "So?"]), min_size=1).map(" ".join)


@given(TEXTS, TEXTS)
def test_every_sentence_is_in_one_part(source, rewrite):
    old, new = zip(*aligned_sentences(source, rewrite), strict=True)
    assert (" ".join(old), " ".join(new), all(old + new)) == (source, rewrite, True)
