"""What one sequence is to write. Continuing, chatting and filling gaps differ only in the jobs that they build."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from dlmsteer.config import Config
from dlmsteer.steering.base import TokenContext
from dlmsteer.steering.combined import Controls
from dlmsteer.steering.grammar_cursor import Cursor

FIXED = -1


class Canvas(NamedTuple):
    """Each list has an entry for every position."""

    tokens: Sequence[int | None]  # None is a mask
    blocks: Sequence[int]  # the block that writes it, or FIXED
    appears: Sequence[int]  # the first block that sees it


@dataclass(frozen=True)
class Job:
    canvas: Canvas
    config: Config
    controls: Controls
    seed: tuple[int, ...]  # all that the sequence's random draws depend on
    start: int = 0  # where the text begins, after any instructions
    allows: Callable[[int, TokenContext], bool] = lambda token, context: True  # the task's own constraint
    variant: float = 0.0  # see `View.variants`
    top: int | None = None  # how many of the likeliest tokens to give with each token's odds; None: no odds
    cursor: Cursor | None = None  # the start of the grammar that it must follow

    @cached_property
    def editable(self) -> list[int]:
        return [position for position, block in enumerate(self.canvas.blocks) if block != FIXED]


def appending(before: Sequence[int], length: int, after: Sequence[int], config: Config) -> Canvas:
    """Write between `before` and `after`. A block appears when its turn comes, with `lookahead` masks behind it."""
    if config.whole_canvas:
        return filling(before, length, after, config)
    blocks = _blocks(length, config)
    ahead = config.lookahead
    return Canvas(
        tokens=[*before, *[None] * (length + ahead), *after],
        blocks=[FIXED] * len(before) + blocks + [FIXED] * (ahead + len(after)),
        appears=[0] * (len(before) + ahead) + blocks + [0] * len(after),
    )


def on_grid(before: Sequence[int], length: int, size: int) -> Canvas:
    """Write in blocks of a `size` that count from position 0. Masks that are never written fill up the last."""
    positions = range(len(before), math.ceil((len(before) + length) / size) * size)
    blocks = [position // size - len(before) // size for position in positions]
    return Canvas(
        tokens=[*before, *[None] * len(blocks)],
        blocks=[FIXED] * len(before) + blocks[:length] + [FIXED] * (len(blocks) - length),
        appears=[0] * len(before) + blocks,
    )


def filling(before: Sequence[int | None], length: int, after: Sequence[int | None], config: Config) -> Canvas:
    """Write `length` tokens into a gap, with all of it and its surroundings in view from the start."""
    tokens = [*before, *[None] * length, *after]
    return Canvas(tokens, [FIXED] * len(before) + _blocks(length, config) + [FIXED] * len(after), [0] * len(tokens))


def _blocks(length: int, config: Config) -> list[int]:
    """Return each output position's block. Blocks widen if steps are few, since each takes at least one."""
    size = max(config.block_size or length, math.ceil(length / (config.steps or length)))
    return [offset // size for offset in range(length)]


# What the engine reports of a sequence after each of its steps. None of it is a tensor that the engine still uses.

Draft = list[int | None]  # a job's editable positions, with None where nothing is written yet


@dataclass(frozen=True, kw_only=True)
class Commit:
    """One token of a trace, or one edit of a rewrite."""

    step: int
    position: int  # among the tokens written
    token: str
    probability: float  # under steering, before temperature
    boost: float  # how much the logit bias raised its log-probability; for an edit, the evidence that it gained
    replaced: str | None = None  # for an edit, the words that `token` stands in for


class Odds(NamedTuple):
    """What a token was sampled from: log-probabilities under steering, before temperature."""

    token: int
    log_prob: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens, best first


@dataclass(frozen=True, kw_only=True)
class Frame:
    """The whole output after one step of a process that revises. Each list has an entry for every token."""

    time: float  # t/T
    noisy: list[str | None]  # what showed in the step's input; None for a mask
    predicted: list[str | None]  # the model's likeliest tokens, before steering
    tokens: list[str | None]
    times: list[float]  # each token's own t/T, for the noise that comes next
    importance: list[float]
    predicted_confidence: float | None  # the guide's probability of its target, for `predicted`
    confidence: float | None  # the same for `tokens`


@dataclass(frozen=True, kw_only=True)
class Update:
    draft: Draft
    commits: tuple[Commit, ...] = ()  # the tokens that this step wrote or changed
    odds: Mapping[int, Odds] = field(default_factory=dict)  # of this step's tokens, by index in the draft, if wanted
    frame: Frame | None = None
    settled: bool = True  # whether the draft's tokens are final
    done: bool = False  # whether the sequence has left the scheduler
    error: str | None = None
