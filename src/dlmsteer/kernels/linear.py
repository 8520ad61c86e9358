"""Linear layers for an x86 CPU, whose weights are laid out once in the order that the kernel reads them.

A stock layer does that anew in every call, which is most of its time when it has few tokens. All of torch's private
kernels are called from this file, and only once `cpu_can_pack` has seen them work.
"""

import logging
import math
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from dlmsteer.errors import first_line

_ROTATION = 64  # features that are rotated together
_PART_ROWS = 64
_LARGEST = 127  # in int8
_PART_OUTPUTS = 8192
_HALF_STEP = 2.0**-24  # float16's smallest. A weight that is off by less is within float32's own error of a sum

Product = Callable[[Tensor], Tensor]
# It takes weights [outputs, inputs] that read one input, and keeps no reference to them. The outputs lie side by side.
Packer = Callable[..., Product]
Quantised = Mapping[str, Tensor]  # whole `numbers` [outputs, inputs], and their `scales` [outputs]
Store = Callable[[Callable[[], Quantised]], Quantised]  # gives what a function would, perhaps from disk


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
    """Say whether this is an x86 CPU on which the kernels work. Where it is not, models keep their stock layers."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")):
        return False
    try:
        with warnings.catch_warnings(action="ignore"):  # of deprecation
            self_test()
    except Exception as error:  # a private operator may go or change in any way
        message = "The fast CPU kernels do not work in torch %s, so the slower stock layers run. %s"
        logging.getLogger("dlmsteer").warning(message, torch.__version__, first_line(error))
        return False
    return True


def self_test() -> None:
    """Hold each kernel that this CPU would use to a plain product, and raise if one is missing or wrong."""
    generator = torch.Generator().manual_seed(0)
    weight, inputs = torch.randn(48, 128, generator=generator), torch.randn(1, 9, 128, generator=generator)
    expected = inputs.double() @ weight.double().T
    for pack, dtype, tolerance in [
        (exact, torch.float32, 1e-5),
        (exact, torch.bfloat16, 1e-2),
        (half, torch.float32, 1e-3),
        (int8, torch.float32, 3e-2),
    ]:
        found = pack(weight.to(dtype))(inputs.to(dtype))
        is_alike = (found.shape, found.dtype) == (expected.shape, dtype)
        if not (is_alike and (found - expected).norm() <= tolerance * expected.norm()):
            raise ArithmeticError(f"The {pack.__name__} product of {dtype} is wrong.")


def cpu_has(feature: str) -> bool:
    """Ask torch's private test for a set of instructions. If the test has gone, we do without them."""
    return getattr(torch.cpu, f"_is_{feature}_supported", lambda: False)()


def exact(*weights: Tensor) -> Product:
    """Lose no precision. Weights that were trained in 16 bits still fit in 16, and so are read twice as fast."""
    weight = torch.cat(weights)
    if weight.dtype == torch.float32 and all(map(_fits_in_half, weight.split(_PART_ROWS))):
        return _fbgemm_half(weight)
    if weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and _onednn_has_bfloat16()):
        return _onednn_float(weight)
    return lambda inputs: torch.nn.functional.linear(inputs, weight)


def half(*weights: Tensor) -> Product:
    """Round float32 weights to float16, which is eight times as fine as bfloat16. The arithmetic stays in float32."""
    return _fbgemm_half(torch.cat(weights)) if weights[0].dtype == torch.float32 else exact(*weights)


def int8(*weights: Tensor, store: Store = operator.call) -> Product:
    """Multiply float32 inputs in int8. Each token and each output has a scale, so no row of a batch affects another.

    torchao's own CPU path has the same arithmetic, but sums the weights anew in every call and so gains nothing.
    """
    rotation = _hadamard(math.gcd(weights[0].shape[1], _ROTATION))
    quantised = store(lambda: _quantised(weights, rotation, adds_pairs=not cpu_has("vnni")))
    multiply = int8_kernel()(quantised["numbers"], quantised["scales"])

    def product(inputs: Tensor) -> Tensor:
        rotated = _rotated(inputs, rotation)
        largest = rotated.abs().amax(-1, True)  # where this is 0, so is the result
        return multiply(rotated.div_(largest)).mul_(largest)

    return product


