"""Search inside the loop: Feynman-Kac steering (Singhal et al. 2025) with one survivor.

Each stretch of a text is written several ways, and the best is kept.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Protocol

from dlmsteer.config import SearchPlan
from dlmsteer.engine.jobs import Draft, Job, Update
from dlmsteer.engine.runner import Runner
from dlmsteer.engine.sequence import SequenceState
from dlmsteer.steering.base import until_mask

_SEARCHED_TOGETHER = 4  # jobs. Each holds the cache of all of its branches
Branches = dict[SequenceState, list[Update]]  # sequences that began alike, with each one's updates since then


class DraftJudge(Protocol):
    """What search must know of one job's text."""

    def has_stopped(self, draft: Draft) -> bool: ...

    def scores(self, drafts: Sequence[Draft]) -> list[float]:
        """Higher is better."""


def search(
    runner: Runner, jobs: Sequence[Job], judges: Sequence[DraftJudge], plan: SearchPlan
) -> Iterator[tuple[int, Update]]:
    """Yield the updates of each job's best text with its number, as `Runner.run` does."""
    upcoming = iter(range(len(jobs)))
    leaders: dict[int, SequenceState] = {}
    usual = _SEARCHED_TOGETHER * (1 if runner.backbone.device.type == "cpu" else 4)
    together = max(1, runner.batch_size // plan.branches) if runner.batch_size else usual
    while True:
        forks = {number: [leader.fork(branch) for branch in range(plan.branches)] for number, leader in leaders.items()}
        for number in islice(upcoming, together - len(forks)):
            seeds = [(*jobs[number].seed, -2, branch) for branch in range(plan.branches)]
            forks[number] = [runner.sequence(replace(jobs[number], seed=seed)) for seed in seeds]
        if not forks:
            return
        leaders.clear()
        for number, branches in _written(runner, forks, judges, plan.stretch).items():
            judge = judges[number]
            sequence = _best(branches, judge)
            *earlier, last = branches[sequence]
            is_over = sequence.done or judge.has_stopped(last.draft)
            yield from ((number, update) for update in [*earlier, replace(last, done=is_over)])
            if not is_over:
                leaders[number] = sequence


def _written(
    runner: Runner, forks: Mapping[int, Sequence[SequenceState]], judges: Sequence[DraftJudge], stretch: int
) -> dict[int, Branches]:
    """Run every fork until it has stopped, or has so many more tokens. One that revises runs to its end.

    No fork pauses with a gap in its text, since the scorers would not see what lies past the gap.
    """
    owners = {sequence: number for number, sequences in forks.items() for sequence in sequences}
    goals = {sequence: 0 if sequence.revises else len(until_mask(sequence.draft)) + stretch for sequence in owners}

    def pauses(sequence: SequenceState, update: Update) -> bool:
        written = sum(token is not None for token in update.draft)
        has_enough = len(until_mask(update.draft)) == written >= goals[sequence]
        return update.settled and (has_enough or judges[owners[sequence]].has_stopped(update.draft))

    branches: dict[int, Branches] = {number: {fork: [] for fork in forks[number]} for number in forks}
    for sequence, update in runner.advance(list(owners), pauses):
        branches[owners[sequence]][sequence].append(update)
    return branches


def _best(branches: Branches, judge: DraftJudge) -> SequenceState:
    """Return the branch that scores highest. One that has failed wins only if all have."""
    healthy = [sequence for sequence, updates in branches.items() if not updates[-1].error]
    if not healthy:
        return next(iter(branches))
    scores = judge.scores([branches[sequence][-1].draft for sequence in healthy])
    return healthy[scores.index(max(scores))]
