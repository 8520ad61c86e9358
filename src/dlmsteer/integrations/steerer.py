"""Steering inside a host: another library's loop, which shows us its logits and its text, and samples for itself."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper
from itertools import cycle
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
REFUSED = -1e4  # the log-probability of a token that is ruled out. A host's entropy would turn -inf into NaN
# It costs too much to ask the constraints about every token, and a loop or a doubled word is always a likely sample.
_LIKELY = math.log(0.15)
_CANDIDATES = 4  # at each position
_CONSTRAINT_ROUNDS = 4  # ruling a token out makes others likely, which are then checked in turn
_LEAST_BOOST = 1e-3  # nats gained on the model's own choice, beyond rounding
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_CPU_LOGITS = 2**19  # steered at once, so that they stay in the processor's cache
_TEST_PROMPTS = Prompt("a", None, chat=False), Prompt("a", None, chat=True)


class Text(NamedTuple):
    """The sequences as a host shows them, [sequences, length]. The last positions are those being predicted."""

    tokens: Tensor  # NO_TOKEN where there is none yet
    is_output: Tensor  # False at the prompt


def without_noise(canvas: Tensor, logits: Tensor, mask_id: int | None) -> Tensor:
    """Put NO_TOKEN at a canvas's masks. Uniform noise has none, and is wherever the model would change a token."""
    is_noise = logits.argmax(dim=-1) != canvas if mask_id is None else canvas == mask_id
    return canvas.masked_fill(is_noise, NO_TOKEN)


