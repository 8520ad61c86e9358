"""Steering transformers' `generate`, for causal models and DiffusionGemma."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from dlmsteer.errors import InputError
from dlmsteer.integrations.steerer import NO_TOKEN, Host, Text, around, without_noise

Steer = Callable[[Text, Tensor, int | None], Tensor]  # as `Steerer`

# `generate` does not show its processors the canvas, so it is read from the arguments of this private method.
_CANVAS_STEP, _CANVAS_ARGUMENTS = "_denoising_step", {"current_canvas", "logits_processor"}


class Processor(LogitsProcessor):
    """Steers one call of `generate`."""

    def __init__(self, steer: Steer, length: int | None = None, start: int | None = None) -> None:
        """The output has `length` tokens, and begins at `start`, or else where the first step finds the text to end."""
        self._steer, self._length, self.start = steer, length, start
        self.canvas: Tensor | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.start = input_ids.shape[1] if self.start is None else self.start
        if self.canvas is None:
            logits, block = scores[:, None], input_ids.new_full((len(input_ids), 1), NO_TOKEN)
        else:
            logits, block = scores, without_noise(self.canvas.to(scores.device), scores, None).to(input_ids.device)
        tokens = torch.cat([input_ids, block], dim=1)
        is_output = (torch.arange(tokens.shape[1]) >= self.start).expand_as(tokens)
        return self._steer(Text(tokens, is_output), logits, self._length).view_as(scores)


def host_of(model: Any) -> Host:
    name = type(model).__name__
    parameters = inspect.signature(model.generate).parameters if hasattr(model, "generate") else {}
    passes_on = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    if "logits_processor" not in parameters and not passes_on:
        raise InputError(
            f"{name} has no generate method that takes a logits processor, so there is no loop to steer. "
            "Put it in diffusers' LLaDA2Pipeline and attach to that, or use dlmsteer.load."
        )
    if not _has_canvas(model):
        return Host(f"{name}.generate", one_place=True)
    step = getattr(model, _CANVAS_STEP, None)
    if step is None or not inspect.signature(step).parameters.keys() >= _CANVAS_ARGUMENTS:
        raise InputError(f"This release of transformers hides the canvas of {name}. Install transformers 5.27.")
    return Host(f"{name}.generate", has_layers=False)


@contextmanager
def steering(model: Any, steer: Steer) -> Iterator[None]:
    def generate(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        names = [each.name for each in inspect.signature(original).parameters.values()]
        if "logits_processor" in names[: len(arguments)]:
            cut = names.index("logits_processor")
            arguments, keywords = arguments[:cut], dict(zip(names[cut:], arguments[cut:], strict=False)) | keywords
        config = keywords.get("generation_config") or model.generation_config
        ours = Processor(steer, keywords.get("max_new_tokens") or config.max_new_tokens)
        # A new list each time: DiffusionGemma calls it, and appends to it.
        keywords["logits_processor"] = LogitsProcessorList([*(keywords.get("logits_processor") or ()), ours])
        output = original(*arguments, **keywords)
        if ours.start is None:
            raise InputError("This way of calling generate runs no logits processors, so the text was not steered.")
        return output

    with ExitStack() as stack:
        stack.enter_context(around(model, "generate", generate))
        if _has_canvas(model):
            stack.enter_context(showing_canvas(model))
        yield


@contextmanager
def showing_canvas(model: Any) -> Iterator[None]:
    """Let each `Processor` that DiffusionGemma is given see the canvas."""

    def step(original: Callable[..., Any], **keywords: Any) -> Any:
        for processor in keywords["logits_processor"]:
            if isinstance(processor, Processor):
                processor.canvas = keywords["current_canvas"]
        return original(**keywords)

    with around(model, _CANVAS_STEP, step):
        yield


def _has_canvas(model: Any) -> bool:
    return getattr(model.config, "canvas_length", None) is not None
