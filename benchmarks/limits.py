"""What this processor can do at best, and how much of it a run asks for."""

import time
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch

from dlmsteer.models.hardware import cpu_has
from dlmsteer.models.kernels import linear


@dataclass
class Demand:
    """Of the products with int8 weights, in the blocks and the vocabulary projection."""

    operations: int = 0
    bytes_read: int = 0


def least_seconds(work, times=10):
    found = []
    for _ in range(times):
        start = time.perf_counter()
        work()
        found.append(time.perf_counter() - start)
    return min(found)


def peak_operations():
    """Return the best rate of a large int8 product, from the kernel alone."""
    kernel = linear.in_place if cpu_has("vnni") else linear.laid_out
    product = kernel(torch.ones(2048, 2048, dtype=torch.int8), torch.ones(2048))
    inputs = torch.zeros(2048, 2048)
    return 2 * 2048**3 / least_seconds(lambda: product(inputs))


def peak_bandwidth():
    """Return the bytes a second at which all threads read an array far larger than the caches."""
    array = torch.ones(2**28)
    return array.nbytes / least_seconds(array.sum)


@contextmanager
def counting(backbone):
    """Yield the demand of the passes of `backbone.int8`, as they are made."""
    demand, predict = Demand(), backbone.int8.predict
    blocks = sum(each.numel() for each in backbone.layers.parameters())
    projection = backbone.stored.get_output_embeddings().weight.numel()

    def counted(queries):
        demand.operations += 2 * sum(blocks * len(each.computed) + projection * len(each.predicted) for each in queries)
        demand.bytes_read += blocks + projection
        return predict(queries)

    with patch.object(backbone.int8, "predict", counted):
        yield demand


def share_of_products(demand, seconds):
    peak = peak_operations()
    return f"{demand.operations / seconds / peak:.0%} of the matrix-product peak, {peak / 1e9:.0f} GOP/s"


def share_of_bandwidth(demand, seconds):
    peak = peak_bandwidth()
    return f"{demand.bytes_read / seconds / peak:.0%} of the memory bandwidth, {peak / 1e9:.0f} GB/s"
