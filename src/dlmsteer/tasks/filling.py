"""Filling a gap whose length is open: write one candidate per length, and measure how well each fits."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from dlmsteer.backbones.base import Backbone
from dlmsteer.diffusion.jobs import Job, filling
from dlmsteer.errors import InputError
from dlmsteer.settings import Settings
from dlmsteer.steering.base import Control, Spot, Steering
from dlmsteer.tasks.results import Commit
from dlmsteer.tasks.running import NAN_ERROR, Runner
from dlmsteer.tensors import padded

_FIT_CONTEXT = 8  # tokens read on each side when measuring a fit, which is a local matter and most of the cost


@dataclass(frozen=True)
class Gap:
    before: Sequence[int]
    after: Sequence[int]
    lengths: Sequence[int]  # in tokens
    steering: Sequence[Steering]
    seed: tuple[int, ...]
    hint: Sequence[int] = ()  # read before the text while writing, but not while measuring the fit
    accepts: Callable[[int], bool] = lambda token: True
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
                self.runner.check_fit(self._job(gap, max(len(gap.present or ()), *gap.lengths)))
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
        return found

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

    @torch.no_grad()
    def _fits(self, pairs: Sequence[tuple[Gap, Fill]]) -> list[float]:
        backbone = self.runner.backbone
        opening, closing = backbone.frame(chat=False)
        probes = []  # each is a pair's number, its tokens, and the column to hide
        for number, (gap, fill) in enumerate(pairs):
            before = [*opening, *gap.before[-_FIT_CONTEXT:]]
            tokens, start = [*before, *fill.tokens, *gap.after[:_FIT_CONTEXT], *closing], len(before)
            sides = [start - 1] * bool(gap.before) + [start + len(fill.tokens)] * bool(gap.after)
            probes += [(number, tokens, column) for column in sides if tokens[column] != backbone.mask_id]
        fits = [0.0] * len(pairs)
        for batch in self.runner.batches(probes, lambda probe: len(probe[1])):
            numbers, texts, hidden = zip(*batch, strict=True)
            inputs = padded(texts, -1).to(backbone.device)
            place = torch.arange(len(texts), device=backbone.device), inputs.new_tensor(hidden)
            truth, inputs[place] = inputs[place], backbone.mask_id
            chances = backbone.logits(inputs.clamp(min=0), inputs >= 0, *place).log_softmax(dim=1)
            for number, chance in zip(numbers, chances[place[0], truth].tolist(), strict=True):
                fits[number] += chance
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
