"""OpenAI's completion and chat protocols, over the service's events."""

import json
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from dlmsteer import Control, InputError, Steering
from dlmsteer.config import Config, listed
from dlmsteer.server.orders import raise_failure
from dlmsteer.server.schemas import MAX_OUTPUTS, MAX_STEERING, Chat, Completion, SteeredRequest, StreamOptions
from dlmsteer.server.service import Service

_INSISTENT = 10  # a logit bias from which a token is no longer refused as a repeat
_VERBOSITY = {"low": "Answer briefly.", "high": "Answer in detail."}  # added to the system message
_PADDED_CHARACTERS = 128  # an obfuscated chunk's size is a multiple of this, so that it gives no token's length away


@dataclass(frozen=True, eq=False, kw_only=True)
class LogitBias(Steering):
    """OpenAI's `logit_bias` and penalties, as steering."""

    biases: Mapping[int, float]
    frequency: float = 0  # what a token loses for each time that the output has it so far
    presence: float = 0  # what it loses if the output has it at all

    def bind(self, backbone: Any, config: Any) -> Control:
        vector = torch.zeros(len(backbone.token_texts))
        if not all(0 <= token < len(vector) for token in self.biases):
            raise InputError(f"logit_bias takes this model's token ids, from 0 to {len(vector) - 1}.")
        vector[list(self.biases)] = torch.tensor(list(self.biases.values()))
        insisted = {token for token, bias in self.biases.items() if bias >= _INSISTENT}
        return _ExactBias(vector.to(backbone.device), self.frequency, self.presence, insisted)


@dataclass
class _ExactBias(Control):
    vector: torch.Tensor  # [vocab]
    frequency: float
    presence: float
    insists_on: Collection[int]
    limited = False  # a client means these amounts exactly, so they boost even implausible tokens

    def bias(self, view: Any, logits: torch.Tensor) -> torch.Tensor:
        if not (self.frequency or self.presence):
            return self.vector
        counts = logits.new_zeros(len(view.tokens), logits.shape[1])  # [sequences, vocab]
        counts.scatter_add_(1, view.tokens * view.written, view.written.to(counts.dtype))
        penalties = self.frequency * counts + self.presence * counts.sign()
        return self.vector - penalties[view.owners]  # [positions, vocab]


@dataclass
class _Choice:
    """One of OpenAI's choices: an output so far, or the part of it that one chunk adds."""

    index: int
    offset: int  # where its first token starts, in characters from the start of the prompt
    text: str = ""
    tokens: Sequence[Any] = ()  # with their log-probabilities
    finish_reason: str | None = None


