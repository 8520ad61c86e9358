"""English sentences: where they end, and how hard they are to read."""

import re
from collections.abc import Iterator
from itertools import pairwise

import sentencex

from dlmsteer.text.words import WORD

# `sentencex` sees spaces for these: it never cuts inside quotes, and fails on the surrogates of undecodable bytes.
_BLANKED = re.compile('["“”\ud800-\udfff]')
_CLOSERS = re.compile(r"""["”'’)\]*_]*""")  # what may follow a full stop and still belong to its sentence
_LETTER = re.compile(r"\w")
_BULLET = re.compile(r"^[ \t]*(?:[-*+•]|\d{1,3}[.)])[ \t]+", re.MULTILINE)  # "- " or "12. "
_WINDOW = 4000  # the characters that `sentencex` gets at once


def sentence_ends(text: str) -> Iterator[int]:
    """Yield the offset after each sentence but the last. Only the next word shows that "Dr." or "3." is no end.

    A sentence may start in lower case only on a new line or after one that did. Or "approx. five" would be two.
    """
    first_letter = next_letter = _LETTER.search(text)  # of this sentence, and after the possible end
    line_break = -1  # the last one before `next_letter`
    for end in _possible_ends(_BLANKED.sub(" ", text)):
        if closers := _CLOSERS.match(text, end):
            end = closers.end()
        if next_letter and next_letter.start() < end:  # searching only then keeps the time linear
            next_letter = _LETTER.search(text, end)
            line_break = text.rfind("\n", end, next_letter.start()) if next_letter else -1
        if not (first_letter and next_letter and first_letter.start() < end):
            continue
        is_spaced = text[end].isspace() or text[end - 1] in "。！？"
        may_start = first_letter[0].islower() or not next_letter[0].islower() or line_break >= end
        if is_spaced and may_start:
            yield end
            first_letter = next_letter


def _possible_ends(text: str) -> Iterator[int]:
    """Yield the ends that `sentencex` finds. Its time is quadratic in a paragraph, so it reads overlapping windows."""
    start = 0
    while start < len(text):
        spans = sentencex.get_sentence_boundaries("en", text[start : start + _WINDOW])
        ends = [start + span["start_index"] + len(span["text"].rstrip()) for span in spans if span["text"].strip()]
        if start + _WINDOW >= len(text):
            yield from ends
            return
        certain = [end for end in ends if end <= start + _WINDOW * 3 // 4]  # the rest depend on what follows
        yield from certain
        start = max([*certain, start + _WINDOW // 2])


def sentences(text: str) -> list[str]:
    return [text[start:end].strip() for start, end in pairwise([0, *sentence_ends(text), len(text)])]


# Syllables are runs of vowels. These spellings have one fewer, as "made" has, or one more, as "being" has.
_ONE_FEWER = re.compile(r"[^aeiouy]e$|[^aeiouycgsxzh]es$|[^aeiouytd]ed$|[^aeiouy]e(?:ly|ful|less|ments?|ness)$")
_ONE_MORE = re.compile(r"[^aeiouyl]le[sd]?$|[^cgstl]i[aou]|[aeiouy]ing$|[^qg]ua|iet|ism$")


def grade_level(text: str) -> float | None:
    """Return the Flesch-Kincaid grade (Kincaid et al. 1975), with syllables estimated from spelling."""
    text = _BULLET.sub("\n\n", text)  # each item is a sentence, and its number is no word
    words = WORD.findall(text.lower())
    if not words:
        return None
    return 0.39 * len(words) / len(sentences(text)) + 11.8 * sum(map(_syllables, words)) / len(words) - 15.59


def grade_without_names(text: str) -> float:
    """Return `grade_level` with the one syllable "Al" for each name, since no rewrite can make a name easier."""
    return grade_level(re.sub(r"(?<=[\w,] )(?:[A-Z][\w-]*)", "Al", text)) or 0.0


def _syllables(word: str) -> int:
    return max(1, len(re.findall("[aeiouy]+", word)) - bool(_ONE_FEWER.search(word)) + len(_ONE_MORE.findall(word)))
