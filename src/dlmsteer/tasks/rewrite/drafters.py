"""The two drafters: a chat model that rewrites a whole passage, and a masked model that edits single words in place."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from rapidfuzz.fuzz import ratio

from dlmsteer.engine.jobs import Commit
from dlmsteer.errors import InputError, listing
from dlmsteer.models.families.rewriter import PARAPHRASE, Rewriter
from dlmsteer.names import fold
from dlmsteer.steering.base import Steering
from dlmsteer.steering.baselines import PromptSteering
from dlmsteer.tasks.base import Request, extend_trace
from dlmsteer.tasks.helpers import writer_name
from dlmsteer.tasks.infilling import Fill, Filler, Gap
from dlmsteer.tasks.rewrite import prompts
from dlmsteer.tasks.rewrite.chats import Chat, LocalChat
from dlmsteer.tasks.rewrite.loop import Candidate, Drafts, PassageState, likeliest
from dlmsteer.tasks.rewrite.passages import Piece, pieces_of, shown, spliced

_RETRY_TEMPERATURE = 0.7
_EDIT_BELOW = -2.0  # a word whose log-odds for the target are this low is edited. Its stand-in must be over half this
_MAX_EDITS = 3  # in a passage that needs more, only banned words are edited


@dataclass(frozen=True)
class ChatDrafter:
    """One round of drafts under steering. A chat model is shown examples, and a trained rewriter is told a style."""

    chat: Chat
    numbers: range  # of this round's drafts: a passage's are numbered from 0, on through all rounds
    temperature: float  # until a prompt is repeated, which takes a higher one to give another draft
    is_other_model: bool = True  # whether it is another model than the one that the steering was given for
    rewriter: Rewriter | None = None  # the model that `chat` runs, if it is a trained rewriter

    def __call__(self, states: Sequence[PassageState]) -> Drafts:
        styles = states[0].target.styles
        if isinstance(self.chat, LocalChat) and not self.rewriter and all(style.is_builtin for style in styles):
            self.chat.cache_prefix(*prompts.drafting(styles, text=""))
        repeats_prompt = self.numbers[0] >= (1 if self.rewriter else 2)  # a chat model's draft 1 has feedback added
        temperature = max(self.temperature, _RETRY_TEMPERATURE) if repeats_prompt else self.temperature
        asked = [(state, self._request(state, number)) for state in states for number in self.numbers]
        results = yield from self.chat.write([request for _, request in asked], temperature)

        drafts = []
        for (state, request), result in zip(asked, results, strict=True):
            if result.text is None:
                state.error = result.error
            elif prompts.POINTLESS not in result.text:
                paragraphs = _paragraphs(result.text, state.source)
                text = max(paragraphs, key=partial(ratio, state.source))  # the one that is most like the source
                pieces = spliced(state.passage.pieces, " ".join(text.split()))
                candidate = Candidate(pieces, "draft", result.trace or (), writer=self.chat.name)
                if result.finish_reason == "length" and text == paragraphs[-1]:
                    candidate.reject("is cut off")
                drafts.append((state, candidate))
            elif request.draft == 0:  # the model's word for "nothing to keep" is believed only in a first draft
                state.why_hopeless = "It seems to be only abuse, with no point to keep."
        return drafts

    def _request(self, state: PassageState, number: int) -> Request:
        """Ask for one draft. For an odd `number`, a chat model is told what is wrong with the best so far."""
        steering = [method.for_drafts(self.is_other_model) for method in state.target.steering]
        request = replace(state.request, steering=list(filter(None, steering)), draft=number)
        if self.rewriter:
            style = taught_style(self.rewriter, state.target.steering)
            return replace(request, text=state.source, history=[("system", style)])
        best = likeliest(state.candidates)
        reason = best.verdict.reason if best and number % 2 == 1 else ""
        earlier = [(before.source, shown(before.pieces)) for before in state.earlier if before.best]
        history, text = prompts.drafting(state.target.styles, state.source, reason, earlier)
        return replace(request, text=text, history=history, length=len(state.source), source=state.source)


def _paragraphs(answer: str, source: str) -> list[str]:
    """Split a chat model's answer, which may put a greeting or an introduction around its one-paragraph rewrite."""
    paragraphs = re.split(r"\n\s*\n|(?<=:)\s*\n", answer.removeprefix("Text:").strip())  # a blank line, or ":\n"
    has_introduction = len(paragraphs) > 1 and paragraphs[0].endswith(":") and ":" not in source
    return paragraphs[1:] if has_introduction else paragraphs


def taught_style(rewriter: Rewriter, steering: Sequence[Steering]) -> str:
    """Return which of its trained styles to ask a rewriter for. If the steering names none, fall back to paraphrase."""
    choices = listing(rewriter.styles, 20)
    known = []
    for method in steering:
        if method.style is None or method.strength == 0:
            continue
        name = method.style.taught_as or fold(method.style.description)
        if name in rewriter.styles:
            known.append(name)
        elif isinstance(method, PromptSteering):
            raise InputError(
                f"The diffusion rewriter was not taught the style {method.label!r}. It knows {choices}. "
                "Choose one of those or another drafter, or teach it with `dlmsteer train rewriter`."
            )
    if known:
        return known[0]
    if len(rewriter.styles) == 1:
        return rewriter.styles[0]
    if PARAPHRASE not in rewriter.styles:
        raise InputError(f"This rewriter knows several styles. Choose one with --style: {choices}.")
    return PARAPHRASE


