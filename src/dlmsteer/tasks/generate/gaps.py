"""Filling a gap whose length is open: write one candidate per length, and measure how well each fits."""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple

from dlmsteer.engine.jobs import Canvas, Job, filling
from dlmsteer.engine.probe import Probe
from dlmsteer.engine.runner import Runner
from dlmsteer.engine.sequence import NAN_ERROR
from dlmsteer.engine.updates import Commit
from dlmsteer.errors import InputError
from dlmsteer.options.settings import Config
from dlmsteer.steering.base import TokenContext, until_mask
from dlmsteer.tasks.base import draft_event
from dlmsteer.tasks.results import Event, Request, Trace

_FIT_CONTEXT = 8  # tokens read on each side when measuring a fit, which is a local matter and most of the cost


@dataclass(frozen=True)
class Gap:
    request: Request
    before: Sequence[int]
    after: Sequence[int | None]  # None is a mask
    lengths: Sequence[int]  # in tokens
    seed: tuple[int, ...]
    hint: Sequence[int] = ()  # read before the text while writing, but not while measuring the fit
    accepts: Callable[[int], bool] = lambda token: True
    present: Sequence[int] | None = None  # what stands in the gap now, to be measured as the first candidate
    draws: int = 1  # of each length


class Fill(NamedTuple):
    tokens: Sequence[int]
    trace: Sequence[Commit] = ()
    fit: float = 0.0  # the log-probability of the token on either side, given the rest

    @property
    def steered(self) -> float:
        """The log-probability of the tokens under steering."""
        return sum(math.log(max(commit.probability, 1e-30)) for commit in self.trace)

    @property
    def unsteered(self) -> float:
        return self.steered - sum(commit.boost for commit in self.trace)


@dataclass(frozen=True)
class Filler:
    runner: Runner
    config: Config

    def candidates(self, gaps: Sequence[Gap]) -> Generator[Event, None, list[list[Fill] | InputError]]:
        """Yield the drafts as they are written. Return each gap's candidates, or the error that it met."""
        errors: dict[int, InputError] = {}
        for number, gap in enumerate(gaps):
            try:
                self.runner.check_fit(self._canvas(gap, max([len(gap.present or ()), *gap.lengths])))
            except InputError as error:
                errors[number] = error
        fitting = {number: gap for number, gap in enumerate(gaps) if number not in errors}
        found = yield from self._write(fitting, errors)
        for number, fills in self._measured(fitting, found).items():
            if any(math.isnan(fill.fit) for fill in fills):
                errors.setdefault(number, InputError(NAN_ERROR))
            found[number] = fills
        return [errors.get(number) or found[number] for number in range(len(gaps))]

    def _write(
        self, gaps: dict[int, Gap], errors: dict[int, InputError]
    ) -> Generator[Event, None, dict[int, list[Fill]]]:
        found: dict[int, list[Fill]] = {number: [] for number in gaps}
        for number, gap in gaps.items():
            if gap.present is not None:
                found[number].append(Fill(gap.present))
            if 0 in gap.lengths:
                found[number].append(Fill(()))
        jobs = [
            (owner, self._job(gap, length, draw))
            for owner, gap in gaps.items()
            for length, draw in product(filter(None, gap.lengths), range(gap.draws))
        ]
        traces: dict[int, Trace] = defaultdict(Trace)
        last = {}
        for number, update in self.runner.run([job for _, job in jobs]):
            traces[number].add(update)
            last[number] = update
            yield draft_event(gaps[jobs[number][0]].request, update, self.runner.backbone)
        for number, (owner, _) in enumerate(jobs):
            if last[number].error:
                errors[owner] = InputError(last[number].error)
            found[owner].append(Fill(until_mask(last[number].draft), traces[number].commits))
        return found

    def _measured(self, gaps: dict[int, Gap], found: dict[int, list[Fill]]) -> dict[int, list[Fill]]:
        """A fill's own probability cannot choose its length, since the model was told that. Its neighbours can."""
        contested = {number: fills for number, fills in found.items() if len(fills) > 1}
        fits = iter(self._fits([(gaps[number], fill) for number, fills in contested.items() for fill in fills]))
        return {number: [fill._replace(fit=next(fits)) for fill in fills] for number, fills in contested.items()}

    def _fits(self, pairs: Sequence[tuple[Gap, Fill]]) -> list[float]:
        hidden = []  # each is a pair's number, a neighbour of its fill, and the tokens around that
        for number, (gap, fill) in enumerate(pairs):
            before = gap.before[-_FIT_CONTEXT:]
            tokens = [*before, *fill.tokens, *gap.after[:_FIT_CONTEXT]]
            hidden += [
                (number, tokens[column], Probe(tokens[:column], tokens[column + 1 :]))
                for column in (len(before) - 1, len(before) + len(fill.tokens))
                if 0 <= column < len(tokens) and tokens[column] is not None
            ]
        fits = [0.0] * len(pairs)
        for index, log_probs in self.runner.ask([probe for *_, probe in hidden]):
            number, truth, _ = hidden[index]
            fits[number] += float(log_probs[truth])
        return fits

    def _canvas(self, gap: Gap, length: int) -> Canvas:
        opening, closing = self.runner.backbone.frame(chat=False)
        return filling([*opening, *gap.hint, *gap.before], length, [*gap.after, *closing], self.config)

    def _job(self, gap: Gap, length: int, draw: int) -> Job:
        return Job(
            self._canvas(gap, length),
            self.config,
            self.runner.bind(gap.request.steering, self.config),
            (*gap.seed, length, draw) if draw else (*gap.seed, length),
            start=len(self.runner.backbone.frame(chat=False)[0]) + len(gap.hint),
            allows=partial(self._allows, gap),
        )

    def _allows(self, gap: Gap, token: int, context: TokenContext) -> bool:
        """A fill starts a word of its own, stays on its line, and uses only tokens that its gap accepts."""
        text = self.runner.backbone.token_texts[token]
        starts_well = context.written > 0 or text.startswith(" ")
        ordinary = token not in self.runner.backbone.stop_ids and text.isprintable() and "\ufffd" not in text
        return starts_well and ordinary and bool(text.strip()) and gap.accepts(token)
