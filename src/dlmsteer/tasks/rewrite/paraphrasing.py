"""The paper's rewriting: a chat model paraphrases every passage under steering, and nothing is checked."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from dlmsteer.config import PARAPHRASING
from dlmsteer.engine.jobs import Commit
from dlmsteer.engine.runner import Runner
from dlmsteer.errors import InputError
from dlmsteer.models.families.rewriter import Rewriter
from dlmsteer.options import GenerateOptions, RewriteOptions
from dlmsteer.steering.baselines import PromptSteering
from dlmsteer.tasks.base import Event, Request, Result, Task, extend_trace, failure, result_of
from dlmsteer.tasks.continuing import Generation
from dlmsteer.tasks.rewrite.chats import room_for_rewrite
from dlmsteer.tasks.rewrite.passages import PLACEHOLDER, Passage, Splitter, assembled, shown
from dlmsteer.tasks.rewrite.proposers import taught_style

PARAPHRASE = (
    "Say what the user's message says in other words. Give only that paraphrase: no reply to it, and no additions."
)
# A passage takes sentences until it has so many words and marks, so that its paraphrase fits an output.
_PASSAGE_PIECES, _REWRITER_PIECES = 60, 30


class Paraphrasing(Task):
    name = "rewrite"

    def __init__(self, runner: Runner, options: RewriteOptions) -> None:
        defaults = {**PARAPHRASING, **runner.backbone.rounding}
        super().__init__(runner, options, defaults)
        if not self.vocabulary.has_chat_template:
            raise InputError(f"{self.vocabulary.name} has no chat template, so it cannot paraphrase. Drop --mode.")
        self._rewriter = runner.backbone if isinstance(runner.backbone, Rewriter) else None
        system = None if self._rewriter else PARAPHRASE
        own = GenerateOptions(preset=options.preset, system=system, samples=options.samples, **options.given)
        self._writer = Generation(runner, own, defaults)
        self._format = options.format
        self._pieces = _REWRITER_PIECES if self._rewriter else _PASSAGE_PIECES
        self._sizes_answers = not self.preset.published and "max_new_tokens" not in options.given

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"mode": "paraphrase"}

    def run(self, requests: Iterable[Request]) -> Iterator[Event]:
        for window in self.runner.windows(requests, batches=2):
            documents = []
            for request in window:
                try:
                    documents.append((request, Splitter().passages(request.text, self._pieces, self._format)))
                except InputError as error:
                    yield failure(request, self.name, error)
            asked = [self._ask(request, *each) for request, passages in documents for each in enumerate(passages)]
            answers = {}
            for request, event in self._writer.answer(asked):
                yield replace(event, text="", result=None)
                if event.result:
                    answers[request.index, request.sample, request.part] = event.result
            for request, passages in documents:
                own = [answers[request.index, request.sample, part] for part in range(len(passages))]
                yield self._result(request, passages, own)

    def _ask(self, request: Request, part: int, passage: Passage) -> Request:
        """With no check that a placeholder comes back, the model is shown what it stands for."""
        text = shown([replace(p, shown=p.text) if PLACEHOLDER.fullmatch(p.shown) else p for p in passage.pieces])
        request = replace(request, text=text, part=part)
        if self._rewriter:
            return self._ask_rewriter(self._rewriter, request)
        return replace(request, length=room_for_rewrite(text, self.backbone) if self._sizes_answers else None)

    def _ask_rewriter(self, rewriter: Rewriter, request: Request) -> Request:
        """A style in words becomes the instruction. A table never does, since the paper's prompt names no class."""
        worded = [each for each in request.steering if isinstance(each, PromptSteering)]
        others = [each for each in request.steering if each not in worded]
        return replace(request, steering=others, history=[("system", taught_style(rewriter, worded))])

    def _result(self, request: Request, passages: list[Passage], answers: list[Result]) -> Event:
        if error := next((answer.error for answer in answers if answer.error), None):
            return failure(request, self.name, error)
        text = assembled(request.text, zip(passages, ((answer.text or "").strip() for answer in answers), strict=True))
        trace: list[Commit] = []
        for answer in answers:
            extend_trace(trace, answer.trace or ())
        is_cut = any(answer.finish_reason == "length" for answer in answers)
        reason = "empty" if not text.strip() else "length" if is_cut else "stop"
        details = {"needs_review": True, "review_reason": "A free paraphrase is not checked."}
        return Event.of(
            result_of(request, self.name, text, reason, trace=tuple(trace) if self.runner.trace else None, **details)
        )
