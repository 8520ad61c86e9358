"""Filling the gaps of a template, from left to right."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from dlmsteer.diffusion.jobs import FIXED, Job
from dlmsteer.errors import InputError, check_number
from dlmsteer.settings import MAX_NEW_TOKENS
from dlmsteer.tables import check_text
from dlmsteer.tasks.base import Task
from dlmsteer.tasks.filling import Filler, Gap
from dlmsteer.tasks.results import Commit, Request, Result, extend_trace, failure, result_of
from dlmsteer.tasks.running import Runner
from dlmsteer.words import tidy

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

    def __init__(self, runner: Runner, preset: str, given: Mapping[str, Any]) -> None:
        super().__init__(runner, preset, given)
        self.refuse_length_settings()

    def run(self, requests: Iterable[Request]) -> Iterator[Result]:
        for window in self.runner.windows(requests, batches=1):
            templates = []
            for request in window:
                try:
                    templates.append(_parse(request))
                except InputError as error:
                    yield failure(request, self.name, error)
            if self.backbone.process != "masked":
                yield from self._fill_together(templates)
            while templates:
                yield from self._fill_next(templates)

    def _fill_next(self, templates: list[_Template]) -> Iterator[Result]:
        """Fill one gap of each template, and take the finished and failed ones off the list."""
        gaps = [self._gap(template) for template in templates]
        for template, fills in zip(templates.copy(), Filler(self.runner, self.settings).candidates(gaps), strict=True):
            if isinstance(fills, InputError):
                templates.remove(template)
                yield failure(template.request, self.name, fills)
                continue
            # Per token, so that a longer fill is not at a disadvantage.
            best = max(fills, key=lambda fill: fill.fit + fill.steered / len(fill.tokens))
            template.done += self.backbone.vocabulary.decode(best.tokens).strip() + template.rest.pop(0)[1]
            extend_trace(template.trace, best.trace)
            if not template.rest:
                templates.remove(template)
                trace = tuple(template.trace) if self.runner.trace else None
                yield result_of(template.request, self.name, template.done, "stop", trace=trace)

    def _fill_together(self, templates: list[_Template]) -> Iterator[Result]:
        """A trained process has no masks, so it denoises all gaps at once around the fixed words."""
        jobs: list[tuple[_Template, Job]] = []
        while templates:
            try:
                jobs.append((template := templates.pop(0), self._job(template)))
            except InputError as error:
                yield failure(template.request, self.name, error)
        for number, outcome in self.runner.run([job for _, job in jobs]):
            template, tokens = jobs[number][0], (token for token in outcome.draft if token is not None)
            if outcome.error:
                yield failure(template.request, self.name, outcome.error)
                continue
            text = template.done
            for size, after in template.rest:
                text += self.vocabulary.decode([*islice(tokens, int(size or _UNFILLED))]).strip() + after
            yield result_of(template.request, self.name, text, "stop", trace=outcome.trace, frames=outcome.frames)

    def _job(self, template: _Template) -> Job:
        def fixed(text: str) -> list[int]:
            return self.vocabulary.encode(tidy(text).rstrip(" "))

        (opening, closing), request = self.backbone.frame(chat=False), template.request
        tokens = opening + fixed(template.done)
        blocks = [FIXED] * len(tokens)
        for size, after in template.rest:
            tokens += [self.backbone.mask_id] * int(size or _UNFILLED) + fixed(after)
            blocks += [0] * int(size or _UNFILLED) + [FIXED] * len(fixed(after))
        tokens, blocks = tokens + closing, blocks + [FIXED] * len(closing)
        job = Job(tokens, blocks, [0] * len(tokens), self.settings, request.steering, request.noise)
        self.runner.check_fit(job)
        return job

    def _gap(self, template: _Template) -> Gap:
        backbone, request = self.backbone, template.request
        (length, _), *later = template.rest
        masks = [int(size or _UNFILLED) for size, _ in later] + [0]
        after = []
        for (_, text), count in zip(template.rest, masks, strict=True):
            after += backbone.vocabulary.encode(tidy(text).rstrip(" ")) + [backbone.mask_id] * count
        return Gap(
            before=backbone.vocabulary.encode(tidy(template.done).rstrip(" ")),
            after=after,
            lengths=[int(length)] if length else _OPEN_LENGTHS,
            steering=request.steering,
            seed=(*request.noise, len(later)),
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
