"""What a steering method is, and the points at which it may act on a loop."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from dlmsteer.backbones.base import Backbone
from dlmsteer.backbones.vocabulary import Vocabulary
from dlmsteer.errors import check_number
from dlmsteer.settings import Settings
from dlmsteer.tensors import upload


class Prompt(NamedTuple):
    text: str
    system: str | None
    chat: bool


class View(NamedTuple):
    """A loop's state at one step, for the rows that are still running."""

    rows: Tensor  # [rows], each one's place in the batch as it started
    tokens: Tensor  # [rows, length]
    written: Tensor  # [rows, length], True where the loop has committed a token
    readable: Tensor  # [rows, length], True at the text so far, without masks, control tokens and instructions
    progress: Tensor  # [rows], from 0 to 1 over the run
    chance: Tensor  # [rows], uniform in (0, 1), and new at each step
    owners: Tensor  # [places], the row in this view of each place that is being predicted
    positions: Tensor  # [places]

    def to(self, device: torch.device) -> "View":
        return View(*(upload(each, device) for each in self))

    def at(self, places: Tensor) -> "View":
        return self._replace(owners=self.owners[places], positions=self.positions[places])


class Spot(NamedTuple):
    """Where a drawn token would go."""

    before: Sequence[int]
    after: Sequence[int]
    written: int  # how many of the tokens before it are output, not prompt


class Control:
    """A steering method's state for one batch. It overrides the hooks that it needs.

    `used` is True for the rows of the view that this control steers.
    """

    vetoes = False  # whether the loop must ask `allows` about every token
    limited = True  # whether the floor applies to its bias

    def predicting(self, view: View, used: Tensor) -> AbstractContextManager[object]:
        """Wrap the backbone's pass."""
        return nullcontext()

    def bias(self, view: View, used: Tensor, logits: Tensor) -> Tensor | None:
        """Return what to add to the unsteered `logits` [places, vocab], as that shape or as [vocab]."""
        return None

    def rescore(self, view: View, used: Tensor, logits: Tensor) -> Tensor:
        """Amend the steered `logits` of just the places that are about to be drawn. This is for costly work."""
        return logits

    def importance(self, view: View, used: Tensor) -> Tensor | None:
        """Return g [rows, length]: how much each token matters to the target, on any scale."""
        return None

    def confidence(self, view: View, used: Tensor) -> Tensor | None:
        """Return each used row's probability of being on target, and NaN for the others."""
        return None

    def allows(self, token: int, spot: Spot) -> bool:
        """Say whether a drawn token may stay. If not, another is drawn."""
        return True


@dataclass(frozen=True, eq=False)
class Steering:
    """A push toward one class. `steering.at(0.7)` sets its strength, and `-steering` pushes away."""

    label: str
    strength: float | None = None  # None: automatic
    away: bool = False
    is_guide: ClassVar[bool] = False
    most_strength: ClassVar[int] = 1000

    def at(self, strength: float) -> Self:
        check_number("The strength", strength, -self.most_strength, self.most_strength)
        return replace(self, strength=abs(strength), away=self.away != (strength < 0))

    def __neg__(self) -> Self:
        return replace(self, away=not self.away)

    @property
    def target(self) -> str:
        return f"not {self.label}" if self.away else self.label

    def signed(self, automatic: float) -> float:
        """Return the strength, or `automatic` in its place, negative when steering away."""
        return (-1 if self.away else 1) * (automatic if self.strength is None else self.strength)

    def identity(self) -> object:
        """Return JSON data that differs whenever the effect does, so that a run can be resumed safely."""
        return [type(self).__name__, self.target, self.strength]

    def check(self, vocabulary: Vocabulary) -> None:
        """Refuse a model that this steering was not made for."""

    def reword(self, prompt: Prompt) -> Prompt:
        """Return the prompt that the model is to read."""
        return prompt

    def bind(self, backbone: Backbone, settings: Settings) -> Control:
        return Control()
