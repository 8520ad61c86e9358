"""Best-of-N: draw whole texts, rank them, and under `--checked` draw again until the best one passes."""

import json
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rapidfuzz import fuzz, process

from dlmsteer.attributes.style import read_styles
from dlmsteer.config import Values
from dlmsteer.engine.jobs import Commit
from dlmsteer.engine.runner import Runner
from dlmsteer.errors import InputError
from dlmsteer.models.backbone import Backbone
from dlmsteer.options import CheckOptions, GenerateOptions
from dlmsteer.steering.baselines import PromptSteering
from dlmsteer.tasks.base import Event, Request, Result, failure
from dlmsteer.tasks.continuing import Generation
from dlmsteer.tasks.helpers import Helpers, Ranker
from dlmsteer.tasks.rewrite.checking import Checker
from dlmsteer.tasks.rewrite.checks import ALREADY, Pair, Verdict

ROUNDS = 5  # the most rounds of drawing, under --checked
_REPEAT_SIMILARITY = 90  # two texts that share this percentage of their characters count as the same
_MAKES_SENSE = PromptSteering("sensible", asked=read_styles(Path(__file__).with_name("sense.toml"))["sensible"])


def generating(runner: Runner, options: GenerateOptions, helpers: Helpers) -> Generation:
    """Return the task for a call of `generate`."""
    if options.checked:
        options.refuse(("workers",), "--checked compares each text with all the others")
    else:
        options.refuse(("reader",), "Without --checked, generate checks nothing")
    ranker = Ranker.for_options(options, runner.backbone, helpers)
    if ranker or options.checked:
        return BestOf(runner, options, helpers, ranker)
    return Generation(runner, options)


