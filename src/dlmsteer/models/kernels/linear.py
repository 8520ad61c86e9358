"""Linear layers for an x86 CPU, in float32, float16 or int8, with weights packed once as the kernel reads them.

A stock layer packs them anew in every call, which is most of its time when it has few tokens. The kernels are private
to torch, so each is called only once `works` has checked it.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import count

import safetensors.torch
import torch
from torch import Tensor

from dlmsteer.io.storage import cached_arrays
from dlmsteer.models.hardware import Product, cpu_has, works

VERSION = 1  # raise it when the stored int8 numbers change, or the order in which a part packs its matrices

_PART_ROWS = 64  # of a matrix, converted at once. Large temporaries would leave holes in the heap
_PART_OUTPUTS = 8192
_HALF_STEP = 2.0**-24  # float16's smallest. A weight that is off by less is within float32's own error of a sum
_INT8_MAX = torch.tensor(127.0, device="cpu")  # a plain number would be wrapped anew in every call
_ROTATION = 64  # features that are rotated together
_ONE_BY_ONE = range(2, 4)  # for so few tokens, a product for each is faster than one for all
_CACHED_BYTES = 2**23  # of weights at a time, so that the later tokens find them in the CPU's cache
_LAID_OUT_ROWS = 1024  # FBGEMM reads a matrix by columns. If that outgrows the CPU's cache, it takes twice as long

# It takes weights [outputs, inputs] that read one input. The outputs lie side by side.
Packer = Callable[..., Product]
Quantised = Mapping[str, Tensor]  # whole `numbers` [outputs, inputs], and their `scales` [outputs]
Store = Callable[[Callable[[], Quantised]], Quantised]  # gives what a function would, perhaps from disk


def joined(pack: Packer, *linears: torch.nn.Linear) -> Product:
    """Pack layers that read one input as one, whose output is theirs side by side."""
    multiply = _in_parts(pack, [linear.weight for linear in linears])
    if linears[0].bias is None:
        return multiply
    bias = torch.cat([linear.bias for linear in linears])
    return lambda inputs: multiply(inputs).add_(bias)


def _in_parts(pack: Packer, weights: Sequence[Tensor]) -> Product:
    """Pack a very wide layer in parts. An output head outgrows the CPU's caches, and packs three times as fast so."""
    if not weights[0].is_cpu or sum(map(len, weights)) <= 2 * _PART_OUTPUTS:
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
    """Pack with no loss of precision. Weights that were trained in 16 bits fit in 16, and are read twice as fast."""
    weight = torch.cat(weights)
    is_float32 = weight.dtype == torch.float32
    if is_float32 and all(map(_fits_in_half, weight.split(_PART_ROWS))) and works(_fbgemm_half, weight.dtype):
        return _fbgemm_half(weight)
    has_bfloat16 = getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)
    is_supported = is_float32 or (weight.dtype == torch.bfloat16 and has_bfloat16())
    if is_supported and works(_onednn_float, weight.dtype):
        return _onednn_float(weight)
    return lambda inputs: torch.nn.functional.linear(inputs, weight)


def half(*weights: Tensor) -> Product:
    """Round float32 weights to float16, which is eight times as fine as bfloat16. The arithmetic stays in float32."""
    if weights[0].dtype == torch.float32 and works(_fbgemm_half, torch.float32):
        return _fbgemm_half(torch.cat(weights))
    return exact(*weights)


def widened(*weights: Tensor) -> Product:
    """Leave the weights as they are, and make a few rows float32 at a time as they are multiplied. Any CPU can."""
    rows = _CACHED_BYTES // (4 * weights[0].shape[1])
    parts = [part for weight in weights for part in weight.split(max(1, rows))]
    return lambda inputs: torch.cat([torch.nn.functional.linear(inputs, part.float()) for part in parts], dim=-1)


def side_by_side(*weights: Tensor) -> Product:
    """Join weights on a GPU, so that one launch multiplies them all. Each becomes a view of the whole."""
    whole = torch.cat(weights) if len(weights) > 1 else weights[0].data
    for weight, part in zip(weights, whole.split([len(weight) for weight in weights]), strict=True):
        weight.data = part
    return lambda inputs: torch.nn.functional.linear(inputs, whole)


def _fits_in_half(weight: Tensor) -> bool:
    return bool((weight - weight.half()).abs_().max() < _HALF_STEP)


def _onednn_float(weight: Tensor) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 32)  # laid out for about so many tokens
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed, None, "none", [], "")


def _fbgemm_half(weight: Tensor) -> Product:
    packed = torch.ops.quantized.linear_prepack_fp16(weight, None)
    return lambda inputs: torch.ops.quantized.linear_dynamic_fp16(inputs, packed)


