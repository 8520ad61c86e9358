"""What a steering method is, and the points at which it may act on the loop. docs/python.md is their manual."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import ClassVar, NamedTuple, Self, cast, overload

from torch import Tensor

from dlmsteer.attributes.style import Style, Wording, style_named
from dlmsteer.config import Config
from dlmsteer.digests import object_digest
from dlmsteer.errors import InputError, check_number
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.kernels.cache import Companion, Query, Slot
from dlmsteer.models.scorers import Scorer
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import fold
from dlmsteer.steering.grammar import Grammar


class Prompt(NamedTuple):
    text: str
    system: str | None
    chat: bool  # whether it goes through the chat template
    instruct: bool = False  # whether steering by a score table is also to ask for its class in words

    def instructed(self, instruction: str) -> "Prompt":
        """Add an instruction to the system message, unless it is there already."""
        system = self.system or ""
        return self if instruction in system else self._replace(system=f"{system} {instruction}".strip())

    def worded(self, wording: Wording) -> "Prompt":
        """Ask for a class: by an instruction in a chat, or else by a prefix to the text."""
        if self.chat:
            return self.instructed(wording.instruction)
        return self if wording.prefix in self.text else self._replace(text=f"{wording.prefix} {self.text}")


class View(NamedTuple):
    """The sequences that a control steers in one step, and the positions being predicted, on the model's device."""

    tokens: Tensor  # [sequences, length], with the mask's id where there is no token
    written: Tensor  # [sequences, length], True where the loop has committed a token
    readable: Tensor  # [sequences, length], True at the text so far, without masks, control tokens and instructions
    progress: Tensor  # [sequences], from 0 to 1 over the run
    owners: Tensor  # [positions], the sequence of each position
    positions: Tensor  # [positions], each one's index in its sequence
    variants: Tensor  # [sequences], a random number from 0 to 1 that depends only on the output's seed

    def at(self, indexes: Tensor) -> "View":
        return self._replace(owners=self.owners[indexes], positions=self.positions[indexes])


class TokenContext(NamedTuple):
    """Where a sampled token would go. None stands for a mask."""

    before: Sequence[int | None]
    after: Sequence[int | None]
    written: int  # how many of the tokens before it are output, not prompt
    probability: float = 0.0  # of the sampled token, without the bias

    @property
    def is_sure(self) -> bool:
        """Whether the unsteered model finds the token likelier than all others together. No safeguard refuses it."""
        return self.probability > 0.5


def until_mask(tokens: Sequence[int | None]) -> list[int]:
    """Return the tokens before the first mask."""
    end = tokens.index(None) if None in tokens else len(tokens)
    return cast(list[int], list(tokens[:end]))


def completes_match(token: int, context: TokenContext, reach: int, count: Callable[[list[int]], int]) -> bool:
    """Say whether the token adds to the matches that `count` finds. Each side is `reach` tokens, or up to a mask."""
    left = until_mask(context.before[::-1][:reach])[::-1]
    right = until_mask(context.after[:reach])
    return count([*left, token, *right]) > count(left) + count(right)


# Builds a second input for a forward pass, from the first, its output's positions, a random number each, and a cache.
Reference = Callable[[Query, Sequence[int], Sequence[float], Slot | None], Companion]


class Control:
    """A steering method made ready for one call on one model. It overrides the hooks that it needs.

    What it must know of a sequence is in each hook's arguments. So sequences can join and leave without its help.
    """

    limited = True  # whether it boosts only plausible tokens, and another control's `insists_on` overrides its `allows`
    is_steering = True  # whether its bias counts in the boost that a trace reports for a token
    insists_on: Collection[int] = ()  # token ids
    shifts: Mapping[int, Tensor] = MappingProxyType({})  # by layer: what to add to the residual stream, [hidden]
    reference: Reference | None = None
    grammar: Grammar | None = None  # what the whole output must follow
    suited_temperature: float | None = None  # a cap on the temperature of `generate`, unless the user gives one

    def varied(self) -> Self:
        """Return the control for one of several samples, which should differ."""
        return self

    def bias(self, view: View, logits: Tensor) -> Tensor | None:
        """Return what to add to the unsteered `logits` [positions, vocab], as that shape or as [vocab]."""
        return None

    def rescore(self, view: View, logits: Tensor) -> Tensor:
        """Amend the steered `logits` of just the positions that are about to be sampled. This is for costly work."""
        return logits

    def importance(self, view: View) -> Tensor | None:
        """Return g [sequences, length]: how much each token matters to the target, on any scale."""
        return None

    def confidence(self, view: View) -> Tensor | None:
        """Return each sequence's probability of being on target."""
        return None

    def allows(self, token: int, context: TokenContext) -> bool:
        """Say whether a sampled token may stay. If not, another is sampled."""
        return True


@dataclass
class FixedBias(Control):
    vector: Tensor

    def bias(self, view: View, logits: Tensor) -> Tensor:
        return self.vector

    def importance(self, view: View) -> Tensor:
        return self.vector[view.tokens]


Schedule = Callable[[float], float]  # from the share of a text that is written, 0 to 1, to a strength


