"""What a check is, and the checks that ask a model: of a text's style, its meaning and its wording.

A check maps pairs of a source and a candidate to verdicts. The reader gives their log-odds of passing,
and the verifier is an entailment model. A steering `method` has a table of word counts, or a guide: a classifier.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

from dlmsteer.attributes.style import Style
from dlmsteer.errors import InputError
from dlmsteer.models.scorers import Entailment
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.options import CheckOptions
from dlmsteer.steering.base import Steering
from dlmsteer.tasks.rewrite.prompts import QUESTIONS
from dlmsteer.tasks.rewrite.readers import Answer, Comparison, Reader
from dlmsteer.text.sentences import aligned_sentences, grade_level, grade_without_names
from dlmsteer.text.words import is_foreign

ALREADY = 0.8  # a source that is so likely to be on target is left alone
REACHED = 0.8  # a rewrite that is so likely to be usable needs no review
IN_DOUBT = 0.5  # a check passes above this probability and fails below it. At it, a person should look
FOREIGN = "is not in English, so its style cannot be judged"
# What is wrong with a rewrite if the reader says No on a topic. A chat model is asked "same" in place of two others.
MEANING = {
    "complete": "leaves out or changes something that the source says",
    "faithful": "says something that the source does not",
    "same": "may change what the source says",
}
WORDING = {"fluent": "does not read well, or answers the text instead of rewriting it"}

_MAX_LOG_ODDS = 8.0  # a model that is surer than this is no more often right


@dataclass(frozen=True, eq=False)
class Target:
    """What a text is rewritten toward, or checked against."""

    steering: Sequence[Steering]
    aims: Sequence[tuple[Style, Steering]]  # each style, with the steering that it came with
    vocabulary: Vocabulary  # that the steering was made for

    @classmethod
    def of(cls, steering: Sequence[Steering], vocabulary: Vocabulary, options: CheckOptions) -> Self:
        """Collect the steering's styles. The user may describe the first, and let all reverse an opinion (`flip`)."""
        aims: list[tuple[Style, Steering]] = []
        for method in steering:
            style = method.style
            if style is None or method.strength == 0:
                continue
            if not aims and options.describe:
                style = Style(description=options.describe.strip().rstrip("."), reverses=style.reverses)
            if not aims and options.examples:
                style = style.replace(examples=options.examples)
            if options.flip:
                style = style.replace(reverses=True)
            elif options.flip is False and style.reverses:  # its examples and advice would reverse the text
                style = Style(description=f"{method.target} in tone", examples=options.examples)
            aims.append((style, method))
        return cls(steering, aims, vocabulary)

    @property
    def styles(self) -> list[Style]:
        return [style for style, _ in self.aims]

    @property
    def reverses(self) -> bool:
        """Whether a rewrite may reverse the source's opinion."""
        return any(style.reverses for style in self.styles)

    @property
    def drops(self) -> bool:
        """Whether a rewrite is meant to leave things out, such as insults."""
        return any(style.drops for style in self.styles)

    def banned_in(self, text: str) -> list[str]:
        return [phrase for method in self.steering for phrase in method.forbidden(text)]

    def log_odds(self, method: Steering, text: str) -> float:
        """Score a text by one table or guide. Marks of emphasis go, since they would split a word into other tokens."""
        return method.log_odds(re.sub(r"[*_~]+", "", text), self.vocabulary)


class Pair(NamedTuple):
    """A text to check and its source, as models are shown them."""

    source: str  # empty where a text is judged alone
    text: str
    target: Target
    protected: Sequence[str] = ()  # what `text` must copy from the source: link labels, and phrases of --keep
    before: str = ""  # the passages that lead up to it, which it should not repeat
    unmasked: Sequence[str] = ()  # its passages, with code and links in place of placeholders if their style counts too
    excuses_greeting: bool = False  # whether it passes in any style if it is a plain greeting, name or address

    @property
    def parts(self) -> Sequence[str]:
        """The texts whose style is judged."""
        return self.unmasked or [self.text]


class Verdict(NamedTuple):
    probability: float  # that the text passes
    reason: str = ""  # what is most likely wrong with it, as in "leaves out something that the source says"
    error: InputError | None = None  # why there is no verdict


Check = Callable[[Sequence[Pair]], Sequence[Verdict]]


def all_of(verdicts: Sequence[Verdict]) -> Verdict:
    """Return the verdict that all of these hold. Probabilities multiply. An error, or the weakest, is the reason."""
    weakest = min(verdicts, key=lambda verdict: (not verdict.error, verdict.probability), default=Verdict(1))
    return weakest._replace(probability=math.prod(verdict.probability for verdict in verdicts))


