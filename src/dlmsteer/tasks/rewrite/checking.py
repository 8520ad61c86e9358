"""Running all the checks of one call, which `rewrite`, `check` and `generate --checked` share.

Two models judge: the reader is a chat model that answers yes-or-no questions, and the verifier an entailment model.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

from dlmsteer import defaults
from dlmsteer.digests import object_digest
from dlmsteer.engine.runner import Runner
from dlmsteer.errors import InputError
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import parse_endpoint
from dlmsteer.options import CheckOptions, GenerateOptions
from dlmsteer.tasks.base import Checked, Finding, Request
from dlmsteer.tasks.helpers import Helpers
from dlmsteer.tasks.rewrite import checks, exact_checks
from dlmsteer.tasks.rewrite.chats import Chat, LocalChat, RemoteChat
from dlmsteer.tasks.rewrite.checks import IN_DOUBT, REACHED, Check, Pair, Target, Verdict, all_of
from dlmsteer.tasks.rewrite.passages import Passage, Span, Splitter, gaps, placeholders, protected_phrases, shown
from dlmsteer.tasks.rewrite.prompts import Reader

_PASSAGE_PIECES = 24  # a passage takes sentences until it has so many words and marks, so that a jab can be dropped
_WORTH_REVIEW = 0.2  # from this probability of its meaning and style, a rewrite is offered: most such are usable
_HOPELESS = 0.02  # a candidate whose probability has fallen to this is not worth checking further
_UNREADABLE = Verdict(0, "looks like prose here, but stands where it cannot be read or changed safely")
_UNKNOWN_STYLE = Verdict(0, "may not be in the style")
_NO_PROSE = Verdict(0, "has no prose to judge, only figures, links, code or symbols")


class Assessment(NamedTuple):
    """The verdicts of all the checks on one text. Each is a probability of passing, so `Verdict(1)` finds no fault."""

    style: Verdict = Verdict(1)
    meaning: Verdict = Verdict(1)
    wording: Verdict = Verdict(1)
    doubts: Verdict = Verdict(1)  # of the rules that ask a person to look, as at a figure's unit or a link
    user: Verdict = Verdict(1)  # of the user's own checks

    @property
    def overall(self) -> Verdict:
        """The chance that a person would use the text as it is. A changed fact is named before a missed style."""
        verdict = all_of(self)
        if verdict.reason == self.style.reason and self.facts.probability <= IN_DOUBT:
            return verdict._replace(reason=self.facts.reason)
        return verdict

    @property
    def facts(self) -> Verdict:
        """The chance that the text says what its source does."""
        return all_of([self.meaning, self.doubts])

    @property
    def is_beyond_doubt(self) -> bool:
        return all(verdict.probability > IN_DOUBT for verdict in self)

    @property
    def is_offerable(self) -> bool:
        """Whether the text may be offered, perhaps for review: no check fails, but its style or meaning may be weak."""
        style, meaning, *others = (verdict.probability for verdict in self)
        return min(style, meaning) >= _WORTH_REVIEW and min(others) >= IN_DOUBT


@dataclass
class Checker:
    """Holds one call's reader and verifier, and judges texts with them."""

    chat_runner: Runner | None  # the user's model, if it chats
    runner_of: Callable[[Backbone], Runner]  # makes the runner for any other model
    vocabulary: Vocabulary  # that the steering was made for
    options: CheckOptions
    helpers: Helpers
    is_taught: bool = False  # the style was trained into a model and has no description, so every source fails it

    def __post_init__(self) -> None:
        self.splitter = Splitter(self.options.keep, self.options.format)
        name = self.options.reader or defaults.DRAFTER  # for which the checks are calibrated, whoever drafts
        is_loaded = self.chat_runner and name == self.chat_runner.backbone.vocabulary.name
        self.reader = self.chat("reader", name=None if is_loaded else name)
        self.verifier = self.helpers.verifier(self.options.verifier or defaults.VERIFIER)

    def chat(self, job: str, name: str | None) -> Chat | None:
        """Return a chat model, or None for the name "none". No name means the user's model. Messages call it `job`."""
        options = self.options
        if name is None and self.chat_runner:
            return LocalChat(self.chat_runner, GenerateOptions(preset=options.preset, **options.given))
        name = name or defaults.DRAFTER
        if endpoint := parse_endpoint(name):
            return self.helpers.get(job, f"{name} {options.key_env}", lambda: RemoteChat(endpoint, options.key_env))
        backbone = self.helpers.chat(job, name)
        return LocalChat(self.runner_of(backbone), GenerateOptions()) if backbone else None

    def identity(self) -> dict[str, Any]:
        """Return the settings that shape the verdicts. Stored work is resumed or reused only if they are the same."""
        options = self.options
        return {
            "keep": self.splitter.expressions,  # patterns of text that a rewrite must copy
            "flip": options.flip,  # whether a rewrite may reverse an opinion
            "describe": options.describe,  # the user's words for the style
            "format": options.format,
            "examples": options.examples,
            "checks": [object_digest(check) for check in options.checks],
            "reader_weights": self.reader and self.reader.digest,
            "verifier_weights": self.verifier and self.verifier.digest,
        }

    def target(self, request: Request) -> Target:
        if not (request.steering or self.options.checks or self.is_taught):
            raise InputError("Say what to aim at, with --steer or --style.")
        return Target.of(request.steering, self.vocabulary, self.options)

    def can_judge(self, target: Target) -> bool:
        """Say whether each style of a target has a judge. With no reader, most are left to a table of word counts."""
        return bool(self.reader) or not any(checks.needs_reader(style, method) for style, method in target.aims)

    def passages(self, text: str) -> list[Passage]:
        return self.splitter.passages(text, min_pieces=_PASSAGE_PIECES)

    def assess(self, pairs: Sequence[Pair], *, stop_early: bool = False) -> list[Assessment]:
        """Run the checks on pairs that all have a source, or all have none. `stop_early` gives a hopeless text 0."""
        have_sources = any(pair.source for pair in pairs)
        at_first = Assessment(user=_UNKNOWN_STYLE) if self.is_taught and not have_sources else Assessment()
        assessments = [at_first] * len(pairs)
        remaining = list(range(len(pairs)))
        for part, check in self._checks(have_sources):
            if not remaining:
                break
            verdicts = check([pairs[number] for number in remaining])
            for number, verdict in zip(list(remaining), verdicts, strict=True):
                so_far = assessments[number]
                assessments[number] = so_far._replace(**{part: all_of([getattr(so_far, part), verdict])})
                overall = assessments[number].overall
                if stop_early and overall.probability <= _HOPELESS:
                    assessments[number] = Assessment(meaning=overall._replace(probability=0))
                    remaining.remove(number)
        return assessments

    def _checks(self, have_sources: bool) -> list[tuple[str, Check]]:
        """Return the checks, the cheap ones first, each with the part of an `Assessment` that it counts toward."""
        reader = Reader(self.reader) if self.reader else None
        of_any_text: list[tuple[str, Check]] = [("user", partial(_users_check, check)) for check in self.options.checks]
        of_any_text.append(("style", partial(checks.check_style, reader)))
        if not have_sources:
            return of_any_text
        return [
            ("meaning", exact_checks.check_copied),
            ("doubts", exact_checks.check_doubts),
            ("meaning", partial(exact_checks.check_names, reader)),
            *of_any_text,
            ("meaning", partial(checks.check_meaning, reader, self.verifier)),
            ("wording", partial(checks.check_wording, reader)),
        ]

    def assess_rest(self, request: Request, passages: Sequence[Passage]) -> list[tuple[Span, Assessment]]:
        """Judge the words of a text that no rewrite can reach, since they are in none of its `passages`.

        An aside, such as a title or an image's alt text, is checked for style. Prose that could not be parsed safely
        fails unchecked. So does the whole text, if it has nothing but figures, links or code.
        """
        text = request.text
        rest = self.splitter.rest(text, passages)
        if rest.lacks_prose:
            return [((0, len(text)), Assessment(style=_NO_PROSE))]
        target = self.target(request)
        asides = [text[start:end] for start, end in rest.asides]
        assessed = self.assess([Pair(source="", text=aside, target=target, excuses_greeting=True) for aside in asides])
        unparsed = [(span, Assessment(style=_UNREADABLE)) for span in rest.unread]
        return [*zip(rest.asides, assessed, strict=True), *unparsed]

    def check(
        self, requests: Sequence[Request], sources: Sequence[str] | None, threshold: float | None
    ) -> list[Checked]:
        """Judge each passage of each text, or each whole text beside its source. Under `threshold` is a finding."""
        if not all(self.can_judge(self.target(request)) for request in requests):
            raise InputError("Word counts alone cannot judge a style. Name a chat model with --reader.")
        if threshold is None:
            threshold = IN_DOUBT if sources is None else REACHED
        documents = []
        for request in requests:
            passages = self.passages(request.text)
            target = self.target(request)
            if sources:
                pairs = {(0, len(request.text)): self._pair_up(sources[request.index], request.text, passages, target)}
            else:
                pairs = {(passage.start, passage.end): pair_without_source(passage, target) for passage in passages}
            documents.append((request, passages, pairs))

        assessments = iter(self.assess([pair for _, _, pairs in documents for pair in pairs.values()]))
        results = []
        for request, passages, pairs in documents:
            parts = [(span, next(assessments)) for span in pairs]
            meaning = parts[0][1].meaning.probability if sources else None  # of the one part: the whole text
            parts = self.assess_rest(request, passages) + parts
            on_target = min((assessment.style.probability for _, assessment in parts), default=1.0)
            findings = _findings(parts, threshold)
            results.append(
                Checked(index=request.index, text=request.text, on_target=on_target, meaning=meaning, findings=findings)
            )
        return results

    def _pair_up(self, source: str, text: str, passages: Sequence[Passage], target: Target) -> Pair:
        """Pair two whole texts. They share their placeholders, so that a changed link or command shows."""
        source_passages = self.passages(source)
        labels = defaultdict[str, str](placeholders().__next__)  # new content takes the next of {A}, {B}, ...
        return Pair(
            _masked(source, source_passages, labels) or " ",  # an empty source is still a source
            _masked(text, passages, labels),
            target,
            protected=[phrase for passage in source_passages for phrase in protected_phrases(passage.pieces)],
            unmasked=" ".join(passage.for_style_check(passage.pieces) for passage in passages),
        )


