"""Generating through an OpenAI-compatible endpoint, which is told the style, and sent a table as `logit_bias`."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from dlmsteer import defaults
from dlmsteer.api.model import Model
from dlmsteer.api.results import Stream
from dlmsteer.config import Config
from dlmsteer.digests import digest
from dlmsteer.engine.scheduler import CancelledError
from dlmsteer.errors import AnswerError, InputError, warn, without_passwords
from dlmsteer.integrations.logit_bias import sparse_bias
from dlmsteer.io.tables import check_text
from dlmsteer.models.endpoints import AT_ONCE, Client
from dlmsteer.models.loading import load_vocabulary
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import parse_endpoint
from dlmsteer.options import GenerateOptions, Options
from dlmsteer.steering.base import Prompt, Steering
from dlmsteer.steering.bias import TokenBias
from dlmsteer.steering.guidance import Guides
from dlmsteer.tasks.base import Event, Request, failure, result_of
from dlmsteer.tasks.runs.inputs import Inputs

_SENT = {"max_new_tokens": "max_tokens", "temperature": "temperature", "top_p": "top_p"}
_UNUSABLE = tuple(name for name in Config.model_fields if name not in (*_SENT, "clip", "instruct"))
_LOCAL_ONLY = ("trace", "critic", "scorer", "guide", "ban", "include", "workers", "schema", "regex")


class RemoteModel(Model):
    """MODEL@URL. Its tokenizer is known if MODEL is also a folder or a Hub name that has one."""

    can_chat = True

    def __init__(self, name: str, hardware: Mapping[str, Any]) -> None:
        self._name, self._hardware, self._guides = name, hardware, Guides()
        endpoint = parse_endpoint(name)
        assert endpoint
        self.endpoint = endpoint
        self.served = endpoint.model
        if given := [key for key, value in hardware.items() if value]:
            raise InputError(f"{self.served} runs behind an endpoint, so it has no use for {given[0]}. Drop it.")
        self.tokens = _known_vocabulary(self.served)
        # Any tokenizer will do to open an attribute for its classes and their wording.
        self._vocabulary = self.tokens or load_vocabulary(defaults.MODEL)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteModel, (self._name, self._hardware)

    @property
    def name(self) -> str:
        return without_passwords(self._name)

    @property
    def digest(self) -> str:
        """An endpoint does not show its weights, so this is a hash of its name and address."""
        return digest(self.name, self.tokens and self.tokens.fingerprint)

    def check(self, *texts: Any, **keywords: Any) -> NoReturn:
        raise InputError(f"{self.served} runs behind an endpoint. To check with it, name it as a local model's reader.")

    def run(self, inputs: Inputs, options: Options) -> Stream:
        reason = f"{self.served} runs behind an endpoint"
        if not isinstance(options, GenerateOptions):
            raise InputError(f"{reason}, so it can only generate. To rewrite with it, name it as --drafter.")
        options.refuse((*_UNUSABLE, *(name for name in _LOCAL_ONLY if getattr(options, name, None))), reason)
        options.refuse(("logprobs", "reader", *["checked"] * options.checked), reason)
        if options.chosen_preset.searches or options.chosen_preset.approximate:
            options.refuse(("preset",), reason)
        if options.chat is False and options.system is not None:
            raise InputError("A system message needs the chat template. Drop --system or --no-chat.")
        return super().run(inputs, options)

    @property
    def _backbone(self) -> NoReturn:
        raise InputError(f"The weights of {self.served} are out of reach behind its endpoint. Use a local model.")

    def _task(self, options: Any) -> Any:
        return _Generation(self, options)


def _known_vocabulary(name: str) -> Vocabulary | None:
    try:
        return load_vocabulary(name) if "/" in name or (Path(name) / "tokenizer.json").is_file() else None
    except InputError:
        return None


class _Generation:
    """A task, as far as a call needs one. It is its own runner."""

    def __init__(self, model: RemoteModel, options: GenerateOptions) -> None:
        self._model = model
        self._options = options
        self._cancelled = threading.Event()
        self._client = Client(model.endpoint, options.key_env, "--key-env", options.batch_size or AT_ONCE)
        self._chat = options.chat is not False
        self._bias = cache(self._make_bias)
        self._instruct = options.given.get("instruct", not options.chosen_preset.published)
        self._blank = Prompt("", None, self._chat, self._instruct)
        self._sent = {_SENT[name]: value for name, value in options.given.items() if name in _SENT}
        self._sent |= {"max_tokens": options.max_new_tokens} | ({"stop": list(options.stop)} if options.stop else {})
        self.name, self.runner = "chat" if self._chat else "continue", self

    def identity(self) -> dict[str, Any]:
        own = {"system": self._options.system, "instruct": self._instruct, "clip": self._options.clip}
        return {"model": self._model.served, "weights": self._model.digest, "task": self.name} | own | self._sent

    def cancel(self) -> None:
        self._cancelled.set()

    def run(self, requests: Iterable[Request]) -> Iterator[Event]:
        biased = ((request, self._bias(tuple(request.steering))) for request in requests)
        yield from self._client.map(lambda pair: self._answer(*pair), biased)
        refused = sorted(self._client.refused & {"temperature", "top_p", "seed", "logit_bias"})
        if refused:
            warn(f"{self._client.name} refuses {', '.join(refused)}, so the requests went without.")

    def _make_bias(self, steering: Sequence[Steering]) -> dict[str, float]:
        tables = _tables(steering)
        for each in steering:
            is_words = type(each).bind is Steering.bind and each.reword(self._blank) != self._blank
            if not (is_words or isinstance(each, TokenBias)):
                raise InputError(f"An endpoint cannot carry {type(each).__name__} ({each.target}). Use a local model.")
        if self._model.tokens:
            bias = sparse_bias(tables, self._model.tokens, self._options.clip, defaults.BIAS_TOKENS)
            return {str(token): value for token, value in bias.items()}
        unknown = f"The tokenizer of {self._model.served} is not known"
        self._require_words(steering, unknown, "Serve it under its name on the Hugging Face Hub.")
        if tables:
            warn(f"{unknown}, so it is asked for the class in words, and gets no logit bias.")
        return {}

    def _require_words(self, steering: Sequence[Steering], cause: str, remedy: str) -> None:
        """Refuse steering that only a logit bias could carry."""
        if any(each.strength is not None or each.reword(self._blank) == self._blank for each in _tables(steering)):
            limit = "it can only be asked for a class in words, with no strength or direction"
            raise InputError(f"{cause}, so {limit}. {remedy}")

    def _answer(self, request: Request, bias: dict[str, float]) -> Event:
        if self._cancelled.is_set():
            raise CancelledError
        fields = self._sent | ({"logit_bias": bias} if bias else {})
        if self._options.seed:
            fields["seed"] = int(digest(request.noise), 16) % 2**31
        try:
            prompt = self._prompt(request)
        except InputError as error:
            return failure(request, self.name, error)
        try:
            reply = self._client.ask(prompt, **fields)
        except AnswerError as error:
            return failure(request, self.name, error)
        if "logit_bias" in self._client.refused:
            self._require_words(request.steering, f"{self._client.name} refuses logit_bias", "Use a local model.")
        whole = reply.text.lstrip() if self._chat else reply.text
        text = min([whole, *(whole.partition(stop)[0] for stop in self._options.stop)], key=len)  # it may refuse `stop`
        reason = "empty" if not text.strip() else "length" if reply.is_cut and text == whole else "stop"
        return Event.of(result_of(request, self.name, text.rstrip() if self._chat else text, reason))

    def _prompt(self, request: Request) -> str | list[tuple[str, str]]:
        systems = [self._options.system, *(content for role, content in request.history if role == "system")]
        prompt = Prompt(check_text(request.text), "\n\n".join(filter(None, systems)), self._chat, self._instruct)
        for each in request.steering:
            prompt = each.reword(prompt)
        if not self._chat:
            if request.history:
                raise InputError("A conversation needs the chat template. Leave chat on.")
            return prompt.text
        turns = [("system", prompt.system)] if prompt.system else []
        return [*turns, *(turn for turn in request.history if turn[0] != "system"), ("user", prompt.text)]


def _tables(steering: Sequence[Steering]) -> list[TokenBias]:
    return [each for each in steering if isinstance(each, TokenBias) and each.strength != 0]
