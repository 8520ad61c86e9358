"""Tensor helpers that torch lacks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

_GROUP = 128  # columns that `top_few` takes as one at first


def true_indexes(wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's indexes where `wanted` is True, padded on the right, and a mask that is False on padding."""
    most = int(wanted.sum(dim=1).max())
    indexes = wanted.byte().argsort(dim=1, descending=True, stable=True)[:, :most]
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
    width = rows.shape[1]
    grouped = width - width % _GROUP
    if not rows.is_cpu or grouped <= count * _GROUP:
        return rows.topk(count)
    best_groups = rows[:, :grouped].unflatten(1, (-1, _GROUP)).amax(dim=2).topk(count).indices  # [rows, count]
    in_best_groups = (best_groups[:, :, None] * _GROUP + torch.arange(_GROUP)).flatten(1)
    ungrouped = torch.arange(grouped, width).expand(len(rows), -1)
    candidates = torch.cat([in_best_groups, ungrouped], dim=1)
    values, indexes = rows.gather(1, candidates).topk(count)
    return values, candidates.gather(1, indexes)


def by_length(items: Iterable[T], length: Callable[[T], int], tokens: int) -> Iterator[list[T]]:
    """Yield batches of similar length, each of at most so many `tokens` after padding. A longer item goes alone."""
    batch: list[T] = []
    for item in sorted(items, key=length):
        if batch and (len(batch) + 1) * length(item) > tokens:
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch
