"""The transformer block of ModernBERT, and of Llama and its kin, in four matrix products and few other calls.

With a handful of tokens, a stock block spends as long on its hundred small calls as on its weights.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module

from dlmsteer.models.kernels import hooks
from dlmsteer.models.kernels.linear import Packer, joined


@dataclass(frozen=True)
class _Parts:
    """A stock block's parts. Each list holds the layers that read one input, in the order of their outputs."""

    attention_norm: Module
    queries_keys_values: list[Linear]
    attention_output: Linear
    mlp_norm: Module
    gate_up: list[Linear]
    activation: Module
    down: Linear
    head_size: int
    scale: float  # of the attention scores
    is_rotary: bool = True
    residual: float = 1.0  # the weight of what each half adds to the residual stream


class FusedLayer(Module):
    def __init__(self, stock: Any, pack: Packer) -> None:
        super().__init__()
        parts = _READERS[type(stock).__name__](stock)
        self.attention_type = getattr(stock, "attention_type", None)  # the trunk picks a layer's mask by this
        # A norm that was not copied would keep all of its checkpoint mapped.
        self.attention_norm, self.mlp_norm = deepcopy(parts.attention_norm), deepcopy(parts.mlp_norm)
        self.activation = parts.activation
        self.queries_keys_values = joined(pack, *parts.queries_keys_values)
        self.attention_output = joined(pack, parts.attention_output)
        self.gate_up, self.down = joined(pack, *parts.gate_up), joined(pack, parts.down)
        self.head_size, self.scale = parts.head_size, parts.scale
        self.is_rotary, self.residual = parts.is_rotary, parts.residual
        query_heads = parts.attention_output.in_features // parts.head_size
        key_heads = (sum(each.out_features for each in parts.queries_keys_values) // parts.head_size - query_heads) // 2
        self.heads = query_heads, key_heads, key_heads

    def forward(
        self, hidden: Tensor, attention_mask: Tensor | None, position_embeddings: tuple[Tensor, Tensor], **_: Any
    ) -> Tensor:
        projected = self.queries_keys_values(self.attention_norm(hidden))
        projected = projected.view(-1, sum(self.heads), self.head_size)  # [tokens, all heads, head size]
        if self.is_rotary:
            _turn(projected.narrow(1, 0, sum(self.heads[:2])), *_angles(*position_embeddings))
        batch, length = hidden.shape[:2]
        attended = hooks.attend(projected.split_with_sizes(self.heads, 1), batch, attention_mask, self.scale)
        hidden = hidden.add(self.attention_output(attended.reshape(batch, length, -1)), alpha=self.residual)
        gate, up = self.gate_up(self.mlp_norm(hidden)).chunk(2, dim=-1)
        return hidden.add_(self.down(self.activation(gate).mul_(up)), alpha=self.residual)


def can_fuse(layer: Module) -> bool:
    return type(layer).__name__ in _READERS


def _turn(heads: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Turn each pair of features, half a head apart, by its position's angle (Su et al. 2021), in place."""
    partners = heads.roll(heads.shape[-1] // 2, -1)
    heads.mul_(cos).addcmul_(partners, sin)


@lru_cache(2)  # by identity. A pass's layers all get the same tensors, or one of two pairs
def _angles(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Return them as [tokens, 1, head size], with the sign that the first feature of a pair needs."""
    first, second = sin.chunk(2, dim=-1)
    return cos.flatten(0, 1)[:, None], torch.cat([-first, second], dim=-1).flatten(0, 1)[:, None]


def _modernbert(layer: Any) -> _Parts:
    return _Parts(
        attention_norm=deepcopy(layer.attn_norm),
        queries_keys_values=[layer.attn.Wqkv],
        attention_output=layer.attn.Wo,
        mlp_norm=deepcopy(layer.mlp_norm),
        gate_up=[layer.mlp.Wi],
        activation=layer.mlp.act,
        down=layer.mlp.Wo,
        head_size=layer.attn.head_dim,
        scale=layer.attn.head_dim**-0.5,
    )


def _llama(layer: Any) -> _Parts:
    attention, mlp = layer.self_attn, layer.mlp
    return _Parts(
        attention_norm=_rms_norm(layer.input_layernorm),
        queries_keys_values=[attention.q_proj, attention.k_proj, attention.v_proj],
        attention_output=attention.o_proj,
        mlp_norm=_rms_norm(layer.post_attention_layernorm),
        gate_up=[mlp.gate_proj, mlp.up_proj],
        activation=mlp.act_fn,
        down=mlp.down_proj,
        head_size=attention.head_dim,
        scale=attention.scaling,
        is_rotary=bool(getattr(attention, "use_rope", True)),
        residual=getattr(layer, "residual_multiplier", 1.0),
    )


def _rms_norm(stock: Any) -> Module:
    norm = torch.nn.RMSNorm(len(stock.weight), eps=stock.variance_epsilon)
    norm.weight = deepcopy(stock.weight)
    return norm


# By the stock block's class. The norms are copied, so that nothing holds on to the checkpoint's mapped file.
_READERS: dict[str, Callable[[Any], _Parts]] = {
    "ModernBertEncoderLayer": _modernbert,
    "GraniteDecoderLayer": _llama,
    "SmolLM3DecoderLayer": _llama,
    "LlamaDecoderLayer": _llama,
    "MistralDecoderLayer": _llama,
    "Qwen2DecoderLayer": _llama,
}
