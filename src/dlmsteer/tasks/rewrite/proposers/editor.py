"""Proposing by diffusion in place: mask the words that speak against the target, and refill them under steering."""

import math
import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace

from dlmsteer.engine.updates import Commit
from dlmsteer.errors import InputError
from dlmsteer.tasks.generate.gaps import Fill, Filler, Gap
from dlmsteer.tasks.results import Event, extend_trace
from dlmsteer.tasks.rewrite.loop import Candidate, Work
from dlmsteer.tasks.rewrite.pieces import Piece, pieces_of, shown

_AGAINST = -2.0  # the log-odds for the target at which a word is edited
_MOST_EDITS = 3  # a passage that needs more is left to the drafter, unless its words are banned


@dataclass
class _Editing:
    work: Work
    pieces: list[Piece]
    places: list[int]  # of the words still to edit. They go from the right, so that the others keep their places
    trace: list[Commit] = field(default_factory=list)


@dataclass(frozen=True)
class Editor:
    filler: Filler

    def __call__(self, works: Sequence[Work]) -> Generator[Event, None, list[tuple[Work, Candidate]]]:
        """Edit one word of every passage at a time, so that they share batches. A passing draft is left to stand."""
        editings = [_Editing(work, list(work.passage.pieces), self._places(work)) for work in works if not work.best]
        while going := [each for each in editings if each.places]:
            found = yield from self.filler.candidates([self._gap(each) for each in going])
            for editing, fills in zip(going, found, strict=True):
                if isinstance(fills, InputError):
                    editing.work.error, editing.places = fills, []
                else:
                    self._apply_best(editing, fills)
        return [(each.work, Candidate(each.pieces, "edit", each.trace)) for each in editings if each.trace]

    def _places(self, work: Work) -> list[int]:
        free = {n: each.shown for n, each in enumerate(work.passage.pieces) if each.is_word and not each.protected}
        banned = {piece.shown for phrase in work.target.forbidden(work.source) for piece in pieces_of(phrase)}
        against = [place for place, word in free.items() if self._evidence(work, word) <= _AGAINST]
        return sorted({*(against if len(against) <= _MOST_EDITS else []), *(n for n in free if free[n] in banned)})

    def _evidence(self, work: Work, text: str) -> float:
        return sum(aim.word_odds(text) for aim in work.target.aims)

    def _gap(self, editing: _Editing) -> Gap:
        backbone, work, place = self.filler.runner.backbone, editing.work, editing.places[-1]
        encode, reverses = backbone.vocabulary.encode, work.target.reverses
        before, after = (_without_emphasis(side) for side in (editing.pieces[:place], editing.pieces[place + 1 :]))
        said = {piece.shown.lower() for piece in work.passage.pieces}

        def accepts(token: int) -> bool:
            word = backbone.token_texts[token]
            is_new = bool(re.fullmatch(r" [^\W\d_]{2,}", word)) and word[1:].lower() not in said
            return is_new and self._evidence(work, word[1:]) > _AGAINST / 2

        return Gap(
            work.request,
            before=encode(f" {before}") if before else [],
            after=encode(" " * after[:1].isalnum() + after),
            lengths=[1] if reverses else [0, 1],
            seed=(*work.request.noise, place),
            # Having read the original, the model offers words that play the same part in the sentence.
            hint=encode(
                f"{_without_emphasis(editing.pieces)} {'The opposite is true:' if reverses else 'In other words:'}"
            ),
            accepts=accepts,
        )

    def _apply_best(self, editing: _Editing, fills: Sequence[Fill]) -> None:
        place, decode = editing.places.pop(), self.filler.runner.backbone.vocabulary.decode
        best = max(fills, key=lambda fill: fill.fit + fill.unsteered / 2)
        old, new = editing.pieces[place].shown, decode(best.tokens).strip()
        gain = self._evidence(editing.work, new) - self._evidence(editing.work, old)
        edit = Commit(
            step=0, position=0, token=decode(best.tokens), probability=math.exp(best.steered), boost=gain, replaced=old
        )
        editing.pieces = replaced(editing.pieces, place, new)
        extend_trace(editing.trace, [edit])


def replaced(pieces: Sequence[Piece], place: int, word: str) -> list[Piece]:
    """Put a word, or nothing, in a piece's place, in its letter case and with its layout."""
    before, old, after = list(pieces[:place]), pieces[place], list(pieces[place + 1 :])
    if word:
        if before and before[-1].shown.lower() in ("a", "an") and not before[-1].protected:
            before[-1] = Piece.of(before[-1].space, _cased_as(before[-1], "an" if word[0].lower() in "aeiou" else "a"))
        return [*before, Piece.of(old.space, _cased_as(old, word.lower())), *after]
    if len(after) > 1 and after[0].shown in ",!" and (not before or before[-1].shown == ","):
        after = after[1:]
    if after and (not before or not old.space or "\n" in old.space):  # the next word now opens something
        opening = after[0] if after[0].protected else Piece.of("", _cased_as(old, after[0].text))
        after[0] = replace(opening, space=old.space)
    return before + after


def _cased_as(model: Piece, text: str) -> str:
    if model.shown.isupper() and len(model.shown) > 1:
        return text.upper()
    return text[0].upper() + text[1:] if model.shown[0].isupper() else text


def _without_emphasis(pieces: Sequence[Piece]) -> str:
    return re.sub(r" ?[*_~]+ ?(?=\W|$)|[*_~]+", "", shown(pieces))
