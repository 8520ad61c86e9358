"""A style, as data: how to ask for it, and how to tell whether a text has it."""

import tomllib
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from dlmsteer.config import Record
from dlmsteer.defaults import BUILTINS
from dlmsteer.errors import InputError
from dlmsteer.io.disk import read_text
from dlmsteer.names import choose, fold

BUILTIN_FOLDER = Path(__file__).parent / "builtin"


class Style(Record):
    description: str  # it completes "a style that is…"
    advice: str = ""  # what else the model that drafts a rewrite should know
    examples: tuple[tuple[str, str], ...] = ()  # texts, each with its rewrite
    pointless: tuple[str, ...] = ()  # texts that have nothing to keep once they are in this style
    drops: bool = False  # whether a rewrite is meant to leave things out, such as insults
    reverses: bool = False  # whether a rewrite may reverse a text's opinion
    question: str | None = None  # for the reader, the chat model that judges a text. Yes means on target
    yes: tuple[str, ...] = ()  # texts that show the reader each answer. With none, the examples do
    no: tuple[str, ...] = ()
    grade: tuple[float, float] | None = None  # a span of reading grades, which is measured in place of the question
    instruction: str | None = None  # for generating with a chat model
    prefix: str | None = None  # for a model that only continues text: it describes or sets the tone of what follows
    preface: str | None = None  # texts in the style, which replace the prefix when a score table steers too
    # How a built-in style stands with the diffusion editor. These are never stored.
    taught_as: str = Field(default="", exclude=True)  # the name by which it drafts this style
    judged_as: str = Field(default="", exclude=True)  # and by which it is asked whether a text has it
    needs_chat: bool = Field(default=False, exclude=True)  # whether a chat model drafts too, since it does better

    @property
    def taught_name(self) -> str:
        """What a rewriter would call it."""
        return self.taught_as or fold(self.description)

    @property
    def topic(self) -> str:
        """What a rewriter would be asked, to learn whether a text has it."""
        return self.judged_as or fold(self.description)

    @property
    def is_builtin(self) -> bool:
        """Whether it holds none of a user's words, so that what is derived from it may be cached on disk."""
        return any(self in builtin_styles(attribute).values() for attribute in BUILTINS)


@cache
def builtin_styles(attribute: str) -> Mapping[str, Style]:
    return read_styles(BUILTIN_FOLDER / f"{attribute}.toml")


def read_styles(path: Path) -> dict[str, Style]:
    """Read a TOML table for each class. One with `like = "politeness=polite"` starts from that built-in style."""
    try:
        return {name: _style(**keys) for name, keys in tomllib.loads(read_text(path)).items()}
    except (tomllib.TOMLDecodeError, InputError, TypeError) as error:
        raise InputError(f"Cannot read the styles in {path}: {error}") from None


def _style(like: str | None = None, **keys: Any) -> Style:
    if like is None:
        return Style(**keys)
    attribute, _, label = like.partition("=")
    styles = builtin_styles(choose(attribute, BUILTINS, "attribute"))
    return Style(**dict(styles[choose(label, styles, "class")].replace(judged_as="")) | keys)


def style_named(label: str, classes: Iterable[str] = ()) -> Style:
    """Return `label`'s style in a built-in attribute that has all the `classes` too, or else one of just that name."""
    names = set(map(fold, [label, *classes]))
    for attribute in BUILTINS:
        styles = {fold(name): style for name, style in builtin_styles(attribute).items()}
        if names <= styles.keys():
            return styles[fold(label)]
    return Style(description=label)


class Wording(NamedTuple):
    """How to ask a model for a style in words, when it writes new text."""

    instruction: str  # for a chat model
    prefix: str  # for a model that only continues text
    preface: str | None = None  # replaces the prefix when a score table steers too


def wording_of(style: Style) -> Wording:
    return Wording(
        style.instruction or f"Write in this style: {style.description}.",
        style.prefix or f"The style of this text is {style.description}:",
        style.preface,
    )
