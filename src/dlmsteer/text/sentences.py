"""Finding where English sentences end."""

import re
from collections.abc import Iterator
from itertools import pairwise

import sentencex

from dlmsteer.text.words import WORD

# The splitter never cuts inside quotes, and cannot take the surrogates that stand for undecodable bytes.
_HIDDEN = re.compile('["“”\ud800-\udfff]')
_CLOSERS = re.compile(r"""["”'’)\]*_]*""")
_LETTER = re.compile(r"\w")
_WINDOW = 4000  # characters


def sentence_ends(text: str) -> Iterator[int]:
    """Yield the offset after each sentence that another follows, which is how "Dr." and "3.5" are told apart.

    A sentence may start in lower case only after one that did. Otherwise "approx. five" would be two.
    """
    first = following = _LETTER.search(text)  # of this sentence, and after the end in hand
    line_break = -1  # the last one before `following`
    for end in _possible_ends(_HIDDEN.sub(" ", text)):
        end = closers.end() if (closers := _CLOSERS.match(text, end)) else end
        if following and following.start() < end and (following := _LETTER.search(text, end)):
            line_break = text.rfind("\n", end, following.start())
        if not (first and following and first.start() < end):
            continue
        is_apart = text[end].isspace() or text[end - 1] in "。！？"
        if is_apart and (first[0].islower() or not following[0].islower() or line_break >= end):
            yield end
            first = following


def _possible_ends(text: str) -> Iterator[int]:
    """The splitter's time grows with the square of a paragraph's length, so it reads overlapping windows."""
    start = 0
    while start < len(text):
        found = sentencex.get_sentence_boundaries("en", text[start : start + _WINDOW])
        ends = [start + each["start_index"] + len(each["text"].rstrip()) for each in found if each["text"].strip()]
        if start + _WINDOW >= len(text):
            yield from ends
            return
        sure = [end for end in ends if end <= start + _WINDOW * 3 // 4]  # the rest depend on what follows
        yield from sure
        start = max([*sure, start + _WINDOW // 2])


def sentences(text: str) -> list[str]:
    return [text[start:end].strip() for start, end in pairwise([0, *sentence_ends(text), len(text)])]


# How hard an English text is to read.

_SILENT = re.compile(r"[^aeiouy]e$|[^aeiouycgsxzh]es$|[^aeiouytd]ed$|[^aeiouy]e(?:ly|ful|less|ments?|ness)$")
_BULLET = re.compile(r"^[ \t]*(?:[-*+•]|\d{1,3}[.)])[ \t]+", re.MULTILINE)
_SPOKEN = re.compile(r"[^aeiouyl]le[sd]?$|[^cgstl]i[aou]|[aeiouy]ing$|[^qg]ua|iet|ism$")


def grade_level(text: str) -> float | None:
    """The Flesch-Kincaid grade (Kincaid et al. 1975), with syllables estimated from spelling."""
    text = _BULLET.sub("\n\n", text)  # each item is a sentence, and its number is no word
    if not (words := WORD.findall(text.lower())):
        return None
    sentences = 1 + sum(1 for _ in sentence_ends(text))
    return 0.39 * len(words) / sentences + 11.8 * sum(map(_syllables, words)) / len(words) - 15.59


def word_grade(text: str) -> float:
    """The same grade, with one syllable for each name."""
    return grade_level(re.sub(r"(?<=[\w,] )(?:[A-Z][\w-]*)", "Al", text)) or 0.0


def _syllables(word: str) -> int:
    return max(1, len(re.findall("[aeiouy]+", word)) - bool(_SILENT.search(word)) + len(_SPOKEN.findall(word)))
