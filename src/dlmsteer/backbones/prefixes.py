"""Recent prompts' cache entries, so that a row need not compute again the opening that it shares with one.

This is exact only where attention is causal between blocks, since a block's entries then ignore what follows it.
"""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from dlmsteer.backbones.cache import Page, Slot

_KEPT = 3
_NEW_SHARE = 0.4


class Prefix(NamedTuple):
    tokens: Sequence[int | None]
    slot: Slot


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
        """Keep a prompt unless most of it is kept already. It is copied, or it would hold on to a whole page."""
        shared = self.longest(prefix.tokens)
        if (
            len(prefix.tokens) - (len(shared.tokens) if shared else 0) < len(prefix.tokens) * _NEW_SHARE
            or not prefix.tokens
        ):
            return
        copy = Prefix(prefix.tokens, Slot(Page(len(prefix.tokens), size=1)))
        copy.slot.copy_from(prefix.slot, len(prefix.tokens))
        with self._lock:
            self._kept = [*self._kept, copy][-_KEPT:]

    def _shared(self, first: Sequence[int | None], second: Sequence[int | None]) -> int:
        pairs = enumerate(zip(first, second, strict=False))
        same = next((column for column, (a, b) in pairs if a != b), min(len(first), len(second)))
        return same - same % self._block
