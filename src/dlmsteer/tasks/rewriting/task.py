"""Rewriting documents passage by passage: by paraphrase on a chat model, or by editing in place on any."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from unicodedata import normalize

from dlmsteer.config.presets import REWRITING
from dlmsteer.engine.runner import Runner
from dlmsteer.engine.updates import Commit
from dlmsteer.errors import InputError
from dlmsteer.files.tables import check_text
from dlmsteer.steering.base import Steering
from dlmsteer.tasks.base import Task, refuse_length_settings
from dlmsteer.tasks.filling import Filler
from dlmsteer.tasks.generation import Generation
from dlmsteer.tasks.results import Event, Request, Result, extend_trace, failure, result_of
from dlmsteer.tasks.rewriting.claims import NEGATION
from dlmsteer.tasks.rewriting.editing import EditedSentence, edit
from dlmsteer.tasks.rewriting.goal import Goal
from dlmsteer.tasks.rewriting.markers import best_addition
from dlmsteer.tasks.rewriting.pieces import Piece, Sentence, cut, flatten, join
from dlmsteer.text.names import choose, fold
from dlmsteer.text.words import tidy, word_pattern

PARAPHRASE = (
    "Say what the user's message says in other words. Give only that paraphrase: no reply to it, and no additions."
)
_PASSAGE_PIECES = 60  # a passage takes sentences until it has this many, so that its paraphrase fits an output


@dataclass
class _Passage:
    request: Request  # its own text and noise
    goal: Goal
    sentences: list[Sentence]
    settled: bool = False
    trace: list[Commit] = field(default_factory=list)
    error: object = None

    @property
    def pieces(self) -> list[Piece]:
        return [piece for sentence in self.sentences for piece in sentence]


class Rewriting(Task):
    """The mode `auto` paraphrases where the model can chat, and edits wherever a paraphrase breaks a promise."""

    name = "rewrite"

    def __init__(
        self,
        runner: Runner,
        preset: str,
        given: Mapping[str, Any],
        *,
        mode: str = "auto",
        keep: Sequence[str] = (),
        flip: bool | None = None,
    ) -> None:
        super().__init__(runner, preset, given, REWRITING)
        if self.backbone.process != "masked":
            raise InputError(f"Rewriting needs a masked model, and this one uses the {self.backbone.process} process.")
        self.mode, self.flip = choose(mode, ("auto", "edit", "paraphrase"), "mode"), flip
        self._keep = [word_pattern(normalize(form, each)) for each in keep for form in ("NFC", "NFD")]
        self._goals: dict[tuple[Steering, ...], Goal] = {}
        if self.backbone.block:
            if self.mode == "edit":
                raise InputError(f"{self.vocabulary.name} reads from left to right, so it cannot edit in place.")
            self.mode = "paraphrase"
        if not self.vocabulary.has_chat_template:
            if self.mode == "paraphrase":
                raise InputError(f"{self.vocabulary.name} has no chat template, so it cannot paraphrase. Drop --mode.")
            self.mode = "edit"
        elif fold(preset) == "paper":
            if self.mode == "edit":
                raise InputError("The paper preset always paraphrases. Drop --mode edit, or the preset.")
            self.mode = "paraphrase"
        if self.mode == "edit":
            refuse_length_settings(given)
        else:
            self._paraphraser = Generation(runner, preset, given, REWRITING, system=PARAPHRASE)
        if self.mode == "paraphrase" and keep:
            raise InputError("A free paraphrase cannot promise to keep words. Drop --keep, or use the default mode.")

    def identity(self) -> dict[str, Any]:
        keep = [pattern.pattern for pattern in self._keep]
        return super().identity() | {"mode": self.mode, "keep": keep, "flip": self.flip}

    def run(self, requests: Iterable[Request]) -> Iterator[Event]:
        for window in self.runner.windows(requests, batches=2):
            documents = []
            for request in window:
                try:
                    documents.append((request, list(self._passages(request))))
                except InputError as error:
                    yield failure(request, self.name, error)
            passages = [passage for _, each in documents for passage in each]
            if self.mode != "edit":
                yield from self._paraphrase([passage for passage in passages if not passage.settled])
            yield from self._edit([passage for passage in passages if not passage.settled])
            yield from (self._result(*document) for document in documents)

    def _passages(self, request: Request) -> Iterator[_Passage]:
        check_text(request.text)
        if (steering := tuple(request.steering)) not in self._goals:
            self._goals[steering] = Goal(steering, self.runner, self.flip)
        goal = self._goals[steering]
        if self.mode == "edit" and not (goal.has_target or goal.bans or Steering in map(type, steering)):
            raise InputError("Editing needs a score table or a guide to find the words to change. Add --steer.")
        groups: list[list[Sentence]] = []
        for paragraph in cut(request.text, self._keep, self._is_common):
            for number, sentence in enumerate(paragraph):
                if number == 0 or sum(map(len, groups[-1])) >= _PASSAGE_PIECES:
                    groups.append([])
                groups[-1].append(sentence)
        for number, sentences in enumerate(groups):
            passage = _Passage(replace(request, part=number), goal, sentences)
            passage.settled = self.mode != "paraphrase" and goal.has_target and goal.is_met(passage.pieces)
            yield passage

    def _is_common(self, word: str) -> bool:
        """Tokenizers give frequent spellings a token of their own, and the more frequent one the lower id."""
        lower, capital = self.vocabulary.encode_all([f" {word}", f" {word.capitalize()}"])
        return len(lower) == 1 and (len(capital) > 1 or lower <= capital)

    def _paraphrase(self, passages: Sequence[_Passage]) -> Iterator[Event]:
        waiting = {(p.request.index, p.request.sample, p.request.part): p for p in passages}
        requests = [replace(passage.request, text=flatten(passage.pieces).strip()) for passage in passages]
        for request, event in self._paraphraser.answer(requests):
            yield replace(event, text="", result=None)
            if (result := event.result) is None:
                continue
            passage = waiting[request.index, request.sample, request.part]
            if self.mode == "paraphrase" or self._is_faithful(passage, result):
                passage.sentences = [[Piece(passage.pieces[0].space, result.text or "")]]
                passage.trace, passage.error, passage.settled = list(result.trace or ()), result.error, True

    def _is_faithful(self, passage: _Passage, result: Result) -> bool:
        """A paraphrase must be complete, have the same protected words, and negate the same words."""

        def essentials(pieces: Sequence[Piece]) -> tuple[list[str], list[str]]:
            text = flatten(pieces).lower()
            negated = [re.findall(r"\w{1,4}|$", text[match.end() :])[0] for match in NEGATION.finditer(text)]
            protected = [tidy(piece.text) for piece in pieces if piece.protected and piece.text not in ".,;:!?"]
            return sorted(protected), [] if passage.goal.flip else sorted(negated)

        paragraphs = cut(result.text or "", self._keep, self._is_common)
        written = [piece for paragraph in paragraphs for sentence in paragraph for piece in sentence]
        return result.finish_reason == "stop" and essentials(written) == essentials(passage.pieces)

    def _edit(self, passages: Sequence[_Passage]) -> Iterator[Event]:
        drafts = [
            (passage, number, EditedSentence(sentence, passage.goal, passage.request, (*passage.request.noise, number)))
            for passage in passages
            for number, sentence in enumerate(passage.sentences)
            if not passage.goal.is_met(sentence)
        ]
        yield from edit([draft for _, _, draft in drafts], Filler(self.runner, self.config))
        for passage, number, draft in drafts:
            passage.sentences[number], passage.error = draft.pieces, passage.error or draft.error
            extend_trace(passage.trace, draft.trace)
        for passage in passages:
            if not (passage.error or passage.goal.flip or passage.goal.is_met(passage.pieces)):
                self._mark(passage)

    def _mark(self, passage: _Passage) -> None:
        if addition := best_addition(passage.sentences, passage.goal, self.runner):
            passage.sentences[addition.sentence], marker = addition.pieces, addition.pieces[addition.place]
            [gain] = passage.goal.weigh([marker])
            added = Commit(
                step=0, position=0, token=marker.text, probability=addition.probability, boost=gain, replaced=""
            )
            extend_trace(passage.trace, [added])

    def _result(self, request: Request, passages: Sequence[_Passage]) -> Event:
        if error := next((passage.error for passage in passages if passage.error), None):
            return failure(request, self.name, error)
        text = "".join(join(passage.pieces) for passage in passages) + request.text[len(request.text.rstrip()) :]
        for ban in self._goals[tuple(request.steering)].bans:
            if left := ban.search(tidy(text)):
                reason = "it is protected, or carries a claim. Lift the ban, or edit it by hand."
                return failure(request, self.name, f"Cannot remove the banned {left[0]!r}: {reason}")
        trace: list[Commit] = []
        for passage in passages:
            extend_trace(trace, passage.trace)
        reason = "stop" if text.strip() else "empty"
        return Event.of(result_of(request, self.name, text, reason, trace=tuple(trace) if self.runner.trace else None))
