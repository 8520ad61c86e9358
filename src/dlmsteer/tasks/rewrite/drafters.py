"""Drafting: a chat model or a rewriter writes a passage anew, and the mode `edit` keeps only its changes of words."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, zip_longest

from rapidfuzz.distance import Indel, MatchingBlock
from rapidfuzz.fuzz import ratio

from dlmsteer.engine.jobs import Commit
from dlmsteer.errors import InputError, listing
from dlmsteer.models.families.rewriter import PARAPHRASE, Rewriter
from dlmsteer.steering.base import Steering
from dlmsteer.steering.baselines import PromptSteering
from dlmsteer.tasks.base import Request
from dlmsteer.tasks.rewrite import prompts
from dlmsteer.tasks.rewrite.chats import Chat, LocalChat
from dlmsteer.tasks.rewrite.loop import Candidate, Drafter, Drafts, PassageState, likeliest
from dlmsteer.tasks.rewrite.passages import Piece, shown, spliced

_RETRY_TEMPERATURE = 0.7


@dataclass(frozen=True)
class ChatDrafter:
    """One round of drafts under steering. A chat model is shown examples, and a trained rewriter is told a style."""

    chat: Chat
    numbers: range  # of this round's drafts: a passage's are numbered from 0, on through all rounds
    temperature: float  # until a prompt is repeated, which takes a higher one to give another draft
    is_other_model: bool = True  # whether it is another model than the one that the steering was given for

    @property
    def rewriter(self) -> Rewriter | None:
        """The model that drafts, if it was trained on pairs to rewrite."""
        backbone = self.chat.backbone if isinstance(self.chat, LocalChat) else None
        return backbone if isinstance(backbone, Rewriter) else None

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
                candidate = Candidate(
                    pieces, "draft", result.trace or (), writer=self.chat.name, by_chat=not self.rewriter
                )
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
        name = method.style.taught_name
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


def in_place(drafter: Drafter, states: Sequence[PassageState]) -> Drafts:
    """Take from each of a drafter's drafts only the words that it replaces or drops, for the mode `edit`."""
    drafts = yield from drafter(states)
    for state, draft in drafts:
        source = state.passage.pieces
        changes = dict(changes_of_words(source, draft.pieces))
        draft.pieces = edited(source, changes)
        draft.trace = [_edit_of(draft.trace, step, source[at], changes[at]) for step, at in enumerate(changes)]
        draft.origin = "edit"
    return drafts


def changes_of_words(source: Sequence[Piece], draft: Sequence[Piece]) -> Iterator[tuple[int, str]]:
    """Yield each position whose word a draft replaces, with the new one or "". Changes that add words are left out."""
    old_words = [position for position, piece in enumerate(source) if piece.is_word]
    new_words = [_in_mid_sentence(*pair) for pair in pairwise([Piece.of("", "."), *draft]) if pair[1].is_word]
    changes = Indel.opcodes([source[at].shown.lower() for at in old_words], [new.lower() for new in new_words])
    for before, after in pairwise([MatchingBlock(0, 0, 0), *changes.as_matching_blocks()]):
        positions = old_words[before.a + before.size : after.a]
        words = new_words[before.b + before.size : after.b]
        if len(words) <= len(positions):
            yield from zip_longest(positions, words, fillvalue="")


def _in_mid_sentence(previous: Piece, word: Piece) -> str:
    """Return a word without the capital that it has only for opening a sentence."""
    return word.shown.lower() if previous.shown in ".!?" and not re.match(r"I\b", word.shown) else word.shown


def _edit_of(trace: Sequence[Commit], step: int, old: Piece, word: str) -> Commit:
    """Return a trace's entry for one edit. It has the figures of the draft's token that began the word, if any did."""
    began = (commit for commit in trace if commit.token.strip() and word.startswith(commit.token.strip()))
    first = next(began, Commit(step=0, position=0, token="", probability=1.0, boost=0.0))
    return replace(first, step=step, position=step, token=word, replaced=old.text)


def edited(source: Sequence[Piece], words: Mapping[int, str]) -> list[Piece]:
    """Return the source with these words at their positions."""
    pieces = list(source)
    for position in sorted(words, reverse=True):
        pieces = _replaced(pieces, position, words[position])
    return pieces


def _replaced(pieces: Sequence[Piece], position: int, word: str) -> list[Piece]:
    """Put a word, or nothing, in a piece's place. Letter case, layout and commas are mended to suit."""
    before = list(pieces[:position])
    old = pieces[position]
    after = list(pieces[position + 1 :])
    if word:
        return [*before, Piece.of(old.space, _cased_as(old, word)), *after]
    if len(after) > 1 and after[0].shown in ",.!?" and (not before or before[-1].shown in ",.!?"):
        del after[0]  # the mark that set the word off, as in "Idiot, send it"
    elif before and before[-1].shown in ",.!?" and (not after or after[0].shown in ",.!?"):
        return before[:-1] + after  # as in "Send it, idiot."
    if after and (not before or not old.space or "\n" in old.space):  # the next word now opens a line or a bracket
        first = after[0] if after[0].protected else Piece.of("", _cased_as(old, after[0].text))
        after[0] = replace(first, space=old.space)
    return before + after


def _cased_as(example: Piece, text: str) -> str:
    if example.shown.isupper() and len(example.shown) > 1:
        return text.upper()
    return text[0].upper() + text[1:] if example.shown[0].isupper() else text
