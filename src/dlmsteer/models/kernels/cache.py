"""The KV cache, with prefix caching, and the `Query` through which a sequence uses it.

A sequence holds one slot of a page. Attention reads a page's slots as one tensor, with no copy. All the slots of a page
may follow one shared prefix, whose keys and values then lie in another slot, once.
"""

import math
import mmap
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

Tokens = Sequence[int | None]  # None is a mask

_SMALLEST_SLOT = 64  # tokens
_KEPT_PREFIXES = 3
_NEW_SHARE = 0.4  # a prompt is worth keeping if this much of it is in no kept prefix
_SHORTEST_SHARED = 64  # tokens. A shorter prefix costs less to copy than to attend to in a second call
_SHARED_STEP = 16  # so that sequences which agree by chance on one more token still share a page
_PASS_TOKENS = 16  # one more forward pass costs as much as so many tokens


@dataclass(frozen=True)
class Query:
    """One sequence's input to a forward pass. A position is an index into `tokens`."""

    tokens: Sequence[int]
    predicted: Sequence[int]  # the positions whose logits are wanted
    computed: Sequence[int]  # the positions that go through the model, rising; the others are read from the `slot`
    slot: "Slot | None" = None
    shifts: Mapping[int, Tensor] = field(default_factory=dict)  # by layer: what to add to the residual stream
    bidirectional_from: int | None = None  # in a causal model, the positions from here on all see each other
    companion: "Companion | None" = None


class Companion(NamedTuple):
    """A second sequence in a query's forward pass. It predicts nothing, but its hidden states may alter the query's."""

    query: Query
    mix: Callable[[int, Tensor, Tensor], None]  # takes the layer, the states to alter and its own, [computed, hidden]


def size_class(length: int) -> int:
    """Round up to 64, 96, 128, 192, 256, 384 and so on, so that sequences of similar length lie together."""
    step = 1 << max(0, (length - 1).bit_length() - 2)
    return max(_SMALLEST_SLOT, math.ceil(length / step) * step)


class SharedPrefix(NamedTuple):
    """The first `length` positions of a slot that no longer changes."""

    slot: "Slot"
    length: int


