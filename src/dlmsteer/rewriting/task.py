"""The task of rewriting: which models propose and check, and how a text is cut up for them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from dlmsteer.engine.runner import Runner
from dlmsteer.engine.scheduler import CancelledError
from dlmsteer.errors import InputError
from dlmsteer.generation.gaps import Filler
from dlmsteer.models.backbone import Backbone
from dlmsteer.options.presets import REWRITING
from dlmsteer.options.settings import LENGTH_SETTINGS
from dlmsteer.options.tasks import RewriteOptions
from dlmsteer.rewriting.checking import Checker
from dlmsteer.rewriting.loop import IN_VIEW, Proposer, Work, rewrite_all
from dlmsteer.rewriting.outcome import final_event
from dlmsteer.rewriting.paraphrasing import Paraphrasing
from dlmsteer.rewriting.proposers.drafter import Drafter
from dlmsteer.rewriting.proposers.editor import Editor
from dlmsteer.tasks.base import Task
from dlmsteer.tasks.helpers import Helpers
from dlmsteer.tasks.results import Event, Request, failure


def rewriting(runner: Runner, options: RewriteOptions, helpers: Helpers) -> Task:
    """Return the task that a mode stands for. On a chat model, `paper` always paraphrases."""
    backbone, mode = runner.backbone, options.mode
    if backbone.process != "masked":
        raise InputError(f"Rewriting needs a masked model, and this one uses the {backbone.process} process.")
    if options.simplex:
        raise InputError("Rewriting uses the masked process. Drop --simplex.")
    if backbone.block and mode == "edit":
        raise InputError(f"{backbone.vocabulary.name} reads from left to right, so it cannot edit in place.")
    if options.chosen_preset.published and backbone.vocabulary.has_chat_template:
        if mode == "edit":
            raise InputError("The paper preset always paraphrases. Drop --mode edit, or the preset.")
        mode = "paraphrase"
    if mode == "edit":
        options.refuse(("style", "examples"), "The mode edit only replaces the words that a table counts against")
    if mode != "paraphrase":
        return Rewriting(runner, options, helpers)
    unused = ("keep", "describe", "examples", "checks")
    options.refuse(unused, "The mode paraphrase has one fixed instruction and checks nothing")
    return Paraphrasing(runner, options)


class Rewriting(Task):
    name = "rewrite"

    def __init__(self, runner: Runner, options: RewriteOptions, helpers: Helpers) -> None:
        super().__init__(runner, options, {**REWRITING, **runner.backbone.rounding})
        drafts_itself = self.vocabulary.has_chat_template and options.drafter is None
        if not drafts_itself or options.mode == "edit":
            options.refuse(LENGTH_SETTINGS, "A rewrite takes its length from its source")
        own = self.runner if drafts_itself else None
        self._checker = Checker(
            own, lambda backbone: replace(runner, backbone=backbone), self.vocabulary, options, helpers
        )
        edits_only = options.mode == "edit" or (self.preset.published and options.drafter is None)
        self._drafter = None if edits_only else self._checker.chat("drafter", options.drafter)
        spans = pairwise(accumulate(self.preset.drafts, initial=0))
        self._rounds: list[Proposer] = [
            Drafter(chat, range(*span), self.config.temperature, not drafts_itself)
            for span in spans
            if (chat := self._drafter)
        ]
        self._rounds += [] if self.backbone.block else [Editor(Filler(self.runner, self.config))]

    def _gains_by_packing(self, backbone: Backbone) -> bool:
        """A model that only edits does little of the work, and its helpers need the memory."""
        return backbone.vocabulary.has_chat_template

    def identity(self) -> dict[str, Any]:
        drafter = {"drafter_weights": self._drafter and self._drafter.digest, "mode": self.options.mode}  # type: ignore[attr-defined]
        return super().identity() | self._checker.identity() | drafter

    def run(self, requests: Iterable[Request]) -> Iterator[Event]:
        checker = self._checker
        for window in self.runner.windows(requests, batches=1):
            texts: list[tuple[Request, Sequence[Work]]] = []
            for request in window:
                try:
                    texts.append((request, self._works(request)))
                except InputError as error:
                    yield failure(request, self.name, error)
            works = [work for _, own in texts for work in own]
            for event in rewrite_all(works, self._rounds, checker.new_panel(), self.preset.enough):
                if self.runner.cancelled.is_set():  # an endpoint's work does not pass through the scheduler
                    raise CancelledError
                yield event
            yield from (final_event(request, own, checker, traced=self.runner.trace) for request, own in texts)

    def _works(self, request: Request) -> list[Work]:
        target, works = self._checker.target(request), list[Work]()
        for part, passage in enumerate(self._checker.passages(request.text)):
            works.append(Work(passage, target, replace(request, part=part), works[-IN_VIEW:]))
        return works
