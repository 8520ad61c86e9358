"""No text and no pattern can stall a command."""

import subprocess
import sys

import pytest

import dlmsteer
from dlmsteer.text.sentences import sentences

# Work in proportion to these texts takes about a second, and work in proportion to their squares many minutes.
LONG_TEXTS = [
    "read('so <i ' * 30_000, 'text')",
    "read('<html>' + '<i x=\"<i \" ' * 5_000 + '<p>', 'html')",
    "read('<html>' + 'so <!-- ' * 50_000, 'html')",
    "read('<html>' + '<a>' * 80_000 + '</b>' * 80_000, 'html')",
    "[read(each * 20_000, 'markdown') for each in ('{{ a ', '{% a ', '{# a ', '$a ', '[[a ', '{a, plural, one {')]",
    "read('<A b ' * 30_000, 'mdx')",
    "sentences('?\\n\\n' * 100_000)",
    "sentences('`a``' * 200_000)",
    "figures('7' * 200_000)",
    "[read(each * 20_000) for each in ('`a``', '<code ', '[a](', '<% a ', '{{< a ', 'a.', '<i ')]",
]
IMPORTS = """
from dlmsteer.tasks.rewrite.exact_checks import figures
from dlmsteer.text.formats import read
from dlmsteer.text.sentences import sentences
"""


@pytest.mark.parametrize("call", LONG_TEXTS)
def test_a_long_text_is_read_to_its_end(call):
    """It runs in a child process, which can be stopped."""
    subprocess.run([sys.executable, "-c", IMPORTS + call], check=True, timeout=60)


def test_sentences_are_found_throughout_a_long_paragraph():
    expected = [f"Dr. Lee paid {number}.5 pounds for it." for number in range(600)]
    assert sentences(" ".join(expected)) == expected


def test_a_pattern_that_backtracks_times_out(model, mood, monkeypatch):
    monkeypatch.setattr("dlmsteer.text.words._SECONDS", 0.02, raising=False)
    text, pattern = "It was " + "o" * 31 + "!", "(o|oo)+$"
    with pytest.raises(dlmsteer.InputError, match=r"'\(o\|oo\)\+\$' timed out"):
        dlmsteer.fit({"a": [text], "b": ["b"]}, model, exclude=pattern, min_docs=1)
    stalled, other = model.rewrite([text, "It was great."], steer=mood["good"], keep=pattern)
    assert "timed out" in stalled.error
    assert other.error is None
