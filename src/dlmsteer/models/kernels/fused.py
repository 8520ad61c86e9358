"""Packed copies of a model: the same stock model, around fused layers and a packed output head.

With a handful of tokens, a stock layer spends as long on its hundred small calls as on its weights. A fused one, for
ModernBERT or for Llama and its kin, makes four matrix products and few other calls.
"""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module

from dlmsteer.memory import release_free_memory
from dlmsteer.models.kernels import hooks
from dlmsteer.models.kernels.linear import (
    Int8Weights,
    PackedLinear,
    Packer,
    cpu_can_pack,
    joined,
    side_by_side,
    widened,
)
from dlmsteer.progress import Progress

Packers = Callable[[str], Packer]  # by the name of the part to pack
Reopen = Callable[[], Any]  # maps the module's checkpoint anew

_MODERNBERT = "ModernBertEncoderLayer"
_LLAMAS = [f"{name}DecoderLayer" for name in ("Granite", "SmolLM3", "Llama", "Mistral", "Qwen2")]
_STAGE_BYTES = 2**30  # of a checkpoint, in memory at once while it is converted. A layer of a 7B model has half as many
_MOST_THREADS = 8


class FusedLayer(Module):
    """Takes a stock transformer layer's place. It copies the norms, which would else keep the checkpoint mapped."""

    def __init__(self, stock: Any, pack: Packer) -> None:
        super().__init__()
        if type(stock).__name__ == _MODERNBERT:
            attention = stock.attn
            matrices = [attention.Wqkv], [attention.Wo], [stock.mlp.Wi], [stock.mlp.Wo]
            self.attention_norm = deepcopy(stock.attn_norm)
            self.mlp_norm = deepcopy(stock.mlp_norm)
            self.activation = stock.mlp.act
            self.scale = attention.head_dim**-0.5
        else:
            attention = stock.self_attn
            projections = [attention.q_proj, attention.k_proj, attention.v_proj]
            matrices = projections, [attention.o_proj], [stock.mlp.gate_proj, stock.mlp.up_proj], [stock.mlp.down_proj]
            self.attention_norm = _rms_norm(stock.input_layernorm)
            self.mlp_norm = _rms_norm(stock.post_attention_layernorm)
            self.activation = stock.mlp.act_fn
            self.scale = attention.scaling
        self.qkv, self.attention_output, self.gate_up, self.down = (joined(pack, *linears) for linears in matrices)
        self.attention_type = getattr(stock, "attention_type", None)  # the trunk picks a layer's mask by this
        self.is_rotary = bool(getattr(attention, "use_rope", True))
        self.residual = getattr(stock, "residual_multiplier", 1.0)  # the weight of what each half adds
        self.head_size = attention.head_dim
        all_heads = sum(linear.out_features for linear in matrices[0]) // self.head_size
        query_heads = matrices[1][0].in_features // self.head_size
        key_heads = (all_heads - query_heads) // 2
        self.heads = query_heads, key_heads, key_heads

    def forward(
        self, hidden: Tensor, attention_mask: Tensor | None, position_embeddings: tuple[Tensor, Tensor], **_: Any
    ) -> Tensor:
        """Add the attention, and then the gated MLP, to `hidden` [batch, length, hidden size]."""
        batch, length = hidden.shape[:2]
        qkv = self.qkv(self.attention_norm(hidden)).view(batch * length, sum(self.heads), self.head_size)
        if self.is_rotary:
            queries_and_keys = qkv.narrow(1, 0, sum(self.heads[:2]))
            _apply_rope(queries_and_keys, *_signed_angles(*position_embeddings))
        attended = hooks.attend(qkv.split_with_sizes(self.heads, 1), batch, attention_mask, self.scale)
        hidden = hidden.add(self.attention_output(attended.reshape(batch, length, -1)), alpha=self.residual)
        gate, up = self.gate_up(self.mlp_norm(hidden)).chunk(2, dim=-1)
        return hidden.add_(self.down(self.activation(gate).mul_(up)), alpha=self.residual)


