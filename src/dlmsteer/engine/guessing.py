"""Guessing a causal model's next tokens from its prompt, since most of a rewrite is copied (Saxena 2023).

One pass gives the logits after each guess. A token is still steered and drawn from its own logits with its own noise,
so a right guess saves a pass and changes nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

_LONGEST_MATCH = 3
_SHORTEST_MATCH = 2  # what follows a single token is too seldom right to pay for a longer pass
_PER_MATCHED = 2  # guesses for each token of the match, since a longer one is likelier to go on


class Foreseen(NamedTuple):
    after: int  # the guess
    logits: Tensor  # [vocab], for the position that follows it


def guess(text: Sequence[int | None], prompt: int, most: int) -> list[int]:
    """Find the end of `text` in its first `prompt` tokens, as late as possible, and return what follows it there."""
    if most < 1:
        return []
    for size in range(min(_LONGEST_MATCH, len(text) - prompt), _SHORTEST_MATCH - 1, -1):
        for end in range(prompt - 1, size - 1, -1):
            if text[end - 1] == text[-1] and text[end - size : end] == text[-size:]:
                following = text[end : min(prompt, end + most, end + size * _PER_MATCHED)]
                return [token for token in following if token is not None]
    return []
