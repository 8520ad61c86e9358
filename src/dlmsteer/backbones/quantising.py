"""Making a model's linear layers smaller or faster."""

import copy
import math
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from dlmsteer.backbones.tensors import largest_size
from dlmsteer.errors import InputError, require_extra

QUANTISED = ("int8", "int4")
_ROTATION = 64  # features that are rotated together
_STAGES, _PART_ROWS = 4, 64


def storage_scheme(dtype: str, device: torch.device) -> Any:
    """Return torchao's config for holding the weights in eight or four bits, which saves memory."""
    require_extra("torchao", "gpu")
    from torchao import quantization

    if dtype == "int8":
        return quantization.Int8WeightOnlyConfig()
    if device.type != "cuda":
        raise InputError("int4 needs a CUDA device. Try --dtype int8.")
    return quantization.Int4WeightOnlyConfig(group_size=128, int4_packing_format="tile_packed_to_4d")


def cpu_has_int8() -> bool:
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx2_supported()


def int8_twin(module: Any) -> Any:
    """Return a copy whose blocks and vocabulary projection multiply in int8, or `module` where that is no faster.

    The two share all other weights.
    """
    if module.device.type != "cpu" or not cpu_has_int8() or getattr(module, "is_quantized", False):
        return module
    twin = copy.deepcopy(module, {id(each): each for each in chain(module.parameters(), module.buffers())})
    _replace_linears(twin, twin, _linears(twin))
    return twin


def shrink_to_int8(module: Any, reopen: Callable[[], Any]) -> None:
    """Make the module its own int8 twin, computing the rest in float32.

    What has been read of a mapped file stays in memory until all of it is let go. So the weights are read a part at a
    time, each from a copy that `reopen` maps anew.
    """
    names = _linears(module)
    for stage in range(_STAGES):
        _replace_linears(module, reopen(), names[stage::_STAGES])
    module.float()


def _linears(module: Any) -> list[str]:
    blocks = {part for each in module.modules() if isinstance(each, torch.nn.ModuleList) for part in each.modules()}
    blocks.add(module.get_output_embeddings())
    return [name for name, part in module.named_modules() if isinstance(part, torch.nn.Linear) and part in blocks]


def _replace_linears(module: Any, source: Any, names: Sequence[str]) -> None:
    # Packing takes one core. torch warns that it will drop the tensor type that `_fbgemm` needs.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(min(4, torch.get_num_threads())) as pool:
        for name, twin in zip(names, pool.map(_Int8Linear, map(source.get_submodule, names)), strict=True):
            module.set_submodule(name, twin)


class _Int8Linear(torch.nn.Module):
    """A scale for each token and each output, so that no row of a batch affects another.

    torchao's own CPU path has the same arithmetic, but sums the weights anew in every call and so gains nothing.
    """

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        has_vnni = torch.cpu._is_vnni_supported()
        kernel = _onednn if has_vnni or not hasattr(torch, "_make_per_channel_quantized_tensor") else _fbgemm
        # Without VNNI, pairs of products are added in 16 bits, which only 7-bit weights cannot overflow.
        self.bias, self.multiply = linear.bias, kernel(*_quantised(linear.weight, 127 if has_vnni else 64))

    def forward(self, inputs: Tensor) -> Tensor:
        rotated = _rotated(inputs)
        scales = _scales(rotated, 127)
        product = self.multiply(rotated.div_(scales)).mul_(scales).to(inputs.dtype)
        return product if self.bias is None else product.add_(self.bias)


def _quantised(weight: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """Return whole numbers and each output's scale. Large temporaries would leave holes in the heap, so go by parts."""
    numbers, scales = torch.empty(weight.shape, dtype=torch.int8), torch.empty(len(weight), 1)
    for start in range(0, len(weight), _PART_ROWS):
        part = slice(start, start + _PART_ROWS)
        rotated = _rotated(weight[part])
        scales[part] = _scales(rotated, largest)
        numbers[part] = rotated.div_(scales[part]).round_()
    return numbers, scales[:, 0]


# A kernel packs weights [outputs, inputs] and their scales. Its product takes float32 values from -127 to 127.
Product = Callable[[Tensor], Tensor]


def _onednn(weights: Tensor, scales: Tensor) -> Product:
    packed, zeros = torch.ops.onednn.qlinear_prepack(weights, None), torch.zeros(len(weights), dtype=torch.long)
    # This undoes the inputs' offset. Given that as a zero point, oneDNN would add up the weights on every call.
    correction = -128 * weights.sum(dim=1) * scales

    def product(inputs: Tensor) -> Tensor:
        unsigned = inputs.add_(128.5).int().byte()  # rounds down, and is faster than one cast
        return torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 0, packed, scales, zeros, correction, 1.0, 0, torch.float32, "none", [], ""
        )

    return product


def _fbgemm(weights: Tensor, scales: Tensor) -> Product:
    """With AVX2 alone, this is several times as fast as oneDNN for a few rows."""
    zeros = torch.zeros(len(weights), dtype=torch.long)
    packed = torch.ops.quantized.linear_prepack(
        torch._make_per_channel_quantized_tensor(weights, scales.double(), zeros, 0)
    )
    return lambda inputs: torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32(inputs, 1.0, 128, packed)


def _rotated(rows: Tensor) -> Tensor:
    """Spread outliers over their neighbours, as QuaRot does. With both sides rotated alike, products are unchanged."""
    size = math.gcd(rows.shape[-1], _ROTATION)
    return (rows.float().reshape(-1, size) @ _hadamard(size)).view(rows.shape)


@cache
def _hadamard(size: int) -> Tensor:
    """Sylvester's orthogonal matrix, for a power of two."""
    return torch.ones(1, 1) if size == 1 else torch.kron(torch.tensor([[1, 1], [1, -1]]) / 2**0.5, _hadamard(size // 2))


def _scales(rows: Tensor, largest: int) -> Tensor:
    return largest_size(rows).float().clamp_(min=1e-20).div_(largest)


def compile_feed_forward(layers: torch.nn.ModuleList) -> None:
    """Attention stays as it is, since its cache changes shape at every step."""
    for layer in layers:
        for name, part in layer.named_children():
            if name in ("mlp", "intermediate", "output"):
                part.compile(dynamic=True)
