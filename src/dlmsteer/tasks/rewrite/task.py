"""The two tasks behind `rewrite`: our checked rewriting, and DLM-SWAI's paraphrasing, in which nothing is checked."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, pairwise, zip_longest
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
from dlmsteer.tasks.rewrite.chats import Chat, LocalChat, room_for_rewrite
from dlmsteer.tasks.rewrite.checking import Checker
from dlmsteer.tasks.rewrite.checks import Target
from dlmsteer.tasks.rewrite.drafters import ChatDrafter, in_place, taught_style
from dlmsteer.tasks.rewrite.loop import CONTEXT, Drafter, PassageState, final_event, rewrite_all
from dlmsteer.tasks.rewrite.passages import Passage, Splitter, assembled, unmasked

PARAPHRASE = (
    "Say what the user's message says in other words. Give only that paraphrase: no reply to it, and no additions."
)
# A passage takes sentences until it has so many words and marks, so that its paraphrase fits an output.
_CHAT_PIECES = 60
_REWRITER_PIECES = 30
# With any of these, the user chooses the order of unmasking.
_SAMPLER_SETTINGS = {"block_size", "steps", "order", "mask_window", "threshold", "cache", "refresh"}


def rewriting(runner: Runner, options: RewriteOptions, helpers: Helpers) -> Task:
    """Return the task for `options.mode`, or refuse it. On a chat model, the `paper` preset always paraphrases."""
    backbone = runner.backbone
    follows_paper = options.chosen_preset.published and backbone.vocabulary.has_chat_template
    if backbone.process != "masked":
        raise InputError(f"Rewriting needs a masked model, and this one uses the {backbone.process} process.")
    if options.simplex:
        raise InputError("Rewriting uses the masked process. Drop --simplex.")
    if options.mode == "edit" and follows_paper:
        raise InputError("The paper preset always paraphrases. Drop --mode edit, or the preset.")
    if options.mode != "paraphrase" and not follows_paper:
        return Rewriting(runner, options, helpers)
    unused = ("keep", "describe", "examples", "checks", "drafter", "reader", "verifier", "flip")
    options.refuse(unused, "The mode paraphrase has one fixed instruction and checks nothing")
    return Paraphrasing(runner, options)


class Rewriting(Task):
    """Cuts each text into passages, and has them drafted and checked."""

    name = "rewrite"

    def __init__(self, runner: Runner, options: RewriteOptions, helpers: Helpers) -> None:
        can_draft = runner.backbone.vocabulary.has_chat_template  # any other model gives only its tokenizer
        super().__init__(runner, options, {**REWRITING, **(runner.backbone.rounding if can_draft else {})})
        self.checker = Checker(
            own=self.runner if can_draft else None,
            runner_of=lambda backbone: replace(runner, backbone=backbone),
            vocabulary=self.vocabulary,
            options=options,
            helpers=helpers,
        )
        name = options.drafter or (self.vocabulary.name if can_draft else "")
        self._has_no_chat = fold(name) == "none"
        self._is_chosen = bool(name) and not self._has_no_chat  # otherwise each target gets the drafters that suit it
        self._drafts_itself = name == self.vocabulary.name
        self._mode = "edit" if self._has_no_chat or (self.preset.published and not name) else options.mode
        if not self._drafts_itself:
            options.refuse(LENGTH_SETTINGS, "A rewrite takes its length from its source")

        self._rewriter: Rewriter | None = None
        self._chat: Chat | None = None
        is_diffusion = not self._is_chosen or fold(name) == defaults.DIFFUSION
        if isinstance(runner.backbone, Rewriter) and (is_diffusion or self._drafts_itself):
            self._rewriter = runner.backbone
        elif is_diffusion:
            self._rewriter = helpers.editor()
        else:
            self._chat = self.checker.chat("drafter", name)
        self._diffusion = self._sampler(self._rewriter) if self._rewriter else None
        if self._rewriter and self._is_chosen:
            options.refuse(("examples",), "The diffusion rewriter learns from pairs only by training")

    def _sampler(self, rewriter: Rewriter) -> LocalChat:
        given = self.options.given
        order = {} if given.keys() & _SAMPLER_SETTINGS else LEFT_TO_RIGHT
        settings = GenerateOptions(preset="fast" if self.preset.approximate else "default", **{**order, **given})
        return LocalChat(replace(self.runner, backbone=rewriter), settings)

    def _gains_by_packing(self, backbone: Backbone) -> bool:
        return backbone.vocabulary.has_chat_template

    def identity(self) -> dict[str, Any]:
        drafter = (self._diffusion or self._chat) if self._is_chosen else None  # the defaults go with the version
        drafting = {"drafter_weights": drafter and drafter.digest, "mode": self._mode}
        return super().identity() | self.checker.identity() | drafting

    def run(self, requests: Iterable[Request]) -> Iterator[Event]:
        for window in self.runner.windows(requests, batches=1):
            documents = []
            by_writers = defaultdict[tuple[Chat, ...], list[PassageState]](list)
            for request in window:
                if self._is_chosen and self._rewriter:  # a mistake here fails the call, not only the row
                    taught_style(self._rewriter, request.steering)
                try:
                    states = self._states(request)
                except InputError as error:
                    yield failure(request, self.name, error)
                    continue
                documents.append((request, states))
                by_writers[self._writers(self.checker.target(request))] += states
            for writers, states in by_writers.items():
                for event in rewrite_all(states, self._drafters(writers), self.checker, self.preset.enough):
                    if self.runner.cancelled.is_set():  # an endpoint's work does not pass through the scheduler
                        raise CancelledError
                    yield event
            for request, states in documents:
                yield final_event(request, states, self.checker, traced=self.runner.trace)

    def _writers(self, target: Target) -> tuple[Chat, ...]:
        """Return the models that draft for a target. The default chat model loads only once a target needs it."""
        if self._is_chosen or not self._rewriter:
            return tuple(filter(None, [self._diffusion, self._chat]))
        known = self._rewriter.styles
        untaught = [method for style, method in target.aims if style.taught_name not in known]
        is_unknown = bool(untaught or self.checker.options.examples)
        chat_helps = len(target.styles) > 1 or any(style.needs_chat for style in target.styles) or self.preset.searches
        chat = None
        if (is_unknown or chat_helps) and not self._has_no_chat:
            chat = self._chat = self._chat or self.checker.chat("drafter", defaults.CHAT_MODEL)
        # Toward a style that it was not taught, the editor can only paraphrase under a table, which is a last resort.
        is_in_words = any(isinstance(method, PromptSteering) for method in untaught)
        diffusion = None if is_in_words or (is_unknown and chat) else self._diffusion
        return tuple(filter(None, [diffusion, chat]))

    def _drafters(self, writers: Sequence[Chat]) -> list[Drafter]:
        """Return the rounds of drafts, in the order that they are tried. Where two models write, they take turns."""
        by_writer = []
        for writer in writers:
            counts = self.preset.diffusion_drafts if writer is self._diffusion else self.preset.drafts
            rounds = [range(first, end) for first, end in pairwise(accumulate(counts, initial=0))]
            temperature = self.config.temperature
            by_writer.append([ChatDrafter(writer, numbers, temperature, not self._drafts_itself) for numbers in rounds])
        drafters = [drafter for drafter in chain(*zip_longest(*by_writer)) if drafter]
        return [partial(in_place, drafter) if self._mode == "edit" else drafter for drafter in drafters]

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
