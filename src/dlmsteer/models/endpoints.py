"""The client of OpenAI-compatible endpoints, and the one rule for which key goes to which host."""

import os
import re
from base64 import b64encode
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from threading import BoundedSemaphore, Thread
from typing import Any, NamedTuple, TypeVar

from dlmsteer.errors import AnswerError, EndpointError, InputError, RefusalError, first_line, stop_if_cancelled
from dlmsteer.names import Endpoint

T = TypeVar("T")
R = TypeVar("R")
Fields = Mapping[str, Any]

AT_ONCE = 4  # requests
_OPENAI = "https://api.openai.com/v1"
_RETRIES = 5  # the openai package backs off between them, and honours Retry-After
_TIMEOUT = 120  # seconds for one request
_THINKING_TOKENS = 4096
_PLAIN_HEADERS = {"host", "accept", "accept-encoding", "content-type", "content-length", "user-agent"}
_BAD_REQUEST = (400, 413, 422)
_FINISHED = (None, "stop", "length", "eos", "eos_token", "stop_sequence", "end_turn")  # as servers spell it
_THOUGHT = re.compile(r"^(.*)</(?:think|thinking|thought)>|^\s*<(?:think|thinking|thought)>(.*)", re.DOTALL)


class Reply(NamedTuple):
    text: str  # without the model's thought
    is_cut: bool  # by the limit of tokens
    has_thought: bool
    logprobs: Sequence[tuple[str, Mapping[str, float]]]  # each token, with the likeliest ones at its position


