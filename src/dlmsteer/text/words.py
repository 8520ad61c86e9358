"""Finding words and phrases in running text."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher

from dlmsteer.errors import InputError


def tidy(text: str) -> str:
    """Undo what copying and file systems do to text: decomposed accents and no-break spaces."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def literal(phrases: Iterable[str]) -> str:
    """Return a regular expression for any of the phrases, with any spacing and either apostrophe."""
    ordered = sorted(phrases, key=len, reverse=True)
    return "|".join(re.sub("['’]", "['’]", r"\s+".join(map(re.escape, tidy(each).split()))) for each in ordered)


def word_pattern(expression: str) -> re.Pattern[str]:
    """Compile an expression to match in any letter case, and never to cut a run of letters."""
    edge = r"(?!(?<=[^\W\d_])[^\W\d_])"
    try:
        pattern = re.compile(f"{edge}(?:{expression}){edge}", re.IGNORECASE)
    except re.error as error:
        raise InputError(
            f"Cannot read {expression!r} as a regular expression: {error.msg}. Put \\ before a literal symbol."
        ) from None
    if pattern.fullmatch(""):
        raise InputError(f"The pattern {expression!r} matches empty text, and so everywhere. Write + in place of *.")
    return pattern


def word_changes(before: str, after: str) -> Iterator[tuple[str, str | None]]:
    """Yield stretches of text, each "removed", "added" or None. Lines that correspond are compared one by one."""
    lines = [text.splitlines(keepends=True) for text in (before, after)]
    for pair in zip(*lines, strict=True) if len(lines[0]) == len(lines[1]) else [(before, after)]:
        old, new = (re.findall(r"\s*+(?:[\w'’]+|\S)|\s+", line) for line in pair)
        for change, i, j, k, m in SequenceMatcher(None, old, new).get_opcodes():
            gone, come = "".join(old[i:j]), "".join(new[k:m])
            if change == "equal":
                yield gone, None
                continue
            yield " " * (gone or come).startswith(" "), None
            yield from ((text.strip(), kind) for text, kind in ((gone, "removed"), (come, "added")) if text)
