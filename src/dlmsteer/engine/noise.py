"""Random numbers that are a pure function of a sequence's seed, a position and a token.

With no generator state, a sequence's draws cannot depend on its batch-mates or on what ran before.
"""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

# The constants of SplitMix64 (Steele, Lea and Flood 2014), as signed integers.
_GAMMA, _FIRST, _SECOND = (value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def sequence_key(seed: Sequence[int]) -> Tensor:
    digest = hashlib.blake2b(" ".join(map(str, seed)).encode(), digest_size=8).digest()
    return torch.tensor(int.from_bytes(digest, signed=True))


def derive(keys: Tensor, counters: Tensor | int) -> Tensor:
    """Return an independent key for each pair of key and counter, which broadcast."""
    mixed = keys + (torch.as_tensor(counters) + 1) * _GAMMA
    mixed = (mixed ^ _shift(mixed, 30)) * _FIRST
    mixed = (mixed ^ _shift(mixed, 27)) * _SECOND
    return mixed ^ _shift(mixed, 31)


def uniform(keys: Tensor) -> Tensor:
    """Map keys to float32 in (0, 1), with full precision near 0."""
    return (_shift(keys, 1).float() * 2.0**-63).clamp(2.0**-63, 1 - 2.0**-24)


def _shift(values: Tensor, bits: int) -> Tensor:
    return (values >> bits) & (2 ** (64 - bits) - 1)