@dataclass(frozen=True)
class Steerer:
    """Applies controls to a host's logits. It keeps no state, so a host may reorder, add and drop sequences."""

    controls: Controls
    backbone: Backbone

    @torch.no_grad()
    def __call__(self, text: Text, logits: Tensor, length: int | None = None) -> Tensor:
        """Return `logits` [sequences, block, vocab] with steered log-probabilities at the output's positions.

        Those that hold a token are steered too, since some hosts write them again. `length` is the output's, if known.
        """
        if not any(map(_acts_on_logits, self.controls.members)):
            return logits  # as they are, to the last bit
        sequences, block, width = logits.shape
        tokens, is_output = (tensor.cpu() for tensor in text)
        # Each sequence's stand-in for a random number: evenly spread, and it leaves the host's generator alone.
        variants = torch.arange(sequences) * _GOLDEN_RATIO % 1
        steered = torch.empty_like(logits, memory_format=torch.contiguous_format)
        size = max(1, _CPU_LOGITS // (block * width)) if logits.is_cpu else sequences
        for start in range(0, sequences, size):
            part = slice(start, start + size)
            steered[part] = self._steer(Text(tokens[part], is_output[part]), variants[part], logits[part], length)
        return steered

    def _steer(self, text: Text, variants: Tensor, logits: Tensor, length: int | None) -> Tensor:
        """Steer a few sequences, whose `text` is on the CPU."""
        block = logits.shape[1]
        block_start = text.tokens.shape[1] - block
        sequences, offsets = text.is_output[:, block_start:].nonzero().T
        if not len(sequences):
            return logits
        positions = block_start + offsets
        known = text.tokens != NO_TOKEN
        written = known & text.is_output
        stop_ids = torch.tensor(list(self.backbone.stop_ids), dtype=torch.long)
        has_ended = (torch.isin(text.tokens, stop_ids) & text.is_output).cumsum(dim=1) > 0
        on_cpu = View(
            tokens=text.tokens.masked_fill(~known, self.backbone.mask_id),
            written=written,
            readable=known & ~has_ended & ~torch.isin(text.tokens, self.backbone.control_ids),
            progress=(written.sum(dim=1) / (length or text.is_output.sum(dim=1))).clamp(max=1),
            owners=sequences,
            positions=positions,
            variants=variants,
        )
        view = View(*(upload(tensor, logits.device) for tensor in on_cpu))
        flat = logits.flatten(0, 1)  # [sequences × block, vocab]
        indexes = upload(sequences * block + offsets, logits.device)
        steers_all = len(indexes) == len(flat)
        unsteered = (flat if steers_all else flat.index_select(0, indexes)).float()
        steered = self.controls.rescore(view, self.controls.apply_bias(view, unsteered)).log_softmax(dim=1)
        self._constrain(text, sequences.tolist(), positions.tolist(), unsteered, steered)
        return (steered if steers_all else flat.index_copy(0, indexes, steered.to(flat.dtype))).view_as(logits)

    def _constrain(
        self, text: Text, sequences: list[int], positions: list[int], unsteered: Tensor, steered: Tensor
    ) -> None:
        """Rule out, in `steered` [positions, vocab], the likely tokens that break a constraint.

        A token that the bias has boosted is also kept to its best position in a sequence. A host may commit many
        positions at once, and one bias makes them all sure of the same word.
        """
        tokens = [[None if token == NO_TOKEN else token for token in ids] for ids in text.tokens.tolist()]
        written = (text.is_output.cumsum(dim=1) - 1).tolist()  # how much output precedes each position
        insisted = {token for control in self.controls.members for token in control.insists_on}
        claims: dict[tuple[int, int], int] = {}  # by sequence and token: the position that may write it
        pending = torch.arange(len(positions))
        for _ in range(_CONSTRAINT_ROUNDS):
            candidates = _likely_samples(unsteered, steered, pending)
            # Positions that hold no token yet claim first.
            candidates.sort(key=lambda sample: tokens[sequences[sample.row]][positions[sample.row]] is not None)
            refused = defaultdict(list)
            for _, row, token, is_boosted, probability in candidates:
                sequence = sequences[row]
                position = positions[row]
                ids = tokens[sequence]
                context = TokenContext(ids[:position], ids[position + 1 :], written[sequence][position], probability)
                is_allowed = self.controls.allows(token, context)
                is_claimed = is_allowed and claims.setdefault((sequence, token), position) != position
                if not is_allowed or (is_claimed and is_boosted and token not in insisted):
                    refused[row].append(token)
            if not refused:
                return
            pairs = torch.tensor([(row, token) for row in refused for token in refused[row]])
            steered[tuple(upload(pairs, steered.device).T)] += REFUSED
            pending = torch.tensor(list(refused))
            steered[pending] = steered[pending].log_softmax(dim=1)


class _Candidate(NamedTuple):
    log_prob: float  # steered
    row: int  # of the logits
    token: int
    is_boosted: bool  # whether steering moved it up against the likeliest token
    probability: float  # unsteered


def _likely_samples(unsteered: Tensor, steered: Tensor, rows: Tensor) -> list[_Candidate]:
    """Return the tokens that a host is likely to sample from those `rows` of the logits, likeliest first."""
    if len(rows) < len(steered):
        unsteered = unsteered[rows]
        steered = steered[rows]
    log_probs, tokens = top_few(steered, _CANDIDATES)  # [rows, candidates]
    unsteered_gap = unsteered.amax(dim=1, keepdim=True) - unsteered.gather(1, tokens)
    is_boosted = log_probs[:, :1] - log_probs < unsteered_gap - _LEAST_BOOST
    probabilities = unsteered.softmax(dim=1).gather(1, tokens)
    columns = download(log_probs.flatten(), tokens.flatten(), is_boosted.flatten(), probabilities.flatten())
    candidates = map(_Candidate, columns[0], rows.repeat_interleave(_CANDIDATES).tolist(), *columns[1:])
    # A greedy host takes each row's first, however unlikely.
    likely = [one for rank, one in zip(cycle(range(_CANDIDATES)), candidates) if rank == 0 or one.log_prob >= _LIKELY]
    return sorted(likely, reverse=True)


class HostModel(Backbone):
    """What steering may know of a host's model. It changes nothing in the `module`, which may be None."""

    presets = FamilyPresets(default=MASKED)  # a host's prompt is its own, so the cues alone must carry the class
    can_cache = False
    width: int = 0  # these two are plain attributes here
    device: torch.device = torch.device("cpu")

    def __init__(
        self, module: Any, vocabulary: Vocabulary, width: int, device: torch.device, stop_ids: frozenset[int]
    ) -> None:
        if width < max(set(vocabulary.ids.values()) - vocabulary.added):
            raise InputError(
                f"The tokenizer of {vocabulary.name} has more tokens than this model. Pass the model's own."
            )
        self.module = self.stored = module
        self.vocabulary = vocabulary
        self.dtype = module.dtype if module else torch.float32
        self.config = module and module.config.get_text_config()
        self.width = width
        self.device = device
        self.stop_ids = stop_ids
        self.mask_id = min(stop_ids, default=0)  # a stand-in, for a `View`

    def logits(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError("This steering runs the model itself, which a host does not allow. Use dlmsteer.load.")


def host_config(**given: Any) -> Config:
    """Return the default settings for a host, under those given that are not None."""
    return Config(**{**MASKED, **{name: value for name, value in given.items() if value is not None}})


@dataclass(frozen=True)
class Host:
    """One library's loop, and which kinds of steering can work inside it."""

    name: str  # as a message calls it
    is_autoregressive: bool = False
    has_layers: bool = True  # whether its residual stream can be reached

    def bind(self, steering: Sequence[Steering], model: HostModel, config: Config) -> Steerer:
        """Bind all the steering that has any strength, or refuse what this host cannot carry."""
        controls = [self._control(method, model, config) for method in steering if method.strength != 0]
        return Steerer(Controls(controls, config.floor), model)

    def _control(self, steering: Steering, model: HostModel, config: Config) -> Control:
        def refuse(reason: str) -> NoReturn:
            raise InputError(f"{self.name} cannot carry {type(steering).__name__} ({steering.target}): {reason}")

        if any(steering.reword(prompt) != prompt for prompt in _TEST_PROMPTS):
            refuse("it changes the prompt, which is yours to write. Ask for the style there.")
        if steering.is_guide and not self.is_autoregressive:
            refuse("a guide would have to read every position of the canvas in every step. Use a score table.")
        control = steering.bind(model, config)
        if control.shifts and not self.has_layers:
            refuse("it acts on layers, which are out of reach there. Use a score table.")
        if is_hard_constraint(control):
            refuse("its constraints must always hold, and the host samples the tokens. Use dlmsteer.load.")
        if not (control.shifts or _acts_on_logits(control)):
            refuse("it changes neither the logits nor the layers. Use dlmsteer.load.")
        return control


def is_hard_constraint(control: Control) -> bool:
    """Say whether a control refuses tokens and nothing may override it, as with a ban."""
    return type(control).allows is not Control.allows and not control.limited


def _acts_on_logits(control: Control) -> bool:
    return any(getattr(type(control), hook) is not getattr(Control, hook) for hook in ("bias", "rescore", "allows"))


@contextmanager
def around(owner: Any, method: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send one object's calls of a method to `wrapper`, which takes the original first. Its signature stays."""
    original = getattr(owner, method)
    is_inherited = method not in vars(owner)
    vars(owner)[method] = update_wrapper(partial(wrapper, original), original)
    try:
        yield
    finally:
        if is_inherited:
            del vars(owner)[method]
        else:
            vars(owner)[method] = original
