"""What a check is, and the checks that ask a model: of a text's style, its meaning and its wording.

A check maps pairs of a source and a candidate to verdicts. A small logistic regression turns each model's scores into
the verdict's probability. `benchmarks/checks.py` fits those, into `weights.json`. The reader is a chat model that
answers yes-or-no questions, as log-odds of Yes, and the verifier is an entailment model. A steering `method` has a
table of word counts, or a guide, which is a classifier.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import NamedTuple, Self

from dlmsteer.attributes.style import Style
from dlmsteer.errors import InputError
from dlmsteer.models.scorers import Entailment, Relation
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.options import CheckOptions
from dlmsteer.steering.base import Steering
from dlmsteer.tasks.rewrite.prompts import QUESTIONS, Reader
from dlmsteer.text.sentences import grade_level, grade_without_names, sentences
from dlmsteer.text.words import is_foreign, words_kept

ALREADY = 0.8  # a source that is so likely to be on target is left alone
REACHED = 0.75  # a rewrite that is so likely to be usable needs no review
IN_DOUBT = 0.5  # a check passes above this probability and fails below it. At it, a person should look
FOREIGN = "is not in English, so its style cannot be judged"

_WEIGHTS = json.loads((files(__package__) / "weights.json").read_text(encoding="utf-8"))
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

    def word_log_odds(self, word: str) -> float:
        """Return one word's log-odds for the target, less those of an empty text, which are only a guide's prior."""
        return sum(self.log_odds(method, word.lower()) - self.log_odds(method, "") for _, method in self.aims)


class Pair(NamedTuple):
    """A text to check and its source, as models are shown them."""

    source: str  # empty where a text is judged alone
    text: str
    target: Target
    protected: Sequence[str] = ()  # what `text` must copy from the source: link labels, and phrases of --keep
    before: str = ""  # the passages that lead up to it, which it should not repeat
    unmasked: str = ""  # `text` with code and links in place of its placeholders, if their style counts too
    excuses_greeting: bool = False  # whether it passes in any style if it is a plain greeting, name or address


class Verdict(NamedTuple):
    probability: float  # that the text passes
    reason: str = ""  # what is most likely wrong with it, as in "leaves out something that the source says"
    error: InputError | None = None  # why there is no verdict
    scores: Mapping[str, float] = {}  # the inputs of the regression that gave the probability, kept for refitting it


Check = Callable[[Sequence[Pair]], Sequence[Verdict]]


def calibrated(regression: str, scores: Mapping[str, float], reason: str) -> Verdict:
    """Turn scores into a verdict, by the logistic regression of this name."""
    weights = _WEIGHTS[regression]
    logit = weights["bias"] + sum(weights[name] * score for name, score in scores.items())
    return Verdict(_sigmoid(logit), reason, scores=scores)


def all_of(verdicts: Sequence[Verdict]) -> Verdict:
    """Return the verdict that all of these hold. Probabilities multiply. An error, or the weakest, is the reason."""
    weakest = min(verdicts, key=lambda verdict: (not verdict.error, verdict.probability), default=Verdict(1))
    return weakest._replace(probability=math.prod(verdict.probability for verdict in verdicts))


def log_odds(probability: float) -> float:
    return _clip(math.log(max(probability, 1e-9) / max(1 - probability, 1e-9)))


def _clip(score: float) -> float:
    return max(-_MAX_LOG_ODDS, min(_MAX_LOG_ODDS, score))


def _sigmoid(logit: float) -> float:
    return (1 + math.tanh(logit / 2)) / 2  # which cannot overflow


def check_style(reader: Reader | None, pairs: Sequence[Pair]) -> list[Verdict]:
    """Judge whether each text is English, has every style of its target, and has no banned word."""
    if reader:  # ask in one batch. The reader remembers its answers
        aims = [(style, method, pair) for pair in pairs for style, method in pair.target.aims]
        reader.styles(
            [(style, pair.unmasked or pair.text) for style, method, pair in aims if needs_reader(style, method)]
        )
    verdicts = []
    for pair in pairs:
        text = pair.unmasked or pair.text
        verdict = all_of([_has_style(reader, pair, style, method) for style, method in pair.target.aims])
        needs_english = any(not method.is_guide for _, method in pair.target.aims)  # a guide may know other languages
        if needs_english and is_foreign(pair.text):
            verdict = all_of([Verdict(0, FOREIGN), verdict])
        if reader and pair.excuses_greeting and verdict.probability < ALREADY:
            [answer] = reader.styles([(QUESTIONS["formula"], text)])  # is it only a greeting, name or address?
            if not isinstance(answer, InputError) and answer[0] > 0:
                verdict = Verdict(1)
        if banned := pair.target.banned_in(text):
            verdict = all_of([verdict, Verdict(0, f"has the banned {banned[0]!r}")])
        verdicts.append(verdict)
    return verdicts


def needs_reader(style: Style, method: Steering) -> bool:
    """Say whether a style is for the reader to judge. A reading grade is measured, and a guide is its own judge."""
    return not (style.grade or method.is_guide)


def _has_style(reader: Reader | None, pair: Pair, style: Style, method: Steering) -> Verdict:
    """Judge one style: by the reading grade, or else by the reader, or else by the table or guide itself."""
    text = pair.unmasked or pair.text
    reason = f"is not clearly {style.description}"
    if style.grade:
        low, high = style.grade
        # No rewrite can make a name easier. But a source that is full of long names is not easy as it is.
        grade = grade_without_names(pair.text) if pair.source else grade_level(pair.text) or 0.0
        score = min(grade - low, high - grade)  # by how many grades it lies inside the span
        reason = f"is too {'hard' if grade > (low + high) / 2 else 'easy'}, at about grade {max(grade, 1):.0f}"
        if not pair.source:
            return Verdict(_sigmoid(1.4 + _clip(score)), reason)  # which is ALREADY at the edge of the span
    elif reader and needs_reader(style, method):
        [answer] = reader.styles([(style, text)])
        if isinstance(answer, InputError):
            return Verdict(0, error=answer)
        score = answer[0]
    else:
        return Verdict(_sigmoid(_clip(pair.target.log_odds(method, text))), reason)
    if not pair.source:
        return calibrated("source style", {"score": _clip(score)}, reason)
    # A near-copy of a source that is off target tends to fool the reader, so the share of kept words counts too.
    return calibrated("style", {"score": _clip(score), "kept": words_kept(pair.source, pair.text) or 0}, reason)


def check_meaning(reader: Reader | None, verifier: Entailment | None, pairs: Sequence[Pair]) -> list[Verdict]:
    """Judge whether each rewrite keeps its source's meaning, by entailment both ways and by the reader's answer."""
    answers = _comparisons(reader, pairs) if reader else [()] * len(pairs)
    relations = _relations(verifier, pairs) if verifier else {}
    verdicts = []
    for pair, answer in zip(pairs, answers, strict=True):
        if isinstance(answer, InputError):
            verdicts.append(Verdict(0, error=answer))
            continue
        # Scores mean something else where a jab was to go ("drops") or hard words were ("level"), so both are inputs.
        scores: dict[str, float] = {"drops": pair.target.drops, "level": any(s.grade for s in pair.target.styles)}
        if answer:
            scores["reader"] = _clip(answer[0])  # that the meaning is the same
        if verifier and not pair.target.reverses:
            verdicts.append(_entailment_verdict(pair, relations, scores))
        else:
            scores["reverses"] = pair.target.reverses
            verdicts.append(calibrated("unverified meaning", scores, "may change what the source says"))
    return verdicts


def _relations(verifier: Entailment, pairs: Sequence[Pair]) -> dict[tuple[str, str], Relation]:
    """Run the verifier on each (premise, hypothesis) that a verdict needs. It skips opinions that may be reversed."""
    asked = []
    for pair in pairs:
        if not pair.target.reverses:
            asked += [(pair.source, pair.text), (pair.text, pair.source), *_reworded_sentences(pair)]
    return dict(zip(asked, verifier(asked), strict=True))


def _entailment_verdict(pair: Pair, relations: Mapping[tuple[str, str], Relation], scores: dict[str, float]) -> Verdict:
    """Judge meaning from `scores` and entailment both ways. A contradiction, even of one sentence, fails outright."""
    forward = relations[pair.source, pair.text]
    backward = relations[pair.text, pair.source]
    if not forward.is_entailment:
        reason = "says something that the source does not"
    elif not backward.is_entailment:
        reason = "leaves out something that the source says"
    else:
        reason = "may change what the source says"
    scores = scores | {"follows": log_odds(forward.entails), "covers": log_odds(backward.entails)}
    of_sentences = [relations[both] for both in _reworded_sentences(pair)]
    if any(relation.contradicts > 0.5 for relation in (forward, backward, *of_sentences)):
        return Verdict(0, "contradicts the source", scores=scores)
    return calibrated("meaning", scores, reason)


def _reworded_sentences(pair: Pair) -> list[tuple[str, str]]:
    """Pair each changed sentence with its rewrite: each is the other's nearest, and a third of the words are kept."""
    old_sentences = sentences(pair.source)
    new_sentences = sentences(pair.text)
    if len(old_sentences) == len(new_sentences) == 1:
        return []
    reworded = []
    for old in old_sentences:
        new = _nearest(old, new_sentences)
        if old not in new_sentences and _nearest(new, old_sentences) == old and (words_kept(old, new) or 0) >= 1 / 3:
            reworded.append((old, new))
    return reworded


def _nearest(sentence: str, others: list[str]) -> str:
    return max(others, key=lambda other: words_kept(sentence, other) or 0)


def check_wording(reader: Reader | None, pairs: Sequence[Pair]) -> list[Verdict]:
    """Judge whether each rewrite is well written. Garbled text also loses meaning, so the answer on that counts too."""
    if not reader:
        return [Verdict(1)] * len(pairs)
    reason = "does not read well, or answers the text instead of rewriting it"
    verdicts = []
    for pair, answer in zip(pairs, _comparisons(reader, pairs), strict=True):
        if isinstance(answer, InputError):
            verdicts.append(Verdict(0, error=answer))
        else:
            same_meaning, well_written = answer
            scores = {"same": _clip(same_meaning), "reader": _clip(well_written), "drops": pair.target.drops}
            verdicts.append(calibrated("wording", scores, reason))
    return verdicts


def _comparisons(reader: Reader, pairs: Sequence[Pair]) -> list[Sequence[float] | InputError]:
    return reader.comparisons([(pair.target.reverses, (pair.source, pair.text)) for pair in pairs])
