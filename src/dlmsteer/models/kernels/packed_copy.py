"""A packed copy of a model: the same stock model around packed blocks and a packed vocabulary projection."""

import copy
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import torch

from dlmsteer.models.kernels.fused import FusedLayer, can_fuse
from dlmsteer.models.kernels.int8 import Int8Weights
from dlmsteer.models.kernels.linear import PackedLinear, Packer, cpu_can_pack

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
