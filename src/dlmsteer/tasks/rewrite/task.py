"""The two tasks behind `rewrite`: our checked rewriting, and DLM-SWAI's paraphrasing, in which nothing is checked."""

from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from dlmsteer import defaults
from dlmsteer.config import LENGTH_SETTINGS, PARAPHRASING, REWRITING
from dlmsteer.engine.jobs import Commit
from dlmsteer.engine.runner import Runner
from dlmsteer.errors import InputError
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.families.rewriter import LEFT_TO_RIGHT, Rewriter
from dlmsteer.names import fold
from dlmsteer.options import GenerateOptions, RewriteOptions
from dlmsteer.steering.baselines import PromptSteering
from dlmsteer.tasks.base import Event, Request, Result, Task, extend_trace, failure, result_of
from dlmsteer.tasks.continuing import Generation
from dlmsteer.tasks.helpers import Helpers
from dlmsteer.tasks.infilling import Filler
from dlmsteer.tasks.rewrite.chats import Chat, LocalChat, room_for_rewrite
from dlmsteer.tasks.rewrite.checking import Checker
from dlmsteer.tasks.rewrite.drafters import ChatDrafter, Editor, taught_style
from dlmsteer.tasks.rewrite.loop import CONTEXT, Drafter, PassageState, final_event, rewrite_all
from dlmsteer.tasks.rewrite.passages import Passage, Splitter, assembled, unmasked

PARAPHRASE = (
    "Say what the user's message says in other words. Give only that paraphrase: no reply to it, and no additions."
)
# A passage takes sentences until it has so many words and marks, so that its paraphrase fits an output.
_CHAT_PIECES = 60
_REWRITER_PIECES = 30
_SAMPLER_SETTINGS = {"block_size", "steps", "order", "threshold", "cache", "refresh"}  # with any, the user chooses


def rewriting(runner: Runner, options: RewriteOptions, helpers: Helpers) -> Task:
    """Return the task for `options.mode`, or refuse it. On a chat model, the `paper` preset always paraphrases."""
    backbone = runner.backbone
    name = backbone.vocabulary.name
    follows_paper = options.chosen_preset.published and backbone.vocabulary.has_chat_template
    if backbone.process != "masked":
        raise InputError(f"Rewriting needs a masked model, and this one uses the {backbone.process} process.")
    if options.simplex:
        raise InputError("Rewriting uses the masked process. Drop --simplex.")
    if options.mode == "edit":
        if backbone.block:  # a causal or block-causal model
            raise InputError(f"{name} reads from left to right, so it cannot edit in place.")
        if isinstance(backbone, Rewriter):
            raise InputError(f"{name} writes whole rewrites, so it cannot edit in place. Drop --mode.")
        if follows_paper:
            raise InputError("The paper preset always paraphrases. Drop --mode edit, or the preset.")
        options.refuse(("style", "examples"), "The mode edit only replaces the words that a table counts against")
    if options.mode != "paraphrase" and not follows_paper:
        return Rewriting(runner, options, helpers)
    unused = ("keep", "describe", "examples", "checks", "drafter", "reader", "verifier", "flip")
    options.refuse(unused, "The mode paraphrase has one fixed instruction and checks nothing")
    return Paraphrasing(runner, options)


class Rewriting(Task):
    """Cuts each text into passages, and has them drafted and checked."""

    name = "rewrite"

    def __init__(self, runner: Runner, options: RewriteOptions, helpers: Helpers) -> None:
        super().__init__(runner, options, {**REWRITING, **runner.backbone.rounding})
        self._mode = options.mode
        is_rewriter = isinstance(self.backbone, Rewriter)  # a diffusion model that was trained on pairs to rewrite
        drafts_itself = self.vocabulary.has_chat_template and options.drafter is None
        edits_only = options.mode == "edit" or (self.preset.published and options.drafter is None)
        by_rewriter = fold(options.drafter or "") == defaults.DIFFUSION or (is_rewriter and drafts_itself)
        if not drafts_itself or options.mode == "edit":
            options.refuse(LENGTH_SETTINGS, "A rewrite takes its length from its source")
        self.checker = Checker(
            chat_runner=self.runner if drafts_itself and not is_rewriter else None,
            runner_of=lambda backbone: replace(runner, backbone=backbone),
            vocabulary=self.vocabulary,
            options=options,
            helpers=helpers,
            is_taught=by_rewriter and is_rewriter,
        )

        self._chat: Chat | None = None
        self._rewriter: Rewriter | None = None
        if by_rewriter and not edits_only:
            options.refuse(("examples",), "The diffusion rewriter learns from pairs only by training")
            self._rewriter = runner.backbone if isinstance(runner.backbone, Rewriter) else helpers.rewriter()
            preset = "fast" if self.preset.approximate else "default"
            sampler = {} if options.given.keys() & _SAMPLER_SETTINGS else LEFT_TO_RIGHT
            settings = GenerateOptions(preset=preset, **{**sampler, **options.given})
            self._chat = LocalChat(replace(runner, backbone=self._rewriter), settings)
        elif not edits_only:
            self._chat = self.checker.chat("drafter", options.drafter)

        self.drafters: list[Drafter] = []  # tried in order: rounds of whole drafts, and then edits of single words
        if self._chat:
            is_other_model = not (drafts_itself or self.checker.is_taught)
            for first, end in pairwise(accumulate(self.preset.drafts, initial=0)):  # it has each round's count
                numbers = range(first, end)
                drafter = ChatDrafter(self._chat, numbers, self.config.temperature, is_other_model, self._rewriter)
                self.drafters.append(drafter)
        if not (self.backbone.block or is_rewriter):
            self.drafters.append(Editor(Filler(self.runner, self.config)))

    def _gains_by_packing(self, backbone: Backbone) -> bool:
        """Lay weights out for speed only if the model drafts. One that only edits runs little, and memory is scarce."""
        return backbone.vocabulary.has_chat_template

    def identity(self) -> dict[str, Any]:
        drafting = {"drafter_weights": self._chat and self._chat.digest, "mode": self._mode}
        return super().identity() | self.checker.identity() | drafting

    def run(self, requests: Iterable[Request]) -> Iterator[Event]:
        for window in self.runner.windows(requests, batches=1):
            documents = []
            for request in window:
                if self._rewriter:
                    taught_style(self._rewriter, request.steering)  # a mistake here fails the call, not only the row
                try:
                    documents.append((request, self._states(request)))
                except InputError as error:
                    yield failure(request, self.name, error)
            all_states = [state for _, states in documents for state in states]
            for event in rewrite_all(all_states, self.drafters, self.checker, self.preset.enough):
                if self.runner.cancelled.is_set():  # an endpoint's work does not pass through the scheduler
                    raise CancelledError
                yield event
            for request, states in documents:
                yield final_event(request, states, self.checker, traced=self.runner.trace)

    def _states(self, request: Request) -> list[PassageState]:
        target = self.checker.target(request)
        states: list[PassageState] = []
        for part, passage in enumerate(self.checker.passages(request.text)):
            states.append(PassageState(passage, target, replace(request, part=part), earlier=states[-CONTEXT:]))
        return states


