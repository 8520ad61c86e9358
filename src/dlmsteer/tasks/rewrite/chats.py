"""A chat model that writes drafts and answers yes-or-no questions, on this machine or behind an endpoint."""

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from rapidfuzz.distance import Prefix
from torch import Tensor

from dlmsteer.digests import digest
from dlmsteer.engine.runner import Blanks, Runner
from dlmsteer.errors import AnswerError, InputError
from dlmsteer.memory import release_free_memory
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.endpoints import Client, Reply
from dlmsteer.names import Endpoint
from dlmsteer.options import GenerateOptions
from dlmsteer.tasks.base import Event, Request, Result, result_of
from dlmsteer.tasks.continuing import Generation
from dlmsteer.tasks.helpers import writer_name

T = TypeVar("T")
Turns = tuple[tuple[str, str], ...]  # the role and content of each message
Answers = Sequence[float] | InputError  # for each blank of a form, the log-odds of Yes over No

_ASSUMED_LOG_ODDS = 4.0  # of a Yes from an endpoint that gives no log-probabilities
_SPARE_TOKENS = 256  # an endpoint may write so many tokens, plus one for each character of the source
# A Yes or No that no word follows. It is an answer only with a `start`, as in "Yes." or "Same meaning: no".
_YES_OR_NO = re.compile(r"(?P<start>^\W*|:\W*)?\b(?P<word>yes|no)\b(?![ /-]?\w)", re.IGNORECASE | re.MULTILINE)


class Form(NamedTuple):
    """Yes-or-no questions about one text, which a model answers in one reply: a line for each blank."""

    history: Turns  # the system message, and worked examples
    blanks: Sequence[str] = ("",)  # the label before each Yes or No in the reply. A single blank needs none
    lead: str = ""  # how the message about every text begins, which is the end of their shared prefix
    is_builtin: bool = True  # whether its history and lead hold none of a user's words, and so may be cached on disk


class LocalChat:
    """A chat model on this machine, causal or diffusion, whose logits can be steered and read."""

    def __init__(self, runner: Runner, options: GenerateOptions) -> None:
        self.runner = replace(runner, trace=True)  # a result's trace is made of its chosen drafts'
        self.options = options
        self.backbone = runner.backbone
        self.digest = runner.backbone.digest
        self.name = writer_name(runner.backbone)

    def cache_prefix(self, history: Turns, lead: str) -> None:
        """Get ready for prompts that begin so. The prefix may be cached on disk, so it must hold no user's text."""
        (_, system), *examples = history
        tokens = self.backbone.vocabulary.encode_chat(lead, system, examples)
        self.backbone.public_prompts.add(tuple(tokens))
        self.backbone.expect(tokens)

    def write(self, requests: Sequence[Request], temperature: float) -> Generator[Event, None, list[Result]]:
        """Return an answer to each request. Meanwhile, yield the tokens so far, with no text, to show progress."""
        defaults = {"floor": 0.0, **self.backbone.rounding}  # with no floor, steering may favour an unlikely token
        writer = Generation(self.runner, self.options.replace(temperature=temperature), defaults)
        requests = [replace(request, length=self._max_tokens(request)) for request in requests]
        results = {}
        for request, event in writer.answer(requests):
            if event.tokens:
                yield replace(event, text="", result=None)
            if event.result:
                results[id(request)] = event.result
        release_free_memory()
        return [results[id(request)] for request in requests]

    def _max_tokens(self, request: Request) -> int | None:
        """Size an answer by the text that it rewrites. None leaves its length to the settings."""
        if "max_new_tokens" in self.options.given or request.source is None:
            return None
        return room_for_rewrite(request.source, self.backbone)

    def read(self, form: Form, questions: Sequence[str]) -> list[Answers]:
        """Fill in the form for each question, from the logits of Yes and No at its blanks in one forward pass."""
        vocabulary = self.backbone.vocabulary
        (_, system), *examples = form.history
        prefix = vocabulary.encode_chat(form.lead, system, examples)
        if form.is_builtin:
            self.backbone.public_prompts.add(tuple(prefix))
        space = " " if form.blanks[0] else ""
        spellings = vocabulary.encode_all([f"{space}Yes", f"{space}No"])
        yes, no = (tokens[Prefix.similarity(*spellings)] for tokens in spellings)  # the first tokens that differ
        reply, offsets = self._filled_reply(form, yes)

        inputs = []
        for question in questions:
            prompt = vocabulary.encode_chat(question, system, examples)
            positions = [len(prompt) + offset for offset in offsets]
            inputs.append(Blanks([*prompt, *reply], positions, shared=Prefix.similarity(prompt, prefix)))
        answers: list[Answers] = read_blanks(self.runner, inputs, lambda z: (z[:, yes] - z[:, no]).tolist())
        release_free_memory()
        return answers

    def _filled_reply(self, form: Form, yes: int) -> tuple[list[int], list[int]]:
        """Return a filled form's tokens, and each blank's offset. A causal model sees Yes in earlier blanks."""
        vocabulary = self.backbone.vocabulary
        tokens: list[int] = []
        offsets = []
        for blank in form.blanks:
            tokens += vocabulary.encode(f"\n{blank}" if tokens else blank)
            offsets.append(len(tokens))
            tokens.append(yes)
        if not self.backbone.block:  # bidirectional: with no end token to see, it would predict one at the last blank
            ending = vocabulary.end_of_turn
            tokens += vocabulary.encode(ending.text) if ending.token is None else [ending.token]
        return tokens, offsets


