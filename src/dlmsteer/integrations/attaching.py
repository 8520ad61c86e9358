"""`attach`: steering a host, which is transformers' `generate` or a diffusers pipeline, by wrapping its methods."""

import inspect
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from dlmsteer.config import Config
from dlmsteer.errors import InputError
from dlmsteer.integrations.steerer import NO_TOKEN, Host, HostModel, Steerer, Text, around, without_noise
from dlmsteer.models.backbone import known_ids
from dlmsteer.models.loading import load_vocabulary
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.steering.base import Steering

Steer = Callable[[Text, Tensor, int | None], Tensor]  # takes the text, the logits and the output's length, if known

_ATTACHED: set[int] = set()  # the ids of the models that are being steered
_LOCK = threading.Lock()


class Attachment:
    """A transformers model or pipeline, or a diffusers pipeline, that is about to be steered."""

    def __init__(self, target: Any, tokenizer: Any = None) -> None:
        is_model = isinstance(target, torch.nn.Module)
        self.model: Any = target if is_model else getattr(target, "model", None)
        if not is_model and hasattr(target, "scheduler"):
            self.host = _diffusers_host(target)
            self._steering_loop = partial(_steering_scheduler, target.scheduler)
        elif hasattr(self.model, "config"):
            self.host = transformers_host(self.model)
            self._steering_loop = partial(_steering_generate, self.model)
        else:
            kind = type(target).__name__
            raise InputError(f"attach takes a transformers model or pipeline, or a diffusers pipeline, not a {kind}.")
        tokenizers = (tokenizer, getattr(target, "tokenizer", None), getattr(target, "processor", None))
        self.vocabulary = self._vocabulary(next((given for given in tokenizers if given is not None), None))

    def _vocabulary(self, tokenizer: Any) -> Vocabulary:
        """Wrap a tokenizer or a processor. Given a name, load it, and given nothing, load the model's own."""
        name = self.model.config.name_or_path
        if tokenizer is not None and not isinstance(tokenizer, str | os.PathLike):
            return Vocabulary(getattr(tokenizer, "tokenizer", tokenizer), name or "this model")
        if not (tokenizer or name):
            raise InputError("This model does not say where its tokenizer is. Pass it as tokenizer=.")
        return load_vocabulary(os.fspath(tokenizer or name))

    @contextmanager
    def steered(self, steering: Sequence[Steering], config: Config) -> Iterator[None]:
        """Steer the host's logits and layers until the block ends."""
        listed = getattr(getattr(self.model, "generation_config", None), "eos_token_id", None)
        stop_ids = known_ids(listed, self.vocabulary.tokenizer.eos_token_id)

        @cache
        def bind(width: int, device: torch.device) -> Steerer:
            return self.host.bind(steering, HostModel(self.model, self.vocabulary, width, device, stop_ids), config)

        def steer(text: Text, logits: Tensor, length: int | None) -> Tensor:
            steerer = bind(logits.shape[-1], logits.device)  # only the logits tell their width and device for certain
            return steerer(text, logits, length)

        device = torch.device("cpu") if self.model.device.type == "meta" else self.model.device
        steerer = bind(self.model.config.get_text_config().vocab_size, device)
        with _exclusively(self.model), self._steering_loop(steer), ExitStack() as hooks:
            for layer, shift in steerer.controls.shifts.items():
                hooks.enter_context(steerer.backbone.layers[layer].register_forward_hook(partial(_add_shift, shift)))
            yield


@contextmanager
def _exclusively(model: Any) -> Iterator[None]:
    """Refuse a second `attach` on one model. Two that ended in the wrong order would leave one in place for good."""
    with _LOCK:
        if id(model) in _ATTACHED:
            raise InputError("This model is being steered already. Give one attach a list of all the steering.")
        _ATTACHED.add(id(model))
    try:
        yield
    finally:
        _ATTACHED.remove(id(model))


def _add_shift(shift: Tensor, _module: Any, _arguments: Any, output: Any) -> None:
    states = output[0] if isinstance(output, tuple) else output
    states += shift.to(states)


def transformers_host(model: Any) -> Host:
    """Describe a model's `generate`, or refuse one that cannot be steered."""
    name = type(model).__name__
    parameters = inspect.signature(model.generate).parameters if hasattr(model, "generate") else {}
    takes_any_keyword = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    if "logits_processor" not in parameters and not takes_any_keyword:
        raise InputError(
            f"{name} has no generate method that takes a logits processor, so there is no loop to steer. "
            "Put it in diffusers' LLaDA2Pipeline and attach to that, or use dlmsteer.load."
        )
    if not _is_diffusion_gemma(model):
        return Host(f"{name}.generate", is_autoregressive=True)
    step = getattr(model, "_denoising_step", None)
    if step is None or not inspect.signature(step).parameters.keys() >= {"current_canvas", "logits_processor"}:
        raise InputError(f"This release of transformers hides the canvas of {name}. Install transformers 5.27.")
    return Host(f"{name}.generate", has_layers=False)