class Client:
    """Sends requests to one model, and learns from its refusals which fields to leave out.

    OpenAI's own variables go only to OpenAI. Another host gets the key in the variable `key_env`, or the password in
    its address. So `key_env` must come from the user's own flag, which messages call `key_option`, never from a file.
    """

    def __init__(self, endpoint: Endpoint, key_env: str | None, key_option: str, at_once: int = AT_ONCE) -> None:
        import openai

        address = endpoint.url or os.environ.get("OPENAI_BASE_URL") or _OPENAI
        self.refused: set[str] = set()  # the fields of a request that this endpoint does not take
        self._model = endpoint.model
        self._key_option = key_option
        self._at_once = at_once
        self._slots = BoundedSemaphore(at_once)
        self._has_answered = False
        self._thinking_tokens = 0
        # A redirect would hand the texts to a host that the user did not name.
        http = openai.DefaultHttpxClient(follow_redirects=False, event_hooks={"request": [self._set_headers]})
        try:
            self._openai = openai.OpenAI(
                base_url=address, api_key="none", max_retries=_RETRIES, timeout=_TIMEOUT, http_client=http
            )
            url = self._openai.base_url
        except Exception:  # the type belongs to whichever HTTP library the package uses
            url = None
        if not (url and url.scheme in ("http", "https") and url.host):
            raise InputError("Cannot read the endpoint's address. Write it whole, as in http://localhost:11434/v1")
        self._openai.base_url = url.copy_with(userinfo=b"")  # the HTTP library logs each address that it calls
        self.url = str(self._openai.base_url)
        self.name = f"{endpoint.model} at {self.url}"
        self._is_openai = url.scheme == "https" and not url.port and f".{url.host}".endswith(".api.openai.com")
        self._authorization = ""
        if key_env or self._is_openai:
            self._authorization = f"Bearer {_key_in(key_env or 'OPENAI_API_KEY', key_option)}"
        elif url.userinfo:
            self._authorization = f"Basic {b64encode(f'{url.username}:{url.password}'.encode()).decode()}"
        self._secrets = [self._authorization.partition(" ")[2], url.password or url.username]  # to hide in messages

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yield `function(item)` for each item, in order, with several under way at once.

        Requests go singly until one is answered, so that a wrong key or a refused field costs only one. The threads
        are daemons, so that an endpoint that hangs does not keep the process alive.
        """
        running = deque[Future[R]]()
        for item in items:
            stop_if_cancelled()
            running.append(Future())
            Thread(target=_run_into, args=(running[-1], function, item), daemon=True).start()
            if len(running) == self._at_once or not self._has_answered:
                yield running.popleft().result()
        yield from (future.result() for future in running)

    def ask(self, prompt: str | Sequence[tuple[str, str]], **fields: Any) -> Reply:
        """Return the continuation of a text, or the answer to messages, each a role and its content.

        A model that is given `max_tokens` is asked not to think. If it still does, it gets room for that.
        """
        body: Fields = {"prompt": prompt}
        if not isinstance(prompt, str):
            body = {"messages": [{"role": role, "content": text} for role, text in prompt]}
            if "max_tokens" in fields:
                fields["reasoning_effort"] = "none"
        thinking_tokens = self._thinking_tokens
        reply = self._send(body, fields, thinking_tokens)
        if reply.has_thought:
            self._thinking_tokens = _THINKING_TOKENS
            if not thinking_tokens and (reply.is_cut or not reply.text.strip()):
                reply = self._send(body, fields, _THINKING_TOKENS)
        if reply.has_thought and not reply.text.strip():
            raise RefusalError(f"{self.name} only thought, and gave no answer.")
        return reply

    def _send(self, body: Fields, fields: Fields, thinking_tokens: int) -> Reply:
        """Post a request, and post it again without the fields that a refusal names."""
        import openai

        route = "/completions" if "prompt" in body else "/chat/completions"
        refused = set(self.refused)
        while True:
            sent = _accepted(fields, refused, thinking_tokens)
            try:
                with self._slots:
                    answer = self._openai.post(route, body={"model": self._model, **body, **sent}, cast_to=object)
                # Only an answer shows that those fields were at fault. A run never goes on without its limit of tokens.
                self.refused |= refused - {"max_completion_tokens"}
                self._has_answered = True
                return self._read(answer)
            except openai.APIStatusError as error:
                blamed = _refused_fields(error, sent) - refused
                if "prompt" in body:  # this route has no other name for the limit, and would fall back on 16 tokens
                    blamed.discard("max_tokens")
                if not blamed:
                    raise self._failure(error) from None
                refused |= blamed
            except openai.APIConnectionError as error:
                raise self._failure(error) from None
            except RefusalError:
                raise
            except (openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError):
                raise AnswerError(f"{self.name} did not answer as an OpenAI-compatible endpoint does.") from None

    def _read(self, answer: Any) -> Reply:
        """Read the JSON of a completion or a chat completion, and separate the text from any thought."""
        choice = answer["choices"][0]
        message = choice.get("message") or {"content": choice["text"]}
        content = message.get("content") or ""
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        refusal = next(filter(None, (part.get("refusal") for part in [message, *parts])), None)
        ending = choice.get("finish_reason")
        if refusal or ending not in _FINISHED:
            raise RefusalError(f"{self.name} gave no whole answer: {self._quoted(refusal or ending)}")
        text = "".join(part["text"] for part in parts if part["type"] == "text")
        inline = _THOUGHT.match(text)
        thought = message.get("reasoning") or message.get("reasoning_content") or (inline and (inline[1] or inline[2]))
        is_cut = ending == "length"
        has_thought = bool(str(thought or "").strip()) or (is_cut and not text)  # OpenAI never shows the thought
        tokens = (choice.get("logprobs") or {}).get("content") or []
        logprobs = []
        for token in tokens:
            likeliest = {other["token"]: other["logprob"] for other in token.get("top_logprobs") or []}
            logprobs.append((token["token"], likeliest))
        return Reply(text[inline.end() :] if inline else text, is_cut, has_thought, logprobs)

    def _failure(self, error: Any) -> EndpointError:
        """Return the error to raise. A plain `EndpointError` would recur in every request, and a subclass may not."""
        status = getattr(error, "status_code", None)
        cause = self._quoted(error)
        if status == 401:  # its message often quotes a part of the key
            return EndpointError(f"Cannot use {self.name}: status 401. Name a valid key with {self._key_option}.")
        if status in (403, 404, 502, 504) or re.search("Connect|Timeout", type(error.__cause__).__name__):
            return EndpointError(f"Cannot use {self.name}: {cause} Check the address, the model's name and the key.")
        return (RefusalError if status in _BAD_REQUEST else AnswerError)(f"{self.name} gave no answer: {cause}")

    def _quoted(self, said: object) -> str:
        """Return the endpoint's words for a message, without the key or the password."""
        text = first_line(said)
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "***")
        return text

    def _set_headers(self, request: Any) -> None:
        """Withhold from other hosts what the openai package takes from the environment, such as the project."""
        if not self._is_openai:
            for name in {*request.headers} - _PLAIN_HEADERS:
                del request.headers[name]
        if self._authorization:
            request.headers["Authorization"] = self._authorization


def _accepted(fields: Fields, refused: set[str], thinking_tokens: int) -> Fields:
    """Return the fields in the form that the endpoint takes, with `thinking_tokens` added to the limit."""
    sent = dict(fields)
    if "max_tokens" in sent:
        limit_field = "max_completion_tokens" if "max_tokens" in refused else "max_tokens"
        sent[limit_field] = fields["max_tokens"] + thinking_tokens
    if sent.get("logprobs") and "logprobs" not in refused:
        sent["top_logprobs"] = 5
    if thinking_tokens:
        sent.pop("stop", None)  # which would end the thought
    return {name: value for name, value in sent.items() if name not in refused}


def _refused_fields(error: Any, sent: Fields) -> set[str]:
    """Return the fields that a refusal names. If it names none, return those that no answer depends on."""
    if error.status_code not in (*_BAD_REQUEST, 403):
        return set()
    said = error.param if str(error.param) in sent else error.response.text.lower()
    return {name for name in sent if name in said} or sent.keys() & {"logprobs", "reasoning_effort"}


def _run_into(future: Future[R], function: Callable[[T], R], item: T) -> None:
    try:
        future.set_result(function(item))
    except BaseException as error:
        future.set_exception(error)


def _key_in(variable: str, key_option: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key and key.isascii() and key.isprintable()):  # an HTTP library's own complaint would quote it
        raise InputError(
            f"The environment variable {variable} holds no API key. Set it, or name another with {key_option}."
        )
    return key