def int8_kernel() -> Callable[[Tensor, Tensor], Product]:
    """FBGEMM packs faster, and costs far less a call. But only oneDNN uses AMX, and FBGEMM's type is deprecated."""
    can_use_fbgemm = hasattr(torch, "_make_per_channel_quantized_tensor")
    return _fbgemm_int8 if can_use_fbgemm and not cpu_has("amx_tile") else _onednn_int8


def _fits_in_half(weight: Tensor) -> bool:
    return bool((weight - weight.half()).abs_().max() < _HALF_STEP)


def _quantised(weights: Sequence[Tensor], rotation: Tensor, *, adds_pairs: bool) -> Quantised:
    """Without VNNI, a kernel adds each two neighbours' products in 16 bits. So their sum too must fit in int8.

    Large temporaries would leave holes in the heap, so this goes by parts.
    """
    parts = [part for weight in weights for part in weight.split(_PART_ROWS)]
    sizes = list(map(len, parts))
    numbers, scales = torch.empty(sum(sizes), parts[0].shape[1], dtype=torch.int8), torch.empty(sum(sizes), 1)
    for part, own_numbers, own_scales in zip(parts, numbers.split(sizes), scales.split(sizes), strict=True):
        rotated = _rotated(part.float(), rotation)
        bounded = torch.cat([rotated, rotated[:, :-1:2] + rotated[:, 1::2]], dim=1) if adds_pairs else rotated
        own_scales[:] = bounded.abs().amax(dim=1, keepdim=True).clamp_(min=1e-20) / _LARGEST
        own_numbers[:] = rotated.div_(own_scales).round_()
    return {"numbers": numbers, "scales": scales[:, 0]}


def _rotated(rows: Tensor, rotation: Tensor) -> Tensor:
    """Spread outliers over their neighbours, as QuaRot does. With both sides rotated alike, products are unchanged."""
    return rows.reshape(-1, rotation.shape[0]).mm(rotation).view_as(rows)


@cache
def _hadamard(size: int) -> Tensor:
    """Sylvester's orthogonal matrix, for a power of two. At 64 its entries are exactly ±1/8, so no product rounds."""
    signs = torch.ones(1, 1)
    while len(signs) < size:
        signs = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), signs)
    return signs / math.sqrt(size)


def _onednn_has_bfloat16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _onednn_float(weight: Tensor) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)  # laid out for about so many tokens
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed, None, "none", [], "")


def _fbgemm_half(weight: Tensor) -> Product:
    packed = torch.ops.quantized.linear_prepack_fp16(weight, None)
    return lambda inputs: torch.ops.quantized.linear_dynamic_fp16(inputs, packed)


def _onednn_int8(weights: Tensor, scales: Tensor) -> Product:
    """Like `_fbgemm_int8`'s, the product takes float32 values from -1 to 1, and rounds them to steps of 1/127."""
    packed, zeros = torch.ops.onednn.qlinear_prepack(weights, None), torch.zeros(len(weights), dtype=torch.long)
    # This undoes the inputs' offset. Given that as a zero point, oneDNN would add up the weights on every call.
    correction = -128 * torch.cat([part.sum(dim=1, dtype=torch.int32) for part in weights.split(_PART_ROWS)]) * scales
    correction /= _LARGEST

    def product(inputs: Tensor) -> Tensor:
        unsigned = inputs.mul_(_LARGEST).add_(128.5).int().byte()  # rounds down, and is faster than one cast
        return torch.ops.onednn.qlinear_pointwise(
            unsigned, 1 / _LARGEST, 0, packed, scales, zeros, correction, 1.0, 0, torch.float32, "none", [], ""
        )

    return product


def _fbgemm_int8(weights: Tensor, scales: Tensor) -> Product:
    zeros = torch.zeros(len(weights), dtype=torch.long)
    packed = torch.ops.quantized.linear_prepack(
        torch._make_per_channel_quantized_tensor(weights, scales.double(), zeros, 0)
    )
    multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32._op  # with no checks in Python
    return lambda inputs: multiply(inputs, 1 / _LARGEST, 128, packed)