def log_odds(probability: float) -> float:
    return _clip(math.log(max(probability, 1e-9) / max(1 - probability, 1e-9)))


def _clip(score: float) -> float:
    return max(-_MAX_LOG_ODDS, min(_MAX_LOG_ODDS, score))


def sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-_clip(logit)))


def check_style(reader: Reader, pairs: Sequence[Pair]) -> list[Verdict]:
    """Judge whether each text is English, has every style of its target, and has no banned word."""
    aims = [(style, method, pair) for pair in pairs for style, method in pair.target.aims]
    reader.ask([(style, text) for style, method, pair in aims if is_read(reader, style, method) for text in pair.parts])
    verdicts = []  # from the answers that the reader now remembers
    for pair in pairs:
        text = " ".join(pair.parts)
        verdict = all_of([_has_style(reader, pair, style, method) for style, method in pair.target.aims])
        needs_english = any(not method.is_guide for _, method in pair.target.aims)  # a guide may know other languages
        if needs_english and is_foreign(pair.text):
            verdict = all_of([Verdict(0, FOREIGN), verdict])
        if pair.excuses_greeting and verdict.probability < ALREADY and reader.can_answer(QUESTIONS["formula"]):
            [answer] = reader.ask([(QUESTIONS["formula"], text)])  # is it only a greeting, name or address?
            if verdict_of(answer, "style").probability > IN_DOUBT:
                verdict = Verdict(1)
        if banned := pair.target.banned_in(text):
            verdict = all_of([verdict, Verdict(0, f"has the banned {banned[0]!r}")])
        verdicts.append(verdict)
    return verdicts


def is_read(reader: Reader, style: Style, method: Steering) -> bool:
    """Say whether the reader judges a style. A guide is its own judge, and a chat model is no judge of a grade."""
    return not method.is_guide and (reader.was_taught(style) or (not style.grade and reader.can_answer(style)))


def _has_style(reader: Reader, pair: Pair, style: Style, method: Steering) -> Verdict:
    """Judge one style: by the reader, or else by the reading grade, or else by the table or guide itself."""
    reason = f"is not clearly {style.description}"
    if is_read(reader, style, method):
        answers = reader.ask([(style, text) for text in pair.parts])
        return all_of([verdict_of(answer, "style", reason) for answer in answers])
    if style.grade:
        low, high = style.grade
        # No rewrite can make a name easier. But a source that is full of long names is not easy as it is.
        grade = grade_without_names(pair.text) if pair.source else grade_level(pair.text) or 0.0
        inside = min(grade - low, high - grade)  # by how many grades it lies inside the span
        reason = f"is too {'hard' if grade > (low + high) / 2 else 'easy'}, at about grade {max(grade, 1):.0f}"
        return Verdict(sigmoid(log_odds(ALREADY) + inside), reason)
    return Verdict(sigmoid(pair.target.log_odds(method, " ".join(pair.parts))), reason)


def check_comparison(reader: Reader, faults: Mapping[str, str], pairs: Sequence[Pair]) -> list[Verdict]:
    """Ask the reader to compare each rewrite with its source, and judge by the topics in `faults`."""
    if not reader.can_answer(Comparison(reverses=False)):
        return [Verdict(IN_DOUBT, "was not compared with its source, since no model reads")] * len(pairs)
    asked = [[(Comparison(pair.target.reverses), part) for part in _changed_parts(pair)] for pair in pairs]
    reader.ask(list(chain(*asked)))  # in one batch
    return [
        all_of([verdict_of(answer, topic, reason) for answer in reader.ask(parts) for topic, reason in faults.items()])
        for parts in asked
    ]


def verdict_of(answer: Answer, topic: str, reason: str = "") -> Verdict:
    """Return the verdict that the reader's answer on a topic is Yes. A topic that it was not asked about passes."""
    if isinstance(answer, InputError):
        return Verdict(0, error=answer)
    return Verdict(sigmoid(answer[topic]), reason) if topic in answer else Verdict(1)


def check_entailment(verifier: Entailment, pairs: Sequence[Pair]) -> list[Verdict]:
    """Refuse a rewrite if any of its sentences contradicts the source's, unless its opinion is to be reversed."""
    asked = [[] if pair.target.reverses else _changed_parts(pair) for pair in pairs]
    relations = iter(verifier(list(chain(*asked))))
    worst = [max((next(relations).contradicts for _ in parts), default=0) for parts in asked]
    return [Verdict(1 - probability, "contradicts the source") for probability in worst]


def _changed_parts(pair: Pair) -> list[tuple[str, str]]:
    return [(old, new) for old, new in aligned_sentences(pair.source, pair.text) if old != new]
