"""The reader's answers. Several checks go by the same ones, so each question is asked once."""

from collections.abc import Callable, Sequence
from pathlib import Path

from dlmsteer.attributes.style import Style, read_styles
from dlmsteer.tasks.rewrite import prompts
from dlmsteer.tasks.rewrite.chats.base import Answers, Chat
from dlmsteer.tasks.rewrite.checks.base import Pair
from dlmsteer.tasks.rewrite.prompts import Form

QUESTIONS = read_styles(Path(__file__).with_name("questions.toml"))


class Reader:
    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self._known: dict[object, Answers] = {}

    def styles(self, asked: Sequence[tuple[Style, str]]) -> list[Answers]:
        """Is each text in its style?"""
        return self._answers(prompts.style_form, asked)

    def pairs(self, pairs: Sequence[Pair]) -> list[Answers]:
        """Does each rewrite keep the meaning, and is it well written?"""
        return self._answers(prompts.pair_form, [(each.target.reverses, (each.source, each.text)) for each in pairs])

    def _answers(self, form_of: Callable[..., tuple[Form, list[str]]], asked: Sequence[tuple]) -> list[Answers]:
        """Each of `asked` is a kind, which decides the form, and what the form is filled in for."""
        new = [each for each in dict.fromkeys(asked) if each not in self._known]
        for kind in dict.fromkeys(kind for kind, _ in new):
            own = [each for each in new if each[0] == kind]
            self._known.update(zip(own, self.chat.read(*form_of(kind, [item for _, item in own])), strict=True))
        return [self._known[each] for each in asked]
