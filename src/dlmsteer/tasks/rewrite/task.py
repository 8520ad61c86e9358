"""The task of rewriting: which models propose and check, and how a text is cut up for them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from dlmsteer import defaults
from dlmsteer.config import LENGTH_SETTINGS, REWRITING
from dlmsteer.engine.runner import Runner
from dlmsteer.engine.scheduler import CancelledError
from dlmsteer.errors import InputError
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.families.rewriter import Rewriter
from dlmsteer.names import fold
from dlmsteer.options import GenerateOptions, RewriteOptions
from dlmsteer.tasks.base import Event, Request, Task, failure
from dlmsteer.tasks.helpers import Helpers
from dlmsteer.tasks.infilling import Filler
from dlmsteer.tasks.rewrite.chats import Chat, LocalChat
from dlmsteer.tasks.rewrite.checking import Checker
from dlmsteer.tasks.rewrite.loop import IN_VIEW, Proposer, Work, rewrite_all
from dlmsteer.tasks.rewrite.outcome import final_event
from dlmsteer.tasks.rewrite.paraphrasing import Paraphrasing
from dlmsteer.tasks.rewrite.proposers import DiffusionDrafter, Drafter, Editor, taught_style


def rewriting(runner: Runner, options: RewriteOptions, helpers: Helpers) -> Task:
    """Return the task that a mode stands for. On a chat model, `paper` always paraphrases."""
    backbone, mode = runner.backbone, options.mode
    if backbone.process != "masked":
        raise InputError(f"Rewriting needs a masked model, and this one uses the {backbone.process} process.")
    if options.simplex:
        raise InputError("Rewriting uses the masked process. Drop --simplex.")
    if backbone.block and mode == "edit":
        raise InputError(f"{backbone.vocabulary.name} reads from left to right, so it cannot edit in place.")
    if isinstance(backbone, Rewriter) and mode == "edit":
        raise InputError(f"{backbone.vocabulary.name} writes whole rewrites, so it cannot edit in place. Drop --mode.")
    if options.chosen_preset.published and backbone.vocabulary.has_chat_template:
        if mode == "edit":
            raise InputError("The paper preset always paraphrases. Drop --mode edit, or the preset.")
        mode = "paraphrase"
    if mode == "edit":
        options.refuse(("style", "examples"), "The mode edit only replaces the words that a table counts against")
    if mode != "paraphrase":
        return Rewriting(runner, options, helpers)
    unused = ("keep", "describe", "examples", "checks", "drafter", "reader", "verifier", "flip")
    options.refuse(unused, "The mode paraphrase has one fixed instruction and checks nothing")
    if _is_default_model(backbone):
        runner = replace(runner, backbone=helpers.rewriter())
    return Paraphrasing(runner, options)


def _is_default_model(backbone: Backbone) -> bool:
    return fold(backbone.vocabulary.name) == fold(defaults.MODEL)


class Rewriting(Task):
    name = "rewrite"

    def __init__(self, runner: Runner, options: RewriteOptions, helpers: Helpers) -> None:
        super().__init__(runner, options, {**REWRITING, **runner.backbone.rounding})
        drafts_itself = self.vocabulary.has_chat_template and options.drafter is None
        if not drafts_itself or options.mode == "edit":
            options.refuse(LENGTH_SETTINGS, "A rewrite takes its length from its source")
        is_rewriter = isinstance(self.backbone, Rewriter)
        edits_only = options.mode == "edit" or (self.preset.published and options.drafter is None)
        by_diffusion = fold(options.drafter or "") == defaults.DIFFUSION or (is_rewriter and drafts_itself)

        checked = options.replace(drafter=None) if by_diffusion else options
        if by_diffusion and is_rewriter:
            checked = checked.replace(checks=(*options.checks, _is_rewritten))
        own = self.runner if drafts_itself and not is_rewriter else None
        self._checker = Checker(
            own, lambda backbone: replace(runner, backbone=backbone), self.vocabulary, checked, helpers
        )

        numbers = [range(*span) for span in pairwise(accumulate(self.preset.drafts, initial=0))]
        temperature = self.config.temperature
        self._drafter: Chat | None = None
        self._rewriter: Rewriter | None = None
        self._rounds: list[Proposer] = []
        if by_diffusion and not edits_only:
            options.refuse(("examples",), "The diffusion rewriter learns from pairs only by training")
            rewriter = runner.backbone if isinstance(runner.backbone, Rewriter) else helpers.rewriter()
            settings = GenerateOptions(preset="fast" if self.preset.approximate else "default", **options.given)
            chat = LocalChat(replace(runner, backbone=rewriter, trace=True), settings)
            self._rounds += [DiffusionDrafter(rewriter, chat, each, temperature, not is_rewriter) for each in numbers]
            self._drafter = chat
            self._rewriter = rewriter
        elif not edits_only:
            self._drafter = self._checker.chat("drafter", options.drafter)
            if self._drafter:
                self._rounds += [Drafter(self._drafter, each, temperature, not drafts_itself) for each in numbers]
        if not (self.backbone.block or is_rewriter):
            self._rounds.append(Editor(Filler(self.runner, self.config)))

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
                if self._rewriter:
                    taught_style(self._rewriter, request.steering)  # a mistake here fails the call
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


def _is_rewritten(sources: Sequence[str | None], texts: Sequence[str]) -> list[tuple[float, str]]:
    """No reader knows a style that was taught. So every source is rewritten, and the checks judge the rest."""
    return [(float(source is not None), "may not be in the style") for source in sources]
