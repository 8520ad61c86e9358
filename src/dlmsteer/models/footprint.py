"""How much memory a checkpoint takes in each form, and which form to run, decided from its headers before it loads."""

import logging
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import huggingface_hub
import torch

from dlmsteer.errors import InputError
from dlmsteer.memory import host_memory
from dlmsteer.models import hardware
from dlmsteer.models.kernels import linear

VERY_LARGE = 2.5e9  # weights. Past this, a CPU never gets a second copy of them, nor one in float32
_WORKING_BYTES = 0.15  # for each weight: the activations, logits and KV cache of a short text
_INT4_BYTES = 0.53  # with a scale and a zero for each 128 weights
_HOST_SHARE = 0.6  # of a machine's memory. A form that takes more crowds out other programs, so a smaller one is better
_OVERRIDE = "DLMSTEER_MEMORY_GB"


class Weights(NamedTuple):
    """How many weights a checkpoint has of each kind."""

    matrices: int  # of the layers' linear modules
    tables: int  # the embeddings and the output head
    others: int  # such as norms and experts, which are never quantised
    is_half: bool  # whether the file holds them in 16 bits

    @property
    def total(self) -> int:
        return self.matrices + self.tables + self.others


class Form(NamedTuple):
    """A way to hold the weights.

    `packed` is `stock` with a second copy for the CPU's kernels. `widened` leaves 16-bit weights in their mapped file,
    and multiplies in float32, so it is as exact as float32.
    """

    kind: Literal["packed", "stock", "widened", "int8", "int4"]
    name: str
    size: float  # in bytes, with the working memory

    @property
    def is_exact(self) -> bool:
        return self.kind not in ("int8", "int4")


class Room(NamedTuple):
    """A device's memory, in bytes."""

    free: float  # a form that takes more is refused
    ample: float  # and one that takes more than this gives way to a smaller one


@dataclass(frozen=True)
class Plan:
    """The forms in which one model runs on one device."""

    model: str
    device: torch.device
    room: Room
    default: Form
    exact: Form  # for `paper` and --no-int8
    int8: Form

    def require(self, form: Form) -> None:
        """Refuse a form that does not fit, before it can exhaust the machine."""
        if form.size <= self.room.free:
            return
        on_cpu = self.device.type == "cpu"
        if form != self.default and form.is_exact:
            remedy = f"Drop --preset paper or --no-int8, and it runs in {self.default.name}"
        elif form != self.default:
            remedy = "Use --no-int8"
        elif not on_cpu:
            remedy = "Use --device cpu or --device-map auto"
            if form.is_exact and self.int8.size <= self.room.free:
                remedy = "Use --dtype int8, which needs the 'gpu' extra (pip install '.[gpu]'), or --device cpu"
        elif form.is_exact and self.int8.size <= self.room.free:
            remedy = "Drop --dtype and --compile, which keep it from running in int8"
        else:
            remedy = "Close other programs, or choose a smaller --model"
        raise InputError(
            f"{self.model} needs about {_gigabytes(form.size)} in {form.name}, and {_gigabytes(self.room.free)} is "
            f"free{'' if on_cpu else f' on {self.device}'}. {remedy}. If there is more, set {_OVERRIDE}."
        )


def plan_for(
    model: str, weights: Weights, device: torch.device, dtype: torch.dtype, *, asked: str, may_convert: bool
) -> Plan:
    """Choose the most exact form that fits and is fast, and say which if it is not the usual one.

    `dtype` is what the device computes in, and `asked` the user's --dtype. Unless it `may_convert` the weights, the
    only choice is whether to pack them.
    """
    room = room_on(device)
    forms = _forms(weights, device, dtype)
    if asked in ("int8", "int4"):
        return Plan(model, device, room, default=forms[asked], exact=forms[asked], int8=forms["int8"])

    on_cpu = device.type == "cpu"
    has_kernels = on_cpu and linear.cpu_can_pack()
    is_very_large = weights.total > VERY_LARGE
    usual = forms["packed" if has_kernels and not is_very_large else "stock"]
    exact_forms = [usual, forms["stock"]]
    if may_convert and on_cpu and dtype == torch.float32 and weights.is_half:
        exact_forms = [forms["widened"]] if is_very_large else [*exact_forms, forms["widened"]]
    exact = _first_within(exact_forms, room.ample)

    quantised = [forms[kind] for kind in _quantised_kinds(device) if may_convert and forms[kind].size < exact.size]
    is_slow = has_kernels and dtype == torch.float32 and exact.kind != "packed"  # beside the int8 kernels
    default = _first_within(quantised if quantised and is_slow else [exact, *quantised], room.ample)

    if default != usual and default.size <= room.free:
        message = f"{model} runs in {default.name} by default here, in about {_gigabytes(default.size)}."
        if not default.is_exact:
            is_crowded = exact.size > room.ample
            message += f" In {exact.name} it {f'takes {_gigabytes(exact.size)}' if is_crowded else 'is slower'}."
        if on_cpu and not default.is_exact and exact.size <= room.free:
            message += " For that, use --no-int8."
        logging.getLogger("dlmsteer").warning("%s", message)
    return Plan(model, device, room, default, exact, forms["int8"])


