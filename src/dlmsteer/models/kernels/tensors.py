"""Tensor helpers that torch lacks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

_GROUP = 128


def true_indexes(wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's indexes where `wanted` is True, padded on the right, and a mask that is False on padding."""
    indexes = wanted.byte().argsort(dim=1, descending=True, stable=True)[:, : int(wanted.sum(dim=1).max())]
    return indexes, wanted.gather(1, indexes)


def padded(rows: Sequence[Sequence[int]], filler: int) -> Tensor:
    """Stack rows of integers, padded on the right."""
    width = max(map(len, rows))
    return torch.tensor([[*row, *[filler] * (width - len(row))] for row in rows], dtype=torch.long)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a host tensor to a device. On CUDA, the host does not wait for the work already queued there."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def download(*tensors: Tensor) -> list[list[Any]]:
    """Fetch vectors of any types in one transfer, since on a GPU each transfer waits for all the work before it."""
    parts = [tensor.contiguous().view(torch.uint8) for tensor in tensors]
    fetched = torch.cat(parts).cpu().split([len(part) for part in parts])
    return [part.clone().view(tensor.dtype).tolist() for part, tensor in zip(fetched, tensors, strict=True)]


def top_few(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `topk`, and faster on a CPU: it looks only into the groups of columns that have the largest maxima."""
    whole = rows.shape[1] - rows.shape[1] % _GROUP
    if not rows.is_cpu or whole <= count * _GROUP:
        return rows.topk(count)
    groups = rows[:, :whole].unflatten(1, (-1, _GROUP)).amax(dim=2).topk(count).indices
    inside = (groups[:, :, None] * _GROUP + torch.arange(_GROUP)).flatten(1)
    columns = torch.cat([inside, torch.arange(whole, rows.shape[1]).expand(len(rows), -1)], dim=1)
    best, places = rows.gather(1, columns).topk(count)
    return best, columns.gather(1, places)


# Batches of similar length, which waste little on padding.

T = TypeVar("T")


def by_length(
    items: Iterable[T], length: Callable[[T], int], tokens: int, rows: int | None = None
) -> Iterator[list[T]]:
    """Yield batches of so many `rows`, or else of at most so many `tokens` after padding. A longer item goes alone."""
    batch: list[T] = []
    for item in sorted(items, key=length):
        if batch and (len(batch) == rows if rows else (len(batch) + 1) * length(item) > tokens):
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch
