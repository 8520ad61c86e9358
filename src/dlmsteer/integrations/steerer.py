"""Steering for a loop that is not ours. The host shows its logits and its text so far, and draws the tokens itself."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from dlmsteer.config import MASKED, Config, FamilyPresets
from dlmsteer.errors import InputError
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.kernels.tensors import download, top_few, upload
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.steering.base import Control, Prompt, Steering, TokenContext, View
from dlmsteer.steering.combined import Controls

NO_TOKEN = -1
REFUSED = -1e4  # as a log-probability. A host's entropy would turn -inf into NaN
# A veto costs too much to ask of every token, and a loop or a doubled word is always a likely draw.
_LIKELY, _CANDIDATES, _ROUNDS = math.log(0.15), 4, 4
_BOOST = 1e-3  # nats gained on the model's own choice, beyond rounding
_GOLDEN = (5**0.5 - 1) / 2
_CPU_LOGITS = 2**19  # steered at once, so that they stay in the processor's cache


class Text(NamedTuple):
    """The rows as a host shows them. Each tensor is [rows, length], and its last columns are those being predicted."""

    tokens: Tensor  # NO_TOKEN where there is none yet
    is_output: Tensor  # False at the prompt


def without_noise(canvas: Tensor, logits: Tensor, mask_id: int | None) -> Tensor:
    """Put NO_TOKEN at a canvas's masks. Uniform noise has none, and is wherever the model would change a token."""
    return canvas.masked_fill(logits.argmax(dim=-1) != canvas if mask_id is None else canvas == mask_id, NO_TOKEN)


@dataclass(frozen=True)
class Steerer:
    """Like the controls, it keeps nothing between steps. So a host may reorder, add and drop rows."""

    controls: Controls
    backbone: Backbone

    @torch.no_grad()
    def __call__(self, text: Text, logits: Tensor, length: int | None = None) -> Tensor:
        """Return `logits` [rows, block, vocab] with steered log-probabilities at the places of the output.

        Those that hold a token are steered too, since some hosts write them again. `length` is the output's, if known.
        """
        rows, block, width = logits.shape
        tokens, is_output = (each.cpu() for each in text)
        variants = torch.arange(rows) * _GOLDEN % 1  # evenly spread, and leaves the host's random numbers alone
        steered = torch.empty_like(logits, memory_format=torch.contiguous_format)
        size = max(1, _CPU_LOGITS // (block * width)) if logits.is_cpu else rows
        for start in range(0, rows, size):
            part = slice(start, start + size)
            steered[part] = self._steer(Text(tokens[part], is_output[part]), variants[part], logits[part], length)
        return steered

    def _steer(self, text: Text, variants: Tensor, logits: Tensor, length: int | None) -> Tensor:
        first, known = text.tokens.shape[1] - logits.shape[1], text.tokens != NO_TOKEN
        owners, columns = text.is_output[:, first:].nonzero().T
        if not len(owners):
            return logits
        stops = torch.tensor(list(self.backbone.stop_ids), dtype=torch.long)
        has_ended = (torch.isin(text.tokens, stops) & text.is_output).cumsum(dim=1) > 0
        written = known & text.is_output
        on_host = View(
            tokens=text.tokens.masked_fill(~known, self.backbone.mask_id),
            written=written,
            readable=known & ~has_ended & ~torch.isin(text.tokens, self.backbone.control_ids),
            progress=(written.sum(dim=1) / (length or text.is_output.sum(dim=1))).clamp(max=1),
            owners=owners,
            positions=columns + first,
            variants=variants,
        )
        view = View(*(upload(each, logits.device) for each in on_host))
        flat, places = logits.flatten(0, 1), view.owners * logits.shape[1] + view.positions - first
        is_all = len(places) == len(flat)
        plain = (flat if is_all else flat.index_select(0, places)).float()
        steered = self.controls.rescore(view, self.controls.apply_bias(view, plain)).log_softmax(dim=1)
        self._vet(text, list(zip(owners.tolist(), on_host.positions.tolist(), strict=True)), plain, steered)
        return (steered if is_all else flat.index_copy(0, places, steered.to(flat.dtype))).view_as(logits)

    def _vet(self, text: Text, places: Sequence[tuple[int, int]], plain: Tensor, steered: Tensor) -> None:
        """Rule out the likely tokens that a veto refuses, and a boosted token at all but its best place in a row.

        A host may commit many places at once, and one bias makes them all sure of the same word.
        """
        rows = [[None if token == NO_TOKEN else token for token in row] for row in text.tokens.tolist()]
        ordinals = (text.is_output.cumsum(dim=1) - 1).tolist()
        claims: dict[tuple[int, int], int] = {}  # by row and token: the position that may write it
        demanded = {token for control in self.controls.members for token in control.insists_on}
        is_written = [rows[row][position] is not None for row, position in places]  # the others claim first
        waiting = torch.arange(len(places))
        for _ in range(_ROUNDS):
            refused: dict[int, list[int]] = defaultdict(list)
            likely = sorted(_likely(plain, steered, waiting), key=lambda each: is_written[each[0]])
            for place, token, is_boosted, probability in likely:
                row, position = places[place]
                before, after = rows[row][:position], rows[row][position + 1 :]
                context = TokenContext(before, after, ordinals[row][position], probability)
                is_allowed, needs_claim = self.controls.allows(token, context), is_boosted and token not in demanded
                if not is_allowed or (claims.setdefault((row, token), position) != position and needs_claim):
                    refused[place].append(token)
            if not refused:
                return
            pairs = torch.tensor([(place, token) for place, own in refused.items() for token in own])
            steered[tuple(upload(pairs, steered.device).T)] += REFUSED
            waiting = torch.tensor(list(refused))
            steered[waiting] = steered[waiting].log_softmax(dim=1)


def _likely(plain: Tensor, steered: Tensor, places: Tensor) -> list[tuple[int, int, bool, float]]:
    """Return the likely draws at `places`, likeliest first: place, token, whether boosted, unsteered probability."""
    if len(places) < len(steered):
        plain, steered = plain[places], steered[places]
    best, tokens = top_few(steered, _CANDIDATES)
    is_boosted = plain.gather(1, tokens) < plain.amax(dim=1, keepdim=True) + best - best[:, :1] - _BOOST
    unsteered = plain.softmax(dim=1).gather(1, tokens)
    values = download(best.flatten(), tokens.flatten(), is_boosted.flatten(), unsteered.flatten())
    owners = places.repeat_interleave(best.shape[1]).tolist()
    found = [
        (log_prob, place, *rest)
        for number, (place, log_prob, *rest) in enumerate(zip(owners, *values, strict=True))
        if log_prob >= _LIKELY or number % best.shape[1] == 0  # a greedy host draws the first, however unlikely
    ]
    return [each[1:] for each in sorted(found, reverse=True)]


# Binding steering to a model that someone else has loaded, and refusing what their loop cannot carry.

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
