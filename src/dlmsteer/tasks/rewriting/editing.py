"""Editing sentences in place: mask the words that speak against the target, and keep the best refill."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from dlmsteer.errors import InputError
from dlmsteer.steering.base import Steering
from dlmsteer.tasks.filling import Fill, Filler, Gap
from dlmsteer.tasks.results import Commit, extend_trace
from dlmsteer.tasks.rewriting.claims import NEGATION, carries_claim
from dlmsteer.tasks.rewriting.goal import Goal
from dlmsteer.tasks.rewriting.pieces import Piece, Sentence, flatten

_ENOUGH = 3.5  # the evidence, in nats, at which a sentence is left alone
_STRONG = -1.5  # a word at or under this is edited even in a sentence that has enough
_WORTH = 3.2  # the nats of fluency that one of evidence is worth
_EDIT = 4.0  # the nats that a reversing edit costs, for each token that it writes
_DELETION = 3.0  # the nats that dropping a mild word costs a change of tone, since the text then says less


@dataclass
class Draft:
    """A sentence being edited. Each piece is tried at most once, so editing always ends."""

    pieces: Sentence
    goal: Goal
    steering: Sequence[Steering]
    seed: tuple[int, ...]
    trace: list[Commit] = field(default_factory=list)
    error: InputError | None = None

    def next_span(self) -> slice | None:
        """Return the worst word, with the neighbours that speak strongly against the target."""
        weights = self.goal.weigh(self.pieces)
        if self.error or (sum(weights) + self.goal.margin(self.pieces) >= _ENOUGH and min(weights) > _STRONG):
            return None
        weights = self.goal.blame(self.pieces)
        open_ = self.goal.editable(self.pieces, weights)
        if not any(open_):
            return None
        start = stop = min((i for i in range(len(open_)) if open_[i]), key=weights.__getitem__)
        joins = [is_open and weight <= _STRONG for is_open, weight in zip(open_, weights, strict=True)]
        while start > 0 and joins[start - 1] and "\n" not in self.pieces[start].space:
            start -= 1
        while stop + 1 < len(joins) and joins[stop + 1] and "\n" not in self.pieces[stop + 1].space:
            stop += 1
        return slice(start, stop + 1)

    def replaced(self, span: slice, text: str) -> Sentence:
        """Put `text` in the span's place, in its letter case and with its layout."""
        before, [first, *_], after = self.pieces[: span.start], self.pieces[span], self.pieces[span.stop :]
        if text:
            shouted = first.text.isupper() and len(first.text) > 1
            text = text.upper() if shouted else re.sub(r"\bi\b", "I", text.lower())
            text = text[0].upper() + text[1:] if first.text[0].isupper() else text
            words = [Piece(" " if i else first.space, word, tried=True) for i, word in enumerate(text.split())]
            return before + words + after
        if len(after) > 1 and after[0].text == "," and (not before or before[-1].text == ","):
            after = after[1:]
        if after and (not before or not first.space or "\n" in first.space):  # the next word now opens something
            capital = first.text[0].isupper() and not after[0].protected
            word = after[0].text[0].upper() + after[0].text[1:] if capital else after[0].text
            space = max(first.space, after[0].space, key=lambda each: each.count("\n"))
            after[0] = replace(after[0], space=space, text=word)
        return before + after


def edit(drafts: Sequence[Draft], filler: Filler) -> None:
    """Edit one span of every sentence at a time, so that they share batches."""
    while work := [(draft, span) for draft in drafts if (span := draft.next_span())]:
        gaps = [_gap(draft, span, filler) for draft, span in work]
        for (draft, span), fills in zip(work, filler.candidates(gaps), strict=True):
            if isinstance(fills, InputError):
                draft.error = fills
            else:
                _apply_best(draft, span, fills, filler)


def _gap(draft: Draft, span: slice, filler: Filler) -> Gap:
    encode, pieces = filler.runner.backbone.vocabulary.encode, draft.pieces
    old, before = flatten(pieces[span]).strip(), flatten(pieces[: span.start]).strip()
    words = span.stop - span.start
    # Having read the original, the model offers words that play the same part in the sentence.
    hint = f"{flatten(pieces).strip()} {'The opposite is true:' if draft.goal.flip else 'In other words:'}"
    return Gap(
        before=encode(f" {before}") if before else [],
        after=encode(flatten(pieces[span.stop :])),
        lengths=sorted({0, 1, 2, words}),
        steering=draft.steering if draft.goal.flip else [each for each in draft.steering if not each.label],
        seed=(*draft.seed, len(draft.trace), span.start),
        hint=encode(hint),
        accepts=lambda token: draft.goal.may_write(token, old),
        present=encode(f" {old}"),
    )


def _apply_best(draft: Draft, span: slice, fills: Sequence[Fill], filler: Filler) -> None:
    goal, old = draft.goal, draft.pieces.copy()
    old[span] = [replace(piece, tried=True) for piece in old[span]]
    mild = min(goal.weigh(old)[span]) > _STRONG

    def merit(fill: Fill, pieces: Sentence) -> float:
        negations = len(NEGATION.findall(flatten(pieces))) - len(NEGATION.findall(flatten(old)))
        # A reversal may add a bare "not", but "not rude" would undo its own cue.
        allowed = negations == 0 or (goal.flip and (negations < 0 or len(fill.tokens) == 1))
        if not (allowed and any(piece.text[0].isalnum() for piece in pieces)) or _stutters(pieces) > _stutters(old):
            return -math.inf
        weights = [*goal.weigh(pieces), goal.margin(pieces)]
        score = fill.fit + fill.steered + _WORTH * sum(min(weight, 0) for weight in weights)
        if not goal.flip:  # rewarding cues would put words in the writer's mouth
            return score - _DELETION * (mild and not fill.tokens)
        cost = 0 if pieces is old else _EDIT * max(1, len(fill.tokens))
        return score - cost + _WORTH * min(sum(max(weight, 0) for weight in weights), _ENOUGH)

    decode = filler.runner.backbone.vocabulary.decode
    options = [(fills[0], old), *((fill, draft.replaced(span, decode(fill.tokens).strip())) for fill in fills[1:])]
    best, draft.pieces = max(options, key=lambda option: merit(*option))
    if best is not fills[0]:
        edited = Commit(
            step=0,
            position=0,
            token=decode(best.tokens),
            probability=math.exp(best.steered),
            boost=sum(goal.weigh(draft.pieces)) + goal.margin(draft.pieces) - sum(goal.weigh(old)) - goal.margin(old),
            replaced=flatten(old[span]),
        )
        extend_trace(draft.trace, [edited])


def _stutters(pieces: Sentence) -> int:
    """Count the words that follow themselves, and those with content that come twice."""
    words = [piece.text.lower() for piece in pieces]
    content = [word for word in words if word.isalpha() and not carries_claim(word)]
    return sum(a == b for a, b in pairwise(words)) + len(content) - len(set(content))
