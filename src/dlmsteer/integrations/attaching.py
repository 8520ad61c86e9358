"""Finding the loop, the model and the tokenizer in what a user holds, and steering them for a while."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dlmsteer.config import Config
from dlmsteer.errors import InputError
from dlmsteer.integrations import in_diffusers, in_transformers
from dlmsteer.integrations.steerer import Guest, Steerer, Text, acts_on_logits
from dlmsteer.models.backbone import known_ids
from dlmsteer.models.loading import load_vocabulary
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.steering.base import Steering

_ATTACHED: set[int] = set()  # the ids of the models
_LOCK = threading.Lock()


class Attachment:
    """A transformers model or pipeline, or a diffusers pipeline, that is about to be steered."""

    def __init__(self, held: Any, tokenizer: Any = None) -> None:
        is_model = isinstance(held, torch.nn.Module)
        self.model: Any = held if is_model else getattr(held, "model", None)
        self._loop: ModuleType = in_transformers
        self._owner = self.model
        if not is_model and hasattr(held, "scheduler"):
            self._loop, self._owner = in_diffusers, held
        elif not hasattr(self.model, "config"):
            raise InputError(
                f"attach takes a transformers model or pipeline, or a diffusers pipeline, not a {type(held).__name__}."
            )
        self.host = self._loop.host_of(self._owner)
        found = (tokenizer, getattr(held, "tokenizer", None), getattr(held, "processor", None))
        self.vocabulary = self._vocabulary(next((each for each in found if each is not None), None))

    def _vocabulary(self, tokenizer: Any) -> Vocabulary:
        name = self.model.config.name_or_path
        if tokenizer is not None and not isinstance(tokenizer, str | os.PathLike):
            return Vocabulary(getattr(tokenizer, "tokenizer", tokenizer), name or "this model")
        if not (tokenizer or name):
            raise InputError("This model does not say where its tokenizer is. Pass it as tokenizer=.")
        return load_vocabulary(os.fspath(tokenizer or name))

    @contextmanager
    def steered(self, steering: Sequence[Steering], config: Config) -> Iterator[None]:
        listed = getattr(getattr(self.model, "generation_config", None), "eos_token_id", None)
        stops = known_ids(listed, self.vocabulary.tokenizer.eos_token_id)

        @cache
        def bound(width: int, device: torch.device) -> Steerer | None:
            return self.host.bind(steering, Guest(self.model, self.vocabulary, width, device, stops), config)

        def steer(text: Text, logits: Tensor, length: int | None) -> Tensor:
            """Only the logits tell their width and device for certain."""
            steerer = bound(logits.shape[-1], logits.device)
            return steerer(text, logits, length) if steerer and acts_on_logits(steerer.controls.members) else logits

        device = torch.device("cpu") if self.model.device.type == "meta" else self.model.device
        first = bound(self.model.config.get_text_config().vocab_size, device)
        with ExitStack() as stack:
            stack.enter_context(_alone(self.model))
            stack.enter_context(self._loop.steering(self._owner, steer))
            if first and first.controls.shifts:
                stack.enter_context(_shifted(first.backbone.layers, first.controls.shifts))
            yield


@contextmanager
def _alone(model: Any) -> Iterator[None]:
    """Two that ended in the wrong order would leave one in place for good."""
    with _LOCK:
        if id(model) in _ATTACHED:
            raise InputError("This model is being steered already. Give one attach a list of all the steering.")
        _ATTACHED.add(id(model))
    try:
        yield
    finally:
        _ATTACHED.remove(id(model))


@contextmanager
def _shifted(layers: torch.nn.ModuleList, shifts: Mapping[int, Tensor]) -> Iterator[None]:
    def add(shift: Tensor, _module: Any, _arguments: Any, output: Any) -> None:
        states = output[0] if isinstance(output, tuple) else output
        states += shift.to(states)

    with ExitStack() as stack:
        for layer, shift in shifts.items():
            stack.enter_context(layers[layer].register_forward_hook(partial(add, shift)))
        yield