class BestOf(Generation):
    """Writes several texts for each request, and gives one. No text streams, since it could not be taken back."""

    def __init__(self, runner: Runner, options: GenerateOptions, helpers: Helpers, ranker: Ranker | None) -> None:
        self._ranker = ranker
        super().__init__(runner, options)
        self._draws_per_round = Ranker.DRAWS if ranker else 1
        self._is_json = options.schema is not None
        self._passed: list[str] = []  # the prose of every output that has passed the checks
        self._checker = None
        if options.checked:
            checking = CheckOptions(reader=options.reader, key_env=options.key_env)
            self._checker = Checker(
                None, lambda other: replace(runner, backbone=other), self.vocabulary, checking, helpers
            )
            if not self._checker.new_reader().can_answer(_MAKES_SENSE.asked):
                raise InputError("--checked needs a model that reads. Name one with --reader.")

    def _defaults(self, backbone: Backbone) -> Values:
        return {**super()._defaults(backbone), **(self._ranker.defaults if self._ranker else {})}

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        if self._ranker:
            identity |= self._ranker.identity()
        if self._checker:
            identity |= {"checked": True, "reader_weights": self._checker.identity()["reader_weights"]}
        return identity

    def recall(self, result: Result) -> None:
        """Remember an output that has passed, in this run or the one that it resumes, so that none repeats it."""
        if self._checker and result.text and not result.needs_review:
            self._passed.append(self._prose(result.text).casefold())

    def run(self, requests: Iterable[Request]) -> Iterator[Event]:
        for pending in self.runner.windows(requests, batches=1 / self._draws_per_round):
            best: dict[tuple[int, int], tuple[Verdict, Event]] = {}  # so far, by index and sample
            for round_number in range(ROUNDS):
                winners = yield from self._draw_and_rank(pending, round_number)
                if not self._checker:
                    yield from winners
                    break
                verdicts = self._verdicts(self._checker, pending, winners)
                still_pending = []
                for request, event, verdict in zip(pending, winners, verdicts, strict=True):
                    if verdict.error:
                        yield self._reviewed(verdict, failure(request, self.name, verdict.error))
                        continue
                    if self._repeats_another(event.text):
                        verdict = Verdict(0, "repeats another")
                    key = (request.index, request.sample)
                    if key not in best or verdict.probability > best[key][0].probability:
                        best[key] = (verdict, event)
                    if verdict.probability >= ALREADY or round_number == ROUNDS - 1:  # a pass, or the last chance
                        yield self._reviewed(*best[key])
                    else:
                        still_pending.append(request)
                pending = still_pending

    def _draw_and_rank(self, requests: Sequence[Request], round_number: int) -> Generator[Event, None, list[Event]]:
        """Write one round's texts, and return the last event of each request's best, with all of its commits.

        Meanwhile, yield the tokens of each request's first draw, to show progress.
        """
        draws = range(round_number * self._draws_per_round, (round_number + 1) * self._draws_per_round)
        commits: dict[tuple[int, ...], list[Commit]] = defaultdict(list)
        finished: dict[tuple[int, int], dict[int, Event]] = defaultdict(dict)  # each request's last events, by draw
        for drawn, event in self.answer(replace(request, draft=draw) for request in requests for draw in draws):
            key = (drawn.index, drawn.sample, drawn.draft)
            commits[key] += event.commits
            if event.result:
                finished[drawn.index, drawn.sample][drawn.draft] = replace(event, commits=tuple(commits[key]))
            elif drawn.draft == draws[0]:
                yield replace(event, text="", logprobs=())
        return [self._best(request, finished[request.index, request.sample]) for request in requests]

    def _best(self, request: Request, by_draw: dict[int, Event]) -> Event:
        """Return the candidate that scores highest. One that is empty or has failed wins only if all are so."""
        candidates = [by_draw[draw] for draw in sorted(by_draw)]  # so that timing never breaks a tie
        written = [event for event in candidates if event.text.strip()]
        if not (written and self._ranker):
            return candidates[0]
        prompt = "" if self.chat else request.text
        texts = [prompt + event.text for event in written]
        question = request.text if self.chat else None
        scores = self._ranker.scores(texts, request.steering, self.config, question, start=len(prompt))
        return written[scores.index(max(scores))]

    def _verdicts(self, checker: Checker, requests: Sequence[Request], events: Sequence[Event]) -> list[Verdict]:
        """Ask the reader if each text is in its style and makes sense. A continuation is read with its prompt."""
        pairs = {}
        for number, (request, event) in enumerate(zip(requests, events, strict=True)):
            if event.text.strip():
                prompt = "" if self.chat or self._is_json else request.text
                target = checker.target(replace(request, steering=[*request.steering, _MAKES_SENSE]))
                pairs[number] = Pair(source="", text=prompt + self._prose(event.text), target=target)
        verdicts = [Verdict(-1, "is empty")] * len(events)  # below 0, so that any text at all is preferred
        for number, assessment in zip(pairs, checker.assess([*pairs.values()]), strict=True):
            verdicts[number] = assessment.overall
        return verdicts

    def _repeats_another(self, text: str) -> bool:
        if not text:
            return False
        prose = self._prose(text).casefold()
        return process.extractOne(prose, self._passed, scorer=fuzz.ratio, score_cutoff=_REPEAT_SIMILARITY) is not None

    def _reviewed(self, verdict: Verdict, event: Event) -> Event:
        """Return an output's last event, with its result flagged for review unless the verdict is a pass."""
        assert event.result
        is_flagged = verdict.probability < ALREADY
        reason = event.result.error or f"None of {ROUNDS} draws passed the checks. The best one {verdict.reason}."
        result = replace(event.result, needs_review=is_flagged, review_reason=reason if is_flagged else None)
        self.recall(result)
        return replace(event, result=result)

    def _prose(self, text: str) -> str:
        """Return what the checks read: all of a text, or a JSON record's strings of several words if it has any."""
        if not self._is_json:
            return text
        return " ".join(string for string in _strings(json.loads(text)) if " " in string) or text


def _strings(value: object) -> Iterator[str]:
    """Yield the strings in a JSON value at any depth, without its keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
