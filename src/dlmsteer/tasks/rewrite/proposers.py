"""Proposing by paraphrase: a chat model drafts from examples, steered by the tables, and is told why a draft failed."""

import math
import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from rapidfuzz.fuzz import ratio

from dlmsteer.engine.jobs import Commit
from dlmsteer.errors import InputError, listing
from dlmsteer.models.families.rewriter import PARAPHRASE, Rewriter
from dlmsteer.names import fold
from dlmsteer.steering.base import Steering
from dlmsteer.steering.baselines import PromptSteering
from dlmsteer.tasks.base import Event, Request, extend_trace
from dlmsteer.tasks.infilling import Fill, Filler, Gap
from dlmsteer.tasks.rewrite import prompts
from dlmsteer.tasks.rewrite.chats import Chat
from dlmsteer.tasks.rewrite.loop import Candidate, Work
from dlmsteer.tasks.rewrite.passages import Piece, pieces_of, shown, spliced
from dlmsteer.tasks.rewrite.prompts import POINTLESS

RETRY_TEMPERATURE = 0.7
NOTHING_TO_KEEP = "It seems to be only abuse, with no point to keep."


@dataclass(frozen=True)
class Drafter:
    chat: Chat
    numbers: range  # of this round's drafts. Drafts 0 and 1 are at `temperature`, and later ones are freer
    temperature: float
    is_helper: bool = True  # whether it is another model than the one that the steering was given for

    def __call__(self, works: Sequence[Work]) -> Generator[Event, None, list[tuple[Work, Candidate]]]:
        styles = works[0].target.styles
        if all(style.is_builtin for style in styles):
            self.chat.expect(*prompts.drafting(styles, ""))
        asked = [(work, self._request(work, number)) for work in works for number in self.numbers]
        temperature = self.temperature if self.numbers[0] < 2 else max(self.temperature, RETRY_TEMPERATURE)
        results = yield from self.chat.write([request for _, request in asked], temperature)
        found = []
        for (work, request), result in zip(asked, results, strict=True):
            if result.text is None:
                work.error = result.error
            elif prompts.POINTLESS not in result.text:
                paragraphs = _paragraphs(result.text, work.source)
                text = max(paragraphs, key=partial(ratio, work.source))
                candidate = Candidate(spliced(work.passage.pieces, " ".join(text.split())), "draft", result.trace or ())
                if result.finish_reason == "length" and text == paragraphs[-1]:
                    candidate.reject("is cut off")
                found.append((work, candidate))
            elif request.draft == 0 and not work.best:
                work.given_up = NOTHING_TO_KEEP
        return found

    def _request(self, work: Work, number: int) -> Request:
        """Every other draft is told what is wrong with the best one so far."""
        drafts = [each.verdict for each in work.candidates if each.origin == "draft" and number % 2]
        reason = max(drafts, key=lambda each: each.probability).reason if drafts else ""
        earlier = [(each.source, each.text) for each in work.earlier if each.best]
        history, text = prompts.drafting(work.target.styles, work.source, reason, earlier)
        steering = [own for each in work.target.steering if (own := each.for_drafts(self.is_helper))]
        request = replace(work.request, text=text, steering=steering, history=history, draft=number)
        return replace(request, length=len(work.source), source=work.source)


def _paragraphs(answer: str, source: str) -> list[str]:
    """Split a chat model's answer, which may put a greeting or an introduction around its one-paragraph rewrite."""
    paragraphs = re.split(r"\n\s*\n|(?<=:)\s*\n", answer.removeprefix("Text:").strip())
    introduces = len(paragraphs) > 1 and paragraphs[0].endswith(":") and ":" not in source
    return paragraphs[1:] if introduces else paragraphs


# Proposing by diffusion: a trained rewriter is told the name of a style, and fills in a canvas under the steering.


@dataclass(frozen=True)
class DiffusionDrafter:
    rewriter: Rewriter
    chat: Chat  # which runs the rewriter
    numbers: range  # of this round's drafts. Draft 0 is at `temperature`, and later ones are freer
    temperature: float
    is_helper: bool  # whether it is another model than the one that the steering was given for

    def __call__(self, works: Sequence[Work]) -> Generator[Event, None, list[tuple[Work, Candidate]]]:
        asked = [(work, self._request(work, number)) for work in works for number in self.numbers]
        temperature = self.temperature if self.numbers[0] == 0 else max(self.temperature, RETRY_TEMPERATURE)
        results = yield from self.chat.write([request for _, request in asked], temperature)
        proposed = []
        for (work, request), result in zip(asked, results, strict=True):
            if result.text is None:
                work.error = result.error
            elif POINTLESS not in result.text:
                candidate = Candidate(spliced(work.passage.pieces, result.text.strip()), "draft", result.trace or ())
                if result.finish_reason == "length":
                    candidate.reject("is cut off")
                proposed.append((work, candidate))
            elif request.draft == 0:
                work.given_up = NOTHING_TO_KEEP
        return proposed

    def _request(self, work: Work, number: int) -> Request:
        style = taught_style(self.rewriter, work.target.steering)
        steering = [acting for each in work.target.steering if (acting := each.for_drafts(self.is_helper))]
        return replace(work.request, text=work.source, steering=steering, history=[("system", style)], draft=number)


def taught_style(rewriter: Rewriter, steering: Sequence[Steering]) -> str:
    """Return the style to ask a rewriter for. A table whose class it does not know steers a plain paraphrase."""
    choices = listing(rewriter.styles, 20)
    known = []
    for each in steering:
        if each.style is None or each.strength == 0:
            continue
        name = each.style.taught_as or fold(each.style.description)
        if name in rewriter.styles:
            known.append(name)
        elif isinstance(each, PromptSteering):
            raise InputError(
                f"The diffusion rewriter was not taught the style {each.label!r}. It knows {choices}. "
                "Choose one of those or another drafter, or teach it with `dlmsteer train rewriter`."
            )
    if known:
        return known[0]
    if len(rewriter.styles) == 1:
        return rewriter.styles[0]
    if PARAPHRASE not in rewriter.styles:
        raise InputError(f"This rewriter knows several styles. Choose one with --style: {choices}.")
    return PARAPHRASE


# Proposing by diffusion in place: mask the words that speak against the target, and refill them under steering.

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
