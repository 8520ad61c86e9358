"""Continuing a text, or answering through a chat template."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dlmsteer.config.presets import Values
from dlmsteer.engine.jobs import Job, appending, on_grid
from dlmsteer.engine.runner import Runner
from dlmsteer.engine.updates import Draft, Update
from dlmsteer.errors import InputError
from dlmsteer.files.tables import check_text
from dlmsteer.steering.base import Prompt, until_mask
from dlmsteer.steering.combined import Controls
from dlmsteer.tasks.base import Task, draft_event
from dlmsteer.tasks.results import Event, Request, Trace, failure, result_of
from dlmsteer.text.sentences import sentence_ends
from dlmsteer.text.words import tidy


class _Reading(NamedTuple):
    """A draft, up to its first mask or its end."""

    text: str
    tokens: int
    stopped: bool


class Generation(Task):
    """`chat` says whether to use the chat template. None uses it if there is one. A `stop` string ends the text."""

    def __init__(
        self,
        runner: Runner,
        preset: str,
        given: Values,
        defaults: Values | None = None,
        *,
        system: str | None = None,
        chat: bool | None = None,
        stop: Sequence[str] = (),
    ) -> None:
        super().__init__(runner, preset, given, defaults)
        if (chat or system is not None) and not self.vocabulary.has_chat_template:
            raise InputError(
                f"{self.vocabulary.name} has no chat template, so it only continues text. "
                "Drop --system and --chat, or choose a chat model."
            )
        if chat is False and system is not None:
            raise InputError("A system message needs the chat template. Drop --system or --no-chat.")
        if not all(isinstance(each, str) and each for each in stop):
            raise InputError("Each stop must be a string that is not empty.")
        self.system, self.chat = system, self.vocabulary.has_chat_template and chat is not False
        self._stops = stop
        self._end_of_turn = self.vocabulary.end_of_turn.text if self.chat else ""
        self.name = "chat" if self.chat else "continue"

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"system": self.system} | ({"stop": self._stops} if self._stops else {})

    def run(self, requests: Iterable[Request]) -> Iterator[Event]:
        return (event for _, event in self.answer(requests))

    def answer(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Event]]:
        """Yield each event with its request. A request's first comes before the model runs, and has only masks."""
        for window in self.runner.windows(requests, batches=8):
            accepted: list[tuple[Request, Job]] = []
            for request in window:
                controls = self.runner.bind(request.steering, self.config)
                try:
                    job = self._job(request, controls)
                except InputError as error:
                    yield request, failure(request, self.name, error)
                    continue
                accepted.append((request, job))
                yield request, self._event(request, job, Update(draft=[None] * len(job.editable)), Trace())
            yield from self._write(accepted)

    def _write(self, accepted: Sequence[tuple[Request, Job]]) -> Iterator[tuple[Request, Event]]:
        def has_stopped(number: int, update: Update) -> bool:
            return update.settled and self._read(*accepted[number], update.draft).stopped

        traces: dict[int, Trace] = defaultdict(Trace)
        for number, update in self.runner.run([job for _, job in accepted], has_stopped):
            request, job = accepted[number]
            traces[number].add(update)
            yield request, self._event(request, job, update, traces.pop(number) if update.done else traces[number])

    def _job(self, request: Request, controls: Controls) -> Job:
        if request.history and not self.chat:
            raise InputError("A conversation needs the chat template. Choose a chat model, and leave chat on.")
        instructions = [check_text(content) for role, content in request.history if role == "system"]
        turns = [(role, check_text(content)) for role, content in request.history if role != "system"]
        system = "\n\n".join(filter(None, [self.system, *instructions])) if instructions else self.system
        prompt = Prompt(tidy(check_text(request.text)), system, self.chat, self.config.bias.instruct)
        for steering in request.steering:
            prompt = steering.reword(prompt)
        if prompt.chat:
            tokens = self.vocabulary.encode_chat(prompt.text, prompt.system, turns)
        else:  # a word's token carries the space before it, so a final space would be a token of its own
            tokens = self.vocabulary.encode(prompt.text.rstrip(" "))
        before, after = self.backbone.frame(chat=prompt.chat)
        length = request.length or self.backbone.output_length(len(tokens), self.config.length, request.noise)
        if self.backbone.shift and not (before or tokens):  # the first token is predicted from the one before it
            before = [self.backbone.mask_id]
        if self.backbone.block:
            canvas = on_grid(before + tokens, length, self.backbone.block)
        else:
            canvas = appending(before + tokens, length, after, self.config)
        self.runner.check_fit(canvas)
        return Job(canvas, self.config, controls, request.noise, start=len(before + tokens) if prompt.chat else 0)

    def _event(self, request: Request, job: Job, update: Update, trace: Trace) -> Event:
        if update.error:
            return failure(request, self.name, update.error)
        text, tokens, stopped = self._read(request, job, update.draft if update.settled else [])
        event = draft_event(request, update, self.backbone)
        event = replace(event, prompt_tokens=job.editable[0], completion_tokens=tokens)
        if not update.done:
            return replace(event, text=self._certain(text))
        reason = "empty" if not text.strip() else "stop" if stopped else "length"
        result = result_of(request, self.name, text, reason, **trace.details if self.runner.trace else {})
        return replace(event, text=text, result=result)

    def _read(self, request: Request, job: Job, draft: Draft) -> _Reading:
        tokens = until_mask(draft)
        stop = next((number for number, token in enumerate(tokens) if token in self.backbone.stop_ids), None)
        tokens = tokens[:stop]
        text = self.vocabulary.decode(tokens, after=until_mask(job.canvas.tokens))
        if self._end_of_turn and self._end_of_turn in text:
            text, stop = text.partition(self._end_of_turn)[0], len(tokens)
        if self.chat:
            text = text.strip()
        elif not request.text or tidy(request.text).endswith(" "):
            text = text.removeprefix(" ")
        ends = [text.index(each) for each in self._stops if each in text]
        if self.config.length.stop_at_sentence:  # a first "sentence" with no word would only close the prompt's own
            ends += [end for end in sentence_ends(text) if any(map(str.isalnum, text[:end]))]
        return _Reading(text[: min(ends, default=None)], len(tokens), stop is not None or bool(ends))

    def _certain(self, text: str) -> str:
        """Hold back what later tokens may complete or cut off: a character, a stop string or a sentence's end."""
        text, stops = text.rstrip("\ufffd"), [*self._stops, self._end_of_turn]
        begun = [size for stop in stops for size in range(1, len(stop)) if text.endswith(stop[:size])]
        text = text[: len(text) - max(begun, default=0)]
        text = text.rstrip() if self.chat else text
        return re.sub(r"\W+\Z", "", text) if self.config.length.stop_at_sentence else text
