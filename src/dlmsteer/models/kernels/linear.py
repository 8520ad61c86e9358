"""Linear layers for an x86 CPU, whose weights are laid out once in the order that the kernel reads them.

A stock layer does that anew in every call, which is most of its time when it has few tokens. All of torch's private
kernels are called from this file and from `int8`, and each only once it has been seen to work.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dlmsteer.models.kernels.cpu import Product, works

_PART_ROWS = 64
_PART_OUTPUTS = 8192
_HALF_STEP = 2.0**-24  # float16's smallest. A weight that is off by less is within float32's own error of a sum

# It takes weights [outputs, inputs] that read one input, and keeps no reference to them. The outputs lie side by side.
Packer = Callable[..., Product]


def joined(pack: Packer, *linears: torch.nn.Linear) -> Product:
    """Pack layers that read one input as one, whose output is theirs side by side."""
    multiply = _in_parts(pack, [each.weight for each in linears])
    if linears[0].bias is None:
        return multiply
    bias = torch.cat([each.bias for each in linears])
    return lambda inputs: multiply(inputs).add_(bias)


def _in_parts(pack: Packer, weights: Sequence[Tensor]) -> Product:
    """A vocabulary's weights outgrow the processor's caches, and pack nearly three times as fast in parts."""
    if sum(map(len, weights)) <= 2 * _PART_OUTPUTS:
        return pack(*weights)
    parts = [pack(part) for weight in weights for part in weight.split(_PART_OUTPUTS)]
    return lambda inputs: torch.cat([multiply(inputs) for multiply in parts], dim=-1)


class PackedLinear(torch.nn.Module):
    """Takes a stock linear layer's place."""

    def __init__(self, stock: torch.nn.Linear, pack: Packer) -> None:
        super().__init__()
        self.multiply = joined(pack, stock)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.multiply(inputs)


def cpu_can_pack() -> bool:
    """Say whether this is an x86 CPU that the kernels are for. Where it is not, models keep their stock layers."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def exact(*weights: Tensor) -> Product:
    """Lose no precision. Weights that were trained in 16 bits still fit in 16, and so are read twice as fast."""
    weight = torch.cat(weights)
    is_float32 = weight.dtype == torch.float32
    if is_float32 and all(map(_fits_in_half, weight.split(_PART_ROWS))) and works(_fbgemm_half, weight.dtype):
        return _fbgemm_half(weight)
    is_supported = is_float32 or (weight.dtype == torch.bfloat16 and _onednn_has_bfloat16())
    if is_supported and works(_onednn_float, weight.dtype):
        return _onednn_float(weight)
    return lambda inputs: torch.nn.functional.linear(inputs, weight)


def half(*weights: Tensor) -> Product:
    """Round float32 weights to float16, which is eight times as fine as bfloat16. The arithmetic stays in float32."""
    if weights[0].dtype == torch.float32 and works(_fbgemm_half, torch.float32):
        return _fbgemm_half(torch.cat(weights))
    return exact(*weights)


def _fits_in_half(weight: Tensor) -> bool:
    return bool((weight - weight.half()).abs_().max() < _HALF_STEP)


def _onednn_has_bfloat16() -> bool:
    return getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)()


def _onednn_float(weight: Tensor) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)  # laid out for about so many tokens
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed, None, "none", [], "")


def _fbgemm_half(weight: Tensor) -> Product:
    packed = torch.ops.quantized.linear_prepack_fp16(weight, None)
    return lambda inputs: torch.ops.quantized.linear_dynamic_fp16(inputs, packed)
