"""What a scorer is."""

import math
from collections.abc import Callable, Sequence
from typing import SupportsFloat

from dlmsteer.errors import InputError

# It gives each text a number, in nats, where higher is better. Only the texts of one call are compared.
Scorer = Callable[[list[str]], Sequence[SupportsFloat]]


def total(scorers: Sequence[Scorer], texts: Sequence[str]) -> list[float]:
    """Add up the scorers. Each reads a text once, however often it comes."""
    sums = dict.fromkeys(texts, 0.0)
    for scorer in scorers:
        for text, score in zip(sums, _numbers(scorer(list(sums)), len(sums)), strict=True):
            sums[text] += score
    return [sums[text] for text in texts]


def _numbers(scores: Sequence[SupportsFloat], count: int) -> list[float]:
    try:
        numbers = [float(score) for score in scores]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != count or any(map(math.isnan, numbers)):
        raise InputError(f"A scorer must return a number for each text. For {count} it gave {scores!r:.60}.")
    return numbers
