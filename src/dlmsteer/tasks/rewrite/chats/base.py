"""The one shape in which a chat model is called, wherever it runs."""

from collections.abc import Generator, Sequence
from typing import Protocol

from dlmsteer.errors import InputError
from dlmsteer.tasks.results import Event, Request, Result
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
