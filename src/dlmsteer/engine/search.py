"""Search inside the loop: Feynman-Kac steering (Singhal et al. 2025) with one survivor.

Each stretch of a text is written several ways, and the best is kept.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from dlmsteer.engine.jobs import Job
from dlmsteer.engine.row import Row
from dlmsteer.engine.runner import Runner
from dlmsteer.engine.updates import Draft, Update
from dlmsteer.options.presets import SearchPlan
from dlmsteer.steering.base import until_mask

_SEARCHED_TOGETHER = 4  # jobs. Each holds the cache of all of its branches
Branches = dict[Row, list[Update]]  # rows that began alike, with each one's updates since then


class DraftJudge(Protocol):
    """What search must know of one job's text."""

    def has_stopped(self, draft: Draft) -> bool: ...

    def scores(self, drafts: Sequence[Draft]) -> list[float]:
        """Higher is better."""


def search(
    runner: Runner, jobs: Sequence[Job], judges: Sequence[DraftJudge], plan: SearchPlan
) -> Iterator[tuple[int, Update]]:
    """Yield the updates of each job's best text with its number, as `Runner.run` does."""
    upcoming, leaders = iter(range(len(jobs))), dict[int, Row]()
    usual = _SEARCHED_TOGETHER * (1 if runner.backbone.device.type == "cpu" else 4)
    together = max(1, runner.batch_size // plan.branches) if runner.batch_size else usual
    while True:
        forks = {number: [row.fork(branch) for branch in range(plan.branches)] for number, row in leaders.items()}
        while len(forks) < together and (number := next(upcoming, None)) is not None:
            seeds = [(*jobs[number].seed, -2, branch) for branch in range(plan.branches)]
            forks[number] = [runner.row(replace(jobs[number], seed=seed)) for seed in seeds]
        if not forks:
            return
        leaders.clear()
        for number, branches in _written(runner, forks, judges, plan.stretch).items():
            judge = judges[number]
            row = _best(branches, judge)
            *earlier, last = branches[row]
            is_over = row.done or judge.has_stopped(last.draft)
            yield from ((number, update) for update in [*earlier, replace(last, done=is_over)])
            if not is_over:
                leaders[number] = row


def _written(
    runner: Runner, forks: Mapping[int, Sequence[Row]], judges: Sequence[DraftJudge], stretch: int
) -> dict[int, Branches]:
    """Run every fork until it has stopped, or has so many more tokens. One that revises runs to its end.

    No fork pauses with a gap in its text, since the scorers would not see what lies past the gap.
    """
    owners = {row: number for number, rows in forks.items() for row in rows}
    goals = {row: 0 if row.revises else len(until_mask(row.draft)) + stretch for row in owners}

    def pauses(row: Row, update: Update) -> bool:
        written = sum(token is not None for token in update.draft)
        has_enough = len(until_mask(update.draft)) == written >= goals[row]
        return update.settled and (has_enough or judges[owners[row]].has_stopped(update.draft))

    found: dict[int, Branches] = {number: {row: [] for row in rows} for number, rows in forks.items()}
    for row, update in runner.advance(list(owners), pauses):
        found[owners[row]][row].append(update)
    return found


def _best(branches: Branches, judge: DraftJudge) -> Row:
    """A branch that has failed wins only if all have."""
    sound = [row for row, updates in branches.items() if not updates[-1].error]
    if not sound:
        return next(iter(branches))
    scores = judge.scores([branches[row][-1].draft for row in sound])
    return sound[scores.index(max(scores))]
