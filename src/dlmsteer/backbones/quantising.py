"""Making a model's linear layers smaller or faster."""

import copy
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from dlmsteer.backbones.tensors import largest_size
from dlmsteer.errors import InputError, require_extra

QUANTISED = ("int8", "int4")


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
    blocks = {part for each in twin.modules() if isinstance(each, torch.nn.ModuleList) for part in each.modules()}
    for name, part in list(twin.named_modules()):
        if isinstance(part, torch.nn.Linear) and (part in blocks or part is twin.get_output_embeddings()):
            twin.set_submodule(name, _Int8Linear(part))
    return twin


class _Int8Linear(torch.nn.Module):
    """A scale for each token and each output, on oneDNN's kernel.

    torchao's own CPU path has the same arithmetic, but sums the weights anew in every call and so gains nothing.
    """

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.float()
        # Without VNNI, pairs of products are added in 16 bits, which only 7-bit weights cannot overflow.
        self.bias, self._scales = linear.bias, _scales(weight, 127 if torch.cpu._is_vnni_supported() else 64)[:, 0]
        whole = (weight / self._scales[:, None]).round_()
        self._packed = torch.ops.onednn.qlinear_prepack(whole.char(), None)
        # This undoes the inputs' offset. Given that as a zero point, oneDNN would add up the weights on every call.
        self._correction = -128 * whole.sum(dim=1) * self._scales
        self._zeros = torch.zeros(len(weight), dtype=torch.long)

    def forward(self, inputs: Tensor) -> Tensor:
        scales = _scales(inputs, 127)
        unsigned = (inputs / scales).add_(128.5).int().byte()  # rounds down, and is faster than one cast
        product = self.multiply(unsigned, inputs.dtype)
        product *= scales.to(product.dtype)
        return product if self.bias is None else product.add_(self.bias)

    def multiply(self, unsigned: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        weights = self._packed, self._scales, self._zeros, self._correction
        return torch.ops.onednn.qlinear_pointwise(unsigned, 1.0, 0, *weights, 1.0, 0, dtype, "none", [], "")


def _scales(rows: Tensor, largest: int) -> Tensor:
    return largest_size(rows).float().clamp_(min=1e-20).div_(largest)


def compile_feed_forward(layers: torch.nn.ModuleList) -> None:
    """Attention stays as it is, since its cache changes shape at every step."""
    for layer in layers:
        for name, part in layer.named_children():
            if name in ("mlp", "intermediate", "output"):
                part.compile(dynamic=True)
