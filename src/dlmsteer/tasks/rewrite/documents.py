"""What both ways of rewriting share: finding a document's passages, and putting new text in their place."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from unicodedata import normalize

from dlmsteer.io.tables import check_text
from dlmsteer.tasks.rewrite.protecting import Passage, passages
from dlmsteer.text import formats
from dlmsteer.text.words import prose_words, word_pattern

Span = tuple[int, int]


class Rest(NamedTuple):
    """The words of a text that are in no passage. Code, and what the user has set apart, are in neither list."""

    asides: list[Span]  # which are judged, but cannot change
    unread: list[Span]  # which look like prose, but cannot be read safely
    lacks_prose: bool  # whether the text has something, but nothing to judge


class Splitter:
    def __init__(self, keep: Sequence[str] = ()) -> None:
        self.expressions = [normalize(form, each) for each in keep for form in ("NFC", "NFD")]
        self._keep = [word_pattern(each) for each in self.expressions]

    def passages(self, text: str, at_least: int, format: str | None = None) -> list[Passage]:
        """`format` is a name in `formats.FORMATS`. A text with none is a cell or a comment."""
        return passages(check_text(text), self._keep, at_least, format)

    def rest(self, text: str, found: Sequence[Passage], format: str | None = None) -> Rest:
        """Account for what is in none of the passages `found`. In a cell or a comment, all of that is an aside."""
        reading = formats.read(check_text(text), format)
        asides = _trimmed(text, reading.asides if format else gaps(text, found), reading.skipped)
        unread = _trimmed(text, reading.unread, reading.skipped + asides)
        is_judged = found or any(prose_words(text[start:end]) for start, end in asides)
        return Rest(asides, unread, bool(text.strip("\ufeff \t\r\n")) and not (is_judged or unread or reading.skipped))


def gaps(text: str, found: Sequence[Passage]) -> list[Span]:
    """Return the span before each passage, and the one after the last."""
    starts = [0, *(each.end for each in found)]
    ends = [*(each.start for each in found), len(text)]
    return list(zip(starts, ends, strict=True))


def _trimmed(text: str, spans: Iterable[Span], excluded: Iterable[Span]) -> list[Span]:
    """Merge spans, take out what is excluded, and return the parts that have a letter, with no space at their ends."""
    flags = bytearray(len(text))
    for each, flag in ((spans, b"\1"), (excluded, b"\0")):
        for start, end in each:
            flags[start:end] = flag * (end - start)
    trim = re.compile(r"\S(?:.*\S)?", re.DOTALL).search
    parts = (trim(text, *run.span()) for run in re.finditer(b"\1+", flags))
    return [part.span() for part in parts if part and re.search(r"[^\W\d_]", part[0])]


def assembled(text: str, changes: Iterable[tuple[Passage, str]]) -> str:
    """Replace passages, which come in order. Every other character stays."""
    parts, end = [], 0
    for passage, new in changes:
        parts += [text[end : passage.start], new]
        end = passage.end
    return "".join([*parts, text[end:]])