class Paraphrasing(Task):
    """Has a chat model or a rewriter paraphrase every passage under steering."""

    name = "rewrite"

    def __init__(self, runner: Runner, options: RewriteOptions) -> None:
        settings = {**PARAPHRASING, **runner.backbone.rounding}
        super().__init__(runner, options, settings)
        if not self.vocabulary.has_chat_template:
            raise InputError(f"{self.vocabulary.name} has no chat template, so it cannot paraphrase. Drop --mode.")
        self._rewriter = runner.backbone if isinstance(runner.backbone, Rewriter) else None
        system = None if self._rewriter else PARAPHRASE
        writing = GenerateOptions(preset=options.preset, system=system, samples=options.samples, **options.given)
        self._writer = Generation(runner, writing, settings)
        self._splitter = Splitter(format=options.format)
        self._sizes_by_source = not self.preset.published and "max_new_tokens" not in options.given

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"mode": "paraphrase", "format": self._splitter.format}

    def run(self, requests: Iterable[Request]) -> Iterator[Event]:
        min_pieces = _REWRITER_PIECES if self._rewriter else _CHAT_PIECES
        for window in self.runner.windows(requests, batches=2):
            documents = []
            asked = []
            for request in window:
                try:
                    passages = self._splitter.passages(request.text, min_pieces)
                except InputError as error:
                    yield failure(request, self.name, error)
                    continue
                documents.append((request, passages))
                asked += [self._request(request, part, passage) for part, passage in enumerate(passages)]
            answers = {}
            for request, event in self._writer.answer(asked):
                yield replace(event, text="", result=None)  # progress only: a passage is not the whole output
                if event.result:
                    answers[request.index, request.sample, request.part] = event.result
            for request, passages in documents:
                results = [answers[request.index, request.sample, part] for part in range(len(passages))]
                yield self._final_event(request, passages, results)

    def _request(self, request: Request, part: int, passage: Passage) -> Request:
        """Ask for one passage's paraphrase. Code and links are not masked, since no check would see them come back."""
        request = replace(request, text=unmasked(passage.pieces), part=part)
        if not self._rewriter:
            length = room_for_rewrite(request.text, self.backbone) if self._sizes_by_source else None
            return replace(request, length=length)
        # A --style becomes the rewriter's instruction. Other steering only biases: the paper's prompt names no class.
        in_words = [method for method in request.steering if isinstance(method, PromptSteering)]
        others = [method for method in request.steering if method not in in_words]
        return replace(request, steering=others, history=[("system", taught_style(self._rewriter, in_words))])

    def _final_event(self, request: Request, passages: list[Passage], results: list[Result]) -> Event:
        trace: list[Commit] = []
        for result in results:
            if result.error:
                return failure(request, self.name, result.error)
            extend_trace(trace, result.trace or ())
        paraphrases = [(result.text or "").strip() for result in results]
        text = assembled(request.text, zip(passages, paraphrases, strict=True))
        ending = "length" if any(result.finish_reason == "length" for result in results) else "stop"
        details: dict[str, Any] = {"needs_review": True, "review_reason": "A free paraphrase is not checked."}
        if self.runner.trace:
            details["trace"] = tuple(trace)
            details["frames"] = results[0].frames if len(results) == 1 else None  # a frame is of one canvas
        ending = ending if text.strip() else "empty"
        return Event.of(result_of(request, self.name, text, ending, writer=self.writer, **details))
