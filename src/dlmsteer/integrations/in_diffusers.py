"""Steering diffusers' text pipelines, through the scheduler, which is handed the logits and the block."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dlmsteer.errors import InputError
from dlmsteer.integrations.in_transformers import Steer
from dlmsteer.integrations.steerer import Host, Text, around, without_noise


def host_of(pipeline: Any) -> Host:
    name, model = type(pipeline).__name__, getattr(pipeline, "model", None)
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        raise InputError(f"{name} does not write text. Attach to LLaDA2Pipeline or DiffusionGemmaPipeline.")
    if not inspect.signature(pipeline.scheduler.step).parameters.keys() >= {"model_output", "timestep", "sample"}:
        raise InputError(f"{type(pipeline.scheduler).__name__} takes its logits under other names than diffusers' own.")
    return Host(name, has_layers=not hasattr(pipeline.model.config, "canvas_length"))


class _Run:
    """A scheduler sees one block, so this keeps the earlier ones. Like the scheduler, it serves one call at a time."""

    def __init__(self, steer: Steer) -> None:
        self._steer, self._blocks = steer, list[Text]()

    def begin(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._blocks = []
        return original(*arguments, **keywords)

    def step(self, original: Callable[..., Any], *arguments: Any, corrects: bool = False, **keywords: Any) -> Any:
        call = inspect.signature(original).bind(*arguments, **keywords)
        logits, sample, mask_id, is_prompt = map(
            call.arguments.get, ("model_output", "sample", "mask_token_id", "prompt_mask")
        )
        assert isinstance(logits, Tensor) and isinstance(sample, Tensor)
        if self._blocks and (corrects or int(call.arguments["timestep"])):
            self._blocks.pop()  # the same block, a step ago
        is_output = torch.ones_like(sample, dtype=torch.bool) if is_prompt is None else ~is_prompt.expand_as(sample)
        blocks = [*self._blocks, Text(without_noise(sample, logits, mask_id), is_output)]
        text = Text(*(torch.cat(each, dim=1) for each in zip(*blocks, strict=True)))
        call.arguments["model_output"] = steered = self._steer(text, logits, None)
        output = original(*call.args, **call.kwargs)
        # What the block holds if this step is its last.
        final = steered.argmax(dim=-1) if mask_id is None else without_noise(output[0], logits, mask_id)
        self._blocks.append(Text(final, is_output))
        return output


@contextmanager
def steering(pipeline: Any, steer: Steer) -> Iterator[None]:
    run, scheduler = _Run(steer), pipeline.scheduler
    wrappers = {"set_timesteps": run.begin, "step": run.step, "step_correct": partial(run.step, corrects=True)}
    with ExitStack() as stack:
        for method, wrapper in wrappers.items():
            if hasattr(scheduler, method):
                stack.enter_context(around(scheduler, method, wrapper))  # type: ignore[arg-type]
        yield