@dataclass(frozen=True, eq=False)
class Steering:
    """A push toward one class. `steering.at(0.7)` sets its strength, and `-steering` pushes away."""

    label: str
    strength: float | None = None  # None: automatic
    away: bool = False
    is_guide: ClassVar[bool] = False
    most_strength: ClassVar[int] = 1000
    _journal_name: ClassVar[str]  # how journals know one of our methods. It stays the same if the class is renamed

    @overload
    def at(self, strength: float) -> Self: ...
    @overload
    def at(self, strength: Schedule) -> "Steering": ...
    def at(self, strength: float | Schedule) -> "Steering":
        """Return it at a strength: a number, or a function of the share of the text that is written."""
        if callable(strength):
            return Scheduled.of(self, strength)
        check_number("The strength", strength, -self.most_strength, self.most_strength)
        return replace(self, strength=abs(strength), away=self.away != (strength < 0))

    def using(self, function: Callable[..., Tensor]) -> "Steering":
        """Return steering by your function of the `logits`, which may ask for this class's token `scores`."""
        raise InputError("Only a class of a score table has scores to use. Put .using(...) right after it.")

    def __neg__(self) -> Self:
        return replace(self, away=not self.away)

    @property
    def target(self) -> str:
        return f"not {self.label}" if self.away else self.label

    def signed(self, automatic: float) -> float:
        """Return the strength, or `automatic` in its place, negative when steering away."""
        return (-1 if self.away else 1) * (automatic if self.strength is None else self.strength)

    def identity(self) -> object:
        """Return JSON data that differs whenever the effect does, so that a run resumes only with the same steering."""
        if "_journal_name" in vars(type(self)):  # a user's subclass has none of its own, and is known by its code
            return [self._journal_name, self.target, self.strength]
        return [type(self).__name__, self.target, self.strength, {"code": object_digest(self, is_users=True)}]

    def check(self, vocabulary: Vocabulary) -> None:
        """Refuse a model that this steering was not made for."""

    def carried_to(self, vocabulary: Vocabulary) -> Self:
        """Return the same steering for a model that may have another tokenizer."""
        return self

    def reword(self, prompt: Prompt) -> Prompt:
        """Return the prompt that the model is to read."""
        return prompt

    def bind(self, backbone: Backbone, config: Config) -> Control:
        return Control()

    def scorer(self, backbone: Backbone, config: Config, start: int) -> Scorer | None:
        """Return what rates texts for the target in best-of-N, in nats. Each output begins at the character `start`."""
        return None

    @property
    def style(self) -> Style | None:
        """What a rewrite aims at, and is checked for."""
        return self._style_among(()) if self.label else None

    def _style_among(self, classes: Sequence[str], styles: Mapping[str, Style] = MappingProxyType({})) -> Style:
        """Return the target's style, from `styles` or by its name. Away from one of two `classes`, it is the other."""
        others = [name for name in classes if name != self.label]
        label = others[0] if self.away and len(others) == 1 else self.target
        return styles.get(label) or style_named("non-toxic" if fold(label) == "not toxic" else label, classes)

    def log_odds(self, text: str, vocabulary: Vocabulary) -> float:
        """Return how much a text speaks for the target, as far as this steering can tell by itself."""
        return 0.0

    def forbidden(self, text: str) -> list[str]:
        """Return the words in the text that this steering bans."""
        return []

    def fault(self, text: str) -> str | None:
        """Return why a finished output counts as failed, if it does."""
        return None

    def for_drafts(self, is_other_model: bool) -> "Steering | None":
        """Return what steers a chat model that drafts a rewrite, which has been told the style in words."""
        return self

    @property
    def instruction(self) -> str:
        """The request for this style that the model which rates fluency is shown, so that it expects the style."""
        return ""


@dataclass(frozen=True, eq=False, kw_only=True)
class Scheduled(Steering):
    """Steering whose strength follows a schedule. Each step binds it at that step's strength, so any method will do.

    Whatever is decided once for a whole text, such as its prompt or its checks, goes by the schedule's peak.
    """

    steering: Steering
    schedule: Schedule
    peak: Steering  # at the schedule's largest strength

    @classmethod
    def of(cls, steering: Steering, schedule: Schedule) -> Self:
        try:
            strengths = [float(schedule(percent / 100)) for percent in range(101)]
        except (TypeError, ValueError, ArithmeticError) as error:
            raise InputError(f"A schedule must turn any number from 0 to 1 into a strength: {error}.") from error
        peak = max(map(steering.at, strengths), key=lambda candidate: candidate.strength or 0)
        return cls(peak.label, peak.strength, peak.away, steering=steering, schedule=schedule, peak=peak)

    def at(self, strength: float | Schedule) -> Steering:  # type: ignore[override]
        return self.steering.at(strength)

    def __neg__(self) -> Self:
        return self.of(-self.steering, self.schedule)

    @property
    def is_guide(self) -> bool:  # type: ignore[override]
        return self.peak.is_guide

    def identity(self) -> object:
        return ["Scheduled", self.peak.identity(), {"schedule": object_digest(self.schedule, is_users=True)}]

    def check(self, vocabulary: Vocabulary) -> None:
        self.peak.check(vocabulary)

    def carried_to(self, vocabulary: Vocabulary) -> Self:
        return self.of(self.steering.carried_to(vocabulary), self.schedule)

    def reword(self, prompt: Prompt) -> Prompt:
        return self.peak.reword(prompt)

    def bind(self, backbone: Backbone, config: Config) -> Control:
        """Refuse to be bound once and for all, as another library's loop would. `bind_all` follows the schedule."""
        raise InputError("Only dlmsteer's own sampler can follow a schedule. Give the strength as a number.")

    def scorer(self, backbone: Backbone, config: Config, start: int) -> Scorer | None:
        return self.peak.scorer(backbone, config, start)

    @property
    def style(self) -> Style | None:
        return self.peak.style

    def log_odds(self, text: str, vocabulary: Vocabulary) -> float:
        return self.peak.log_odds(text, vocabulary)

    def for_drafts(self, is_other_model: bool) -> Steering | None:
        drafting = self.steering.for_drafts(is_other_model)
        return drafting and drafting.at(self.schedule)

    @property
    def instruction(self) -> str:
        return self.peak.instruction
