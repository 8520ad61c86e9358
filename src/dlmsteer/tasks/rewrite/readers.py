"""Who answers the checks' questions: a diffusion model on the topics that it was taught, and else a chat model."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dlmsteer.attributes.style import Style
from dlmsteer.engine.runner import Blanks, Runner
from dlmsteer.errors import InputError
from dlmsteer.models import marks
from dlmsteer.models.families.rewriter import Rewriter
from dlmsteer.tasks.rewrite import prompts
from dlmsteer.tasks.rewrite.chats import Chat, read_blanks

Answer = Mapping[str, float] | InputError  # the log-odds of passing, by topic. That of a `Style` is called "style"


class Comparison(NamedTuple):
    """The question whether a rewrite is well formed, and says what its source does."""

    reverses: bool  # whether it may reverse the source's opinion


class Reader:
    """Answers questions, and remembers the answers. A question is a `Style` or a `Comparison`, with its subject."""

    def __init__(self, taught: Sequence[Runner], chat: Callable[[], Chat | None]) -> None:
        """`taught` has rewriters, the preferred one first. `chat` is called only when none of them can answer."""
        self._taught: dict[str, tuple[Runner, list[str]]] = {}  # by topic: who judges it, and all of that one's topics
        for runner in reversed(taught):
            if isinstance(runner.backbone, Rewriter) and runner.backbone.head:
                topics = list(runner.backbone.head)
                self._taught |= dict.fromkeys(topics, (replace(runner, backbone=runner.backbone.marker), topics))
        self._chat = chat
        self._answers: dict[tuple[Any, Any], Answer] = {}

    def was_taught(self, question: Style | Comparison) -> bool:
        return _topics(question).keys() <= self._taught.keys()

    def can_answer(self, question: Style | Comparison) -> bool:
        return self.was_taught(question) or self._chat() is not None

    def ask(self, asked: Sequence[tuple[Style, str] | tuple[Comparison, tuple[str, str]]]) -> list[Answer]:
        """Answer each question about its text, or about its source and rewrite. Those of one kind share a batch."""
        new = defaultdict[Any, list[Any]](list)
        for question, subject in dict.fromkeys(asked):
            if (question, subject) not in self._answers:
                new[question].append(subject)
        for question, subjects in new.items():
            answers = (self._by_marks if self.was_taught(question) else self._by_chat)(question, subjects)
            self._answers.update(
                ((question, subject), answer) for subject, answer in zip(subjects, answers, strict=True)
            )
        return [self._answers[key] for key in asked]

    def _by_marks(self, question: Style | Comparison, subjects: list[Any]) -> list[Answer]:
        names = _topics(question)
        runner, topics = self._taught[next(iter(names))]
        inputs = []
        for subject in subjects:
            if isinstance(question, Style):
                reading = marks.alone(subject)
            else:
                reading = marks.beside(subject[0], subject[1], question.reverses)
            tokens = marks.encode(reading, runner.backbone.vocabulary)
            inputs.append(Blanks(tokens, range(len(tokens)), are_masked=False))

        def answer(marked: Any) -> Answer:
            log_odds = dict(zip(topics, marks.log_odds_of_passing(marked).tolist(), strict=True))
            return {name: log_odds[topic] for topic, name in names.items()}

        return read_blanks(runner, inputs, answer)

    def _by_chat(self, question: Style | Comparison, subjects: list[Any]) -> list[Answer]:
        chat = self._chat()
        assert chat
        if isinstance(question, Style):
            names = ["style"]
            filled = chat.read(*prompts.style_form(question, subjects))
        else:
            names = ["same", "fluent"]
            filled = chat.read(*prompts.comparison_form(question.reverses, subjects))
        return [form if isinstance(form, InputError) else dict(zip(names, form, strict=True)) for form in filled]


def _topics(question: Style | Comparison) -> dict[str, str]:
    """Return the topics of a rewriter that answer a question, each with its name in the answer."""
    return {question.topic: "style"} if isinstance(question, Style) else {topic: topic for topic in marks.COMPARISONS}
