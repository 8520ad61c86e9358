"""Continuing a text, or answering through a chat template."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from dlmsteer.diffusion.jobs import Job, appending
from dlmsteer.errors import InputError
from dlmsteer.sentences import sentence_ends
from dlmsteer.steering.base import Prompt
from dlmsteer.tables import check_text
from dlmsteer.tasks.base import Task
from dlmsteer.tasks.results import Request, Result, failure, result_of
from dlmsteer.tasks.running import Draft, Outcome, Runner
from dlmsteer.words import tidy


class Generation(Task):
    """`chat` says whether to use the chat template. None uses it if there is one. `history` holds earlier turns."""

    def __init__(
        self,
        runner: Runner,
        preset: str,
        given: Mapping[str, Any],
        *,
        system: str | None = None,
        chat: bool | None = None,
        history: Sequence[tuple[str, str]] = (),
    ) -> None:
        super().__init__(runner, preset, given)
        if (chat or system is not None) and not self.vocabulary.has_chat_template:
            raise InputError(
                f"{self.vocabulary.name} has no chat template, so it only continues text. "
                "Drop --system and --chat, or choose a chat model."
            )
        if chat is False and system is not None:
            raise InputError("A system message needs the chat template. Drop --system or --no-chat.")
        self.system, self.chat = system, self.vocabulary.has_chat_template and chat is not False
        self._history = history
        self.name = "chat" if self.chat else "continue"

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"system": self.system}

    def run(self, requests: Iterable[Request]) -> Iterator[Result]:
        return (result for _, result in self.answer(requests))

    def answer(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Result]]:
        """Yield each request with its result, in the order in which they finish."""
        for window in self.runner.windows(requests, batches=8):
            yield from self._answer_window(window)

    def _answer_window(self, window: Iterable[Request]) -> Iterator[tuple[Request, Result]]:
        accepted, jobs = [], []
        for request in window:
            try:
                jobs.append(self.job(request))
                accepted.append(request)
            except InputError as error:
                yield request, failure(request, self.name, error)

        def has_stopped(number: int, draft: Draft) -> bool:
            return self.text(accepted[number], jobs[number], draft)[1]

        for number, outcome in self.runner.run(jobs, has_stopped if self.settings.stop_at_sentence else None):
            yield accepted[number], self.result(accepted[number], jobs[number], outcome)

    def job(self, request: Request) -> Job:
        check_text(request.text)
        prompt = Prompt(tidy(request.text), self.system, self.chat)
        for steering in request.steering:
            prompt = steering.reword(prompt)
        if prompt.chat:
            tokens = self.vocabulary.encode_chat(prompt.text, prompt.system, self._history)
        else:  # a word's token carries the space before it, so a final space would be a token of its own
            tokens = self.vocabulary.encode(prompt.text.rstrip(" "))
        before, after = self.backbone.frame(chat=prompt.chat)
        length, mask = self.backbone.output_length(len(tokens), self.settings, request.noise), self.backbone.mask_id
        job = appending(before + tokens, length, after, mask, self.settings, request.steering, request.noise)
        self.runner.check_fit(job)
        return replace(job, start=len(before + tokens)) if prompt.chat else job

    def tokens(self, draft: Draft) -> list[int]:
        """Return the tokens before the first gap or stop."""
        going = takewhile(lambda token: token is not None and token not in self.backbone.stop_ids, draft)
        return [token for token in going if token is not None]

    def text(self, request: Request, job: Job, draft: Draft) -> tuple[str, bool]:
        """Return the text up to the first gap or stop, and whether it has stopped."""
        tokens = self.tokens(draft)
        text = self.vocabulary.decode(tokens, after=job.tokens[: job.editable[0]])
        if self.chat:
            text = text.strip()
        elif not request.text or tidy(request.text).endswith(" "):
            text = text.removeprefix(" ")
        if self.settings.stop_at_sentence:
            # A first "sentence" with no word in it would only close the prompt's own.
            end = next((end for end in sentence_ends(text) if any(map(str.isalnum, text[:end]))), None)
            if end is not None:
                return text[:end], True
        return text, len(tokens) < len(draft) and draft[len(tokens)] is not None

    def result(self, request: Request, job: Job, outcome: Outcome) -> Result:
        if outcome.error:
            return failure(request, self.name, outcome.error)
        text, stopped = self.text(request, job, outcome.draft)
        reason = "empty" if not text.strip() else "stop" if stopped else "length"
        return result_of(request, self.name, text, reason, trace=outcome.trace, frames=outcome.frames)
