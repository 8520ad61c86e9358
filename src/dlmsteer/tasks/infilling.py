"""Filling gaps. Where no length is given, a candidate of each length is written, and the likeliest in context wins."""

import math
import re
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, product
from typing import Any, NamedTuple

from dlmsteer.config import LENGTH_SETTINGS, MAX_NEW_TOKENS, Config
from dlmsteer.engine.jobs import FIXED, Canvas, Commit, Job, filling
from dlmsteer.engine.runner import Blanks, Runner
from dlmsteer.engine.sequence import NAN_ERROR
from dlmsteer.errors import InputError, check_number
from dlmsteer.io.rows import check_text
from dlmsteer.options import InfillOptions
from dlmsteer.steering.base import Prompt, TokenContext, until_mask
from dlmsteer.tasks.base import Event, Request, Task, Trace, draft_event, extend_trace, failure, result_of
from dlmsteer.tasks.helpers import Helpers, Ranker

MAX_GAPS = 100
_GAP = re.compile(r"_{3,}(?:\{(\d{1,9})\})?")  # ___ or ___{8}
_OPEN_LENGTHS = (1, 2, 3, 4)  # in tokens, tried in an open gap: one with no given length
_DEFAULT_MASKS = 2  # the masks in an open gap, where the model cannot choose its length or has yet to
_CONTEXT_TOKENS = 8  # read on each side when a fill is scored in context, which is a local matter and most of the cost


@dataclass(frozen=True)
class Gap:
    """One gap, with the tokens around it."""

    request: Request
    before: Sequence[int]
    after: Sequence[int | None]  # None is a mask
    lengths: Sequence[int]  # to try, in tokens
    seed: tuple[int, ...]
    hint: Sequence[int] = ()  # tokens put before the text while a fill is written, but not while it is scored
    draws: int = 1  # of each length


class Fill(NamedTuple):
    """One candidate for a gap."""

    tokens: Sequence[int]
    trace: Sequence[Commit] = ()
    context_log_prob: float = 0.0  # of the token on either side of it, each given the rest, summed

    @property
    def steered_log_prob(self) -> float:
        return sum(math.log(max(commit.probability, 1e-30)) for commit in self.trace)


