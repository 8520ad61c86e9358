"""OpenAI's completion and chat protocols, over the service's events."""

import json
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from dlmsteer import Control, InputError, Steering
from dlmsteer.config import Config
from dlmsteer.server.orders import raise_failure
from dlmsteer.server.schemas import MAX_OUTPUTS, MAX_STEERING, Chat, Completion, Steered, StreamOptions
from dlmsteer.server.service import Service

# OpenAI's `logit_bias` and penalties, as steering. A client means these amounts exactly, so no floor limits them.

_INSISTENT = 10  # a logit bias from which a token is no longer refused as a repeat


@dataclass(frozen=True, eq=False, kw_only=True)
class LogitBias(Steering):
    biases: Mapping[int, float]

    def bind(self, backbone: Any, config: Any) -> Control:
        vector = torch.zeros(len(backbone.token_texts))
        if not all(0 <= token < len(vector) for token in self.biases):
            raise InputError(f"logit_bias takes this model's token ids, from 0 to {len(vector) - 1}.")
        vector[list(self.biases)] = torch.tensor(list(self.biases.values()))
        insisted = {token for token, bias in self.biases.items() if bias >= _INSISTENT}
        return _ExactBias(vector.to(backbone.device), insisted)


@dataclass
class _ExactBias(Control):
    vector: torch.Tensor
    insists_on: Collection[int]
    limited = False

    def bias(self, view: Any, logits: torch.Tensor) -> torch.Tensor:
        return self.vector


@dataclass(frozen=True, eq=False, kw_only=True)
class Penalties(Steering):
    """A token loses `frequency` for each time that the output has it so far, and `presence` if it has it at all."""

    frequency: float
    presence: float

    def bind(self, backbone: Any, config: Any) -> Control:
        return _Penalising(self.frequency, self.presence)


@dataclass
class _Penalising(Control):
    frequency: float
    presence: float
    limited = False

    def bias(self, view: Any, logits: torch.Tensor) -> torch.Tensor:
        counts = logits.new_zeros(len(view.tokens), logits.shape[1])  # [rows, vocab]
        counts.scatter_add_(1, view.tokens * view.written, view.written.to(counts.dtype))
        return -(self.frequency * counts + self.presence * counts.sign())[view.owners]


_VERBOSITY = {"low": "Answer briefly.", "high": "Answer in detail."}  # added to the system message
_PADDED_CHARACTERS = 128  # an obfuscated chunk's size is a multiple of this, so that it gives no token's length away


class Delta(NamedTuple):
    choice: int
    text: str
    finish_reason: str | None
    tokens: Sequence[Any] = ()  # with their log-probabilities
    offset: int = 0  # the characters of the choice's earlier tokens


