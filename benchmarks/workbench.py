"""Rewriting's proposers and checks, one at a time, with the default models."""

from dataclasses import replace

import dlmsteer
from dlmsteer.options import RewriteOptions
from dlmsteer.steering.attribute import resolve_steering
from dlmsteer.tasks.base import Request
from dlmsteer.tasks.rewrite.checks import Meaning, OnTarget, Pair, Wording
from dlmsteer.tasks.rewrite.exact_checks import exact
from dlmsteer.tasks.rewrite.loop import Work, rewrite_all
from dlmsteer.tasks.rewrite.passages import protected_phrases, shown
from dlmsteer.tasks.rewrite.proposers import Drafter, Editor
from dlmsteer.tasks.rewrite.target import Target

_WHOLE = 1000  # pieces in a passage, so that each source is one
_ENOUGH = 0.7


class Workbench:
    def __init__(self, model=None):
        self.model, self._steering = model or dlmsteer.load(), {}
        self._task = self.model._task(RewriteOptions())
        self.checker = self._task._checker

    def work(self, text, steer, index=0):
        request = Request(text, resolve_steering(steer, self.model._vocabulary, self._steering), index=index)
        return Work(self.checker._splitter.passages(text, _WHOLE)[0], self.checker.target(request), request)

    def drafts(self, rows, drafter=None, steered=False, temperature=0.0, second=False):
        """Return each row's `output` and `log_prob`. A `second` try is made only where the first is not enough."""
        works = [self.work(row.text, row.steer, number) for number, row in enumerate(rows)]
        works = works if steered else [replace(work, target=Target((), work.target.aims)) for work in works]
        first, later = (Drafter(self.checker.chat("drafter", drafter), range(n, n + 1), temperature) for n in (0, 1))
        if second:
            list(rewrite_all(works, [first], self.checker.new_panel(), _ENOUGH))
        wanting = [work for work in works if not (work.best and work.best.verdict.probability >= _ENOUGH)]
        return self._proposed(later if second else first, wanting, works)

    def edits(self, rows):
        works = [self.work(row.text, row.steer) for row in rows]
        return self._proposed(next(each for each in self._task._rounds if isinstance(each, Editor)), works, works)

    def measures(self, items):
        """Each item is a source, a target, and a rewrite or None."""
        panel, pairs = self.checker.new_panel(), []
        for source, steer, text in items:
            work = self.work(source, steer)
            phrases = protected_phrases(work.passage.pieces)
            is_rewrite = text not in (None, source, work.source)
            pairs.append(
                Pair(work.source, text, work.target, phrases) if is_rewrite else Pair(None, work.source, work.target)
            )
        found = [{"style": each} for each in OnTarget(panel.reader).measure([(p.target.aims[0], p) for p in pairs])]
        numbers = [number for number, pair in enumerate(pairs) if pair.source]
        for part, check in (("meaning", Meaning(panel.reader, panel.verifier)), ("wording", Wording(panel.reader))):
            for number, each in zip(numbers, check.measure([pairs[number] for number in numbers]), strict=True):
                found[number][part] = each
        return [
            {
                "exact": not pair.source or exact([pair])[0].probability == 1,
                "measures": {part: [m.model, {k: round(v, 2) for k, v in m.values.items()}] for part, m in own.items()},
            }
            for pair, own in zip(pairs, found, strict=True)
        ]

    def _proposed(self, proposer, wanting, works):
        events = proposer(wanting)
        while True:
            try:
                next(events)
            except StopIteration as end:
                found = {work: {"output": shown(new.pieces), "log_prob": new.log_prob} for work, new in end.value}
                return [found.get(work, {"output": None}) for work in works]
