"""Prefix caching: a row takes over the KV cache of a prefix that it shares with a recent prompt.

This is exact only where attention is causal between blocks, since a block's entries then ignore what follows it.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from dlmsteer.kernels.cache import Page, SharedPrefix, Slot

Tokens = Sequence[int | None]

_KEPT = 3
_NEW_SHARE = 0.4
_SHORTEST_SHARED = 64  # a shorter one costs less to copy than to attend to apart
_SHARED_STEP = 16  # so that rows which agree by chance on one more token still share a page
_PASS_TOKENS = 16  # what one more pass costs


class Prefix(NamedTuple):
    tokens: Tokens
    slot: Slot


class Prefixes:
    def __init__(self, block: int) -> None:
        self._block, self._kept = block, list[Prefix]()
        self._running = weakref.WeakValueDictionary[tuple[int | None, ...], Slot]()  # by whole prompt
        self._lock = threading.Lock()

    def longest(self, tokens: Tokens) -> Prefix | None:
        """Return the longest start of `tokens`, in whole blocks, that a kept slot or a running row holds."""
        with self._lock:
            running = self._running.get(tuple(tokens))
        return Prefix(tokens, running) if running else self._longest_kept(tokens)

    def shared(self, tokens: Tokens) -> SharedPrefix | None:
        """Return the part of `tokens` that a row should read in place, from a kept slot."""
        prefix = self._longest_kept(tokens)
        if prefix is None or len(prefix.tokens) < _SHORTEST_SHARED:
            return None
        return SharedPrefix(prefix.slot, len(prefix.tokens) - len(prefix.tokens) % _SHARED_STEP)

    def add(self, prefix: Prefix) -> None:
        """Offer a row's prompt while the row runs. A new one is also copied and kept, without the row's whole page."""
        if not prefix.tokens:
            return
        copies = []
        if self._is_new(prefix.tokens):
            copies = [Prefix(prefix.tokens, Slot(Page(len(prefix.tokens), size=1)))]
            copies[0].slot.copy_from(prefix.slot, len(prefix.tokens))
        with self._lock:
            self._running[tuple(prefix.tokens)] = prefix.slot
            self._kept = [*self._kept, *copies][-_KEPT:]

    def keep(self, prefix: Prefix) -> None:
        """Offer a slot that no longer changes."""
        with self._lock:
            self._kept = [*(each for each in self._kept if each.slot is not prefix.slot), prefix][-_KEPT:]

    def should_wait(self, prompts: Sequence[Tokens]) -> list[bool]:
        """Say of prompts that are about to be computed together which would save work by going after the others."""
        first_new = next(filter(self._is_new, prompts), ())
        seen: set[tuple[int | None, ...]] = set()
        waits = []
        for prompt in prompts:
            if tuple(prompt) in seen:
                later = len(prompt)
            else:
                later = 0 if prompt is first_new else self._common_length(first_new, prompt)
            known = self.longest(prompt)
            waits.append(later - (len(known.tokens) if known else 0) >= _PASS_TOKENS)
            seen.add(tuple(prompt))
        return waits

    def _is_new(self, tokens: Tokens) -> bool:
        kept = self._longest_kept(tokens)
        return kept is None or len(tokens) - len(kept.tokens) >= len(tokens) * _NEW_SHARE

    def _longest_kept(self, tokens: Tokens) -> Prefix | None:
        with self._lock:
            found = [Prefix(tokens[: self._common_length(each.tokens, tokens)], each.slot) for each in self._kept]
        return max((each for each in found if each.tokens), key=lambda each: len(each.tokens), default=None)

    def _common_length(self, first: Tokens, second: Tokens) -> int:
        pairs = enumerate(zip(first, second, strict=False))
        same = next((column for column, (a, b) in pairs if a != b), min(len(first), len(second)))
        return same - same % self._block
