"""Recent prompts' cache entries, so that a row need not compute again the opening that it shares with one.

This is exact only where attention is causal between blocks, since a block's entries then ignore what follows it.
"""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from dlmsteer.backbones.cache import Slot

_KEPT = 3


class Prefix(NamedTuple):
    tokens: Sequence[int | None]
    slot: Slot  # which its row goes on using, but only for later columns


class Prefixes:
    def __init__(self, block: int) -> None:
        self._block, self._kept = block, list[Prefix]()
        self._lock = threading.Lock()

    def longest(self, tokens: Sequence[int | None]) -> Prefix | None:
        """Return the longest opening of `tokens`, in whole blocks, that a kept slot holds."""
        with self._lock:
            found = [Prefix(tokens[: self._shared(each.tokens, tokens)], each.slot) for each in self._kept]
        return max((each for each in found if each.tokens), key=lambda each: len(each.tokens), default=None)

    def keep(self, prefix: Prefix) -> None:
        """A new prompt takes the place of those that it mostly repeats."""
        with self._lock:
            others = [each for each in self._kept if 2 * self._shared(each.tokens, prefix.tokens) <= len(each.tokens)]
            self._kept = [*others, prefix][-_KEPT:]

    def _shared(self, first: Sequence[int | None], second: Sequence[int | None]) -> int:
        pairs = enumerate(zip(first, second, strict=False))
        same = next((column for column, (a, b) in pairs if a != b), min(len(first), len(second)))
        return same - same % self._block
