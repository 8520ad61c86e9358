"""Rewriting's drafters and checks, one at a time, with the default models."""

from dataclasses import replace

import dlmsteer
from dlmsteer.options import RewriteOptions
from dlmsteer.steering.attribute import resolve_steering
from dlmsteer.tasks.base import Request
from dlmsteer.tasks.rewrite import checks
from dlmsteer.tasks.rewrite.drafters import ChatDrafter
from dlmsteer.tasks.rewrite.exact_checks import check_copied
from dlmsteer.tasks.rewrite.loop import PassageState, rewrite_all
from dlmsteer.tasks.rewrite.passages import protected_phrases, shown
from dlmsteer.tasks.rewrite.prompts import Reader

WHOLE = 1000  # pieces in a passage, so that each source is one
ENOUGH = 0.7


class Workbench:
    def __init__(self):
        self.model = dlmsteer.load()
        self.task = self.model._task(RewriteOptions())
        self.checker = self.task.checker
        self.steering = {}

    def state(self, text, steer, index=0):
        request = Request(text, resolve_steering(steer, self.model._vocabulary, self.steering), index=index)
        return PassageState(self.checker.splitter.passages(text, WHOLE)[0], self.checker.target(request), request)

    def drafts(self, rows, drafter=None, steered=False, temperature=0.0, second=False):
        """Return each row's `output` and `log_prob`. A `second` try is made only where the first is not enough."""
        states = [self.state(row.text, row.steer, index) for index, row in enumerate(rows)]
        if not steered:
            for state in states:
                state.target = replace(state.target, steering=())
        chat = self.checker.chat("drafter", drafter)
        first = ChatDrafter(chat, range(1), temperature)
        if not second:
            return outputs(first(states), states)
        list(rewrite_all(states, [first], self.checker, ENOUGH))
        pending = [state for state in states if not (state.best and state.best.verdict.probability >= ENOUGH)]
        return outputs(replace(first, numbers=range(1, 2))(pending), states)

    def edits(self, rows):
        states = [self.state(row.text, row.steer) for row in rows]
        editor = self.task.drafters[-1]
        return outputs(editor(states), states)

    def measure(self, source, steer, text):
        """Return whether a rewrite passes the exact check, and the other checks' scores. With no text, the source's."""
        state = self.state(source, steer)
        reader = Reader(self.checker.reader)
        if text in (None, source, state.source):
            pairs = [checks.Pair("", state.source, state.target)]
            return {"exact": True, "scores": {"style": scores(checks.check_style(reader, pairs))}}
        pairs = [checks.Pair(state.source, text, state.target, protected_phrases(state.passage.pieces))]
        by_check = {
            "style": scores(checks.check_style(reader, pairs)),
            "meaning": scores(checks.check_meaning(reader, self.checker.verifier, pairs)),
            "wording": scores(checks.check_wording(reader, pairs)),
        }
        return {"exact": check_copied(pairs)[0].probability == 1, "scores": by_check}


def scores(verdicts):
    return {name: round(score, 2) for name, score in verdicts[0].scores.items()}


def outputs(drafting, states):
    """Run a drafter's generator to its end, and return each passage's output."""
    try:
        while True:
            next(drafting)
    except StopIteration as end:
        drafts = {state: {"output": shown(draft.pieces), "log_prob": draft.log_prob} for state, draft in end.value}
    return [drafts.get(state, {"output": None}) for state in states]
