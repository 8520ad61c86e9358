"""A chat model on this machine, causal or diffusion, whose logits we can steer and read."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from rapidfuzz.distance import Prefix

from dlmsteer.engine.probe import Blanks
from dlmsteer.engine.runner import Runner
from dlmsteer.errors import InputError
from dlmsteer.memory import release_free_memory
from dlmsteer.models.backbone import Backbone
from dlmsteer.options.tasks import GenerateOptions
from dlmsteer.tasks.generate.continuing import Generation
from dlmsteer.tasks.results import Event, Request, Result
from dlmsteer.tasks.rewrite.chats.base import Answers
from dlmsteer.tasks.rewrite.prompts import Form, Turns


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
        writer = Generation(self.runner, self.options.replace(temperature=temperature), None, defaults)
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
