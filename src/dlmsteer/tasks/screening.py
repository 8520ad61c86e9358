"""Drawing a text again until it is in its style, makes sense and repeats no other."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from rapidfuzz import fuzz, process

from dlmsteer.attributes.style import read_styles
from dlmsteer.engine.runner import Runner
from dlmsteer.errors import InputError
from dlmsteer.options import CheckOptions, GenerateOptions
from dlmsteer.steering.baselines import PromptSteering
from dlmsteer.tasks.base import Event, Request, Result, failure
from dlmsteer.tasks.continuing import Generation
from dlmsteer.tasks.helpers import Helpers
from dlmsteer.tasks.rewrite.checking import Checker
from dlmsteer.tasks.rewrite.checks import Pair, Verdict
from dlmsteer.tasks.rewrite.loop import REACHED

DRAWS = 5
_ALIKE = 90  # the percentage of their characters that two texts share, from which one repeats the other
_SENSE = PromptSteering("sensible", asked=read_styles(Path(__file__).with_name("sense.toml"))["sensible"])


def generating(runner: Runner, options: GenerateOptions, helpers: Helpers) -> Generation:
    if not options.checked:
        options.refuse(("reader",), "Without --checked, generate checks nothing")
    return (Screening if options.checked else Generation)(runner, options, helpers)


class Screening(Generation):
    def __init__(self, runner: Runner, options: GenerateOptions, helpers: Helpers) -> None:
        options.refuse(("workers",), "--checked compares each text with all the others")
        super().__init__(runner, options, helpers)
        checking = CheckOptions(reader=options.reader, verifier="none", key_env=options.key_env)
        self._checker = Checker(None, lambda other: replace(runner, backbone=other), self.vocabulary, checking, helpers)
        if not self._checker.new_panel().reader:
            raise InputError("--checked needs a model that reads. Name one with --reader.")
        self._is_json, self._continues = options.schema is not None, not (self.chat or options.schema is not None)
        self._passed: list[str] = []

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"checked": True, "reader_weights": self._checker.identity()["reader_weights"]}

    def recall(self, result: Result) -> None:
        if result.text and not result.needs_review:
            self._passed.append(self._prose(result.text).casefold())

    def run(self, requests: Iterable[Request]) -> Iterator[Event]:
        """Only a chosen draw's text is told, since text that has been streamed cannot be taken back."""
        for wanting in self.runner.windows(requests, batches=1):
            best: dict[tuple[int, int], tuple[Verdict, Event]] = {}
            for draw in range(DRAWS):
                drawn = []
                for request, event in self.answer([replace(each, draft=draw) for each in wanting]):
                    drawn += [(request, event)] if event.result else []
                    yield replace(event, text="", result=None, logprobs=())
                drawn.sort(key=lambda each: (each[0].index, each[0].sample))
                wanting = []
                for (request, event), verdict in zip(drawn, self._verdicts(drawn), strict=True):
                    if verdict.error:
                        yield self._reviewed(verdict, failure(request, self.name, verdict.error))
                        continue
                    new = (self._unless_repeated(event, verdict), event)
                    old = best.get(key := (request.index, request.sample), new)
                    best[key] = max(old, new, key=lambda each: each[0].probability)
                    if best[key][0].probability >= REACHED or draw == DRAWS - 1:
                        yield self._reviewed(*best[key])
                    else:
                        wanting.append(request)

    def _verdicts(self, drawn: list[tuple[Request, Event]]) -> list[Verdict]:
        pairs = {
            number: Pair(
                None,
                request.text * self._continues + self._prose(event.text),
                self._checker.target(replace(request, steering=[*request.steering, _SENSE])),
            )
            for number, (request, event) in enumerate(drawn)
            if event.text.strip()
        }
        found = dict(zip(pairs, self._checker.new_panel().assess([*pairs.values()], whole=True), strict=True))
        return [found[n].overall if n in found else Verdict(-1, "is empty") for n in range(len(drawn))]

    def _unless_repeated(self, event: Event, verdict: Verdict) -> Verdict:
        text = self._prose(event.text).casefold() if event.text else ""
        is_repeated = text and process.extractOne(text, self._passed, scorer=fuzz.ratio, score_cutoff=_ALIKE)
        return Verdict(0, "repeats another") if is_repeated else verdict

    def _reviewed(self, verdict: Verdict, event: Event) -> Event:
        assert event.result
        reason = event.result.error or f"None of {DRAWS} draws passed the checks. The best one {verdict.reason}."
        is_flagged = verdict.probability < REACHED
        result = replace(event.result, needs_review=is_flagged, review_reason=reason if is_flagged else None)
        self.recall(result)
        return replace(event, result=result)

    def _prose(self, text: str) -> str:
        """Of a record, the strings of several words are read. One that has none is read as it is."""
        return (self._is_json and " ".join(each for each in _strings(json.loads(text)) if " " in each)) or text


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)
