"""How hard an English text is to read."""

import re

from dlmsteer.text.sentences import sentence_ends
from dlmsteer.text.words import WORD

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
