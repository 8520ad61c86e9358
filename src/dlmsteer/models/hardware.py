"""Choosing a device, and the number format and kernels that work and are fastest on it."""

import logging
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from dlmsteer.errors import InputError, first_line
from dlmsteer.names import choose

Product = Callable[[Tensor], Tensor]  # multiplies inputs [..., features] by a linear layer's weights

_DTYPES = ("float32", "bfloat16", "float16", "int8", "int4", "auto")  # quantised models compute the rest as with auto


def pick_device(device: str | None) -> torch.device:
    if device in (None, "auto"):
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"Cannot use the device {device!r} ({first_line(error)[:100]}). Try cpu, cuda, cuda:N or mps."
        ) from None


def pick_dtype(dtype: str | None, device: torch.device) -> torch.dtype:
    """Return the named dtype, or else bfloat16 where the hardware computes in it. Emulated, it is slow."""
    name = "auto" if dtype is None else choose(str(dtype).removeprefix("torch."), _DTYPES, "dtype")
    if "float" in name:
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type == "mps":
        return torch.bfloat16 if torch.backends.mps.is_macos_or_newer(14, 0) else torch.float16
    return torch.bfloat16 if device.type == "cpu" and cpu_has_bfloat16() else torch.float32


def trainable_attention(device: torch.device) -> AbstractContextManager[object]:
    """Choose the attention kernel for a backward pass. On a CPU, plain products are several times the faster."""
    return sdpa_kernel(SDPBackend.MATH) if device.type == "cpu" else unplanned_attention(device)


def unplanned_attention(device: torch.device) -> AbstractContextManager[object]:
    """Keep cuDNN out, which torch prefers on recent cards. It plans for every new shape, and ours change each step."""
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(others) if device.type == "cuda" else nullcontext()


def free_memory(device: torch.device) -> int | None:
    """Return the bytes that a CUDA device can still give us, with those that torch holds unused. Elsewhere, None."""
    if device.type != "cuda":
        return None
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def cpu_has(feature: str) -> bool:
    """Say whether the CPU has a set of instructions, by torch's private test. If that has gone, we do without them."""
    return getattr(torch.cpu, f"_is_{feature}_supported", lambda: False)()


def cpu_has_bfloat16() -> bool:
    return cpu_has("avx512_bf16") or cpu_has("amx_tile")


@cache
def works(kernel: Callable[..., Product], dtype: torch.dtype) -> bool:
    """Say whether a kernel for weights of `dtype` gives the plain product. Each is tested apart, and so fails alone."""
    generator = torch.Generator().manual_seed(0)
    weights = torch.randint(-63, 64, (48, 128), generator=generator)
    inputs = torch.randint(-127, 128, (1, 9, 128), generator=generator)
    scales = [torch.ones(48)] if dtype == torch.int8 else []
    computed_in = torch.float32 if dtype == torch.int8 else dtype
    try:
        with warnings.catch_warnings(action="ignore"):  # torch has deprecated the tensor type of FBGEMM's int8
            product = kernel(weights.to(dtype), *scales)(inputs.to(computed_in))
        if not product.allclose((inputs @ weights.T).to(computed_in), rtol=torch.finfo(computed_in).eps):
            raise ArithmeticError("Its product is wrong.")
    except Exception as error:  # a private operator may go or change in any way
        message = "The CPU kernel %s does not work in torch %s, so a slower one runs. %s"
        logging.getLogger("dlmsteer").warning(message, kernel.__name__, torch.__version__, first_line(error))
        return False
    return True
