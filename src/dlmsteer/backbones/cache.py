"""A key-value cache for two-way attention, through transformers' attention interface."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from dlmsteer.tensors import true_indexes, upload

ATTENTION = "dlmsteer_sdpa"


class BlockCache:
    """Keys and values of a whole sequence, so that a pass need only compute some of its columns.

    A pass overwrites the keys and values of the columns that it computes. The other columns do not see what has
    changed since their own pass, so this is an approximation.
    """

    def __init__(self, reaches: Sequence[int | None], shift: int, capacity: int, device: torch.device) -> None:
        """`reaches` holds each layer's local window, or None. `capacity` is the most columns there will be."""
        self._reaches, self._shift, self._capacity, self._device = reaches, shift, capacity, device
        self._layers: list[tuple[Tensor, Tensor]] = []  # keys and values, [batch, heads, capacity, size]
        self._masks: dict[int | None, tuple[slice, Tensor]] = {}
        self._calls = 0
        self._rows = torch.empty(0)
        self.columns = torch.empty(0)  # [batch, width]; a row may repeat a column to fill its width

    def select(self, rows: Tensor, wanted: Tensor, attention: Tensor) -> None:
        """Make later passes compute the `wanted` columns, and those that predict them. All three are on the host.

        `rows` numbers the pass's rows as they stood in the first pass, since finished ones drop out.
        """
        self._rows = upload(rows, self._device)
        needed = wanted.clone()
        needed[:, : wanted.shape[1] - self._shift] |= wanted[:, self._shift :]
        columns, real = true_indexes(needed)
        columns, length = torch.where(real, columns, columns[:, :1]), attention.shape[1]
        self.columns = upload(columns, self._device)
        for reach in set(self._reaches):  # a local layer reads only the keys that some query can reach
            span = length if reach is None else reach
            keys = slice(max(0, int(columns.min()) - span), min(length, int(columns.max()) + span + 1))
            near = (columns[:, :, None] - torch.arange(length)[keys]).abs() <= span
            self._masks[reach] = keys, upload((attention[:, None, keys] & near)[:, None], self._device)

    def merge(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Take the next layer's fresh keys and values, and return all that its queries attend to, with the mask."""
        layer, self._calls = self._calls, (self._calls + 1) % len(self._reaches)
        if layer == len(self._layers):
            shape = *keys.shape[:2], self._capacity, keys.shape[3]
            self._layers.append((keys.new_zeros(shape), values.new_zeros(shape)))
        (all_keys, all_values), (span, mask) = self._layers[layer], self._masks[self._reaches[layer]]
        rows, columns = self._rows.to(keys.device), self.columns.to(keys.device)
        all_keys[rows[:, None], :, columns] = keys.transpose(1, 2)
        all_values[rows[:, None], :, columns] = values.transpose(1, 2)
        read = slice(None) if len(rows) == len(all_keys) else rows  # a slice copies nothing
        return all_keys[read, :, span], all_values[read, :, span], mask.to(keys.device)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None,
    *,
    block_cache: BlockCache | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if block_cache is not None:
        keys, values, attention_mask = block_cache.merge(keys, values)
    return sdpa_attention_forward(module, query, keys, values, attention_mask, **options | {"is_causal": False})


def _mask(**options: Any) -> Tensor:
    """Always build the mask. To find out that none is needed would make the host wait for the device."""
    return sdpa_mask(**options | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, _mask)
