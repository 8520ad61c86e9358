"""One row's work for a loop. Continuing, chatting and filling gaps differ only in the jobs that they build."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from dlmsteer.settings import MAX_NEW_TOKENS, Settings
from dlmsteer.steering.base import Steering

FIXED = -1


@dataclass(frozen=True)
class Job:
    tokens: Sequence[int]
    blocks: Sequence[int]  # per position: the block that writes it, or FIXED
    appears: Sequence[int]  # per position: the first block that sees it
    settings: Settings
    steering: Sequence[Steering]
    seed: tuple[int, ...]  # all that the row's random draws depend on
    start: int = 0  # where the text begins, after any instructions

    @cached_property
    def sampling(self) -> Settings:
        """The settings that jobs must share to run in one batch. Each has its own length."""
        return _without_length(self.settings)

    @cached_property
    def editable(self) -> list[int]:
        return [position for position, block in enumerate(self.blocks) if block != FIXED]


@lru_cache(maxsize=64)
def _without_length(settings: Settings) -> Settings:
    return replace(settings, max_new_tokens=MAX_NEW_TOKENS)


def appending(
    before: Sequence[int],
    length: int,
    after: Sequence[int],
    mask_id: int,
    settings: Settings,
    steering: Sequence[Steering],
    seed: tuple[int, ...],
) -> Job:
    """Write between `before` and `after`. A block appears when its turn comes, with `lookahead` masks behind it."""
    size, ahead = _block_size(length, settings), settings.lookahead
    return Job(
        tokens=[*before, *[mask_id] * (length + ahead), *after],
        blocks=[FIXED] * len(before) + [i // size for i in range(length)] + [FIXED] * (ahead + len(after)),
        appears=[0] * (len(before) + ahead) + [i // size for i in range(length)] + [0] * len(after),
        settings=settings,
        steering=steering,
        seed=seed,
    )


def filling(
    before: Sequence[int],
    length: int,
    after: Sequence[int],
    mask_id: int,
    settings: Settings,
    steering: Sequence[Steering],
    seed: tuple[int, ...],
) -> Job:
    """Write `length` tokens into a gap, with all of it and its surroundings in view from the start."""
    size = _block_size(length, settings)
    tokens = [*before, *[mask_id] * length, *after]
    blocks = [FIXED] * len(before) + [i // size for i in range(length)] + [FIXED] * len(after)
    return Job(tokens, blocks, [0] * len(tokens), settings, steering, seed)


def _block_size(length: int, settings: Settings) -> int:
    """Blocks widen when there are fewer steps than blocks, since each block takes at least one."""
    return max(settings.block_size or length, math.ceil(length / (settings.steps or length)))