def int8(*weights: Tensor, store: Store = operator.call, lays_out: bool = False) -> Product:
    """Pack in int8, for float32 inputs. Each token and each output has its own scale, so no token affects another.

    With VNNI the weights are read where they lie, unless it `lays_out` a copy, which is faster for a few tokens.
    torchao's CPU path has the same arithmetic, but sums the weights anew in every call and so gains nothing.
    """
    rotation = _hadamard(math.gcd(weights[0].shape[1], _ROTATION))
    quantised = store(lambda: _quantised(weights, rotation, adds_pairs=not cpu_has("vnni")))
    if not cpu_can_pack():
        kernel = _plain
    elif cpu_has("vnni") and not lays_out and works(unpacked, torch.int8):
        kernel = unpacked
    else:
        kernel = laid_out if works(laid_out, torch.int8) else _plain
    multiply = kernel(quantised["numbers"], quantised["scales"])

    def product(inputs: Tensor) -> Tensor:
        rotated = _rotated(inputs, rotation).float()  # under autocast, the rotation is in 16 bits
        scales = rotated.abs().amax(-1, True).div_(_INT8_MAX)  # [..., 1]. Where this is 0, so is the result
        return multiply(rotated.div_(scales).round_()).mul_(scales)  # multiply(round(rotated / scales)) * scales

    return product


# The kernels take whole numbers in float32. Their sums are exact, so all give the same result to the last bit.


def unpacked(weights: Tensor, scales: Tensor) -> Product:
    """Return a function for `inputs @ weights.T * scales` that does not repack the weights, so mapped ones stay shared.

    It needs VNNI, which is x86's instruction for int8 dot products.
    """
    outputs, width = weights.shape
    transposed = weights.T
    parts = transposed.split(_CACHED_BYTES // width, dim=1)

    def product(inputs: Tensor) -> Tensor:
        tokens = inputs.to(torch.int8).flatten(0, -2)  # [tokens, width]
        # Except for one token, oneDNN copies its second operand. That is slow, and more so for wide weights.
        if tokens.shape[0] in _ONE_BY_ONE:
            by_part = [torch.cat([torch._int_mm(token, part) for token in tokens.split(1)]) for part in parts]
            sums = torch.cat(by_part, dim=1)
        elif outputs < width and tokens.shape[0] > 1:
            sums = torch._int_mm(weights, tokens.T).T.contiguous()
        else:
            sums = torch._int_mm(tokens, transposed)
        as_floats = sums.view(torch.float32).copy_(sums)  # sums.float(), in the same memory
        return as_floats.mul_(scales).view(*inputs.shape[:-1], outputs)

    return product


def laid_out(weights: Tensor, scales: Tensor) -> Product:
    """Copy the weights into the order that FBGEMM reads, which takes seconds for a billion and cannot be stored."""
    if weights.numel() > _CACHED_BYTES and len(weights) > _LAID_OUT_ROWS:
        parts = list(map(laid_out, weights.split(_LAID_OUT_ROWS), scales.split(_LAID_OUT_ROWS)))
        return lambda inputs: torch.cat([part(inputs) for part in parts], dim=-1)
    zeros = torch.zeros(len(weights), dtype=torch.long)
    packed = torch.ops.quantized.linear_prepack(
        torch._make_per_channel_quantized_tensor(weights, scales.double(), zeros, 0)
    )
    multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32._op  # with no checks in Python
    return lambda inputs: multiply(inputs, 1.0, 128, packed)


def _plain(weights: Tensor, scales: Tensor) -> Product:
    """Use no private operator. It converts the weights in every call, so it saves memory but no time."""
    multiply = widened(weights)
    return lambda inputs: multiply(inputs).mul_(scales)


def _quantised(weights: Sequence[Tensor], rotation: Tensor, *, adds_pairs: bool) -> Quantised:
    """Rotate the weights, and round them to int8 with a scale for each output.

    Without VNNI, a kernel `adds_pairs` of neighbouring products in 16 bits. So each pair's sum too must fit in int8.
    """
    parts = [part for weight in weights for part in weight.split(_PART_ROWS)]
    sizes = [len(part) for part in parts]
    numbers = torch.empty(sum(sizes), parts[0].shape[1], dtype=torch.int8)
    scales = torch.empty(sum(sizes), 1)
    for part, part_numbers, part_scales in zip(parts, numbers.split(sizes), scales.split(sizes), strict=True):
        rotated = _rotated(part.float(), rotation)
        must_fit = torch.cat([rotated, rotated[:, :-1:2] + rotated[:, 1::2]], dim=1) if adds_pairs else rotated
        part_scales[:] = must_fit.abs().amax(dim=1, keepdim=True).clamp_(min=1e-20) / _INT8_MAX
        part_numbers[:] = rotated.div_(part_scales).round_()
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


@dataclass
class Int8Weights:
    """A checkpoint's weights in int8. They are converted once, and from then on mapped from the cache."""

    source: object = None  # JSON data that differs whenever the weights do. None: they are not cached
    prepare: Callable[[], object] = lambda: None  # is called before a weight is read, which a warm cache spares
    lays_out: bool = False  # whether to spend seconds at each start, so that passes of a few tokens are faster
    converted: int = 0  # how many matrices the cache did not have

    def __call__(self, name: str) -> Packer:
        """Return the packer of a part of the model. A part packs its matrices in a fixed order, which numbers them."""
        matrix_numbers = count()

        def store(convert: Callable[[], Quantised]) -> Quantised:
            def counted() -> Quantised:
                self.prepare()
                self.converted += 1
                return convert()

            if self.source is None:
                return counted()
            key = [self.source, VERSION, cpu_has("vnni"), name, next(matrix_numbers)]
            return cached_arrays("weights", key, counted, safetensors.torch)

        return partial(int8, store=store, lays_out=self.lays_out)