class Processor(LogitsProcessor):
    """Steers one call of `generate`, whose output has `length` tokens from `start`, or else from the prompt's end."""

    def __init__(self, steer: Steer, length: int | None = None, start: int | None = None) -> None:
        self._steer = steer
        self._length = length
        self.start = start
        self.canvas: Tensor | None = None  # DiffusionGemma's noisy block, [sequences, block]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Steer `scores`, which are [sequences, vocab], or with a canvas [sequences, block, vocab]."""
        if self.start is None:
            self.start = input_ids.shape[1]
        if self.canvas is None:  # an autoregressive model, which predicts one position
            block = input_ids.new_full((len(input_ids), 1), NO_TOKEN)
        else:
            block = without_noise(self.canvas.to(scores.device), scores, mask_id=None).to(input_ids.device)
        tokens = torch.cat([input_ids, block], dim=1)
        is_output = (torch.arange(tokens.shape[1]) >= self.start).expand_as(tokens)
        return self._steer(Text(tokens, is_output), scores.view(*block.shape, -1), self._length).view_as(scores)


@contextmanager
def _steering_generate(model: Any, steer: Steer) -> Iterator[None]:
    """Add a `Processor` to every call of the model's `generate`."""

    def generate(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        names = list(inspect.signature(original).parameters)
        if "logits_processor" in names[: len(arguments)]:  # it was passed by position, so pass it by name
            cut = names.index("logits_processor")
            keywords = dict(zip(names[cut:], arguments[cut:], strict=False)) | keywords
            arguments = arguments[:cut]
        config = keywords.get("generation_config") or model.generation_config
        processor = Processor(steer, keywords.get("max_new_tokens") or config.max_new_tokens)
        # A new list each time: DiffusionGemma calls it, and appends to it.
        keywords["logits_processor"] = LogitsProcessorList([*(keywords.get("logits_processor") or ()), processor])
        output = original(*arguments, **keywords)
        if processor.start is None:
            raise InputError("This way of calling generate runs no logits processors, so the text was not steered.")
        return output

    with around(model, "generate", generate), showing_canvas(model) if _is_diffusion_gemma(model) else nullcontext():
        yield


def showing_canvas(model: Any) -> AbstractContextManager[None]:
    """Let each `Processor` see DiffusionGemma's canvas, which `generate` shows only to a private method."""

    def step(original: Callable[..., Any], **keywords: Any) -> Any:
        for processor in keywords["logits_processor"]:
            if isinstance(processor, Processor):
                processor.canvas = keywords["current_canvas"]
        return original(**keywords)

    return around(model, "_denoising_step", step)


def _is_diffusion_gemma(model: Any) -> bool:
    return getattr(model.config, "canvas_length", None) is not None


def _diffusers_host(pipeline: Any) -> Host:
    """Describe a diffusers pipeline, or refuse one that cannot be steered."""
    name = type(pipeline).__name__
    config = getattr(getattr(pipeline, "model", None), "config", None)
    if not hasattr(config, "get_text_config"):
        raise InputError(f"{name} does not write text. Attach to LLaDA2Pipeline or DiffusionGemmaPipeline.")
    if not inspect.signature(pipeline.scheduler.step).parameters.keys() >= {"model_output", "timestep", "sample"}:
        raise InputError(f"{type(pipeline.scheduler).__name__} takes its logits under other names than diffusers' own.")
    return Host(name, has_layers=not _is_diffusion_gemma(pipeline.model))


@contextmanager
def _steering_scheduler(scheduler: Any, steer: Steer) -> Iterator[None]:
    """Steer the logits that a diffusers scheduler is handed. Like the scheduler, it serves one call at a time."""
    blocks: list[Text] = []  # a scheduler sees only the current block, so these are the ones so far

    def set_timesteps(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        blocks.clear()
        return original(*arguments, **keywords)

    def step(original: Callable[..., Any], *arguments: Any, corrects: bool = False, **keywords: Any) -> Any:
        call = inspect.signature(original).bind(*arguments, **keywords)
        logits = call.arguments["model_output"]  # [sequences, block, vocab]
        sample = call.arguments["sample"]  # [sequences, block]
        mask_id = call.arguments.get("mask_token_id")
        is_prompt = call.arguments.get("prompt_mask")
        if blocks and (corrects or int(call.arguments["timestep"]) != 0):  # timestep 0 begins a new block
            blocks.pop()  # the same block, a step ago
        is_output = torch.ones_like(sample, dtype=torch.bool) if is_prompt is None else ~is_prompt.expand_as(sample)
        so_far = [*blocks, Text(without_noise(sample, logits, mask_id), is_output)]
        text = Text(*(torch.cat(parts, dim=1) for parts in zip(*so_far, strict=True)))
        steered = steer(text, logits, None)
        call.arguments["model_output"] = steered
        output = original(*call.args, **call.kwargs)
        # What the block holds if this step is its last.
        final = steered.argmax(dim=-1) if mask_id is None else without_noise(output[0], logits, mask_id)
        blocks.append(Text(final, is_output))
        return output

    wrappers: dict[str, Callable[..., Any]] = {"set_timesteps": set_timesteps, "step": step}
    wrappers["step_correct"] = partial(step, corrects=True)
    with ExitStack() as stack:
        for method, wrapper in wrappers.items():
            if hasattr(scheduler, method):
                stack.enter_context(around(scheduler, method, wrapper))
        yield
