"""Running all the checks of one call, which `rewrite`, `check` and `generate --checked` share.

The reader judges style, meaning and wording, and the verifier, if the user names one, is an entailment model.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import zip_longest
from typing import Any, NamedTuple

from dlmsteer import defaults
from dlmsteer.digests import object_digest
from dlmsteer.engine.runner import Runner
from dlmsteer.errors import InputError
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.families.rewriter import Rewriter
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import fold, parse_endpoint
from dlmsteer.options import CheckOptions, GenerateOptions
from dlmsteer.steering.baselines import described
from dlmsteer.tasks.base import Checked, Finding, Request
from dlmsteer.tasks.helpers import Helpers
from dlmsteer.tasks.rewrite import checks, exact_checks
from dlmsteer.tasks.rewrite.chats import Chat, LocalChat, RemoteChat
from dlmsteer.tasks.rewrite.checks import IN_DOUBT, REACHED, Check, Pair, Target, Verdict, all_of, log_odds, sigmoid
from dlmsteer.tasks.rewrite.passages import Passage, Span, Splitter, gaps, placeholders, protected_phrases, shown
from dlmsteer.tasks.rewrite.readers import Reader

_PASSAGE_PIECES = 24  # a passage takes sentences until it has so many words and marks, so that a jab can be dropped
_BIAS, _SLOPE, _BY_CHAT = 1.159, 0.627, 1.192  # a logistic regression, as `python -m benchmarks checks fit` fits
_HOPELESS = 0.02  # a candidate whose probability has fallen to this is not worth checking further
_UNREADABLE = Verdict(0, "looks like prose here, but stands where it cannot be read or changed safely")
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
        """The chance that the text passes every check. A changed fact is named before a missed style."""
        verdict = all_of(self)
        if verdict.reason == self.style.reason and self.facts.probability <= IN_DOUBT:
            return verdict._replace(reason=self.facts.reason)
        return verdict

    def usable(self, by_chat: bool = False) -> Verdict:
        """Return the chance that a person would use a text as it is. Faults come together, so it is above `overall`.

        A chat model's draft strays further from its source than the editor's, and is doubted more than it deserves.
        """
        verdict = self.overall
        if verdict.probability == 0:
            return verdict
        logit = _BIAS + _SLOPE * log_odds(verdict.probability) + _BY_CHAT * by_chat
        return verdict._replace(probability=sigmoid(logit))

    @property
    def facts(self) -> Verdict:
        """The chance that the text says what its source does."""
        return all_of([self.meaning, self.doubts])

    @property
    def is_beyond_doubt(self) -> bool:
        return all(verdict.probability > IN_DOUBT for verdict in self)


@dataclass
class Checker:
    """Holds one call's reader and verifier, and judges texts with them."""

    own: Runner | None  # the user's model, if it chats or is a rewriter
    runner_of: Callable[[Backbone], Runner]  # makes the runner for any other model
    vocabulary: Vocabulary  # that the steering was made for
    options: CheckOptions
    helpers: Helpers

    def __post_init__(self) -> None:
        self.splitter = Splitter(self.options.keep, self.options.format)
        self.verifier = self.helpers.verifier(self.options.verifier or "none")
        self._own_styles = self.own.backbone.styles if self.own and isinstance(self.own.backbone, Rewriter) else ()
        self._taught = [self.own] if self.own and self._own_styles else []  # the rewriters that answer questions
        name = self.options.reader or defaults.DIFFUSION
        if fold(name) == defaults.DIFFUSION:
            self._taught.append(self.runner_of(for_reading(self.helpers.editor(), self.options)))
            self._chat_reader = cache(partial(self.chat, "reader", defaults.CHAT_MODEL))  # it loads if it is needed
            self._reader_weights: object = [runner.backbone.digest for runner in self._taught]
        else:
            chat = self.chat("reader", name)
            self._chat_reader = cache(lambda: chat)
            self._reader_weights = chat and chat.digest

    def new_reader(self) -> Reader:
        """Return a reader with no answers yet, so that a long run does not keep them all."""
        return Reader(self._taught, self._chat_reader)

    def chat(self, job: str, name: str) -> Chat | None:
        """Return a chat model, or None for the name "none". Messages call it `job`."""
        options = self.options
        if self.own and name == self.own.backbone.vocabulary.name:
            return LocalChat(self.own, GenerateOptions(preset=options.preset, **options.given))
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
            "reader_weights": self._reader_weights,
            "verifier_weights": self.verifier and self.verifier.digest,
        }

    def target(self, request: Request) -> Target:
        """Return what a request aims at. A rewriter that was taught one style aims at that, if no other is named."""
        steering = request.steering
        if len(self._own_styles) == 1 and not any(method.style for method in steering):
            steering = [*steering, described(self._own_styles[0])]
        if not (steering or self.options.checks):
            raise InputError("Say what to aim at, with --steer or --style.")
        return Target.of(steering, self.vocabulary, self.options)

    def can_judge(self, target: Target) -> bool:
        """Say whether each style of a target has a judge. With no reader, most are left to a table of word counts."""
        reader = self.new_reader()
        return all(style.grade or method.is_guide or reader.can_answer(style) for style, method in target.aims)

    def passages(self, text: str) -> list[Passage]:
        return self.splitter.passages(text, min_pieces=_PASSAGE_PIECES)

    def assess(self, pairs: Sequence[Pair], *, stop_early: bool = False) -> list[Assessment]:
        """Run the checks on pairs that all have a source, or all have none. `stop_early` gives a hopeless text 0."""
        have_sources = any(pair.source for pair in pairs)
        assessments = [Assessment()] * len(pairs)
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
        reader = self.new_reader()
        of_any_text: list[tuple[str, Check]] = [("user", partial(_users_check, check)) for check in self.options.checks]
        of_any_text.append(("style", partial(checks.check_style, reader)))
        if not have_sources:
            return of_any_text
        return [
            ("meaning", exact_checks.check_copied),
            ("doubts", exact_checks.check_doubts),
            ("meaning", partial(exact_checks.check_terms, reader)),
            *of_any_text,
            ("wording", partial(checks.check_comparison, reader, checks.WORDING)),
            ("meaning", partial(checks.check_comparison, reader, checks.MEANING)),
            *([("meaning", partial(checks.check_entailment, self.verifier))] if self.verifier else []),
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
            verdicts = [(span, judged.usable() if sources else judged.overall) for span, judged in parts]
            findings = _findings(verdicts, threshold)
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
            unmasked=[passage.for_style_check(passage.pieces) for passage in passages],
        )


def for_reading(backbone: Backbone, options: CheckOptions) -> Backbone:
    """Return the form of a model's weights that answers the checks."""
    return backbone.prepared(int8={**backbone.rounding, **options.given}.get("int8"))


def pair_without_source(passage: Passage, target: Target) -> Pair:
    """Return a passage as it is checked alone, for its style only."""
    text = shown(passage.pieces)
    unmasked = [passage.for_style_check(passage.pieces)]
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


def _findings(parts: list[tuple[Span, Verdict]], threshold: float) -> tuple[Finding, ...]:
    """Report the parts of a text that fall under the threshold, in their order."""
    findings = []
    for (start, end), (probability, reason, error) in sorted(parts, key=lambda part: part[0]):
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
