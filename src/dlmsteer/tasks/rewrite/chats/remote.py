"""A chat model behind an OpenAI-compatible endpoint, such as Ollama, vLLM or llama.cpp. It cannot be steered."""

import re
from collections.abc import Generator, Sequence

from dlmsteer.digests import digest
from dlmsteer.errors import AnswerError
from dlmsteer.models.endpoints import Client, Reply
from dlmsteer.names import Endpoint
from dlmsteer.tasks.results import Event, Request, Result, result_of
from dlmsteer.tasks.rewrite.chats.base import Answers, Chat
from dlmsteer.tasks.rewrite.prompts import Form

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
