"""Editing sentences in place: mask the words that speak against the target, and keep the best refill."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from dlmsteer.engine.updates import Commit
from dlmsteer.errors import InputError
from dlmsteer.tasks.filling import Fill, Filler, Gap
from dlmsteer.tasks.results import Event, Request, extend_trace
from dlmsteer.tasks.rewriting.claims import NEGATION, carries_claim
from dlmsteer.tasks.rewriting.goal import Goal
from dlmsteer.tasks.rewriting.markers import is_marker
from dlmsteer.tasks.rewriting.pieces import Piece, Sentence, flatten

_ENOUGH = 3.5  # the evidence, in nats, at which a sentence is left alone
_STRONG = -1.5  # a word at or under this is edited even in a sentence that has enough
_WORTH = 3.2  # the nats of fluency that one of evidence is worth
_EDIT = 2.0  # the nats that a reversing edit costs, for each token that it writes
_CUE = 2.0  # the evidence from which one word makes a reversal's point
_FORCED = 0.25  # the share of the steering's boost to a reversing edit that counts against it
_DELETION = 3.0  # the nats that dropping a word costs a change of tone, since the text then says less


@dataclass
class EditedSentence:
    """A sentence being edited. Each piece is tried at most once, so editing always ends."""

    pieces: Sentence
    goal: Goal
    request: Request
    seed: tuple[int, ...]
    trace: list[Commit] = field(default_factory=list)
    error: InputError | None = None

    def next_span(self) -> slice | None:
        """Return the worst word, with the neighbours that speak strongly against the target."""
        weights = self.goal.weigh(self.pieces)
        if self.error or (sum(weights) + self.goal.margin(self.pieces) >= _ENOUGH and min(weights) > _STRONG):
            return None
        blames = self.goal.blame(self.pieces)
        open_ = self.goal.editable(self.pieces, blames)
        if self.goal.flip and self.trace and max(weights) >= _CUE:  # the point is made, so topics may stay
            open_ = [
                is_open and self.goal.is_judgement(piece, blame)
                for is_open, piece, blame in zip(open_, self.pieces, blames, strict=True)
            ]
        if not any(open_):
            return None
        start = stop = min((i for i in range(len(open_)) if open_[i]), key=blames.__getitem__)
        joins = [is_open and blame <= _STRONG for is_open, blame in zip(open_, blames, strict=True)]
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


def edit(drafts: Sequence[EditedSentence], filler: Filler) -> Iterator[Event]:
    """Edit one span of every sentence at a time, so that they share batches."""
    while work := [(draft, span) for draft in drafts if (span := draft.next_span())]:
        gaps = [_gap(draft, span, filler) for draft, span in work]
        found = yield from filler.candidates(gaps)
        for (draft, span), fills in zip(work, found, strict=True):
            if isinstance(fills, InputError):
                draft.error = fills
            else:
                _apply_best(draft, span, fills, filler)


def _gap(draft: EditedSentence, span: slice, filler: Filler) -> Gap:
    """A reversal is written freely. A change of tone only picks or drops a word, or else it would invent content."""
    encode, pieces, goal = filler.runner.backbone.vocabulary.encode, draft.pieces, draft.goal
    old, before = flatten(pieces[span]).strip(), flatten(pieces[: span.start]).strip()
    words = [piece.text for piece in pieces[span]]
    # Having read the original, the model offers words that play the same part in the sentence.
    hint = f"{flatten(pieces).strip()} {'The opposite is true:' if goal.flip else 'In other words:'}"
    texts, said = filler.runner.backbone.vocabulary.texts, set(_content(pieces))
    must_go = not goal.flip and goal.must_go(pieces, span)
    may_drop = must_go or is_marker(pieces, span)
    lengths = [0] if may_drop else []
    return Gap(
        draft.request,
        before=encode(f" {before}") if before else [],
        after=encode(flatten(pieces[span.stop :])),
        lengths=sorted({0, 1, 2, len(words)}) if goal.flip else lengths,
        seed=(*draft.seed, len(draft.trace), span.start),
        hint=encode(hint),
        accepts=lambda token: goal.lexicon.may_write(token, words) and texts[token].strip().lower() not in said,
        offers=[] if goal.flip else goal.lexicon.substitutes(words, vague=must_go),
        present=encode(f" {old}"),
    )


def _apply_best(draft: EditedSentence, span: slice, fills: Sequence[Fill], filler: Filler) -> None:
    goal, old = draft.goal, draft.pieces.copy()
    old[span] = [replace(piece, tried=True) for piece in old[span]]

    def merit(fill: Fill, pieces: Sentence) -> float:
        negations = len(NEGATION.findall(flatten(pieces))) - len(NEGATION.findall(flatten(old)))
        # A reversal may add a bare "not", but "not rude" would undo its own cue.
        allowed = negations == 0 or (goal.flip and (negations < 0 or len(fill.tokens) == 1))
        if not (allowed and any(piece.text[0].isalnum() for piece in pieces)) or _stutters(pieces) > _stutters(old):
            return -math.inf
        weights = [*goal.weigh(pieces), goal.margin(pieces)]
        score = fill.fit + fill.steered + _WORTH * sum(min(weight, 0) for weight in weights)
        if not goal.flip:  # rewarding cues would put words in the writer's mouth
            return score - _DELETION * (not (fill.tokens or is_marker(old, span)))
        if pieces is not old:
            score -= _EDIT * max(1, len(fill.tokens)) + _FORCED * max(0, fill.steered - fill.unsteered)
        return score + _WORTH * min(sum(max(weight, 0) for weight in weights), _ENOUGH)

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


def _content(pieces: Sentence) -> list[str]:
    return [piece.text.lower() for piece in pieces if piece.text.isalpha() and not carries_claim(piece.text)]


def _stutters(pieces: Sentence) -> int:
    """Count the words that follow themselves, and those with content that come twice."""
    words = [piece.text.lower() for piece in pieces]
    content = _content(pieces)
    return sum(a == b for a, b in pairwise(words)) + len(content) - len(set(content))
