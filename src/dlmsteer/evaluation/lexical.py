"""Metrics that need only the words."""

import re
from collections import defaultdict
from collections.abc import Iterable

from dlmsteer.text.sentences import sentence_ends

DEGENERATE_BELOW = 0.7
_WORD = re.compile(r"\w+(?:['’-]\w+)*")
_GLUED_LOOP = re.compile(r"(\S{1,8}?)\1{5}")
_SILENT = re.compile(r"[^aeiouy]e$|[^aeiouycgsxzh]es$|[^aeiouytd]ed$|[^aeiouy]e(?:ly|ful|less|ments?|ness)$")
_SPOKEN = re.compile(r"[^aeiouyl]le[sd]?$|[^cgstl]i[aou]|[aeiouy]ing$|[^qg]ua|iet|ism$")


def distinct(texts: Iterable[str], n: int) -> float | None:
    """Dist-n: distinct word n-grams over all of them, in any letter case. None if there are none."""
    rows = [text.lower().split() for text in texts]
    grams = [tuple(words[start : start + n]) for words in rows for start in range(len(words) - n + 1)]
    return len(set(grams)) / len(grams) if grams else None


def is_degenerate(text: str) -> bool:
    """Say whether a text repeats itself, with or without spaces, or has no word at all."""
    glued = any(not loop[1].isdigit() for loop in _GLUED_LOOP.finditer(text))
    return glued or not _WORD.search(text) or (distinct([text], 2) or 1) < DEGENERATE_BELOW


def grade_level(text: str) -> float | None:
    """The Flesch-Kincaid grade (Kincaid et al. 1975), with syllables estimated from spelling."""
    if not (words := _WORD.findall(text.lower())):
        return None
    sentences = 1 + sum(1 for _ in sentence_ends(text))
    return 0.39 * len(words) / sentences + 11.8 * sum(map(_syllables, words)) / len(words) - 15.59


def _syllables(word: str) -> int:
    return max(1, len(re.findall("[aeiouy]+", word)) - bool(_SILENT.search(word)) + len(_SPOKEN.findall(word)))


def words_kept(source: str, output: str) -> float | None:
    """The longest common subsequence of words, over the length of the longer text."""
    first, second = _WORD.findall(source.lower()), _WORD.findall(output.lower())
    places: dict[str, int] = defaultdict(int)
    for position, word in enumerate(first):
        places[word] |= 1 << position
    unmatched = everywhere = (1 << len(first)) - 1  # a row of the usual table as bits
    for word in second:
        hits = unmatched & places[word]
        unmatched = ((unmatched + hits) | (unmatched - hits)) & everywhere
    return (len(first) - unmatched.bit_count()) / max(len(first), len(second)) if first or second else None
