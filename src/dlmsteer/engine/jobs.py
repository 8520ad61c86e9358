"""What goes into the engine and what comes out: a `Job` for each sequence, and an `Update` after each of its steps.

Continuing, chatting and filling gaps differ only in the canvas that their jobs start from.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from dlmsteer.config import Config
from dlmsteer.steering.base import TokenContext
from dlmsteer.steering.combined import Controls
from dlmsteer.steering.grammar_cursor import Cursor

FIXED = -1  # in place of a block's number, at a position that is never written
Draft = list[int | None]  # the tokens at a job's editable positions, with None for a mask


class Canvas(NamedTuple):
    """A sequence before its first step. Each list has an entry for every position."""

    tokens: Sequence[int | None]  # None is a mask
    blocks: Sequence[int]  # the block in which the position is written, or FIXED
    appears: Sequence[int]  # the first block at which the position is part of the model's input


@dataclass(frozen=True)
class Job:
    """One output to write."""

    canvas: Canvas
    config: Config
    controls: Controls
    seed: tuple[int, ...]  # all that the sequence's random draws depend on
    start: int = 0  # the position at which the user's text begins, after any instructions
    allows: Callable[[int, TokenContext], bool] = lambda token, context: True  # the task's own constraint
    variant: float = 0.0  # random from 0 to 1. Steering picks by it which style words this output favours
    top_logprobs: int | None = None  # how many alternatives to report with each token; None: no log-probabilities
    cursor: Cursor | None = None  # in the grammar that it must follow. The sequence moves it on

    @cached_property
    def editable(self) -> list[int]:
        """The positions to write."""
        return [position for position, block in enumerate(self.canvas.blocks) if block != FIXED]


def appending(before: Sequence[int], length: int, after: Sequence[int], config: Config) -> Canvas:
    """Return a canvas that grows: the model sees the blocks so far, `lookahead` more masks, and then `after`.

    So each position appears with the block that is `lookahead` positions before it, and the last masks stay unwritten.
    """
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
    """Return a canvas for block diffusion, whose blocks start at multiples of `size`. Unwritten masks pad the last."""
    positions = range(len(before), math.ceil((len(before) + length) / size) * size)
    blocks = [position // size - len(before) // size for position in positions]
    return Canvas(
        tokens=[*before, *[None] * len(blocks)],
        blocks=[FIXED] * len(before) + blocks[:length] + [FIXED] * (len(blocks) - length),
        appears=[0] * len(before) + blocks,
    )


def filling(before: Sequence[int | None], length: int, after: Sequence[int | None], config: Config) -> Canvas:
    """Return a canvas with a gap of `length` masks, all of which the model sees from the first step."""
    tokens = [*before, *[None] * length, *after]
    return Canvas(tokens, [FIXED] * len(before) + _blocks(length, config) + [FIXED] * len(after), [0] * len(tokens))


def _blocks(length: int, config: Config) -> list[int]:
    """Return each output position's block. Blocks widen if steps are few, since each takes at least one."""
    size = max(config.block_size or length, math.ceil(length / (config.steps or length)))
    return [offset // size for offset in range(length)]


@dataclass(frozen=True, kw_only=True)
class Commit:
    """One token of a trace, or one edit of a rewrite."""

    step: int
    position: int  # among the tokens written
    token: str
    probability: float  # under steering, before temperature
    boost: float  # how much the logit bias raised its log-probability
    replaced: str | None = None  # for an edit, the words that `token` stands in for

    @property
    def is_favoured(self) -> bool:
        """Whether steering made the token at least twice as likely."""
        return self.boost > math.log(2)


class LogProbs(NamedTuple):
    """A sampled token and its likeliest alternatives, with log-probabilities under steering and before temperature."""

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
    """A sequence after one of its steps. It holds no tensor, so any thread may read it."""

    draft: Draft
    commits: tuple[Commit, ...] = ()  # the tokens that this step wrote or changed
    logprobs: Mapping[int, LogProbs] = field(default_factory=dict)  # of those tokens, by index in the draft
    frame: Frame | None = None
    settled: bool = True  # whether the tokens written so far are final, which they are not if later steps revise
    done: bool = False  # whether the sequence has left the scheduler
    error: str | None = None
