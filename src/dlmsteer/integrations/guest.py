"""Binding steering to a model that someone else has loaded, and refusing what their loop cannot carry."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, NoReturn

import torch

from dlmsteer.errors import InputError
from dlmsteer.integrations.steerer import Steerer
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.options.presets import MASKED, FamilyPresets
from dlmsteer.options.settings import Config
from dlmsteer.steering.base import Control, Prompt, Steering
from dlmsteer.steering.combined import Controls

_PRESETS = FamilyPresets(default=MASKED)  # a host's prompt is its own, so the cues alone must carry the class
_PROMPTS = Prompt("a", None, chat=False), Prompt("a", None, chat=True)


class Guest(Backbone):
    """What steering may know of a host's model. It changes nothing in the `module`, which may be None."""

    def __init__(
        self, module: Any, vocabulary: Vocabulary, width: int, device: torch.device, stop_ids: frozenset[int]
    ) -> None:
        self.module = self.stored = module
        self.vocabulary, self.can_cache = vocabulary, False
        self.dtype = module.dtype if module else torch.float32
        self.shape = module and module.config.get_text_config()
        self._width, self._device, self._stop_ids = width, device, stop_ids
        self.mask_id = min(stop_ids, default=0)  # it only holds a place in a `View`
        if width < max(set(vocabulary.ids.values()) - vocabulary.added):
            raise InputError(
                f"The tokenizer of {vocabulary.name} has more tokens than this model. Pass the model's own."
            )

    width = property(lambda self: self._width)
    device = property(lambda self: self._device)
    stop_ids = property(lambda self: self._stop_ids)
    presets = property(lambda self: _PRESETS)

    @classmethod
    def matches(cls, kind: str, config: Mapping[str, Any], name: str) -> bool:
        return False

    @classmethod
    def load_module(cls, name: str, config: Mapping[str, Any], **options: Any) -> NoReturn:
        raise NotImplementedError("The host loads its own model.")

    def logits(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError("This steering runs the model itself, which a host does not allow. Use dlmsteer.load.")


def host_config(**given: Any) -> Config:
    return Config(**{**_PRESETS.default, **{name: value for name, value in given.items() if value is not None}})


@dataclass(frozen=True)
class Host:
    """What one loop can carry."""

    name: str  # as a message calls it
    one_place: bool = False  # whether it predicts one token of a row at a time
    has_layers: bool = True  # whether its residual stream can be reached

    def bind(self, steering: Sequence[Steering], guest: Guest, config: Config) -> Steerer | None:
        """Return None if there is nothing to do, so that the host's logits stay as they are to the last bit."""
        controls = [self._control(each, guest, config) for each in steering if each.strength != 0]
        return Steerer(Controls(controls, config.floor), guest) if controls else None

    def _control(self, steering: Steering, guest: Guest, config: Config) -> Control:
        def refuse(reason: str) -> NoReturn:
            raise InputError(f"{self.name} cannot carry {type(steering).__name__} ({steering.target}): {reason}")

        if any(steering.reword(prompt) != prompt for prompt in _PROMPTS):
            refuse("it changes the prompt, which is yours to write. Ask for the style there.")
        if steering.is_guide and not self.one_place:
            refuse("a guide would have to read every place of the canvas in every step. Use a score table.")
        control = steering.bind(guest, config)
        if control.shifts and not self.has_layers:
            refuse("it acts on layers, which are out of reach there. Use a score table.")
        if overrides(control, "allows") and not control.limited:
            refuse("its vetoes must always hold, and the host draws the tokens. Use dlmsteer.load.")
        if not (control.shifts or acts_on_logits([control])):
            refuse("it changes neither the logits nor the layers. Use dlmsteer.load.")
        return control


def acts_on_logits(controls: Sequence[Control]) -> bool:
    return any(overrides(control, hook) for control in controls for hook in ("bias", "rescore", "allows"))


def overrides(control: Control, hook: str) -> bool:
    return getattr(type(control), hook) is not getattr(Control, hook)


_ABSENT = object()


@contextmanager
def around(owner: Any, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send one object's calls of a method to `wrapper`, which takes the original first. Its signature stays."""
    original, own = getattr(owner, method), vars(owner).get(method, _ABSENT)
    vars(owner)[method] = update_wrapper(partial(wrapper, original), original)
    try:
        yield
    finally:
        if own is _ABSENT:
            del vars(owner)[method]
        else:
            vars(owner)[method] = own
