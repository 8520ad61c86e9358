"""Low-rank adaptation (Hu et al. 2021) of a frozen model, whose own products run in int8 where that is fastest."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from dlmsteer.models.adapters import LowRank
from dlmsteer.models.kernels.linear import Product, cpu_can_pack, int8

RANK = 16


class LoraLinear(torch.nn.Module):
    """Takes a linear layer's place. Its only parameters are the two low-rank matrices."""

    def __init__(self, frozen: Product, start: LowRank) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = torch.nn.Parameter(start.down.clone())
        self.up = torch.nn.Parameter(start.up.clone())

    def forward(self, inputs: Tensor) -> Tensor:
        return self.frozen(inputs) + linear(linear(inputs, self.down), self.up)


def add_lora(module: Any, start: Mapping[str, LowRank]) -> dict[str, LoraLinear]:
    """Adapt every linear layer but the projection to the vocabulary. A layer that `start` lacks begins unchanged."""
    in_int8 = module.device.type == "cpu" and cpu_can_pack()
    adapted = {}
    for name, layer in list(module.named_modules()):
        if isinstance(layer, torch.nn.Linear) and layer is not module.get_output_embeddings():
            frozen = _in_int8(layer) if in_int8 else layer.forward
            adapted[name] = LoraLinear(frozen, start.get(name) or _no_change(layer)).to(module.device)
            module.set_submodule(name, adapted[name])
    return adapted


def _no_change(layer: torch.nn.Linear) -> LowRank:
    down = torch.randn(RANK, layer.in_features) / math.sqrt(layer.in_features)
    return LowRank(down, up=torch.zeros(layer.out_features, RANK))


def _in_int8(layer: torch.nn.Linear) -> Product:
    with warnings.catch_warnings(action="ignore"):  # torch will drop the tensor type that FBGEMM's int8 needs
        forward = int8(layer.weight)
        backward = int8(layer.weight.T.contiguous())
    bias = layer.bias

    def product(inputs: Tensor) -> Tensor:
        outputs = _FrozenProduct.apply(inputs, forward, backward)
        return outputs if bias is None else outputs + bias

    return product


class _FrozenProduct(torch.autograd.Function):
    """A product with weights that need no gradient. The inputs' gradient is a product with their transpose."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(context: Any, inputs: Tensor, forward: Product, backward: Product) -> Tensor:
        context.multiply = backward
        return _in_autocast_dtype(forward(inputs))

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.multiply(gradient), None, None


def _in_autocast_dtype(outputs: Tensor) -> Tensor:
    """Return what a stock linear layer would, so that the layers after it also compute in 16 bits."""
    return outputs.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else outputs