@dataclass(frozen=True)
class Filler:
    """Writes and scores the candidates for gaps."""

    runner: Runner
    config: Config

    def candidates(self, gaps: Sequence[Gap]) -> Generator[Event, None, list[list[Fill] | InputError]]:
        """Yield the drafts as they are written. Return each gap's candidates, or the error that it met."""
        fills: list[list[Fill]] = [[] for _ in gaps]
        errors: dict[int, InputError] = {}
        jobs = []
        owners = []  # the number of each job's gap
        for owner, gap in enumerate(gaps):
            try:
                self.runner.check_fit(self._canvas(gap, max(gap.lengths)))  # in the model's context window
            except InputError as error:
                errors[owner] = error
                continue
            for length, draw in product(gap.lengths, range(gap.draws)):
                jobs.append(self._job(gap, length, draw))
                owners.append(owner)

        traces = [Trace() for _ in jobs]
        for number, update in self.runner.run(jobs):
            traces[number].add(update)
            if update.error:
                errors[owners[number]] = InputError(update.error)
            yield draft_event(gaps[owners[number]].request, update, self.runner.backbone)
        for owner, trace in zip(owners, traces, strict=True):
            fills[owner].append(Fill(until_mask(trace.draft), trace.commits))

        self._score_in_context(gaps, fills)
        for owner, candidates in enumerate(fills):
            if any(math.isnan(fill.context_log_prob) for fill in candidates):
                errors.setdefault(owner, InputError(NAN_ERROR))
        return [errors.get(owner, candidates) for owner, candidates in enumerate(fills)]

    def _score_in_context(self, gaps: Sequence[Gap], fills: list[list[Fill]]) -> None:
        """Set the `context_log_prob` of each fill that has a rival, by masking its two neighbours in turn.

        A fill's own probability cannot choose its length, since the model was told that length. Its neighbours can.
        """
        backbone = self.runner.backbone
        opening, closing = backbone.frame(chat=False)
        inputs = []
        sources = []  # for each input: its gap's candidates, and its fill's index among them
        for gap, candidates in zip(gaps, fills, strict=True):
            if len(candidates) < 2:
                continue
            before = gap.before[-_CONTEXT_TOKENS:]
            for index, fill in enumerate(candidates):
                text = [*before, *fill.tokens, *gap.after[:_CONTEXT_TOKENS]]
                tokens = [*opening, *(backbone.mask_id if token is None else token for token in text), *closing]
                for position in (len(before) - 1, len(before) + len(fill.tokens)):
                    if 0 <= position < len(text) and text[position] is not None:
                        inputs.append(Blanks(tokens, positions=[len(opening) + position]))
                        sources.append((candidates, index))
        for number, [logits] in self.runner.fill(inputs):
            [position] = inputs[number].positions
            neighbour = inputs[number].tokens[position]
            candidates, index = sources[number]
            total = candidates[index].context_log_prob + float(logits.log_softmax(dim=0)[neighbour])
            candidates[index] = candidates[index]._replace(context_log_prob=total)

    def _canvas(self, gap: Gap, length: int) -> Canvas:
        opening, closing = self.runner.backbone.frame(chat=False)
        return filling([*opening, *gap.hint, *gap.before], length, [*gap.after, *closing], self.config)

    def _job(self, gap: Gap, length: int, draw: int) -> Job:
        opening, _ = self.runner.backbone.frame(chat=False)
        return Job(
            self._canvas(gap, length),
            self.config,
            self.runner.bind(gap.request.steering, self.config),
            seed=(*gap.seed, length, draw) if draw else (*gap.seed, length),
            start=len(opening) + len(gap.hint),
            allows=self._allows,
        )

    def _allows(self, token: int, context: TokenContext) -> bool:
        """Say whether a token may stand in a fill, which must start a new word and stay on its line."""
        text = self.runner.backbone.token_texts[token]
        starts_well = context.written > 0 or text.startswith(" ")
        ordinary = token not in self.runner.backbone.stop_ids and text.isprintable() and "\ufffd" not in text
        return starts_well and ordinary and bool(text.strip())


class _Piece(NamedTuple):
    """A gap of a template, and the text from there to the next gap."""

    length: int | None  # in tokens; None if the model chooses
    text: str


@dataclass
class _Template:
    request: Request
    done: str  # the text up to the next gap, with the earlier ones filled
    rest: list[_Piece]
    trace: list[Commit] = field(default_factory=list)


