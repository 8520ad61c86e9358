"""A key-value cache for two-way attention, through transformers' attention interface."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

ATTENTION = "dlmsteer_sdpa"


class BlockCache:
    """Keys and values of a whole sequence, so that later passes need only compute the block being written.

    The first pass covers every column and fills the cache. Later passes cover `columns`, and overwrite their
    keys and values. The other columns do not see what has changed since, so this is an approximation.
    """

    def __init__(self, columns: Tensor) -> None:
        self.columns = columns  # [batch, width]; a row may repeat a column to fill its width
        self.layers: dict[int, tuple[Tensor, Tensor, Tensor | None]] = {}  # keys, values and mask
        self._calls = 0

    def start_pass(self) -> bool:
        """Return whether the coming pass may be partial."""
        self._calls = 0
        return bool(self.layers)

    def keep(self, rows: Tensor) -> None:
        self.columns = self.columns[rows]
        for layer, (keys, values, mask) in self.layers.items():
            here = rows.to(keys.device)
            self.layers[layer] = keys[here], values[here], None if mask is None else mask[here]

    def merge(self, keys: Tensor, values: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Take the next layer's fresh keys and values, and return all that its queries attend to."""
        layer = self._calls
        self._calls += 1
        columns = self.columns.to(keys.device)[:, None, :, None]
        if layer not in self.layers:
            # The model's own mask knows about padding and local windows; keep the rows for our queries.
            own = None if mask is None else mask.expand(len(keys), -1, -1, -1).take_along_dim(columns, dim=2)
            self.layers[layer] = keys.contiguous(), values.contiguous(), own
            return keys, values, mask
        all_keys, all_values, own = self.layers[layer]
        index = columns.expand_as(keys)
        return all_keys.scatter_(2, index, keys), all_values.scatter_(2, index, values), own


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
        keys, values, attention_mask = block_cache.merge(keys, values, attention_mask)
    return sdpa_attention_forward(module, query, keys, values, attention_mask, **options | {"is_causal": False})


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)
