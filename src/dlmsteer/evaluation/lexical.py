"""Metrics that need only the words."""

import re
from collections.abc import Iterable

from dlmsteer.text.words import WORD

DEGENERATE_BELOW = 0.7
_GLUED_LOOP = re.compile(r"(\S{1,8}?)\1{5}")


def distinct(texts: Iterable[str], n: int) -> float | None:
    """Dist-n: distinct word n-grams over all of them, in any letter case. None if there are none."""
    rows = [text.lower().split() for text in texts]
    grams = [tuple(words[start : start + n]) for words in rows for start in range(len(words) - n + 1)]
    return len(set(grams)) / len(grams) if grams else None


def is_degenerate(text: str) -> bool:
    """Say whether a text repeats itself, with or without spaces, or has no word at all."""
    glued = any(not loop[1].isdigit() for loop in _GLUED_LOOP.finditer(text))
    return glued or not WORD.search(text) or (distinct([text], 2) or 1) < DEGENERATE_BELOW
