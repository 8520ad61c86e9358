"""Finding where English sentences end."""

import re
from collections.abc import Iterator
from itertools import pairwise

import sentencex

# The splitter never cuts inside quotes, and cannot take the surrogates that stand for undecodable bytes.
_HIDDEN = re.compile('["“”\ud800-\udfff]')
_CLOSERS = re.compile(r"""["”'’)\]*_]*""")
_LETTER = re.compile(r"\w")


def sentence_ends(text: str) -> Iterator[int]:
    """Yield the offset after each sentence that another follows, which is how "Dr." and "3.5" are told apart.

    A sentence may start in lower case only after one that did. Otherwise "approx. five" would be two.
    """
    start = 0
    for found in sentencex.get_sentence_boundaries("en", _HIDDEN.sub(" ", text)):
        end = found["start_index"] + len(found["text"].rstrip())
        end = closers.end() if (closers := _CLOSERS.match(text, end)) else end
        first, following = _LETTER.search(text, start, end), _LETTER.search(text, end)
        if not (first and following and found["text"].strip()):
            continue
        is_apart = text[end].isspace() or text[end - 1] in "。！？"
        if is_apart and (first[0].islower() or not following[0].islower() or "\n" in text[end : following.start()]):
            yield end
            start = end


def sentences(text: str) -> list[str]:
    return [text[start:end].strip() for start, end in pairwise([0, *sentence_ends(text), len(text)])]
