"""OpenAI's completion and chat protocols, over the service's updates."""

import secrets
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dlmsteer.errors import InputError
from dlmsteer.serving.engine import Ticket, Update
from dlmsteer.serving.schemas import MAX_OUTPUTS, Chat, Completion, Steered
from dlmsteer.serving.service import Service
from dlmsteer.steering.bias import LogitBias
from dlmsteer.tables import check_text
from dlmsteer.tasks.generation import Generation
from dlmsteer.tasks.results import Request


class Delta(NamedTuple):
    choice: int
    text: str
    finish_reason: str | None


@dataclass
class Reply:
    """Checks and queues a request as it is made. Then take its `whole` answer, or its `chunks`."""

    service: Service
    body: Completion | Chat
    _sent: dict[Ticket, str] = field(default_factory=dict)
    _written: int = 0

    def __post_init__(self) -> None:
        body, self._chat = self.body, isinstance(self.body, Chat)
        self._stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
        self._task, prompts = self._read()
        if len(prompts) * (body.n or 1) > MAX_OUTPUTS:
            raise InputError(f"One request may ask for at most {MAX_OUTPUTS} outputs.")
        steering = self.service.menu.steering(body.steer or [])
        if body.logit_bias:
            steering += (LogitBias("", biases=body.logit_bias),)
            steering[-1].check(self._task.vocabulary)
        seed = seed_of(body)
        requests = [Request(text, steering, seed, 0, sample) for text in prompts for sample in range(body.n or 1)]
        self.order = self.service.submit(self._task, requests)
        identity = f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": identity, "created": int(time.time()), "model": self.service.name}

    async def whole(self) -> dict[str, Any]:
        reasons = {delta.choice: delta.finish_reason async for delta in self._deltas()}
        choices = [
            self._choice(Delta(number, self._sent[ticket], reasons[number]), "message")
            for number, ticket in enumerate(self.order.tickets)
        ]
        kind = "chat.completion" if self._chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[dict[str, Any]]:
        head = self._head | {"object": "chat.completion.chunk" if self._chat else "text_completion"}
        async for delta in self._deltas():
            yield head | {"choices": [self._choice(delta, "delta")]}
        if self.body.stream_options and self.body.stream_options.include_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _read(self) -> tuple[Generation, list[str]]:
        body = self.body
        given = {"max_new_tokens": body.max_tokens, "temperature": body.temperature, "top_p": body.top_p}
        if isinstance(body, Completion):
            return self.service.generation(given, chat=False), [body.prompt] if isinstance(
                body.prompt, str
            ) else body.prompt
        if not self.service.runner.backbone.vocabulary.has_chat_template:
            raise InputError(
                f"{self.service.name} has no chat template, so it only continues text. Use /v1/completions."
            )
        instructions = [check_text(each.text) for each in body.messages if each.role in ("system", "developer")]
        turns = [(each.role, check_text(each.text)) for each in body.messages if each.role in ("user", "assistant")]
        if not turns or turns[-1][0] != "user":
            raise InputError("The last message must be the user's.")
        given["max_new_tokens"] = body.max_completion_tokens or body.max_tokens
        task = self.service.generation(given, system="\n\n".join(instructions) or None, history=turns[:-1])
        return task, [turns[-1][1]]

    async def _deltas(self) -> AsyncIterator[Delta]:
        async with aclosing(self.order.follow()) as updates:
            async for update in updates:
                (text, reason), sent = self._settled(update), self._sent.get(update.ticket, "")
                if reason:
                    self.order.end(update.ticket)
                    self._written += len(self._task.tokens(update.draft))
                    text = sent if sent.startswith(text) else text  # a sentence's end shows only after it
                if reason and not text.startswith(sent):  # a batch was run again, and rounded differently
                    raise RuntimeError("The text changed after it was sent.")
                if reason or (text.startswith(sent) and text != sent):
                    self._sent[update.ticket] = text
                    yield Delta(self.order.tickets.index(update.ticket), text[len(sent) :], reason)

    def _settled(self, update: Update) -> tuple[str, str | None]:
        """Return the text that can no longer change, and the reason if it is all that there will be."""
        assert update.ticket.job
        text, stopped = self._task.text(update.ticket.request, update.ticket.job, update.draft)
        if cuts := [text.index(stop) for stop in self._stops if stop in text]:
            return text[: min(cuts)], "stop"
        if stopped or update.is_last:
            return text, "stop" if stopped else "length"
        text = text.rstrip("\ufffd")  # a character whose last bytes are still to come
        begun = [size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size])]
        return text[: len(text) - max(begun, default=0)], None

    def _choice(self, delta: Delta, key: str) -> dict[str, Any]:
        content = {key: {"role": "assistant", "content": delta.text}} if self._chat else {"text": delta.text}
        return {"index": delta.choice, **content, "logprobs": None, "finish_reason": delta.finish_reason}

    def _usage(self) -> dict[str, int]:
        read = sum(each.job.editable[0] for each in self.order.tickets if each.job and each.request.sample == 0)
        return {"prompt_tokens": read, "completion_tokens": self._written, "total_tokens": read + self._written}


def seed_of(body: Steered) -> int:
    return secrets.randbits(63) if body.seed is None else body.seed
