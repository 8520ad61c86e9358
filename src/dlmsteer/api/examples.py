"""Having a chat model write the texts that `fit` counts, where there is no corpus."""

import math
import re
from collections.abc import Iterable, Mapping
from itertools import cycle, product
from pathlib import Path

from dlmsteer.api.model import Model
from dlmsteer.api.remote import RemoteModel
from dlmsteer.engine.runner import Runner
from dlmsteer.errors import InputError
from dlmsteer.models.endpoints import parse_endpoint
from dlmsteer.names import fold
from dlmsteer.options.records import listed
from dlmsteer.options.tasks import GenerateOptions
from dlmsteer.rewriting.chats.base import Chat
from dlmsteer.rewriting.chats.local import LocalChat
from dlmsteer.rewriting.chats.remote import RemoteChat
from dlmsteer.steering.prompt import described
from dlmsteer.styles.style import Style
from dlmsteer.tasks.helpers import Helpers
from dlmsteer.tasks.results import Request, Result

Styles = str | Iterable[str] | Mapping[str, str]

PLAIN = "plain"  # the class that a lone style is set against
_LINES = 8  # in one answer. Asked for several at once, a model makes them differ
_LINE_CHARACTERS = 30  # a chat is given about half as many tokens
_TEMPERATURE = 0.9
_SYSTEM = "You write example sentences. Put each on a line of its own, and write nothing else."
_REQUEST = "Write {count} different sentences of at most 12 words about {subject}. Their style is: {style}."
# Every class is written about the same subjects, so that the counts differ by style and not by topic.
_SUBJECTS = """a meal, a film, a day at work, a train journey, a neighbour, a new phone, a hotel, a football match,
a book, a visit to the doctor, the city council, a school, a shop, a holiday, a flat, a concert, a delivery, a meeting,
a car, a plan, the weather, a bank, a website, a family party, a park, a colleague, a piece of research, an election,
a repair, a museum, a pair of shoes, a phone call, a game, a village, a job interview, a law, a pet, a bill, a speech,
a weekend"""
_LIST_MARK = re.compile(r"^\s*(?:\d+[.)]|[-*•])\s+")


def styles_of(given: Styles) -> dict[str, Style]:
    """Read a mapping, or texts such as "warm=kind and caring". A text with no name is its own."""
    if isinstance(given, Mapping):
        pairs = [(str(name), str(text)) for name, text in given.items()]
    else:
        pairs = [(name, text if mark else name) for name, mark, text in (each.partition("=") for each in listed(given))]
    styles = {name.strip(): described(text).asked for name, text in pairs}
    if len(styles) == 1:
        styles.setdefault(PLAIN, Style(description="plain, neutral and matter-of-fact"))
    if len({*map(fold, styles)}) < max(2, len(pairs)) or not all(styles) or any("@" in name for name in styles):
        raise InputError("Give each style a name of its own, with no @ in it, as in --style 'warm=kind and caring'.")
    return styles


def writer(drafter: Model | str, key_env: str | None) -> Chat:
    name = drafter.name if isinstance(drafter, Model) else drafter
    endpoint = drafter.endpoint if isinstance(drafter, RemoteModel) else parse_endpoint(name)
    if endpoint:
        return RemoteChat(endpoint, key_env)
    backbone = drafter._backbone if isinstance(drafter, Model) else Helpers(None).chat("drafter", name)
    if not (backbone and backbone.vocabulary.has_chat_template):
        raise InputError(f"A chat model must write the texts of a style, and {name} is none. Choose another --drafter.")
    return LocalChat(Runner(backbone), GenerateOptions())


def public_name(drafter: Model | str) -> str:
    """A file that is passed on gives away no address and no folder."""
    name = drafter.name if isinstance(drafter, Model) else drafter
    if endpoint := parse_endpoint(name):
        return endpoint.model
    return Path(name).resolve().name if Path(name).is_dir() else name


def write_examples(styles: Mapping[str, Style], chat: Chat, texts: int, seed: int) -> dict[str, list[str]]:
    """Return up to so many different `texts` for each class."""
    subjects = cycle(each.strip() for each in _SUBJECTS.split(","))
    asked = list(product([next(subjects) for _ in range(math.ceil(texts / _LINES))], styles))
    requests = [
        Request(
            _REQUEST.format(count=_LINES, subject=subject, style=styles[name].description),
            seed=seed,
            index=index,
            length=_LINES * _LINE_CHARACTERS,
            history=[("system", _SYSTEM)],
        )
        for index, (subject, name) in enumerate(asked)
    ]
    results, writing = list[Result](), chat.write(requests, _TEMPERATURE)
    try:
        while True:
            next(writing)
    except StopIteration as end:
        results = end.value
    if len(errors := [each.error for each in results if each.error]) > len(results) / 2:
        raise InputError(f"The drafter wrote too few texts. {errors[0]}")
    found: dict[str, list[str]] = {name: [] for name in styles}
    for (_, name), result in zip(asked, results, strict=True):
        found[name] += _lines(result)
    if empty := [name for name, lines in found.items() if not lines]:
        raise InputError(f"The drafter wrote no text for {empty[0]!r}. Reword that style, or choose another --drafter.")
    return {name: list(dict.fromkeys(lines))[:texts] for name, lines in found.items()}


def _lines(result: Result) -> list[str]:
    """Leave out numbering, a line that announces the others, and a last one that was cut off."""
    lines = [_LIST_MARK.sub("", line).strip().strip('"“”') for line in (result.text or "").splitlines()]
    lines = lines[:-1] if result.finish_reason == "length" and len(lines) > 1 else lines
    return [line for line in lines if any(map(str.isalpha, line)) and not line.endswith(":")]