def _forms(weights: Weights, device: torch.device, dtype: torch.dtype) -> dict[str, Form]:
    """Estimate each form's size."""
    name = str(dtype).removeprefix("torch.")
    stock = dtype.itemsize * weights.total
    convertible = weights.matrices + weights.tables
    unquantised = dtype.itemsize * (weights.tables + weights.others)  # by torchao, which leaves the tables too
    int8 = convertible + 4 * weights.others if device.type == "cpu" else weights.matrices + unquantised
    working = _WORKING_BYTES * weights.total
    forms = [
        Form("packed", f"{name} with packed weights", stock + 2 * convertible + working),
        Form("stock", name, stock + working),
        Form("widened", "16 bits with float32 arithmetic", 2 * convertible + 4 * weights.others + working),
        Form("int8", "int8", int8 + working),
        Form("int4", "int4", _INT4_BYTES * weights.matrices + unquantised + working),
    ]
    return {form.kind: form for form in forms}


def _quantised_kinds(device: torch.device) -> list[str]:
    """List the quantised forms that a device can run, the most exact first. A GPU's come from the `gpu` extra."""
    if device.type == "cpu":
        return ["int8"]
    if not (find_spec("torchao") and find_spec("accelerate")):
        return []
    has_int4 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return ["int8", "int4"] if has_int4 else ["int8"]


def _first_within(forms: list[Form], limit: float) -> Form:
    """Return the first form that takes at most `limit` bytes, or else the last, which is the smallest."""
    return next((form for form in forms if form.size <= limit), forms[-1])


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


def room_on(device: torch.device) -> Room:
    """Measure a device's memory, unless the user has stated it."""
    if stated := os.environ.get(_OVERRIDE):
        with suppress(ValueError):
            if float(stated) > 0:
                return Room(float(stated) * 1e9, float(stated) * 1e9)
        raise InputError(f"{_OVERRIDE} must be a number of gigabytes, such as 12, not {stated!r}.")
    if device.type == "cpu":
        total, available = host_memory()
        return Room(available, min(available, _HOST_SHARE * total))
    if device.type == "mps":  # it shares the host's memory, and macOS says how much of that a program should take
        free = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        return Room(free, free)
    on_card = hardware.free_memory(device)
    return Room(math.inf, math.inf) if on_card is None else Room(on_card, on_card)


def count_weights(model: str, folder: Path) -> Weights | None:
    """Count a checkpoint's weights from the headers in its `folder`, or on the Hub if it is not downloaded yet.

    Return None if they cannot be read. Loading then says what is wrong.
    """
    readers = [lambda: huggingface_hub.get_local_safetensors_metadata(folder)]
    if not Path(model).is_dir():
        readers.append(lambda: huggingface_hub.get_safetensors_metadata(model))
    for read in readers:
        with suppress(Exception):  # files, parsing and the network each have errors of their own
            tensors = {name: info for file in read().files_metadata.values() for name, info in file.tensors.items()}
            flat = [info for name, info in tensors.items() if len(info.shape) == 2 and "expert" not in name]
            vocabulary_size = max(info.shape[0] for info in flat)
            tables = sum(info.parameter_count for info in flat if info.shape[0] == vocabulary_size)
            matrices = sum(info.parameter_count for info in flat) - tables
            others = sum(info.parameter_count for info in tensors.values()) - matrices - tables
            return Weights(matrices, tables, others, is_half=all(info.dtype in ("BF16", "F16") for info in flat))
    return None
