"""The one shape in which a chat model is called, wherever it runs."""

import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from rapidfuzz.distance import Prefix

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
from dlmsteer.tasks.rewrite.prompts import Form, Turns

Answers = Sequence[float] | InputError  # for each blank, the log-odds of Yes over No


class Chat(Protocol):
    digest: str  # what a run knows it by

    def expect(self, history: Turns, lead: str) -> None:
        """Get ready for requests that begin so. They hold none of the user's texts."""
        return

    def write(self, requests: Sequence[Request], temperature: float) -> Generator[Event, None, list[Result]]:
        """Answer each request, and yield the text as it is written where that is possible."""

    def read(self, form: Form, questions: Sequence[str]) -> list[Answers]:
        """Fill in the form for each question. One that fails has its error in place of answers."""


# A chat model on this machine, causal or diffusion, whose logits we can steer and read.


@dataclass
class LocalChat:
    runner: Runner  # which traces, since a draft's own probabilities count in its verdict
    options: GenerateOptions  # the user's settings, if they are meant for this model

    def __post_init__(self) -> None:
        self.digest = self.runner.backbone.digest

    def expect(self, history: Turns, lead: str) -> None:
        backbone = self.runner.backbone
        tokens = backbone.vocabulary.encode_chat(lead, history[0][1], history[1:])
        backbone.public_prompts.add(tuple(tokens))
        backbone.expect(tokens)

    def write(self, requests: Sequence[Request], temperature: float) -> Generator[Event, None, list[Result]]:
        defaults = {"floor": 0.0, **self.runner.backbone.rounding}
        writer = Generation(self.runner, self.options.replace(temperature=temperature), defaults)
        sized = [replace(each, length=self._length(each)) for each in requests]
        results = {}
        for request, event in writer.answer(sized):
            if event.tokens:
                yield replace(event, text="", result=None)
            if event.result:
                results[id(request)] = event.result
        release_free_memory()
        return [results[id(request)] for request in sized]

    def read(self, form: Form, questions: Sequence[str]) -> list[Answers]:
        """One pass reads all blanks of a form. A causal model reads each as if Yes stood in those before it."""
        backbone, vocabulary = self.runner.backbone, self.runner.backbone.vocabulary
        (_, system), *examples = form.history
        lead, *prompts = (vocabulary.encode_chat(question, system, examples) for question in (form.lead, *questions))
        if form.is_builtin:
            backbone.public_prompts.add(tuple(lead))
        lines, places, choices = [], [], self._spellings[" " if form.blanks[0] else ""]
        for number, blank in enumerate(form.blanks):
            lines += [*vocabulary.encode("\n" * bool(number) + blank), choices[0]]
            places.append(len(lines) - 1)
        if not backbone.block:  # a two-way model has learnt to put its end token last, which would be the last blank
            ending = vocabulary.end_of_turn
            lines += vocabulary.encode(ending.text) if ending.token is None else [ending.token]
        fitting = [number for number, prompt in enumerate(prompts) if len(prompt) + len(lines) <= backbone.window]
        asked = [
            Blanks([*prompt, *lines], [len(prompt) + place for place in places], Prefix.similarity(prompt, lead))
            for prompt in map(prompts.__getitem__, fitting)
        ]
        answers: list[Answers] = [InputError(f"The text is too long for {vocabulary.name} to read.")] * len(prompts)
        for number, log_probs in self.runner.fill(asked):
            answers[fitting[number]] = (log_probs[:, choices[0]] - log_probs[:, choices[1]]).tolist()
        release_free_memory()
        return answers

    @cached_property
    def _spellings(self) -> dict[str, list[int]]:
        """The first tokens in which Yes and No differ, by what stands before them."""
        found = {
            space: self.runner.backbone.vocabulary.encode_all([f"{space}Yes", f"{space}No"]) for space in ("", " ")
        }
        return {space: [ids[Prefix.similarity(*pair)] for ids in pair] for space, pair in found.items()}

    def _length(self, request: Request) -> int | None:
        if "max_new_tokens" in self.options.given or request.source is None:
            return None
        return room_for_rewrite(request.source, self.runner.backbone)


def room_for_rewrite(source: str, backbone: Backbone) -> int:
    """Return how many tokens a rewrite may take. A model that sees its whole canvas would fill a long one."""
    tokens = len(backbone.vocabulary.encode(source))
    return 2 * tokens + 40 if backbone.block else int(1.4 * tokens) + 8


# A chat model behind an OpenAI-compatible endpoint, such as Ollama, vLLM or llama.cpp. It cannot be steered.

_SURE = 4.0  # the log-odds of a plain Yes, from an endpoint that gives no log-probabilities
_ROOM = 256  # tokens, over the characters of a source
# A Yes or No that no word follows. It is an answer only at the start of a line, or after a label.
_YES_OR_NO = re.compile(r"(^\W*|:\W*)?\b(yes|no)\b(?![ /-]?\w)", re.IGNORECASE | re.MULTILINE)


class RemoteChat(Chat):
    def __init__(self, endpoint: Endpoint, key_env: str | None) -> None:
        self._client = Client(endpoint, key_env, "--key-env")
        self.digest = digest(endpoint.model, self._client.url)

    def write(self, requests: Sequence[Request], temperature: float) -> Generator[Event, None, list[Result]]:
        def answer(request: Request) -> Result:
            fields = {"max_tokens": (request.length or 0) + _ROOM, "seed": int(digest(request.noise), 16) % 2**31}
            try:
                reply = self._client.ask((*request.history, ("user", request.text)), temperature=temperature, **fields)
            except AnswerError as error:
                return result_of(request, "chat", None, "error", error=str(error))
            return result_of(request, "chat", reply.text.strip(), "length" if reply.is_cut else "stop")

        results = []
        for result in self._client.map(answer, requests):
            results.append(result)
            yield Event(index=result.index, sample=result.sample)
        return results

    def read(self, form: Form, questions: Sequence[str]) -> list[Answers]:
        def answer(question: str) -> Answers:
            messages = (*form.history, ("user", question))
            try:
                reply = self._client.ask(messages, temperature=0, max_tokens=_ROOM, logprobs=True)
            except AnswerError as error:
                return error
            found = list(_YES_OR_NO.finditer(reply.text))
            labels = [reply.text.find(blank) for blank in form.blanks]
            is_clear = len(found) == len(labels) and labels == sorted(labels) and None not in [m[1] for m in found]
            if reply.is_cut or not is_clear:
                return AnswerError(f"{self._client.name} gave no whole answer of Yes or No.")
            return _log_odds(reply, [match[2].lower() for match in found])

        return list(self._client.map(answer, questions))


def _log_odds(reply: Reply, answers: Sequence[str]) -> list[float]:
    """Return the log-odds of each answer. A word that is not listed is at most as likely as the last one that is."""
    tokens = [(token.strip().lower(), top) for token, top in reply.logprobs if len(top) > 1]
    tokens = [(word, top) for word, top in tokens if word in ("yes", "no")]
    if [word for word, _ in tokens] != answers:
        return [_SURE if word == "yes" else -_SURE for word in answers]
    log_odds = []
    for _, top in tokens:
        best = {token.strip().lower(): top[token] for token in sorted(top, key=top.__getitem__)}
        log_odds.append(best.get("yes", min(top.values())) - best.get("no", min(top.values())))
    return log_odds