def pair_without_source(passage: Passage, target: Target) -> Pair:
    """Return a passage as it is checked alone, for its style only."""
    text = shown(passage.pieces)
    unmasked = passage.for_style_check(passage.pieces)
    return Pair(source="", text=text, target=target, unmasked=unmasked, excuses_greeting=passage.is_short_line)


def _masked(text: str, passages: Sequence[Passage], labels: dict[str, str]) -> str:
    """Return a text with a placeholder such as {A} for all that is not prose. `labels` maps content to placeholder."""
    parts = []
    for (start, end), passage in zip_longest(gaps(text, passages), passages):
        if gap := " ".join(text[start:end].split()):
            parts.append(labels[gap])
        if passage:
            pieces = [replace(p, shown=labels[p.text]) if p.is_placeholder else p for p in passage.pieces]
            parts.append(shown(pieces))
    return " ".join(parts)


def _findings(parts: list[tuple[Span, Assessment]], threshold: float) -> tuple[Finding, ...]:
    """Report the parts of a text that fall under the threshold, in their order."""
    findings = []
    for (start, end), assessment in sorted(parts, key=lambda part: part[0]):
        probability, reason, error, _ = assessment.overall
        if error:
            raise error
        if probability < threshold:
            findings.append(Finding(start=start, end=end, probability=probability, reason=f"The text {reason}."))
    return tuple(findings)


def _users_check(check: Callable[..., Any], pairs: Sequence[Pair]) -> list[Verdict]:
    """Run a user's check. It takes sources and texts, and gives each a probability, alone or with a reason."""
    default_reason = f"fails the check {getattr(check, '__name__', type(check).__name__)}"
    answers = check([pair.source or None for pair in pairs], [pair.text for pair in pairs])
    try:
        with_reasons = [answer if isinstance(answer, tuple) else (answer, default_reason) for answer in answers]
        verdicts = [Verdict(float(probability), str(reason)) for probability, reason in with_reasons]
    except (TypeError, ValueError):
        verdicts = []
    if len(verdicts) != len(pairs) or not all(0 <= verdict.probability <= 1 for verdict in verdicts):
        raise InputError(
            f"A check must return a number from 0 to 1 for each text. For {len(pairs)} it gave {answers!r:.60}."
        )
    return verdicts
