"""Running the drafters and checks of `rewrite` one at a time, which the public API cannot."""

from collections.abc import Sequence
from typing import Any

import dlmsteer
from benchmarks.sources import Source
from dlmsteer.options import RewriteOptions
from dlmsteer.steering.attribute import resolve_steering
from dlmsteer.tasks.base import Request
from dlmsteer.tasks.rewrite.drafters import ChatDrafter
from dlmsteer.tasks.rewrite.loop import Candidate, PassageState

WHOLE = 1000  # pieces in a passage, so that each source is one


class Workbench:
    def __init__(self, **options: Any) -> None:
        self.model = dlmsteer.load(lazy=True)
        self.task = self.model._task(RewriteOptions(**options))
        self.checker = self.task.checker
        self._steering = {}  # by its string, so that the sources of one target share a batch

    def states(self, rows: Sequence[Source]) -> list[PassageState]:
        states = []
        for index, row in enumerate(rows):
            request = Request(
                row.text, resolve_steering(row.steer, self.model._vocabulary, self._steering), index=index
            )
            [passage, *_] = self.checker.splitter.passages(row.text, WHOLE)
            states.append(PassageState(passage, self.checker.target(request), request))
        return states

    def drafts(
        self, states: Sequence[PassageState], numbers: range, temperature: float = 0.0
    ) -> list[tuple[PassageState, Candidate]]:
        """Return the drafts with these numbers, unchecked. At the usual `temperature`, draft 0 is greedy."""
        drafting = ChatDrafter(self.task._diffusion or self.task._chat, numbers, temperature)(states)
        try:
            while True:
                next(drafting)
        except StopIteration as end:
            return end.value
