"""The models and checks of one call, which `rewrite` and `check` share."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from dlmsteer import defaults
from dlmsteer.digests import object_digest
from dlmsteer.engine.runner import Runner
from dlmsteer.errors import InputError
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import parse_endpoint
from dlmsteer.options import CheckOptions, GenerateOptions
from dlmsteer.steering.base import Steering
from dlmsteer.tasks.base import Checked, Finding, Request
from dlmsteer.tasks.helpers import Helpers
from dlmsteer.tasks.rewrite.chats import Chat, LocalChat, RemoteChat
from dlmsteer.tasks.rewrite.checks import Pair, Reader, Verdict
from dlmsteer.tasks.rewrite.loop import REACHED, alone
from dlmsteer.tasks.rewrite.panel import PASSES, Assessment, Panel
from dlmsteer.tasks.rewrite.passages import (
    PLACEHOLDER,
    Passage,
    Span,
    Splitter,
    gaps,
    placeholders,
    protected_phrases,
    shown,
)
from dlmsteer.tasks.rewrite.target import Target

_UNREADABLE = Verdict(0, "looks like prose here, but stands where it cannot be read or changed safely")
_NO_PROSE = Verdict(0, "has no prose to judge, only figures, links, code or symbols")
_PASSAGE_PIECES = 24  # a passage takes sentences until it has so many words and marks, so that a jab can be dropped

Part = tuple[Assessment, Span]


@dataclass
class Checker:
    own: Runner | None  # the user's model, if it chats
    runner_of: Callable[[Backbone], Runner]  # how any other model runs
    vocabulary: Vocabulary  # that the steering was made for
    options: CheckOptions
    helpers: Helpers

    def __post_init__(self) -> None:
        self._splitter, self._targets = Splitter(self.options.keep), dict[tuple[Steering, ...], Target]()
        reader = self.options.reader or defaults.DRAFTER  # for which the checks are calibrated, whoever drafts
        is_own = self.own and reader == self.own.backbone.vocabulary.name
        self._reader = self.chat("reader", None if is_own else reader)
        self._verifier = self.helpers.verifier(self.options.verifier or defaults.VERIFIER)

    def chat(self, job: str, name: str | None) -> Chat | None:
        """Return the chat model of this name. By default it is the user's own model, if that chats."""
        key_env = self.options.key_env
        if name is None and self.own:
            return LocalChat(
                replace(self.own, trace=True), GenerateOptions(preset=self.options.preset, **self.options.given)
            )
        if endpoint := parse_endpoint(name := name or defaults.DRAFTER):
            return self.helpers.get(job, f"{name} {key_env}", lambda: RemoteChat(endpoint, key_env))
        backbone = self.helpers.chat(job, name)
        return LocalChat(replace(self.runner_of(backbone), trace=True), GenerateOptions()) if backbone else None

    def identity(self) -> dict[str, Any]:
        options = self.options
        return {
            "keep": self._splitter.expressions,
            "flip": options.flip,
            "describe": options.describe,
            "format": options.format,
            "examples": options.examples,
            "checks": [object_digest(each) for each in options.checks],
            "reader_weights": self._reader and self._reader.digest,
            "verifier_weights": self._verifier and self._verifier.digest,
        }

    def target(self, request: Request) -> Target:
        if (steering := tuple(request.steering)) not in self._targets:
            if not steering and not self.options.checks:
                raise InputError("Say what to aim at, with --steer or --style.")
            self._targets[steering] = Target.of(steering, self.vocabulary, self.options)
        return self._targets[steering]

    def passages(self, text: str) -> list[Passage]:
        return self._splitter.passages(text, _PASSAGE_PIECES, self.options.format)

    def rest(self, request: Request, passages: Sequence[Passage]) -> list[Part]:
        """Judge the asides of a text, such as its title, and fail each part of it that cannot be judged."""
        text = request.text
        rest = self._splitter.rest(text, passages, self.options.format)
        if rest.lacks_prose:
            return [(Assessment(_NO_PROSE), (0, len(text)))]
        pairs = [Pair(None, text[start:end], self.target(request), may_be_formula=True) for start, end in rest.asides]
        asides = zip(self.new_panel().assess(pairs, whole=True), rest.asides, strict=True)
        return [*asides, *((Assessment(_UNREADABLE), span) for span in rest.unread)]

    def new_panel(self) -> Panel:
        return Panel(Reader(self._reader) if self._reader else None, self._verifier, self.options.checks)

    def reads(self, target: Target) -> bool:
        """Say whether more than word counts judge this target."""
        return bool(self._reader) or all(aim.style.grade or aim.steering.is_guide for aim in target.aims)

    def check(
        self, requests: Sequence[Request], sources: Sequence[str] | None, threshold: float | None
    ) -> list[Checked]:
        """Judge each passage of each text, or each whole text beside its source."""
        if not all(self.reads(self.target(request)) for request in requests):
            raise InputError("Word counts alone cannot judge a style. Name a chat model with --reader.")
        least = threshold if threshold is not None else PASSES if sources is None else REACHED
        cut = [(request, self.passages(request.text)) for request in requests]
        parts = [self._parts(request, own, sources[request.index] if sources else None) for request, own in cut]
        found = iter(self.new_panel().assess([pair for own in parts for pair, _ in own], whole=True))
        assessed = [[(next(found), span) for _, span in own] for own in parts]
        return [
            _checked(request, self.rest(request, passages), own, bool(sources), least)
            for (request, passages), own in zip(cut, assessed, strict=True)
        ]

    def _parts(self, request: Request, passages: list[Passage], source: str | None) -> list[tuple[Pair, Span]]:
        target = self.target(request)
        if source is None:
            return [(alone(each, target), (each.start, each.end)) for each in passages]
        old = self.passages(source)
        labels = defaultdict[str, str](placeholders().__next__)
        before, after = _masked(source, old, labels), _masked(request.text, passages, labels)
        protected = [phrase for each in old for phrase in protected_phrases(each.pieces)]
        judged = " ".join(each.judged(each.pieces) for each in passages)
        return [(Pair(before, after, target, protected, judged=judged), (0, len(request.text)))]


def _masked(text: str, passages: Sequence[Passage], labels: dict[str, str]) -> str:
    """Show a whole text with a placeholder for all that is not prose. The same content gets the same one."""
    parts = []
    for (start, end), passage in zip_longest(gaps(text, passages), passages):
        gap = " ".join(text[start:end].split())
        parts += [labels[gap]] if gap else []
        pieces = passage.pieces if passage else []
        parts.append(shown([replace(p, shown=labels[p.text]) if PLACEHOLDER.fullmatch(p.shown) else p for p in pieces]))
    return " ".join(filter(None, parts))


def _checked(request: Request, rest: list[Part], parts: list[Part], is_rewrite: bool, least: float) -> Checked:
    findings = []
    for assessment, (start, end) in sorted(rest + parts, key=lambda part: part[1]):
        probability, reason, error = assessment.overall
        if error:
            raise error
        if probability < least:
            findings.append(Finding(start=start, end=end, probability=probability, reason=f"The text {reason}."))
    return Checked(
        index=request.index,
        text=request.text,
        on_target=min((each.style.probability for each, _ in rest + parts), default=1.0),
        meaning=parts[0][0].meaning.probability if is_rewrite else None,
        findings=tuple(findings),
    )
