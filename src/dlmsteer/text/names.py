"""Matching the names of classes, labels and columns as people type them."""

import unicodedata
from collections.abc import Iterable

from dlmsteer.errors import InputError, listing


def fold(name: str) -> str:
    """Reduce a name to what matters: not letter case, Unicode form, outer spaces or a final full stop."""
    return unicodedata.normalize("NFKC", name).strip().removesuffix(".").casefold()


def choose(name: str, choices: Iterable[str], what: str) -> str:
    """Return the choice that `name` means, in the choice's own spelling."""
    choices = list(choices)
    for choice in choices:
        if fold(choice) == fold(name):
            return choice
    raise InputError(f"Unknown {what} {name!r}. Choose from: {listing(choices)}.")