class Infilling(Task):
    """Fills the gaps of templates. `___` marks a gap of one to four tokens, and `___{8}` one of exactly eight."""

    name = "infill"

    def __init__(self, runner: Runner, options: InfillOptions, helpers: Helpers) -> None:
        self._ranker = Ranker.for_options(options, runner.backbone, helpers)
        super().__init__(runner, options, self._ranker.defaults if self._ranker else None)
        if self._ranker and self.process != "masked":
            raise InputError(f"The {self.process} process fills all gaps at once, with no critic or scorer.")
        if self.backbone.block:
            raise InputError(
                f"{self.vocabulary.name} reads from left to right, so it cannot see the text after a gap. "
                "Infill with a masked language model, LLaDA or Dream."
            )
        options.refuse(LENGTH_SETTINGS, "In infill each gap has its own length")

    def identity(self) -> dict[str, Any]:
        return super().identity() | (self._ranker.identity() if self._ranker else {"critic": None, "scorer": None})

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
                templates = yield from self._fill_next(templates)

    def _fill_next(self, templates: Sequence[_Template]) -> Generator[Event, None, list[_Template]]:
        """Fill the first gap of each template, and return the templates that have more."""
        gaps = [self._first_gap(template) for template in templates]
        candidates = yield from Filler(self.runner, self.config).candidates(gaps)
        unfinished = []
        for template, fills in zip(templates, candidates, strict=True):
            if isinstance(fills, InputError):
                yield failure(template.request, self.name, fills)
                continue
            following = template.rest.pop(0).text
            texts = [template.done + self.vocabulary.decode(fill.tokens).strip() + following for fill in fills]
            if self._ranker:
                scores = self._ranker.scores(texts, template.request.steering, self.config)
            else:
                scores = [fill.steered_log_prob / len(fill.tokens) for fill in fills]  # a mean, to be fair to long ones
            totals = [fill.context_log_prob + score for fill, score in zip(fills, scores, strict=True)]
            best = totals.index(max(totals))
            template.done = texts[best]
            extend_trace(template.trace, fills[best].trace)
            if template.rest:
                unfinished.append(template)
            else:
                trace = tuple(template.trace) if self.runner.trace else None
                yield self._final_event(template, trace=trace)
        return unfinished

    def _first_gap(self, template: _Template) -> Gap:
        """Describe a template's next gap. The later ones stay masked while it is filled."""
        first, *later = template.rest
        draws = Ranker.DRAWS if first.length else Ranker.DRAWS // 2  # fewer, since an open gap has four lengths
        return Gap(
            template.request,
            before=self._encode(template.done),
            after=[*self._encode(first.text), *self._masked(later)],
            lengths=[first.length] if first.length else _OPEN_LENGTHS,
            seed=(*template.request.noise, len(later)),
            hint=self._hint(template.request),
            draws=draws if self._ranker else 1,
        )

    def _fill_together(self, templates: Sequence[_Template]) -> Iterator[Event]:
        """Denoise all of a template's gaps at once, as simplex and uniform diffusion must, since they have no masks."""
        opening, closing = self.backbone.frame(chat=False)
        started = []
        jobs = []
        for template in templates:
            request = template.request
            hint = self._hint(request)
            tokens = [*opening, *hint, *self._encode(template.done), *self._masked(template.rest), *closing]
            blocks = [0 if token is None else FIXED for token in tokens]  # all gaps are in one block
            canvas = Canvas(tokens, blocks, appears=[0] * len(tokens))
            try:
                self.runner.check_fit(canvas)
            except InputError as error:
                yield failure(request, self.name, error)
                continue
            controls = self.runner.bind(request.steering, self.config)
            started.append(template)
            jobs.append(Job(canvas, self.config, controls, request.noise, start=len(opening + hint) if hint else 0))
        traces: dict[int, Trace] = defaultdict(Trace)
        for number, update in self.runner.run(jobs):
            template = started[number]
            traces[number].add(update)
            yield draft_event(template.request, update, self.backbone)
            if update.error:
                yield failure(template.request, self.name, update.error)
            elif update.done:
                written = iter(until_mask(update.draft))
                for piece in template.rest:
                    fill = list(islice(written, piece.length or _DEFAULT_MASKS))
                    template.done += self.vocabulary.decode(fill).strip() + piece.text
                details = traces[number].details if self.runner.trace else {}
                yield self._final_event(template, **details)

    def _final_event(self, template: _Template, **details: object) -> Event:
        return Event.of(result_of(template.request, self.name, template.done, "stop", writer=self.writer, **details))

    def _masked(self, pieces: Sequence[_Piece]) -> list[int | None]:
        """Return the pieces' tokens, with masks in their gaps."""
        tokens: list[int | None] = []
        for piece in pieces:
            tokens += [None] * (piece.length or _DEFAULT_MASKS)
            tokens += self._encode(piece.text)
        return tokens

    def _hint(self, request: Request) -> list[int]:
        """Return the tokens of the preface that asks for a style. It stands on a line before the text."""
        prompt = Prompt(text="", system=None, chat=False, instruct=self.config.instruct)
        for steering in request.steering:
            prompt = steering.reword(prompt)
        return self.vocabulary.encode(f"{prompt.text.strip()}\n") if prompt.text else []


def _parse(request: Request) -> _Template:
    """Split a request's text at its gaps."""
    start, *parts = _GAP.split(check_text(request.text))  # then each gap's length, and the text after it
    pieces = []
    for length, text in zip(parts[::2], parts[1::2], strict=True):
        check_number("A gap's length", int(length or 1), 1, MAX_NEW_TOKENS, whole=True)
        pieces.append(_Piece(int(length) if length else None, text))
    if not 0 < len(pieces) <= MAX_GAPS:
        raise InputError(f"The text needs 1 to {MAX_GAPS} gaps. Mark one with ___, or with ___{{8}} for 8 tokens.")
    return _Template(request, start, pieces)