def _apply_rope(heads: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Apply rotary position embeddings in place: heads = heads · cos + rotate_half(heads) · sin (Su et al. 2021)."""
    partners = heads.roll(heads.shape[-1] // 2, -1)  # rotate_half, whose minus sign is in `sin`
    heads.mul_(cos).addcmul_(partners, sin)


@lru_cache(2)  # by identity. A pass's layers all get the same tensors, or one of two pairs
def _signed_angles(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Return RoPE's cos and sin as [tokens, 1, head size], with the first half of sin negated."""
    first, second = sin.chunk(2, dim=-1)
    return cos.flatten(0, 1)[:, None], torch.cat([-first, second], dim=-1).flatten(0, 1)[:, None]


def _rms_norm(stock: Any) -> Module:
    norm = torch.nn.RMSNorm(len(stock.weight), eps=stock.variance_epsilon)
    norm.weight = deepcopy(stock.weight)
    return norm


class WidenedEmbedding(Module):
    """Takes a stock embedding's place. It makes only the rows that are looked up float32, so the rest stay on disk."""

    def __init__(self, stock: torch.nn.Embedding) -> None:
        super().__init__()
        self.table = stock.weight.data

    def forward(self, tokens: Tensor) -> Tensor:
        return self.table[tokens].float()

    @cached_property
    def weight(self) -> Tensor:
        return self.table.float()


def can_pack(module: Any) -> bool:
    """Say whether a module lies on an x86 CPU, and is not quantised already."""
    on_cpu = all(weight.is_cpu for weight in module.parameters())
    return on_cpu and cpu_can_pack() and not getattr(module, "is_quantized", False)


def packed_copy(module: Any, packers: Packers, *, fuse: bool = False, reopen: Reopen | None = None) -> Any:
    """Return a copy that shares all weights but the packed ones.

    `fuse` replaces whole layers where it can. Those take their attention from `hooks`.
    """
    packed = shallow_copy(module)
    if isinstance(packers, Int8Weights):
        shrink_to_int8(packed, reopen or (lambda: module), packers, fuse=fuse)
    else:
        _replace(packed, packed, _packable(packed, fuse), packers)
    return packed


def fused_copy(module: Any) -> Any:
    """Return a copy with fused layers that shares all weights, for a GPU, where a small pass is bound by launches."""
    fused = shallow_copy(module)
    for name, layer in module.named_modules():
        if can_fuse(layer):
            fused.set_submodule(name, FusedLayer(layer, side_by_side))
    return fused


def can_fuse(layer: Module) -> bool:
    return type(layer).__name__ in (_MODERNBERT, *_LLAMAS)


def widened_copy(module: Any) -> Any:
    """Return a copy that computes in float32, but shares the module's 16-bit matrices."""
    return _in_float32(packed_copy(module, lambda _: widened))


def _in_float32(module: Any) -> Any:
    """Convert what has not been packed, but for the embeddings, which would take gigabytes."""
    embeddings = module.get_input_embeddings()
    if type(embeddings) is torch.nn.Embedding and embeddings.weight.dtype != torch.float32:
        name = next(name for name, part in module.named_modules() if part is embeddings)
        module.set_submodule(name, WidenedEmbedding(embeddings))
    return module.float()


def shallow_copy(module: Any, dtype: torch.dtype | None = None) -> Any:
    """Return a copy that shares the buffers, and the weights too unless they must be converted to `dtype`."""
    weights = {id(weight): torch.nn.Parameter(weight.to(dtype), requires_grad=False) for weight in module.parameters()}
    buffers = {id(buffer): buffer for buffer in module.buffers()}
    return deepcopy(module, memo={**weights, **buffers})


def shrink_to_int8(module: Any, reopen: Reopen, weights: Int8Weights, *, fuse: bool) -> None:
    """Make the module's matrices int8 in place, and the rest float32.

    What has been read of a mapped file stays in memory until all of it is let go. So this goes in stages, and after a
    stage that had to read weights, the next takes them from a copy that `reopen` maps anew.
    """
    parts = _packable(module, fuse)
    total = len(parts)
    progress = Progress("Preparing the weights in int8", "parts")
    source = module
    stage = parts[-1:]  # `module` stays mapped, so it gives only enough to show a cold cache
    while stage:
        converted = weights.converted
        _replace(module, source, stage, weights)
        parts = [name for name in parts if name not in stage]
        progress.update(total - len(parts), total)
        stage = parts[:_MOST_THREADS]
        if parts and weights.converted > converted:
            source = reopen()
            release_free_memory()
            sizes = (sum(weight.nbytes for weight in source.get_submodule(name).parameters()) for name in parts)
            stage = parts[: max(1, sum(size <= _STAGE_BYTES for size in accumulate(sizes)))]
    _in_float32(module)


def _packable(module: Any, fuse: bool) -> list[str]:
    """Name the layers that can be fused, and the linear modules of the other layers and of a language model's head."""
    parts = set()
    if module.get_output_embeddings() is not None:
        parts = {module.get_output_embeddings()} | (set(module.modules()) - set(module.base_model.modules()))
    fused = set()
    for layers in module.modules():
        for layer in layers if isinstance(layers, torch.nn.ModuleList) else ():
            if fuse and can_fuse(layer):
                fused.add(layer)
            else:
                parts.update(layer.modules())
    packable = fused | {part for part in parts if isinstance(part, Linear)}
    names = [name for name, part in module.named_modules() if part in packable]
    return names[::-1]  # the output head is the largest, so it should not be left for last


def _replace(module: Any, source: Any, names: Sequence[str], packers: Packers) -> None:
    """Put packed forms of the named parts of `source` into `module`, on several threads."""

    def packed(name: str) -> Module:
        part = source.get_submodule(name)
        return PackedLinear(part, packers(name)) if isinstance(part, Linear) else FusedLayer(part, packers(name))

    threads = min(_MOST_THREADS, torch.get_num_threads())
    # torch warns that it will drop the tensor type that FBGEMM's int8 needs.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(threads) as pool:
        for name, part in zip(names, pool.map(packed, names), strict=True):
            module.set_submodule(name, part)
