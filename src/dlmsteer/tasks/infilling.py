"""Filling a gap whose length is open: write one candidate per length, and measure how well each fits."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, product
from typing import Any, NamedTuple

from dlmsteer.config import LENGTH_SETTINGS, MAX_NEW_TOKENS, SEARCH, Config
from dlmsteer.engine.jobs import FIXED, Canvas, Commit, Job, filling
from dlmsteer.engine.runner import Probe, Runner
from dlmsteer.engine.sequence import NAN_ERROR
from dlmsteer.errors import InputError, check_number
from dlmsteer.io.tables import check_text
from dlmsteer.options import InfillOptions
from dlmsteer.steering.base import Prompt, TokenContext, until_mask
from dlmsteer.tasks.base import Event, Request, Task, Trace, draft_event, extend_trace, failure, result_of
from dlmsteer.tasks.helpers import Helpers
from dlmsteer.tasks.search_scores import SearchScores
from dlmsteer.text.words import tidy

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


# Filling the gaps of a template, from left to right.

MAX_GAPS = 100
_GAP = re.compile(r"_{3,}(?:\{(\d{1,9})\})?")
_OPEN_LENGTHS = (1, 2, 3, 4)
_UNFILLED = 2  # the tokens of an open gap, where the model cannot choose or has yet to


@dataclass(eq=False)
class _Template:
    request: Request
    done: str  # the text up to the next gap
    rest: list[tuple[str | None, str]]  # each later gap's length, and the text after it
    trace: list[Commit] = field(default_factory=list)


class Infilling(Task):
    """`___` marks a gap of one to four tokens, and `___{8}` one of exactly eight."""

    name = "infill"

    def __init__(self, runner: Runner, options: InfillOptions, helpers: Helpers | None = None) -> None:
        self._search = SearchScores(runner.backbone, helpers, options)
        super().__init__(runner, options, self._search.defaults)
        if self._search.searches and self.process != "masked":
            raise InputError(f"The {self.process} process fills all gaps at once, with no critic or scorer.")
        if self.backbone.block:
            raise InputError(
                f"{self.vocabulary.name} reads from left to right, so it cannot see the text after a gap. "
                "Infill with a masked language model, LLaDA or Dream."
            )
        options.refuse(LENGTH_SETTINGS, "In infill each gap has its own length")

    def identity(self) -> dict[str, Any]:
        return super().identity() | self._search.identity()

    def run(self, requests: Iterable[Request]) -> Iterator[Event]:
        for window in self.runner.windows(requests, batches=1):
            templates = []
            for request in window:
                try:
                    templates.append(_parse(request))
                except InputError as error:
                    yield failure(request, self.name, error)
            if self.process != "masked":
                yield from self._fill_together(templates)
                continue
            while templates:
                yield from self._fill_next(templates)

    def _fill_next(self, templates: list[_Template]) -> Iterator[Event]:
        """Fill one gap of each template, and take the finished and failed ones off the list."""
        gaps = [self._gap(template) for template in templates]
        found = yield from Filler(self.runner, self.config).candidates(gaps)
        for template, fills in zip(templates.copy(), found, strict=True):
            if isinstance(fills, InputError):
                templates.remove(template)
                yield failure(template.request, self.name, fills)
                continue
            best = self._best(template, fills)
            template.done += self.backbone.vocabulary.decode(best.tokens).strip() + template.rest.pop(0)[1]
            extend_trace(template.trace, best.trace)
            if not template.rest:
                templates.remove(template)
                trace = tuple(template.trace) if self.runner.trace else None
                yield Event.of(result_of(template.request, self.name, template.done, "stop", trace=trace))

    def _best(self, template: _Template, fills: Sequence[Fill]) -> Fill:
        if not self._search.searches:  # per token, so that a longer fill is not at a disadvantage
            return max(fills, key=lambda fill: fill.fit + fill.steered / len(fill.tokens))
        panel = self._search.panel(template.request.steering, self.config, None, start=0)
        words = (self.vocabulary.decode(fill.tokens).strip() for fill in fills)
        scores = panel([template.done + own + template.rest[0][1] for own in words])
        return max(zip(fills, scores, strict=True), key=lambda pair: pair[0].fit + pair[1])[0]

    def _fill_together(self, templates: list[_Template]) -> Iterator[Event]:
        """A trained process has no masks, so it denoises all gaps at once around the fixed words."""
        jobs: list[tuple[_Template, Job]] = []
        for template in templates:
            canvas, request = self._canvas(template), template.request
            try:
                self.runner.check_fit(canvas)
            except InputError as error:
                yield failure(request, self.name, error)
                continue
            controls = self.runner.bind(request.steering, self.config)
            start = len(self.backbone.frame(chat=False)[0]) + len(hint) if (hint := self._hint(request)) else 0
            jobs.append((template, Job(canvas, self.config, controls, request.noise, start)))
        traces: dict[int, Trace] = defaultdict(Trace)
        for number, update in self.runner.run([job for _, job in jobs]):
            template, request = jobs[number][0], jobs[number][0].request
            traces[number].add(update)
            yield draft_event(request, update, self.backbone)
            if update.error:
                yield failure(request, self.name, update.error)
            elif update.done:
                text, tokens = template.done, iter(until_mask(update.draft))
                for size, after in template.rest:
                    text += self.vocabulary.decode([*islice(tokens, int(size or _UNFILLED))]).strip() + after
                details = traces[number].details if self.runner.trace else {}
                yield Event.of(result_of(request, self.name, text, "stop", **details))

    def _canvas(self, template: _Template) -> Canvas:
        def fixed(text: str) -> list[int]:
            return self.vocabulary.encode(tidy(text).rstrip(" "))

        opening, closing = self.backbone.frame(chat=False)
        tokens: list[int | None] = [*opening, *self._hint(template.request), *fixed(template.done)]
        for size, after in template.rest:
            tokens += [*[None] * int(size or _UNFILLED), *fixed(after)]
        tokens += closing
        return Canvas(tokens, [0 if token is None else FIXED for token in tokens], [0] * len(tokens))

    def _hint(self, request: Request) -> list[int]:
        """Return the words that ask for a style. They stand on a line before the text."""
        prompt = Prompt("", None, chat=False, instruct=self.config.instruct)
        for steering in request.steering:
            prompt = steering.reword(prompt)
        return self.vocabulary.encode(f"{prompt.text.strip()}\n") if prompt.text else []

    def _gap(self, template: _Template) -> Gap:
        backbone, request = self.backbone, template.request
        (length, _), *later = template.rest
        masks = [int(size or _UNFILLED) for size, _ in later] + [0]
        after: list[int | None] = []
        for (_, text), count in zip(template.rest, masks, strict=True):
            after += [*backbone.vocabulary.encode(tidy(text).rstrip(" ")), *[None] * count]
        return Gap(
            request,
            before=backbone.vocabulary.encode(tidy(template.done).rstrip(" ")),
            after=after,
            lengths=[int(length)] if length else _OPEN_LENGTHS,
            seed=(*request.noise, len(later)),
            hint=self._hint(request),
            draws=SEARCH.branches // (1 if length else 2) if self._search.searches else 1,
        )


def _parse(request: Request) -> _Template:
    check_text(request.text)
    done, *parts = _GAP.split(request.text)
    rest = list(zip(parts[::2], parts[1::2], strict=True))
    if not 0 < len(rest) <= MAX_GAPS:
        raise InputError(f"The text needs 1 to {MAX_GAPS} gaps. Mark one with ___, or with ___{{8}} for 8 tokens.")
    for length, _ in rest:
        check_number("A gap's length", int(length or 1), 1, MAX_NEW_TOKENS, whole=True)
    return _Template(request, done, rest)