class Reply:
    """The answer to one request. `start` it, and then take it `whole`, or in `chunks`."""

    def __init__(self, service: Service, body: Completion | Chat) -> None:
        self.service, self.body, self._chat, self._samples = service, body, isinstance(body, Chat), body.n or 1

    async def start(self) -> None:
        service = self.service
        body = self.body
        prompts, length = self._read()
        if len(prompts) * self._samples > MAX_OUTPUTS:
            raise InputError(f"One request may ask for at most {MAX_OUTPUTS} outputs.")
        steering, name = steering_of(body, service)
        stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
        schema = body.response_format.wanted if body.response_format else None
        if schema is not None and (body.ignore_eos or body.min_tokens):
            raise InputError("JSON ends where it is whole, so response_format goes with no ignore_eos or min_tokens.")
        if body.ignore_eos:
            length = length or service.keywords.get("max_new_tokens") or Config.default("max_new_tokens")
        if body.logit_bias:
            steering += (LogitBias("", biases=body.logit_bias),)
        if body.frequency_penalty or body.presence_penalty:
            steering += (Penalties("", frequency=body.frequency_penalty or 0, presence=body.presence_penalty or 0),)
        echoes = isinstance(body, Completion) and body.echo
        if echoes and not all(isinstance(prompt, str) for prompt in prompts):
            raise InputError("echo needs the prompt as text, and not as token ids.")
        if echoes and body.top is not None:
            raise InputError("echo goes with no logprobs, since this server does not score a prompt.")
        self._prompt_lengths = [len(prompt) if isinstance(prompt, str) else 0 for prompt in prompts]
        self._openings = [prompt if echoes else "" for prompt in prompts]
        self.order = await service.generate(
            [(prompt, steering) for prompt in prompts],
            self._samples,
            chat=self._chat,
            seed=seed_of(body),
            stop=[stop for stop in stops if stop],
            max_new_tokens=length,
            min_new_tokens=length if body.ignore_eos else body.min_tokens if schema is None else None,
            schema=schema,
            logprobs=body.top,
            temperature=body.temperature,
            top_p=body.top_p,
            top_k=0 if body.top_k == -1 else body.top_k,
        )
        self._sent, self._written = [""] * len(self.order.first_events), 0
        self._tokens: list[Sequence[Any]] = [()] * len(self._sent)
        identity = f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": identity, "created": int(time.time()), "model": name}

    async def whole(self) -> dict[str, Any]:
        reasons = {delta.choice: delta.finish_reason async for delta in self._deltas()}
        deltas = [Delta(number, text, reasons[number], self._tokens[number]) for number, text in enumerate(self._sent)]
        kind = "chat.completion" if self._chat else "text_completion"
        choices = [self._choice(delta, "message", is_first=True) for delta in deltas]
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[dict[str, Any]]:
        head = self._head | {"object": "chat.completion.chunk" if self._chat else "text_completion"}
        options = self.body.stream_options or StreamOptions()
        begun: set[int] = set()
        async for delta in self._deltas():
            chunk = head | {"choices": [self._choice(delta, "delta", is_first=delta.choice not in begun)]}
            if options.include_usage:
                chunk["usage"] = None
            if options.include_obfuscation:
                chunk["obfuscation"] = secrets.token_hex(_PADDED_CHARACTERS)[
                    : -len(json.dumps(chunk)) % _PADDED_CHARACTERS
                ]
            yield chunk
            begun.add(delta.choice)
        if options.include_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _read(self) -> tuple[list[Any], int | None]:
        """Return the prompts, and the most tokens to write."""
        body = self.body
        if isinstance(body, Completion):
            return body.prompts, body.max_tokens
        if not self.service.model.can_chat:
            raise InputError(
                f"{self.service.name} has no chat template, so it only continues text. Use /v1/completions."
            )
        messages = [{"role": message.role, "content": message.text} for message in body.messages]
        if body.verbosity in _VERBOSITY:
            messages.append({"role": "system", "content": _VERBOSITY[body.verbosity]})
        return [messages], min(filter(None, [body.max_completion_tokens, body.max_tokens]), default=None)

    async def _deltas(self) -> AsyncGenerator[Delta]:
        if self._chat and self.body.top is not None:  # OpenAI's client counts a first chunk's log-probabilities twice
            for choice in range(len(self._sent)):
                yield Delta(choice, "", None)
        async with aclosing(self.order.follow()) as events:
            async for prompt, event in events:
                raise_failure(event)
                choice, reason = prompt * self._samples + event.sample, None
                if event.result:
                    self._written += event.completion_tokens
                    reason = event.result.finish_reason
                if reason == "empty":  # which OpenAI has no word for
                    is_full = event.completion_tokens == len(self.order.first_events[choice].tokens)
                    reason = "length" if is_full else "stop"
                text = self._openings[prompt] + event.text
                new, self._sent[choice] = text[len(self._sent[choice]) :], text
                earlier, self._tokens[choice] = self._tokens[choice], event.logprobs
                if (tokens := event.logprobs[len(earlier) :]) or new or reason:
                    yield Delta(choice, new, reason, tokens, sum(len(each.token) for each in earlier))

    def _choice(self, delta: Delta, key: str, *, is_first: bool) -> dict[str, Any]:
        role = {"role": "assistant", "refusal": None} if is_first else {}  # clients join all that a stream sends
        content = {key: role | {"content": delta.text}} if self._chat else {"text": delta.text}
        return {
            "index": delta.choice,
            **content,
            "logprobs": self._log_probs(delta),
            "finish_reason": delta.finish_reason,
        }

    def _log_probs(self, delta: Delta) -> dict[str, Any] | None:
        if self.body.top is None:
            return None
        offset = self._prompt_lengths[delta.choice // self._samples] + delta.offset
        return _chat_log_probs(delta.tokens) if self._chat else _completion_log_probs(delta.tokens, offset)

    def _usage(self) -> dict[str, int]:
        read = sum(event.prompt_tokens for event in self.order.first_events if event.sample == 0)
        return {"prompt_tokens": read, "completion_tokens": self._written, "total_tokens": read + self._written}


def _chat_log_probs(tokens: Sequence[Any]) -> dict[str, Any]:
    content = [
        _entry(each.token, each.logprob) | {"top_logprobs": [_entry(*other) for other in each.top]} for each in tokens
    ]
    return {"content": content, "refusal": None}


def _completion_log_probs(tokens: Sequence[Any], offset: int) -> dict[str, Any]:
    """`offset` is where the first token starts, in characters from the start of the prompt."""
    return {
        "tokens": [each.token for each in tokens],
        "token_logprobs": [each.logprob for each in tokens],
        "top_logprobs": [dict(reversed(each.top)) | {each.token: each.logprob} for each in tokens],
        "text_offset": list(accumulate((len(each.token) for each in tokens), initial=offset))[:-1],
    }


def _entry(token: str, logprob: float) -> dict[str, Any]:
    """A token that is part of a character has no bytes of its own to give."""
    return {"token": token, "logprob": logprob, "bytes": None if "\ufffd" in token else list(token.encode())}


def steering_of(body: Steered, service: Service) -> tuple[tuple[Steering, ...], str]:
    """Return what `steer` and the model's name ask for, and the name to answer under."""
    named = service.specs_in(body.model or "")
    if len(specs := [*named, *(body.steer or [])]) > MAX_STEERING:
        raise InputError(f"One request may steer in at most {MAX_STEERING} ways.")
    steering = service.catalogue.steering(specs)
    return steering, f"{service.name}:{','.join(named)}" if named else service.name


def seed_of(body: Steered) -> int:
    """OpenAI's seeds may be negative."""
    return secrets.randbits(63) if body.seed is None else body.seed % 2**64