def read_blanks(runner: Runner, inputs: Sequence[Blanks], answer: Callable[[Tensor], T]) -> list[T | InputError]:
    """Return the `answer` that each input's logits [blanks, outputs] give, or an error if it is too long to read."""
    backbone = runner.backbone
    too_long = InputError(f"The text is too long for {writer_name(backbone)} to read.")
    answers: list[T | InputError] = [too_long] * len(inputs)
    fitting = [number for number, blanks in enumerate(inputs) if len(blanks.tokens) <= backbone.window]
    for index, logits in runner.fill([inputs[number] for number in fitting]):
        answers[fitting[index]] = answer(logits)
    return answers


def room_for_rewrite(source: str, backbone: Backbone) -> int:
    """Return how many tokens a rewrite may take: fewer for a bidirectional model (no `block`), which fills its room."""
    tokens = len(backbone.vocabulary.encode(source))
    return 2 * tokens + 40 if backbone.block else int(1.4 * tokens) + 8


class RemoteChat:
    """A chat model behind an OpenAI-compatible endpoint, such as Ollama, vLLM or llama.cpp. It cannot be steered."""

    def __init__(self, endpoint: Endpoint, key_env: str | None) -> None:
        self._client = Client(endpoint, key_env, "--key-env")  # the flag that its messages name
        self.digest = digest(endpoint.model, self._client.url)
        self.name = endpoint.model

    def write(self, requests: Sequence[Request], temperature: float) -> Generator[Event, None, list[Result]]:
        """Answer each request, and yield an empty event as each one ends, so that the caller can cancel."""

        def answer(request: Request) -> Result:
            messages = (*request.history, ("user", request.text))
            max_tokens = (request.length or 0) + _SPARE_TOKENS  # the drafter sets `length` in characters
            seed = int(digest(request.noise), 16) % 2**31
            try:
                reply = self._client.ask(messages, temperature=temperature, max_tokens=max_tokens, seed=seed)
            except AnswerError as error:
                return result_of(request, "chat", None, "error", error=str(error))
            return result_of(request, "chat", reply.text.strip(), "length" if reply.is_cut else "stop")

        results = []
        for result in self._client.map(answer, requests):
            results.append(result)
            yield Event(index=result.index, sample=result.sample)
        return results

    def read(self, form: Form, questions: Sequence[str]) -> list[Answers]:
        """Fill in the form for each question. A reply that is cut off or unclear gives an error in place of answers."""

        def answer(question: str) -> Answers:
            messages = (*form.history, ("user", question))
            try:
                reply = self._client.ask(messages, temperature=0, max_tokens=_SPARE_TOKENS, logprobs=True)
            except AnswerError as error:
                return error
            matches = list(_YES_OR_NO.finditer(reply.text))
            label_offsets = [reply.text.find(blank) for blank in form.blanks]
            is_in_order = len(matches) == len(form.blanks) and label_offsets == sorted(label_offsets)
            if reply.is_cut or not is_in_order or any(match["start"] is None for match in matches):
                return AnswerError(f"{self._client.name} gave no whole answer of Yes or No.")
            return _log_odds(reply, [match["word"].lower() for match in matches])

        return list(self._client.map(answer, questions))


def _log_odds(reply: Reply, words: list[str]) -> list[float]:
    """Return the log-odds of Yes over No at each "yes" or "no" in `words`, from the reply's top log-probabilities."""
    listed = [(_word(token), top) for token, top in reply.logprobs if len(top) > 1 and _word(token) in ("yes", "no")]
    if [word for word, _ in listed] != words:  # the endpoint gave none, or they cannot be matched to the answers
        return [_ASSUMED_LOG_ODDS if word == "yes" else -_ASSUMED_LOG_ODDS for word in words]
    return [_log_prob("yes", top) - _log_prob("no", top) for _, top in listed]


def _log_prob(word: str, top: Mapping[str, float]) -> float:
    """Return the log-probability of a word's likeliest spelling in `top`, or else the lowest there, which bounds it."""
    return max((log_prob for token, log_prob in top.items() if _word(token) == word), default=min(top.values()))


def _word(token: str) -> str:
    return token.strip().lower()


Chat = LocalChat | RemoteChat
