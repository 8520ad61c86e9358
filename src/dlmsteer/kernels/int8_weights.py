"""A checkpoint's weights in int8. They are converted once, and from then on mapped from the cache."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count

import safetensors.torch

from dlmsteer.files.caching import cached_arrays
from dlmsteer.kernels.cpu import cpu_has
from dlmsteer.kernels.int8 import Quantised, int8
from dlmsteer.kernels.linear import Packer

VERSION = 1  # raise it when the stored numbers change, or the order in which a part packs its matrices


@dataclass
class Int8Weights:
    source: object = None  # JSON data that differs whenever the weights do. None: they are not cached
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
            key = [self.source, VERSION, cpu_has("vnni"), name, next(numbers)]
            return cached_arrays("weights", key, counted, safetensors.torch)

        return partial(int8, store=store)
