"""What a text is rewritten toward, or checked against."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from dlmsteer.attributes.style import Style
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.options import CheckOptions
from dlmsteer.steering.base import Steering


class Aim(NamedTuple):
    """One of a target's styles, and the steering that it came with."""

    style: Style
    steering: Steering
    vocabulary: Vocabulary  # that the steering was made for

    def log_odds(self, text: str) -> float:
        """Marks of emphasis would split a word into other tokens."""
        return self.steering.log_odds(re.sub(r"[*_~]+", "", text), self.vocabulary)

    def word_odds(self, word: str) -> float:
        """A guide leans one way even on no text at all."""
        return self.log_odds(word.lower()) - self.log_odds("")


@dataclass(frozen=True, eq=False)
class Target:
    steering: Sequence[Steering]
    aims: Sequence[Aim]

    @classmethod
    def of(cls, steering: Sequence[Steering], vocabulary: Vocabulary, options: CheckOptions) -> Self:
        """The user's description and examples are for the first style, and `flip` is for all."""
        aims = [Aim(style, each, vocabulary) for each in steering if each.strength != 0 and (style := each.style)]
        for number, (style, each, _) in enumerate(aims):
            if number == 0 and options.describe:
                style = Style(description=options.describe.strip().rstrip("."), reverses=style.reverses)
            if number == 0 and options.examples:
                style = style.replace(examples=options.examples)
            if options.flip is False and style.reverses:  # its examples and advice would reverse the text
                style = Style(description=f"{each.target} in tone", examples=options.examples)
            aims[number] = Aim(style.replace(reverses=True) if options.flip else style, each, vocabulary)
        return cls(steering, aims)

    @property
    def styles(self) -> list[Style]:
        return [aim.style for aim in self.aims]

    @property
    def reverses(self) -> bool:
        return any(style.reverses for style in self.styles)

    def forbidden(self, text: str) -> list[str]:
        return [word for each in self.steering for word in each.forbidden(text)]
