"""Choosing a device, and the number format that is fastest on it."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dlmsteer.errors import InputError, first_line
from dlmsteer.models.kernels.cpu import cpu_has
from dlmsteer.names import choose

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
    """Take bfloat16 where the hardware computes in it. Emulated, it is several times slower than float32."""
    name = "auto" if dtype is None else choose(str(dtype).removeprefix("torch."), _DTYPES, "dtype")
    if "float" in name:
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device.type == "mps":
        return torch.bfloat16 if torch.backends.mps.is_macos_or_newer(14, 0) else torch.float16
    return torch.bfloat16 if device.type == "cpu" and cpu_has_bfloat16() else torch.float32


def trainable_attention(device: torch.device) -> AbstractContextManager[object]:
    """On a CPU, the fused attention's backward pass over short texts is several times slower than plain products."""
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


def cpu_has_bfloat16() -> bool:
    return cpu_has("avx512_bf16") or cpu_has("amx_tile")
