"""Words that must never appear, however they are split into tokens."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from dlmsteer.backbones.base import Backbone
from dlmsteer.errors import InputError
from dlmsteer.settings import Settings
from dlmsteer.steering.base import Control, Spot, Steering
from dlmsteer.words import literal, word_pattern

MAX_BANS, _MAX_CHARACTERS = 10_000, 100


@dataclass(frozen=True, eq=False, kw_only=True)
class WordBan(Steering):
    words: tuple[str, ...]

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return word_pattern(literal(self.words))

    def identity(self) -> object:
        return ["WordBan", *self.words]

    def bind(self, backbone: Backbone, settings: Settings) -> Control:
        return _Veto(self.pattern, backbone, max(len(word.encode()) for word in self.words) + 2)


def word_bans(words: Iterable[str]) -> tuple[Steering, ...]:
    listed = tuple(word.strip() for word in words)
    if len(listed) > MAX_BANS or not all(0 < len(word) <= _MAX_CHARACTERS for word in listed):
        raise InputError(f"Ban at most {MAX_BANS:,} words or phrases, each of 1 to {_MAX_CHARACTERS} characters.")
    return (WordBan("", words=listed),) if listed else ()


@dataclass
class _Veto(Control):
    """Refuses a token that completes a banned word. A mask counts as a word's end, so none slips in later."""

    pattern: re.Pattern[str]
    backbone: Backbone
    reach: int  # tokens to read on each side
    vetoes = True

    def allows(self, token: int, spot: Spot) -> bool:
        def known(tokens: Sequence[int]) -> list[int]:
            return list(takewhile(lambda each: each != self.backbone.mask_id, tokens[: self.reach]))

        def matches(tokens: list[int]) -> int:
            return len(self.pattern.findall(self.backbone.vocabulary.decode(tokens)))

        left, right = known(spot.before[::-1])[::-1], known(spot.after)
        return token in self.backbone.stop_ids or matches([*left, token, *right]) <= matches(left) + matches(right)
