"""The KV cache, where rows keep their keys and values between passes.

A row holds one slot of a page. Attention reads a page's slots as one tensor, with no copy, whichever rows hold them.
The rows of a page may have a shared prefix. Its entries then lie elsewhere, once.
"""

import math
import mmap
import threading
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

_PAGE_TOKENS = 4096
_SMALLEST_SLOT = 64


def size_class(length: int) -> int:
    """Round up to 64, 96, 128, 192, 256, 384 and so on, so that rows of similar length lie together."""
    step = 1 << max(0, (length - 1).bit_length() - 2)
    return max(_SMALLEST_SLOT, math.ceil(length / step) * step)


class SharedPrefix(NamedTuple):
    """The first columns of a slot that no longer changes."""

    slot: "Slot"
    length: int

    def layer(self, number: int) -> tuple[Tensor, Tensor]:
        return self.slot.read(number, 0, self.length)


class Page:
    """Slots of one `capacity`. Its tensors are made in its first pass, when their shapes are known."""

    def __init__(self, capacity: int, size: int, shared_prefix: SharedPrefix | None = None) -> None:
        self.capacity, self.size = capacity, size
        self.shared_prefix = shared_prefix
        self.start = shared_prefix.length if shared_prefix else 0  # the first column that it stores
        self.free = set(range(self.size))
        self.layers: list[tuple[Tensor, Tensor]] = []  # keys and values, each [slots, heads, capacity, head size]
        self._lock = threading.Lock()

    def layer(self, number: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return a layer's storage, which fits `keys` and `values` [tokens, heads, head size]."""
        with self._lock:
            if number == len(self.layers):
                self.layers.append((self._storage(keys), self._storage(values)))
            return self.layers[number]

    @torch.inference_mode()
    def take(self) -> int:
        """Empty the first free slot and return it. A NaN that was left there would spread, even from under a mask."""
        with self._lock:
            self.free.remove(index := min(self.free.copy()))
            for tensor in chain(*self.layers):
                tensor[index].zero_()
            return index

    def _storage(self, like: Tensor) -> Tensor:
        """Free slots stay untouched. On a CPU they take no memory, as long as they are not cut from the used heap."""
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
    """One row's entries. They are freed when the row lets go of this, and a page goes with its last slot."""

    def __init__(self, page: Page) -> None:
        self.page, self.index = page, page.take()
        weakref.finalize(self, page.free.add, self.index)

    @classmethod
    @torch.inference_mode()
    def holding(cls, entries: Tensor) -> "Slot":
        """Return a slot with a page of its own, and the `entries` of another."""
        slot = cls(Page(entries.shape[3], size=1))
        slot.page.layers = [(keys[None], values[None]) for keys, values in entries]
        return slot

    def entries(self) -> Tensor:
        """Return [layers, 2, heads, capacity, head size]."""
        return torch.stack([torch.stack([each[self.index] for each in layer]) for layer in self.page.layers])

    def read(self, number: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Return a layer's keys and values [heads, columns, head size] for the columns from `start` to `stop`."""
        page = self.page
        own = slice(max(0, start - page.start), max(0, stop - page.start))
        keys, values = (each[self.index, :, own] for each in page.layers[number])
        if page.shared_prefix and start < page.start:
            first_keys, first_values = page.shared_prefix.slot.read(number, start, min(stop, page.start))
            return torch.cat([first_keys, keys], dim=1), torch.cat([first_values, values], dim=1)
        return keys, values

    @torch.inference_mode()
    def copy_from(self, source: "Slot", length: int) -> None:
        """Take over the entries of the first `length` columns, but for those of its page's shared prefix."""
        own = slice(length - self.page.start)
        for number in range(len(source.page.layers)):
            keys, values = source.read(number, self.page.start, length)
            own_keys, own_values = self.page.layer(number, keys.transpose(0, 1), values.transpose(0, 1))
            own_keys[self.index, :, own], own_values[self.index, :, own] = keys, values


class CachePool:
    page_tokens = _PAGE_TOKENS

    def __init__(self) -> None:
        self._pages: weakref.WeakSet[Page] = weakref.WeakSet()
        self._lock = threading.Lock()

    def slot(self, length: int, shared_prefix: SharedPrefix | None = None) -> Slot:
        """Return a slot for up to `length` columns, empty after the prefix, in the fullest page that has one."""
        capacity = size_class(length - (shared_prefix.length if shared_prefix else 0))
        with self._lock:
            alike = [page for page in self._pages if (page.capacity, page.shared_prefix) == (capacity, shared_prefix)]
            usable = [page for page in alike if page.free]
            size = max(1, self.page_tokens // capacity)
            page = min(usable, key=lambda page: len(page.free)) if usable else Page(capacity, size, shared_prefix)
            self._pages.add(page)
            return Slot(page)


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
    """Prefix caching. It is exact only where attention is causal between blocks, since entries then look only back."""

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


# What a row asks of a pass, and which columns its attention may read.


@dataclass(frozen=True)
class Query:
    """What one row asks of a pass. A column is a place in `tokens`."""

    tokens: Sequence[int]
    predicted: Sequence[int]  # the columns whose logits are wanted
    computed: Sequence[int]  # the columns that go through the model, rising; the others are read from the `slot`
    slot: Slot | None = None
    shifts: Mapping[int, Tensor] = field(default_factory=dict)  # by layer: what to add to the residual stream
    two_way: int | None = None  # from this column on, each attends as if it were the last
    pull: "Pull | None" = None

    @property
    def outlooks(self) -> Sequence[int]:
        """The column from which each computed one attends."""
        if self.two_way is None:
            return self.computed
        return [column if column < self.two_way else len(self.tokens) - 1 for column in self.computed]


class Pull(NamedTuple):
    """Another row, with the same columns, toward whose hidden states a query's are moved."""

    reference: Query
    columns: Collection[int]  # that move
    weights: Mapping[int, float]  # by layer
    reach: int


class Pattern(NamedTuple):
    """Which columns a layer lets a column attend to."""

    reach: int | None = None  # the furthest; None: any
    block: int | None = None  # it sees its own block of this size, and earlier ones; None: all

    def allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        distance = (queries - keys).abs()
        near = torch.ones_like(distance, dtype=torch.bool) if self.reach is None else distance <= self.reach
        return near if self.block is None else near & (keys // self.block <= queries // self.block)
