"""Filling a gap whose length is open: write one candidate per length, and measure how well each fits."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from dlmsteer.backbones.base import Backbone
from dlmsteer.diffusion.jobs import Job, filling
from dlmsteer.errors import InputError
from dlmsteer.settings import Settings
from dlmsteer.steering.base import Control, Spot, Steering
from dlmsteer.tasks.probing import Probe, ask
from dlmsteer.tasks.results import Commit
from dlmsteer.tasks.running import NAN_ERROR, Runner

_FIT_CONTEXT = 8  # tokens read on each side when measuring a fit, which is a local matter and most of the cost
_OFFERS_KEPT = 2


@dataclass(frozen=True)
class Gap:
    before: Sequence[int]
    after: Sequence[int]
    lengths: Sequence[int]  # in tokens
    steering: Sequence[Steering]
    seed: tuple[int, ...]
    hint: Sequence[int] = ()  # read before the text while writing, but not while measuring the fit
    accepts: Callable[[int], bool] = lambda token: True
    offers: Sequence[int] = ()  # words of one token, of which the likeliest become candidates too
    present: Sequence[int] | None = None  # what stands in the gap now, to be measured as the first candidate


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
    settings: Settings

    def candidates(self, gaps: Sequence[Gap]) -> list[list[Fill] | InputError]:
        """Return each gap's candidates, or the error that it met."""
        errors: dict[int, InputError] = {}
        for number, gap in enumerate(gaps):
            try:
                self.runner.check_fit(self._job(gap, max([len(gap.present or ()), *gap.lengths])))
            except InputError as error:
                errors[number] = error
        fitting = [gap for number, gap in enumerate(gaps) if number not in errors]
        found = self._measure(fitting, self._write(fitting))
        return [errors.get(number) or next(found) for number in range(len(gaps))]

    def _write(self, gaps: Sequence[Gap]) -> list[list[Fill]]:
        found = [[Fill(gap.present)] if gap.present is not None else [] for gap in gaps]
        found = [fills + [Fill(())] * (0 in gap.lengths) for gap, fills in zip(gaps, found, strict=True)]
        jobs = [(owner, self._job(gap, length)) for owner, gap in enumerate(gaps) for length in gap.lengths if length]
        for number, outcome in sorted(replace(self.runner, trace=True).run([job for _, job in jobs])):
            tokens = [token for token in outcome.draft if token is not None]
            found[jobs[number][0]].append(Fill(tokens, outcome.trace or (), math.nan if outcome.error else 0))
        offering = [(gap, fills) for gap, fills in zip(gaps, found, strict=True) if gap.offers]
        for number, log_chances in ask([Probe([*g.hint, *g.before], g.after) for g, _ in offering], self.runner):
            gap, fills = offering[number]
            fills += self._offered(gap, log_chances)
        return found

    def _offered(self, gap: Gap, log_chances: Tensor) -> Iterator[Fill]:
        """The hint makes the model copy what is present, so that is set aside."""
        log_chances[list(gap.present or ())[:1]] = -math.inf
        chances = log_chances.softmax(dim=0)
        for token in sorted(gap.offers, key=lambda token: -chances[token])[:_OFFERS_KEPT]:
            text, chance = self.runner.backbone.vocabulary.texts[token], float(chances[token])
            yield Fill([token], [Commit(step=0, position=0, token=text, probability=chance, boost=0.0)])

    def _measure(self, gaps: Sequence[Gap], found: list[list[Fill]]) -> Iterator[list[Fill] | InputError]:
        """A fill's own probability cannot choose its length, since the model was told that. Its neighbours can."""
        contested = [(gap, fill) for gap, fills in zip(gaps, found, strict=True) if len(fills) > 1 for fill in fills]
        fits = iter(self._fits(contested))
        for fills in found:
            scored = [fill._replace(fit=fill.fit + next(fits)) for fill in fills] if len(fills) > 1 else fills
            yield InputError(NAN_ERROR) if any(math.isnan(fill.fit) for fill in scored) else scored

    def _job(self, gap: Gap, length: int) -> Job:
        backbone = self.runner.backbone
        opening, closing = backbone.frame(chat=False)
        before = [*opening, *gap.hint, *gap.before]
        steering, seed = [*gap.steering, _Screen("", accepts=gap.accepts)], (*gap.seed, length)
        job = filling(before, length, [*gap.after, *closing], backbone.mask_id, self.settings, steering, seed)
        return replace(job, start=len(opening) + len(gap.hint))

    def _fits(self, pairs: Sequence[tuple[Gap, Fill]]) -> list[float]:
        hidden = []  # each is a pair's number, a neighbour of its fill, and the tokens around that
        for number, (gap, fill) in enumerate(pairs):
            before = gap.before[-_FIT_CONTEXT:]
            tokens = [*before, *fill.tokens, *gap.after[:_FIT_CONTEXT]]
            hidden += [
                (number, tokens[column], Probe(tokens[:column], tokens[column + 1 :]))
                for column in (len(before) - 1, len(before) + len(fill.tokens))
                if 0 <= column < len(tokens) and tokens[column] != self.runner.backbone.mask_id
            ]
        fits = [0.0] * len(pairs)
        for index, log_chances in ask([probe for *_, probe in hidden], self.runner):
            number, truth, _ = hidden[index]
            fits[number] += float(log_chances[truth])
        return fits


@dataclass(frozen=True, eq=False, kw_only=True)
class _Screen(Steering):
    """Makes a fill start a word of its own, stay on its line, and use only tokens that its gap accepts."""

    accepts: Callable[[int], bool]

    def bind(self, backbone: Backbone, settings: Settings) -> Control:
        return _Screening(self.accepts, backbone)


@dataclass
class _Screening(Control):
    accepts: Callable[[int], bool]
    backbone: Backbone
    vetoes = True

    def allows(self, token: int, spot: Spot) -> bool:
        text = self.backbone.vocabulary.texts[token]
        starts_well = spot.written > 0 or text.startswith(" ")
        ordinary = token not in self.backbone.stop_ids and text.isprintable() and "\ufffd" not in text
        return starts_well and ordinary and bool(text.strip()) and self.accepts(token)
