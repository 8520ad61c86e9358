"""Matching the names of classes, labels, columns and endpoints as people type them."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from dlmsteer.errors import InputError, listing

_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]00?")  # "3.0" or "3,00", as a spreadsheet may write the label 3


def fold(name: str) -> str:
    """Normalise a name for comparing: " Positive." becomes "positive", "3.0" becomes "3", and Unicode becomes NFKC."""
    folded = unicodedata.normalize("NFKC", name).strip().removesuffix(".").casefold()
    whole_number = _WHOLE_NUMBER.fullmatch(folded)
    return whole_number[1] if whole_number else folded


def choose(name: str, choices: Iterable[str], what: str) -> str:
    """Return the choice that `name` means, in the choice's own spelling. The error calls an unknown name a `what`."""
    choices = list(choices)
    if name in choices:
        return name
    for choice in choices:
        if fold(choice) == fold(name):
            return choice
    raise InputError(f"Unknown {what} {name!r}. Choose from: {listing(choices)}.")


class Endpoint(NamedTuple):
    model: str
    url: str | None  # None: OPENAI_BASE_URL, or else OpenAI


def parse_endpoint(name: str) -> Endpoint | None:
    """Split NAME@URL. Any other name, such as a folder's with an @ in it, gives None."""
    match = re.fullmatch(r"(.*?)@(https?:.*)", name, re.IGNORECASE | re.DOTALL)
    if not match:
        return None
    if not match[1]:
        raise InputError(f"Put the model's name before the address, as in llama3.2{name}")
    return Endpoint(*match.groups())
