"""How to ask a model for a style in words, when it writes new text."""

from typing import NamedTuple

from dlmsteer.attributes.style import Style


class Wording(NamedTuple):
    instruction: str  # for a chat model
    prefix: str  # for a model that only continues text
    preface: str | None = None  # takes the prefix's place beside a table


def wording_of(style: Style) -> Wording:
    return Wording(
        style.instruction or f"Write in this style: {style.description}.",
        style.prefix or f"The style of this text is {style.description}:",
        style.preface,
    )
