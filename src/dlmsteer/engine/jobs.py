"""What one sequence is to write. Continuing, chatting and filling gaps differ only in the jobs that they build."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from dlmsteer.options.settings import Config
from dlmsteer.steering.base import TokenContext
from dlmsteer.steering.combined import Controls
from dlmsteer.steering.grammars.cursor import Cursor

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
