"""Generating through an OpenAI-compatible endpoint, which is told the style, and sent a table as `logit_bias`."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from dlmsteer import defaults
from dlmsteer.api.model import Model, Stream
from dlmsteer.config import Config
from dlmsteer.digests import digest
from dlmsteer.errors import AnswerError, InputError, warn, without_passwords
from dlmsteer.integrations.logit_bias import sparse_bias
from dlmsteer.io.rows import check_text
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

_API_NAMES = {"max_new_tokens": "max_tokens", "temperature": "temperature", "top_p": "top_p"}  # of settings that it has
_LOCAL_SETTINGS = [name for name in Config.model_fields if name not in (*_API_NAMES, "clip", "instruct")]
_LOCAL_OPTIONS = ("trace", "critic", "scorer", "guide", "ban", "include", "workers", "schema", "regex", "checked")


class RemoteModel(Model):
    """The model NAME@URL. Its tokenizer is known if NAME is also a folder or a Hub name that has one."""

    can_chat = True

    def __init__(self, name: str, hardware: Mapping[str, Any]) -> None:
        endpoint = parse_endpoint(name)
        assert endpoint
        self.endpoint = endpoint
        self._name = name
        self._hardware = hardware
        self._guides = Guides()
        self._reason = f"{endpoint.model} runs behind an endpoint"  # the cause in each refusal
        given = [option for option, value in hardware.items() if value]
        if given:
            raise InputError(f"{self._reason}, so it has no use for {given[0]}. Drop it.")
        self.known_vocabulary = _known_vocabulary(endpoint.model)
        # Any tokenizer will do to open an attribute for its classes and their wording.
        self._vocabulary = self.known_vocabulary or load_vocabulary(defaults.MODEL)

    @property
    def name(self) -> str:
        return without_passwords(self._name)

    @property
    def digest(self) -> str:
        """A hash of its name and address, since an endpoint does not show its weights."""
        return digest(self.name, self.known_vocabulary and self.known_vocabulary.fingerprint)

    def check(self, *texts: Any, **keywords: Any) -> NoReturn:
        raise InputError(f"{self._reason}. To check with it, name it as a local model's reader.")

    def run(self, inputs: Inputs, options: Options) -> Stream:
        """Refuse what an endpoint cannot do, before any request is sent."""
        if not isinstance(options, GenerateOptions):
            raise InputError(f"{self._reason}, so it can only generate. To rewrite with it, name it as --drafter.")
        switched_on = [name for name in _LOCAL_OPTIONS if getattr(options, name)]
        options.refuse([*_LOCAL_SETTINGS, *switched_on, "logprobs", "reader"], self._reason)
        if options.chosen_preset.searches or options.chosen_preset.approximate:
            options.refuse(["preset"], self._reason)
        if options.chat is False and options.system is not None:
            raise InputError("A system message needs the chat template. Drop --system or --no-chat.")
        return super().run(inputs, options)

    def settings(self, options: Options) -> Config:
        return Config(**options.given)

    @property
    def _backbone(self) -> NoReturn:
        raise InputError(f"{self._reason}, so its weights are out of reach. Use a local model.")

    def _task(self, options: Any) -> Any:
        return _RemoteGeneration(self, options)


def _known_vocabulary(name: str) -> Vocabulary | None:
    try:
        return load_vocabulary(name) if "/" in name or (Path(name) / "tokenizer.json").is_file() else None
    except InputError:
        return None


class _RemoteGeneration:
    """The part of a `Task` that `Model.run` uses. It sends each request through the endpoint's `Client`."""

    def __init__(self, model: RemoteModel, options: GenerateOptions) -> None:
        self._model = model
        self._options = options
        self._cancelled = threading.Event()
        self._client = Client(model.endpoint, options.key_env, "--key-env", options.batch_size or AT_ONCE)
        self._chat = options.chat is not False
        self._instruct = options.given.get("instruct", not options.chosen_preset.published)
        self._fields = {_API_NAMES[name]: value for name, value in options.given.items() if name in _API_NAMES}
        self._fields["max_tokens"] = options.max_new_tokens
        if options.stop:
            self._fields["stop"] = list(options.stop)
        self.name = "chat" if self._chat else "continue"
        self.runner = self  # which `Model.run` asks to cancel

    def identity(self) -> dict[str, Any]:
        """Return all that shapes the outputs, apart from the requests."""
        model = {"model": self._model.endpoint.model, "weights": self._model.digest, "task": self.name}
        steering = {"system": self._options.system, "instruct": self._instruct, "clip": self._options.clip}
        return model | steering | self._fields

    def cancel(self) -> None:
        self._cancelled.set()

    def run(self, requests: Iterable[Request]) -> Iterator[Event]:
        """Yield each request's result, in order."""
        logit_bias = cache(self._logit_bias)
        with_biases = ((request, logit_bias(tuple(request.steering))) for request in requests)
        yield from self._client.map(lambda pair: self._answer(*pair), with_biases)
        refused = sorted(self._client.refused & {"temperature", "top_p", "seed", "logit_bias"})
        if refused:
            warn(f"{self._client.name} refuses {', '.join(refused)}, so the requests went without.")

    def _logit_bias(self, steering: Sequence[Steering]) -> dict[str, float]:
        """Return the steering's score tables as a `logit_bias`, which is empty if the tokenizer is not known."""
        for item in steering:
            is_only_words = type(item).bind is Steering.bind and self._changes_prompt(item)
            if not (is_only_words or isinstance(item, TokenBias)):
                raise InputError(f"An endpoint cannot carry {type(item).__name__} ({item.target}). Use a local model.")
        if self._model.known_vocabulary:
            bias = sparse_bias(
                _tables(steering), self._model.known_vocabulary, self._options.clip, defaults.BIAS_TOKENS
            )
            return {str(token): value for token, value in bias.items()}
        cause = f"The tokenizer of {self._model.endpoint.model} is not known"
        self._require_words(steering, cause, "Serve it under its name on the Hugging Face Hub.")
        if _tables(steering):
            warn(f"{cause}, so it is asked for the class in words, and gets no logit bias.")
        return {}

    def _changes_prompt(self, steering: Steering) -> bool:
        blank = Prompt("", None, self._chat, self._instruct)
        return steering.reword(blank) != blank

    def _require_words(self, steering: Sequence[Steering], cause: str, remedy: str) -> None:
        """Refuse steering that only a logit bias could carry."""
        if any(table.strength is not None or not self._changes_prompt(table) for table in _tables(steering)):
            limit = "it can only be asked for a class in words, with no strength or direction"
            raise InputError(f"{cause}, so {limit}. {remedy}")

    def _answer(self, request: Request, bias: dict[str, float]) -> Event:
        """Send one request. A fault of this request alone fails its row, and any other ends the run."""
        if self._cancelled.is_set():
            raise CancelledError
        fields = self._fields | ({"logit_bias": bias} if bias else {})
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
        # An endpoint may have refused `stop`, so cut at the earliest stop string here too.
        text = min((whole.partition(stop)[0] for stop in self._options.stop), key=len, default=whole)
        reason = "length" if reply.is_cut and text == whole else "stop"
        text = text.rstrip() if self._chat else text
        reason = reason if text.strip() else "empty"
        return Event.of(result_of(request, self.name, text, reason, writer=self._model.endpoint.model))

    def _prompt(self, request: Request) -> str | list[tuple[str, str]]:
        """Return the text to continue, or a chat's roles and contents, with the steering's instructions added."""
        systems = [self._options.system, *(content for role, content in request.history if role == "system")]
        prompt = Prompt(check_text(request.text), "\n\n".join(filter(None, systems)), self._chat, self._instruct)
        for steering in request.steering:
            prompt = steering.reword(prompt)
        if not self._chat:
            if request.history:
                raise InputError("A conversation needs the chat template. Leave chat on.")
            return prompt.text
        system = [("system", prompt.system)] if prompt.system else []
        history = [(role, content) for role, content in request.history if role != "system"]
        return [*system, *history, ("user", prompt.text)]


def _tables(steering: Sequence[Steering]) -> list[TokenBias]:
    return [item for item in steering if isinstance(item, TokenBias) and item.strength != 0]
