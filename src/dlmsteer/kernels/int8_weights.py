"""A checkpoint's weights in int8. They are converted once, and from then on mapped from the cache."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count

import safetensors.torch

from dlmsteer.digests import release_digest
from dlmsteer.files.caching import cached_arrays
from dlmsteer.kernels.cpu import cpu_has
from dlmsteer.kernels.int8 import Quantised, int8
from dlmsteer.kernels.linear import Packer


@dataclass
class Int8Weights:
    source: object = None  # JSON data that differs whenever the weights do. None: they are not cached
    may_copy: bool = False  # whether there is room for them twice
    converted: int = 0  # how many matrices the cache did not have

    def __call__(self, name: str) -> Packer:
        """Return the packer of a part of the model. A part packs its matrices in a fixed order, which numbers them."""
        numbers = count()

        def store(convert: Callable[[], Quantised]) -> Quantised:
            def counted() -> Quantised:
                self.converted += 1
                return convert()

            if self.source is None:
                return counted()
            return cached_arrays("weights", [self._key, name, next(numbers)], counted, safetensors.torch)

        return partial(int8, store=store, may_copy=self.may_copy)

    @cached_property
    def _key(self) -> object:
        return [self.source, release_digest("kernels"), cpu_has("vnni")]