@dataclass
class _Edit:
    """A passage that is being edited."""

    state: PassageState
    pieces: list[Piece]
    positions: list[int]  # of the words still to edit. They go from the right, so that the others keep their positions
    trace: list[Commit]


@dataclass(frozen=True)
class Editor:
    """Masks the words that speak against the target, and refills them under steering, where no draft has passed."""

    filler: Filler

    def __call__(self, states: Sequence[PassageState]) -> Drafts:
        """Edit one word of every passage at a time, so that the passages share batches."""
        unsolved = [state for state in states if not state.best]
        edits = [_Edit(state, list(state.passage.pieces), _positions_to_edit(state), trace=[]) for state in unsolved]
        while pending := [edit for edit in edits if edit.positions]:
            all_fills = yield from self.filler.candidates([self._gap(edit) for edit in pending])
            for edit, fills in zip(pending, all_fills, strict=True):
                if isinstance(fills, InputError):
                    edit.state.error = fills
                    edit.positions.clear()
                else:
                    self._apply_best(edit, fills)
        writer = writer_name(self.filler.runner.backbone)
        edited = [edit for edit in edits if edit.trace]
        return [(edit.state, Candidate(edit.pieces, "edit", edit.trace, writer=writer)) for edit in edited]

    def _gap(self, edit: _Edit) -> Gap:
        """Return the gap that the next word leaves. It takes one new word, or none unless an opinion is reversed."""
        backbone = self.filler.runner.backbone
        encode = backbone.vocabulary.encode
        target = edit.state.target
        position = edit.positions[-1]
        before = _without_emphasis(edit.pieces[:position])
        after = _without_emphasis(edit.pieces[position + 1 :])
        source_words = {piece.shown.lower() for piece in edit.state.passage.pieces}
        # Having read the original, the model offers words that play the same part in the sentence.
        hint = f"{_without_emphasis(edit.pieces)} {'The opposite is true:' if target.reverses else 'In other words:'}"

        def accepts(token: int) -> bool:  # a word such as " kind", new to the passage and not against the target
            text = backbone.token_texts[token]
            is_new_word = bool(re.fullmatch(r" [^\W\d_]{2,}", text)) and text[1:].lower() not in source_words
            return is_new_word and target.word_log_odds(text[1:]) > _EDIT_BELOW / 2

        return Gap(
            edit.state.request,
            before=encode(f" {before}") if before else [],
            after=encode(f" {after}" if after[:1].isalnum() else after),
            lengths=[1] if target.reverses else [0, 1],
            seed=(*edit.state.request.noise, position),
            hint=encode(hint),
            accepts=accepts,
        )

    def _apply_best(self, edit: _Edit, fills: Sequence[Fill]) -> None:
        """Put the fill that suits the sentence best in the next word's place, and note that in the trace."""
        position = edit.positions.pop()
        best = max(fills, key=lambda fill: fill.context_log_prob + fill.unsteered_log_prob / 2)
        token = self.filler.runner.backbone.vocabulary.decode(best.tokens)
        old = edit.pieces[position].shown
        gain = edit.state.target.word_log_odds(token.strip()) - edit.state.target.word_log_odds(old)
        probability = math.exp(best.steered_log_prob)
        commit = Commit(step=0, position=0, token=token, probability=probability, boost=gain, replaced=old)
        extend_trace(edit.trace, [commit])
        edit.pieces = replaced(edit.pieces, position, token.strip())


def _positions_to_edit(state: PassageState) -> list[int]:
    """Return the positions of a passage's banned words, and of those that speak against the target if they are few."""
    words = {n: piece.shown for n, piece in enumerate(state.passage.pieces) if piece.is_word and not piece.protected}
    banned = {piece.shown for phrase in state.target.banned_in(state.source) for piece in pieces_of(phrase)}
    against = {position for position, word in words.items() if state.target.word_log_odds(word) <= _EDIT_BELOW}
    if len(against) > _MAX_EDITS:
        against.clear()
    return [position for position, word in words.items() if position in against or word in banned]


def replaced(pieces: Sequence[Piece], position: int, word: str) -> list[Piece]:
    """Put a word, or nothing, in a piece's place. Letter case, layout, "a" or "an" and commas are mended to suit."""
    before = list(pieces[:position])
    old = pieces[position]
    after = list(pieces[position + 1 :])
    if word:
        if before and before[-1].shown.lower() in ("a", "an") and not before[-1].protected:
            article = "an" if word[0].lower() in "aeiou" else "a"
            before[-1] = Piece.of(before[-1].space, _cased_as(before[-1], article))
        return [*before, Piece.of(old.space, _cased_as(old, word.lower())), *after]
    if len(after) > 1 and after[0].shown in ",!" and (not before or before[-1].shown == ","):
        del after[0]  # the mark that set the word off, as in "Idiot, send it"
    if after and (not before or not old.space or "\n" in old.space):  # the next word now opens a line or a bracket
        first = after[0] if after[0].protected else Piece.of("", _cased_as(old, after[0].text))
        after[0] = replace(first, space=old.space)
    return before + after


def _cased_as(example: Piece, text: str) -> str:
    if example.shown.isupper() and len(example.shown) > 1:
        return text.upper()
    return text[0].upper() + text[1:] if example.shown[0].isupper() else text


def _without_emphasis(pieces: Sequence[Piece]) -> str:
    """Return the text without marks of emphasis: "so *very* bad" becomes "so very bad"."""
    return re.sub(r" ?[*_~]+ ?(?=\W|$)|[*_~]+", "", shown(pieces))
