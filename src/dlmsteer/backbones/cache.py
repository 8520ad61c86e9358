"""Where rows keep their keys and values between passes.

A row holds one slot of a page. Attention reads a page's slots as one tensor, with no copy, whichever rows hold them.
"""

import math
import threading
import weakref

import torch
from torch import Tensor

_PAGE_TOKENS = 2048
_SMALLEST_SLOT = 64


def size_class(length: int) -> int:
    """Round up to 64, 96, 128, 192, 256, 384 and so on, so that rows of similar length lie together."""
    step = 1 << max(0, (length - 1).bit_length() - 2)
    return max(_SMALLEST_SLOT, math.ceil(length / step) * step)


class Page:
    """Slots of one `capacity`. Its tensors are made in its first pass, when their shapes are known."""

    def __init__(self, capacity: int, size: int | None = None) -> None:
        self.capacity, self.size = capacity, size or max(1, _PAGE_TOKENS // capacity)
        self.free = set(range(self.size))
        self._layers: list[tuple[Tensor, Tensor]] = []  # keys and values, each [slots, heads, capacity, head size]
        self._lock = threading.Lock()

    def layer(self, number: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return a layer's storage, which fits `keys` and `values` [tokens, heads, head size]."""
        with self._lock:
            if number == len(self._layers):
                self._layers.append((self._storage(keys), self._storage(values)))
            return self._layers[number]

    def take(self) -> int:
        """Empty the first free slot and return it. A NaN that was left there would spread, even from under a mask."""
        with self._lock:
            self.free.remove(index := min(self.free.copy()))
            for tensor in self.tensors():
                tensor[index].zero_()
            return index

    def tensors(self) -> list[Tensor]:
        return [tensor for pair in self._layers for tensor in pair]

    def _storage(self, like: Tensor) -> Tensor:
        """Free slots stay untouched, and so take no memory on a CPU."""
        storage = like.new_empty(self.size, like.shape[1], self.capacity, like.shape[2])
        for index in set(range(self.size)) - self.free:
            storage[index].zero_()
        return storage


class Slot:
    """One row's entries. They are freed when the row lets go of this, and a page goes with its last slot."""

    def __init__(self, page: Page) -> None:
        self.page, self.index = page, page.take()
        weakref.finalize(self, page.free.add, self.index)

    @torch.no_grad()
    def copy_from(self, source: "Slot", length: int) -> None:
        """Take over the entries of the first `length` columns."""
        tensors = source.page.tensors()
        for number, pair in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            keys, values = (each[source.index, :, :length] for each in pair)  # [heads, length, head size]
            own_keys, own_values = self.page.layer(number, keys.transpose(0, 1), values.transpose(0, 1))
            own_keys[self.index, :, :length], own_values[self.index, :, :length] = keys, values


class CachePool:
    def __init__(self) -> None:
        self._pages: weakref.WeakSet[Page] = weakref.WeakSet()
        self._lock = threading.Lock()

    def slot(self, length: int) -> Slot:
        """Return an empty slot for up to `length` columns, in the fullest page that has one."""
        capacity = size_class(length)
        with self._lock:
            usable = [page for page in self._pages if page.capacity == capacity and page.free]
            page = min(usable, key=lambda page: len(page.free)) if usable else Page(capacity)
            self._pages.add(page)
            return Slot(page)
