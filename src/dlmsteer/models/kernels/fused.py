"""The transformer block of ModernBERT, and of Llama and its kin, in four matrix products and few other calls.

With a handful of tokens, a stock block spends as long on its hundred small calls as on its weights.
"""

import copy
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module

from dlmsteer.models.kernels import hooks
from dlmsteer.models.kernels.linear import Int8Weights, PackedLinear, Packer, cpu_can_pack, joined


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


# A packed copy of a model: the same stock model around packed blocks and a packed vocabulary projection.

_STAGES = 4
_MOST_THREADS = 8

Packers = Callable[[str], Packer]  # by the name of the part to pack
Reopen = Callable[[], Any]  # maps the module's checkpoint anew


def packed_copy(module: Any, packers: Packers, *, fuse: bool = False, reopen: Reopen | None = None) -> Any:
    """Return a copy that shares all weights but the packed ones, or `module` itself if it is not on an x86 CPU.

    `fuse` replaces whole blocks where it can. Those take their attention from `hooks`. Beside int8 weights, the rest
    is computed in float32.
    """
    on_cpu = all(each.is_cpu for each in module.parameters())
    if not (on_cpu and cpu_can_pack()) or getattr(module, "is_quantized", False):
        return module
    packed = shallow_copy(module)
    if isinstance(packers, Int8Weights):
        shrink_to_int8(packed, reopen or (lambda: module), packers, fuse=fuse)
    else:
        _replace(packed, packed, _packable(packed, fuse), packers)
    return packed


def shallow_copy(module: Any, dtype: torch.dtype | None = None) -> Any:
    """Return a copy that shares the buffers, and the weights too unless they must be converted to `dtype`."""
    weights = {id(each): torch.nn.Parameter(each.to(dtype), requires_grad=False) for each in module.parameters()}
    return copy.deepcopy(module, {**weights, **{id(each): each for each in module.buffers()}})


def shrink_to_int8(module: Any, reopen: Reopen, weights: Int8Weights, *, fuse: bool) -> None:
    """Make the module int8 in place, computing the rest in float32.

    What has been read of a mapped file stays in memory until all of it is let go. So once weights have been read, the
    next part comes from a copy that `reopen` maps anew.
    """
    names, source, converted = _packable(module, fuse), module, 0
    first, rest = names[-1:], names[:-1]  # `module` stays mapped, so it gives only enough to show a cold cache
    for stage in (first, *(rest[start::_STAGES] for start in range(_STAGES))):
        if weights.converted > converted:
            source, converted = reopen(), weights.converted
        _replace(module, source, stage, weights)
    module.float()


def _packable(module: Any, fuse: bool) -> list[str]:
    """Name the blocks that can be fused, the other blocks' linear layers, and those of a language model's head."""
    parts = set() if module.get_output_embeddings() is None else {*module.modules()} - {*module.base_model.modules()}
    parts.add(module.get_output_embeddings())
    for block in chain(*(each for each in module.modules() if isinstance(each, torch.nn.ModuleList))):
        parts |= {block} if fuse and can_fuse(block) else set(block.modules())
    named = [(name, part) for name, part in module.named_modules() if part in parts]
    packable = [name for name, part in named if isinstance(part, torch.nn.Linear) or (fuse and can_fuse(part))]
    return packable[::-1]  # the projection is the largest, so it should not be left for last


def _replace(module: Any, source: Any, names: Sequence[str], packers: Packers) -> None:
    def packed(name: str) -> torch.nn.Module:
        part, pack = source.get_submodule(name), packers(name)
        return PackedLinear(part, pack) if isinstance(part, torch.nn.Linear) else FusedLayer(part, pack)

    # Packing takes one core. torch warns that it will drop the tensor type that FBGEMM's int8 needs.
    threads = min(_MOST_THREADS, torch.get_num_threads())
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(threads) as pool:
        for name, part in zip(names, pool.map(packed, names), strict=True):
            module.set_submodule(name, part)
