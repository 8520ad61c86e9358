"""OpenAI's completion and chat protocols, over the service's events."""

import secrets
import time
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dlmsteer import Control, InputError, Steering
from dlmsteer.config.groups import LengthConfig
from dlmsteer.serving.orders import raise_failure
from dlmsteer.serving.schemas import MAX_OUTPUTS, Chat, Completion, Steered
from dlmsteer.serving.service import Service

_INSISTENT = 10  # a logit bias from which a token is no longer refused as a repeat


class Delta(NamedTuple):
    choice: int
    text: str
    finish_reason: str | None


class Reply:
    """Checks and starts a request as it is made. Then take its `whole` answer, or its `chunks`."""

    def __init__(self, service: Service, body: Completion | Chat) -> None:
        self.service, self.body, self._chat, self._samples = service, body, isinstance(body, Chat), body.n or 1
        prompts, length = self._read()
        if len(prompts) * self._samples > MAX_OUTPUTS:
            raise InputError(f"One request may ask for at most {MAX_OUTPUTS} outputs.")
        steering, name = steering_of(body, service)
        stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
        if body.ignore_eos:
            length = length or service.keywords.get("max_new_tokens") or LengthConfig.max_new_tokens
        if body.logit_bias:
            steering += (_LogitBias("", biases=body.logit_bias),)
        self.order = service.generate(
            [(prompt, steering) for prompt in prompts],
            self._samples,
            chat=self._chat,
            seed=seed_of(body),
            stop=[stop for stop in stops if stop],
            max_new_tokens=length,
            min_new_tokens=length if body.ignore_eos else body.min_tokens,
            temperature=body.temperature,
            top_p=body.top_p,
            top_k=0 if body.top_k == -1 else body.top_k,
        )
        self._sent, self._written = [""] * len(self.order.first_events), 0
        identity = f"{'chatcmpl' if self._chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": identity, "created": int(time.time()), "model": name}

    async def whole(self) -> dict[str, Any]:
        reasons = {delta.choice: delta.finish_reason async for delta in self._deltas()}
        deltas = [Delta(number, text, reasons[number]) for number, text in enumerate(self._sent)]
        kind = "chat.completion" if self._chat else "text_completion"
        choices = [self._choice(delta, "message", is_first=True) for delta in deltas]
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[dict[str, Any]]:
        head = self._head | {"object": "chat.completion.chunk" if self._chat else "text_completion"}
        begun: set[int] = set()
        async for delta in self._deltas():
            yield head | {"choices": [self._choice(delta, "delta", is_first=delta.choice not in begun)]}
            begun.add(delta.choice)
        if self.body.stream_options and self.body.stream_options.include_usage:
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
        return [messages], body.max_completion_tokens or body.max_tokens

    async def _deltas(self) -> AsyncIterator[Delta]:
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
                new, self._sent[choice] = event.text[len(self._sent[choice]) :], event.text
                if new or reason:
                    yield Delta(choice, new, reason)

    def _choice(self, delta: Delta, key: str, *, is_first: bool) -> dict[str, Any]:
        role = {"role": "assistant"} if is_first else {}  # clients join all that a stream sends
        content = {key: role | {"content": delta.text}} if self._chat else {"text": delta.text}
        return {"index": delta.choice, **content, "logprobs": None, "finish_reason": delta.finish_reason}

    def _usage(self) -> dict[str, int]:
        read = sum(event.prompt_tokens for event in self.order.first_events if event.sample == 0)
        return {"prompt_tokens": read, "completion_tokens": self._written, "total_tokens": read + self._written}


def steering_of(body: Steered, service: Service) -> tuple[tuple[Steering, ...], str]:
    """Return what `steer` and the model's name ask for, and the name to answer under."""
    named = service.specs_in(body.model or "")
    steering = service.catalogue.steering([*named, *(body.steer or [])])
    return steering, f"{service.name}:{','.join(named)}" if named else service.name


def seed_of(body: Steered) -> int:
    """OpenAI's seeds may be negative."""
    return secrets.randbits(63) if body.seed is None else body.seed % 2**64


@dataclass(frozen=True, eq=False, kw_only=True)
class _LogitBias(Steering):
    biases: Mapping[int, float]

    def bind(self, backbone: Any, config: Any) -> Control:
        vector = torch.zeros(len(backbone.token_texts))
        if not all(0 <= token < len(vector) for token in self.biases):
            raise InputError(f"logit_bias takes this model's token ids, from 0 to {len(vector) - 1}.")
        vector[list(self.biases)] = torch.tensor(list(self.biases.values()))
        return _ExactBias(
            vector.to(backbone.device), {token for token, bias in self.biases.items() if bias >= _INSISTENT}
        )


@dataclass
class _ExactBias(Control):
    vector: torch.Tensor
    insists_on: Collection[int]
    limited = False  # a client means these amounts exactly

    def bias(self, view: Any, logits: torch.Tensor) -> torch.Tensor:
        return self.vector
