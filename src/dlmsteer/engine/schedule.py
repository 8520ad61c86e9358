"""How time runs, and how many positions each step of a masked model commits."""

from collections.abc import Sequence
from itertools import accumulate

from dlmsteer.options.settings import Config

_END = 0.001  # time runs from 1 down to here


def plan_commits(block_sizes: Sequence[int], steps: int | None) -> list[list[int]]:
    """Share `steps` among the blocks by size. Each block gets at least one, and None means one a token."""
    total = sum(block_sizes)
    steps = total if steps is None else steps
    plan = []
    spent = 0
    for number, (size, written) in enumerate(zip(block_sizes, accumulate(block_sizes), strict=True), 1):
        later_blocks = len(block_sizes) - number
        share = max(1, min(steps * written // total, steps - later_blocks) - spent)
        plan.append(_linear(size, share))
        spent += share
    return plan


def _linear(masked: int, steps: int) -> list[int]:
    """Going from time t to s commits max(1, ⌊masked · (1 − s/t)⌋) positions, and the last step commits the rest."""
    commits: list[int] = []
    while masked:
        step = len(commits)
        t, s = (1 - (1 - _END) * i / steps for i in (step, step + 1))
        commits.append(masked if step == steps - 1 else max(1, int(masked * (1 - s / t))))
        masked -= commits[-1]
    return commits


def plan_times(config: Config, steps: int) -> list[float]:
    """Return t/T before each step, and after the last."""
    span = config.time_start - config.time_end
    return [config.time_end + span * (1 - step / steps) ** config.time_power for step in range(steps + 1)]
