"""Tensor helpers that torch lacks."""

from torch import Tensor


def true_indexes(wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's indexes where `wanted` is True, padded on the right, and a mask that is False on padding."""
    indexes = wanted.byte().argsort(dim=1, descending=True, stable=True)[:, : int(wanted.sum(dim=1).max())]
    return indexes, wanted.gather(1, indexes)