class Page:
    """The keys and values of `size` sequences, each of up to `capacity` positions after the shared prefix."""

    def __init__(self, capacity: int, size: int, shared_prefix: SharedPrefix | None = None) -> None:
        self.capacity = capacity
        self.size = size  # in slots
        self.shared_prefix = shared_prefix
        self.start = shared_prefix.length if shared_prefix else 0  # the first position that it stores
        self.free = set(range(size))
        self.layers: list[tuple[Tensor, Tensor]] = []  # keys and values, each [slots, heads, capacity, head size]
        self._lock = threading.Lock()

    def layer(self, number: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return a layer's storage. The first call allocates it to fit `keys` and `values` [tokens, heads, size]."""
        with self._lock:
            if number == len(self.layers):
                self.layers.append((self._allocate(keys), self._allocate(values)))
            return self.layers[number]

    @property
    def addresses(self) -> Hashable:
        """Where its keys and values lie, with their shape, and where those of its shared prefix do."""
        own = tuple(tensor.data_ptr() for tensor in chain(*self.layers))
        prefix = self.shared_prefix
        return own, self.size, self.capacity, prefix and (prefix.slot.page.addresses, prefix.slot.index, prefix.length)

    @torch.inference_mode()
    def take(self) -> int:
        """Clear the first free slot and return its index. A NaN left there would spread, even from under a mask."""
        with self._lock:
            index = min(self.free.copy())  # a finalizer may add to the set at any time
            self.free.remove(index)
            for tensor in chain(*self.layers):
                tensor[index].zero_()
            return index

    def _allocate(self, like: Tensor) -> Tensor:
        """Return storage with the taken slots cleared. On a CPU it is mapped, so that free slots take no memory."""
        shape = self.size, like.shape[1], self.capacity, like.shape[2]
        if like.is_cpu:
            memory = mmap.mmap(-1, math.prod(shape) * like.itemsize, access=mmap.ACCESS_COPY)
            storage = torch.frombuffer(memory, dtype=like.dtype).view(shape)
        else:
            storage = like.new_empty(shape)
        for index in set(range(self.size)) - self.free:
            storage[index].zero_()
        return storage


class Slot:
    """One sequence's KV cache. It is freed when the sequence lets go of it, and a page goes with its last slot."""

    def __init__(self, page: Page) -> None:
        self.page = page
        self.index = page.take()
        weakref.finalize(self, page.free.add, self.index)

    def to_tensor(self) -> Tensor:
        """Return its keys and values as [layers, 2, heads, capacity, head size]."""
        return torch.stack([torch.stack([keys[self.index], values[self.index]]) for keys, values in self.page.layers])

    @classmethod
    @torch.inference_mode()
    def from_tensor(cls, entries: Tensor) -> "Slot":
        """Return a slot with a page of its own, which holds what `to_tensor` gave."""
        slot = cls(Page(entries.shape[3], size=1))
        slot.page.layers = [(keys[None], values[None]) for keys, values in entries]
        return slot

    def read(self, layer: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Return a layer's keys and values [heads, positions, head size] at the positions from `start` to `stop`."""
        page = self.page
        in_page = slice(max(0, start - page.start), max(0, stop - page.start))
        keys, values = (stored[self.index, :, in_page] for stored in page.layers[layer])
        if page.shared_prefix and start < page.start:
            prefix_keys, prefix_values = page.shared_prefix.slot.read(layer, start, min(stop, page.start))
            return torch.cat([prefix_keys, keys], dim=1), torch.cat([prefix_values, values], dim=1)
        return keys, values

    @torch.inference_mode()
    def copy_from(self, source: "Slot", length: int) -> None:
        """Copy another slot's first `length` positions, apart from those in this page's shared prefix."""
        in_page = slice(length - self.page.start)
        for layer in range(len(source.page.layers)):
            keys, values = source.read(layer, self.page.start, length)
            page_keys, page_values = self.page.layer(layer, keys.transpose(0, 1), values.transpose(0, 1))
            page_keys[self.index, :, in_page] = keys
            page_values[self.index, :, in_page] = values


class CachePool:
    """Hands out the slots of one model's KV cache."""

    page_tokens = 4096

    def __init__(self) -> None:
        self._pages: weakref.WeakSet[Page] = weakref.WeakSet()
        self._lock = threading.Lock()

    def slot(self, length: int, shared_prefix: SharedPrefix | None = None) -> Slot:
        """Return a slot for up to `length` positions, empty after the prefix, in the fullest page that has one."""
        capacity = size_class(length - (shared_prefix.length if shared_prefix else 0))
        with self._lock:
            alike = [page for page in self._pages if page.capacity == capacity and page.shared_prefix == shared_prefix]
            page = min((page for page in alike if page.free), key=lambda page: len(page.free), default=None)
            if page is None:
                page = Page(capacity, max(1, self.page_tokens // capacity), shared_prefix)
                self._pages.add(page)
            return Slot(page)


class Prefix(NamedTuple):
    """The first tokens of a sequence, and a slot that has their keys and values."""

    tokens: Tokens
    slot: Slot


class PrefixCache:
    """Finds prompts that have been computed before. That is exact only where attention is causal between blocks."""

    def __init__(self, block: int) -> None:
        self._block = block
        self._kept: list[Prefix] = []  # the latest prompts, in slots that no longer change
        self._running = weakref.WeakValueDictionary[tuple[int | None, ...], Slot]()  # by whole prompt
        self._lock = threading.Lock()

    def longest(self, tokens: Tokens) -> Prefix | None:
        """Return the longest start of `tokens`, in whole blocks, that a kept slot or a running sequence holds."""
        with self._lock:
            running = self._running.get(tuple(tokens))
        return Prefix(tokens, running) if running else self._longest_kept(tokens)

    def shared(self, tokens: Tokens) -> SharedPrefix | None:
        """Return the start of `tokens` that a sequence should read from a kept slot, instead of copying it."""
        prefix = self._longest_kept(tokens)
        if prefix is None or len(prefix.tokens) < _SHORTEST_SHARED:
            return None
        return SharedPrefix(prefix.slot, len(prefix.tokens) - len(prefix.tokens) % _SHARED_STEP)

    def add(self, prefix: Prefix) -> None:
        """Offer a running sequence's prompt. A new one is also kept, as a copy, so that its page can be freed."""
        if not prefix.tokens:
            return
        if self._is_worth_keeping(prefix.tokens):
            copy = Slot(Page(len(prefix.tokens), size=1))
            copy.copy_from(prefix.slot, len(prefix.tokens))
            self.keep(Prefix(prefix.tokens, copy))
        with self._lock:
            self._running[tuple(prefix.tokens)] = prefix.slot

    def keep(self, prefix: Prefix) -> None:
        """Offer a slot that no longer changes, and forget the oldest."""
        with self._lock:
            others = [kept for kept in self._kept if kept.slot is not prefix.slot]
            self._kept = [*others, prefix][-_KEPT_PREFIXES:]

    def should_wait(self, prompts: Sequence[Tokens]) -> list[bool]:
        """Say of each prompt in a step whether to put it off, since the step will cache much of it for another."""
        first_kept = next(filter(self._is_worth_keeping, prompts), ())
        waits = []
        seen = set()
        for prompt in prompts:
            if tuple(prompt) in seen:
                cached_later = len(prompt)
            else:
                cached_later = 0 if prompt is first_kept else self._common_length(first_kept, prompt)
            known = self.longest(prompt)
            cached_now = len(known.tokens) if known else 0
            waits.append(cached_later - cached_now >= _PASS_TOKENS)
            seen.add(tuple(prompt))
        return waits

    def _is_worth_keeping(self, tokens: Tokens) -> bool:
        kept = self._longest_kept(tokens)
        return kept is None or len(tokens) - len(kept.tokens) >= len(tokens) * _NEW_SHARE

    def _longest_kept(self, tokens: Tokens) -> Prefix | None:
        with self._lock:
            matches = [Prefix(tokens[: self._common_length(kept.tokens, tokens)], kept.slot) for kept in self._kept]
        best = max(matches, key=lambda match: len(match.tokens), default=None)
        return best if best and best.tokens else None

    def _common_length(self, first: Tokens, second: Tokens) -> int:
        """Return how many tokens the two begin with alike, in whole blocks."""
        shorter = min(len(first), len(second))
        same = next((position for position in range(shorter) if first[position] != second[position]), shorter)
        return same - same % self._block
