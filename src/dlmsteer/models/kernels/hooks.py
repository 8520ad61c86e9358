"""How a forward pass reaches inside a stock model: its attention, its layers' outputs and its output head's input.

The hooks are installed once. They read the calling thread's own `Pass`, and with none the model behaves as it did.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from dlmsteer.models.kernels.packing import Packing
from dlmsteer.progress import Progress

ATTENTION = "dlmsteer_sdpa"
LayerVisitor = Callable[[int, Tensor], None]  # takes a layer's number and its output, which it may change in place


@dataclass
class Pass:
    wanted: tuple[Tensor, ...]  # the sequences and positions whose hidden states go on to the output head
    packing: Packing | None = None
    visit: LayerVisitor | None = None
    selected: bool = False  # whether the hook has cut the states to those wanted. OPT bypasses its trunk, and the hook
    progress: Progress = field(default_factory=lambda: Progress("A long pass of the model", "layers"))


_CURRENT: ContextVar[Pass | None] = ContextVar("dlmsteer pass", default=None)


@contextmanager
def passing(current: Pass) -> Iterator[Pass]:
    """Make the hooks follow `current` in this thread."""
    token = _CURRENT.set(current)
    try:
        yield current
    finally:
        _CURRENT.reset(token)


def install(trunk: Any, layers: torch.nn.ModuleList) -> None:
    """Hook a model's layers and its trunk, which is all but its output head. A copy of a hooked model is skipped."""
    hooks = [_select_wanted, *(partial(_visit_layer, number, len(layers)) for number in range(len(layers)))]
    for module, hook in zip([trunk, *layers], hooks, strict=True):
        if not getattr(module, "_dlmsteer_hook", False):
            module._dlmsteer_hook = True
            module.register_forward_hook(hook)


def _select_wanted(_module: Any, _arguments: Any, output: Any) -> None:
    """Cut the trunk's output down to [1, wanted, hidden], so that the output head runs on nothing else."""
    current = _CURRENT.get()
    if current:
        hidden = output.last_hidden_state
        output.last_hidden_state = hidden[tuple(index.to(hidden.device) for index in current.wanted)][None]
        current.selected = True


def _visit_layer(number: int, depth: int, _module: Any, _arguments: Any, output: Any) -> None:
    current = _CURRENT.get()
    if current:
        current.progress.update(number + 1, depth)
    if current and current.visit:
        current.visit(number, output[0] if isinstance(output, tuple) else output)


def _packing() -> Packing | None:
    current = _CURRENT.get()
    return current.packing if current else None


def attend(heads: Sequence[Tensor], batch: int, mask: Tensor | None, scale: float) -> Tensor:
    """Compute a fused layer's attention. `heads` has its queries, keys and values, [batch × length, heads, size]."""
    if packing := _packing():
        return packing.attend(heads[0], heads[1], heads[2], scale)
    queries, keys, values = (tensor.unflatten(0, (batch, -1)).transpose(1, 2) for tensor in heads)
    return scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True).transpose(1, 2)


def _attend_for_stock(
    module: torch.nn.Module, query: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Compute a stock layer's attention. Its queries, keys and values are [batch, heads, length, head size]."""
    if packing := _packing():
        query, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, keys, values))
        return packing.attend(query, keys, values, options.get("scaling"))[None], None
    return sdpa_attention_forward(module, query, keys, values, attention_mask, **options | {"is_causal": False})


def _mask(**options: Any) -> Tensor | None:
    """Always build a padded pass's mask. To find out that none is needed would make the host wait for the device."""
    if _packing():
        return None
    return sdpa_mask(**options | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


AttentionInterface.register(ATTENTION, _attend_for_stock)
AttentionMaskInterface.register(ATTENTION, _mask)