class Reply:
    """The answer to one request. `start` it, and then take it `whole`, or in `chunks`."""

    def __init__(self, service: Service, body: Completion | Chat) -> None:
        self.service = service
        self.body = body
        self._chat = isinstance(body, Chat)
        self._echo = isinstance(body, Completion) and body.echo
        self._samples = body.n or 1
        self._prompts: list[Any] = body.prompts if isinstance(body, Completion) else [_conversation(body, service)]
        self._completion_tokens = 0
        if len(self._prompts) * self._samples > MAX_OUTPUTS:
            raise InputError(f"One request may ask for at most {MAX_OUTPUTS} outputs.")
        if self._echo and not all(isinstance(prompt, str) for prompt in self._prompts):
            raise InputError("echo needs the prompt as text, and not as token ids.")
        if self._echo and body.top_logprob_count is not None:
            raise InputError("echo goes with no logprobs, since this server does not score a prompt.")
        offsets = [len(prompt) if isinstance(prompt, str) else 0 for prompt in self._prompts]
        self._choices = [_Choice(i, offsets[i // self._samples]) for i in range(len(offsets) * self._samples)]

    async def start(self) -> None:
        """Queue the work as `order`. A mistake in the request is raised here, before any HTTP status is sent."""
        body = self.body
        steering, name = steering_of(body, self.service)
        penalties: dict[str, Any] = {"frequency": body.frequency_penalty or 0, "presence": body.presence_penalty or 0}
        if body.logit_bias or any(penalties.values()):
            steering += (LogitBias(label="", biases=body.logit_bias or {}, **penalties),)
        calls = [(prompt, steering) for prompt in self._prompts]
        self.order = await self.service.generate(calls, self._samples, **self._keywords())
        reply_id = f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": reply_id, "created": int(time.time()), "model": name}

    async def whole(self) -> dict[str, Any]:
        """Wait for all outputs, and return the body of the response."""
        async for _ in self._deltas():
            pass
        kind = "chat.completion" if self._chat else "text_completion"
        choices = [self._choice_json(choice, "message", is_first=True) for choice in self._choices]
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[dict[str, Any]]:
        """Yield the body of each server-sent event."""
        head = self._head | {"object": "chat.completion.chunk" if self._chat else "text_completion"}
        options = self.body.stream_options or StreamOptions()
        begun: set[int] = set()
        async for delta in self._deltas():
            chunk = head | {"choices": [self._choice_json(delta, "delta", is_first=delta.index not in begun)]}
            if options.include_usage:
                chunk["usage"] = None
            if options.include_obfuscation:
                padding = -len(json.dumps(chunk)) % _PADDED_CHARACTERS
                chunk["obfuscation"] = secrets.token_hex(padding)[:padding]
            yield chunk
            begun.add(delta.index)
        if options.include_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _keywords(self) -> dict[str, Any]:
        """Translate OpenAI's fields into the keywords of `Model.generate`."""
        body = self.body
        schema = body.response_format.required_schema if body.response_format else None
        if schema is not None and (body.ignore_eos or body.min_tokens):
            raise InputError("JSON ends where it is whole, so response_format goes with no ignore_eos or min_tokens.")
        caps = [body.max_tokens, getattr(body, "max_completion_tokens", None)]
        max_tokens = min(filter(None, caps), default=None)
        min_tokens = body.min_tokens if schema is None else None
        if body.ignore_eos:
            max_tokens = max_tokens or self.service.keywords.get("max_new_tokens") or Config.default("max_new_tokens")
            min_tokens = max_tokens
        return {
            "chat": self._chat,
            "seed": seed_of(body),
            "stop": [stop for stop in listed(body.stop) if stop],
            "max_new_tokens": max_tokens,
            "min_new_tokens": min_tokens,
            "schema": schema,
            "logprobs": body.top_logprob_count,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "top_k": 0 if body.top_k == -1 else body.top_k,
        }

    async def _deltas(self) -> AsyncGenerator[_Choice]:
        """Bring the choices up to date with each event, and yield what it added."""
        if self._chat and self.body.top_logprob_count is not None:
            for choice in self._choices:  # OpenAI's client counts a first chunk's logprobs twice, so begin with none
                yield _Choice(choice.index, offset=0)
        async with aclosing(self.order.follow()) as events:
            async for prompt_number, event in events:
                raise_failure(event)
                index = prompt_number * self._samples + event.sample
                reason = event.result.finish_reason if event.result else None
                if reason == "empty":  # which OpenAI has no word for
                    is_full = event.completion_tokens == len(self.order.first_events[index].tokens)
                    reason = "length" if is_full else "stop"
                if reason:
                    self._completion_tokens += event.completion_tokens
                text = self._prompts[prompt_number] + event.text if self._echo else event.text
                sent = self._choices[index]
                self._choices[index] = _Choice(index, sent.offset, text, event.logprobs, reason)
                offset = sent.offset + sum(len(token.token) for token in sent.tokens)
                delta = _Choice(index, offset, text[len(sent.text) :], event.logprobs[len(sent.tokens) :], reason)
                if delta.text or delta.tokens or reason:
                    yield delta

    def _choice_json(self, choice: _Choice, key: str, *, is_first: bool) -> dict[str, Any]:
        """Return a choice in OpenAI's shape. A chat's text goes under `key`: "message", or in a stream "delta"."""
        # Clients concatenate each field over a stream's chunks, so a role sent twice would read "assistantassistant".
        role = {"role": "assistant", "refusal": None} if is_first else {}
        content = {key: role | {"content": choice.text}} if self._chat else {"text": choice.text}
        logprobs = None
        if self.body.top_logprob_count is not None:
            logprobs = _chat_logprobs(choice) if self._chat else _completion_logprobs(choice)
        return {"index": choice.index, **content, "logprobs": logprobs, "finish_reason": choice.finish_reason}

    def _usage(self) -> dict[str, int]:
        prompt_tokens = sum(event.prompt_tokens for event in self.order.first_events if event.sample == 0)
        written = self._completion_tokens
        return {"prompt_tokens": prompt_tokens, "completion_tokens": written, "total_tokens": prompt_tokens + written}


def _conversation(body: Chat, service: Service) -> list[dict[str, str]]:
    """Return a chat's messages as `Model.generate` takes them."""
    if not service.model.can_chat:
        raise InputError(f"{service.name} has no chat template, so it only continues text. Use /v1/completions.")
    messages = [{"role": message.role, "content": message.text} for message in body.messages]
    if body.verbosity in _VERBOSITY:
        messages.append({"role": "system", "content": _VERBOSITY[body.verbosity]})
    return messages


def _chat_logprobs(choice: _Choice) -> dict[str, Any]:
    def entry(token: str, logprob: float) -> dict[str, Any]:
        # A token that is part of a character has no bytes of its own to give.
        return {"token": token, "logprob": logprob, "bytes": None if "\ufffd" in token else list(token.encode())}

    content = []
    for token in choice.tokens:
        content.append(entry(token.token, token.logprob) | {"top_logprobs": [entry(*top) for top in token.top]})
    return {"content": content, "refusal": None}


def _completion_logprobs(choice: _Choice) -> dict[str, Any]:
    texts = [token.token for token in choice.tokens]
    return {
        "tokens": texts,
        "token_logprobs": [token.logprob for token in choice.tokens],
        "top_logprobs": [dict(reversed(token.top)) | {token.token: token.logprob} for token in choice.tokens],
        "text_offset": list(accumulate(map(len, texts), initial=choice.offset))[:-1],
    }


def steering_of(body: SteeredRequest, service: Service) -> tuple[tuple[Steering, ...], str]:
    """Return the steering in `steer` and in a name such as MODEL:tone=formal, and the model's name for the reply."""
    named = service.specs_in(body.model or "")
    specs = [*named, *(body.steer or [])]
    if len(specs) > MAX_STEERING:
        raise InputError(f"One request may steer in at most {MAX_STEERING} ways.")
    steering = service.catalogue.steering(specs)
    return steering, f"{service.name}:{','.join(named)}" if named else service.name


def seed_of(body: SteeredRequest) -> int:
    """Return the request's seed, which OpenAI allows to be negative, or else a random one."""
    return secrets.randbits(63) if body.seed is None else body.seed % 2**64
