"""The KV cache, where rows keep their keys and values between passes.

A row holds one slot of a page. Attention reads a page's slots as one tensor, with no copy, whichever rows hold them.
The rows of a page may have a shared prefix. Its entries then lie elsewhere, once.
"""

import math
import mmap
import threading
import weakref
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
