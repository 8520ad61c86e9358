"""Continuing a text, or answering through a chat template."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import takewhile
from typing import Any

from dlmsteer.diffusion.jobs import Job, appending
from dlmsteer.errors import InputError
from dlmsteer.sentences import sentence_ends
from dlmsteer.settings import Settings
from dlmsteer.steering.base import Prompt
from dlmsteer.tables import MAX_TEXT_CHARACTERS
from dlmsteer.tasks.results import Request, Result, failure, result_of
from dlmsteer.tasks.running import Draft, Outcome, Runner


@dataclass
class Generation:
    runner: Runner
    settings: Settings
    system: str | None = None
    chat: bool | None = None  # None: whenever the model has a chat template

    def __post_init__(self) -> None:
        self.backbone = self.runner.backbone
        self.vocabulary = self.backbone.vocabulary
        if (self.chat or self.system is not None) and not self.vocabulary.has_chat_template:
            raise InputError(
                f"{self.vocabulary.name} has no chat template, so it only continues text. "
                "Drop --system and --chat, or choose a chat model."
            )
        if self.chat is False and self.system is not None:
            raise InputError("A system message needs the chat template. Drop --system or --no-chat.")
        self.chat = self.vocabulary.has_chat_template and self.chat is not False

    @property
    def name(self) -> str:
        return "chat" if self.chat else "continue"

    def identity(self) -> dict[str, Any]:
        return self.runner.identity() | {"task": self.name, "system": self.system} | asdict(self.settings)

    def run(self, requests: Iterable[Request]) -> Iterator[Result]:
        """Yield results in the order in which they finish."""
        for window in self.runner.windows(requests):
            accepted, jobs = [], []
            for request in window:
                try:
                    jobs.append(self._job(request))
                    accepted.append(request)
                except InputError as error:
                    yield failure(request, self.name, error)
            enough = self._has_stopped if self.settings.stop_at_sentence else None
            for number, outcome in self.runner.run(jobs, enough):
                yield self._result(accepted[number], jobs[number], outcome)

    def _job(self, request: Request) -> Job:
        if len(request.text) > MAX_TEXT_CHARACTERS:
            raise InputError(f"The prompt is over the limit of {MAX_TEXT_CHARACTERS:,} characters.")
        prompt = Prompt(request.text, self.system, bool(self.chat))
        for steering in request.steering:
            prompt = steering.reword(prompt)
        if prompt.chat:
            tokens = self.vocabulary.encode_chat(prompt.text, prompt.system)
        else:  # a word's token carries the space before it, so a final space would be a token of its own
            tokens = self.vocabulary.encode(prompt.text.rstrip(" "))
        before, after = self.backbone.frame(chat=prompt.chat)
        seed = request.seed, request.index, request.sample
        job = appending(before + tokens, after, self.backbone.mask_id, self.settings, request.steering, seed)
        self.runner.check_fit(job)
        return job

    def _text(self, job: Job, draft: Draft) -> tuple[str, bool]:
        """Return the text up to the first gap or stop, and whether it has stopped."""
        unbroken = [token for token in takewhile(lambda token: token is not None, draft) if token is not None]
        tokens = list(takewhile(lambda token: token not in self.backbone.stop_ids, unbroken))
        text = self.vocabulary.decode(tokens, after=job.tokens[: job.editable[0]])
        if self.settings.stop_at_sentence:
            # A first "sentence" with no word in it would only close the prompt's own.
            end = next((end for end in sentence_ends(text) if any(map(str.isalnum, text[:end]))), None)
            if end is not None:
                return text[:end], True
        return text, len(tokens) < len(unbroken)

    def _has_stopped(self, job: Job, draft: Draft) -> bool:
        return self._text(job, draft)[1]

    def _result(self, request: Request, job: Job, outcome: Outcome) -> Result:
        if outcome.error:
            return failure(request, self.name, outcome.error)
        text, stopped = self._text(job, outcome.draft)
        if self.chat:
            text = text.strip()
        elif not request.text or request.text.endswith(" "):
            text = text.removeprefix(" ")
        reason = "empty" if not text.strip() else "stop" if stopped else "length"
        return result_of(request, self.name, text, reason, trace=outcome.trace)
