"""Finding the prose in a document, with one reader for each format."""

import re
from collections.abc import Callable
from os import PathLike
from pathlib import Path

from dlmsteer.errors import InputError, listing
from dlmsteer.text.formats import html, markdown, mdx, placeholders, plain
from dlmsteer.text.formats.reading import Reading, Role, Span

__all__ = ["FORMATS", "MOST_CHARACTERS", "Reading", "Role", "Span", "format_of", "read", "structure"]

# A reader gives each character its role, such as prose or layout. In its text, a slot such as {name} is xxxxxx.
FORMATS: dict[str, Callable[[Reading, str], None]] = {
    "markdown": markdown.read,
    "mdx": mdx.read,
    "html": html.read,
    "text": plain.read,
    "mail": plain.read_mail,
}
_SUFFIXES = {"markdown": "md markdown mdown mkd qmd rmd", "mdx": "mdx", "html": "html htm xhtml", "text": "txt text"}
MOST_CHARACTERS = 1_000_000
# <!-- dlmsteer off -->, or {/* dlmsteer on */} in MDX.
_SWITCH = re.compile(r"[\s>]*+(?:<!--|\{/\*)\s*+dlmsteer\W*+(\w*+)\s*+(?:-->|\*/\})\s*+", re.IGNORECASE)
_UNCHANGING = (Role.LAYOUT, Role.VERBATIM, Role.LABEL)


def format_of(path: str | PathLike[str]) -> str:
    """Return the format that a file's name stands for. A template's is that of what it makes, as in page.html.j2."""
    name = re.sub(r"\.(?:j2|jinja2?)$", "", Path(path).name.lower())
    suffix = Path(name).suffix.removeprefix(".") or "txt"
    for known, suffixes in _SUFFIXES.items():
        if suffix in suffixes.split():
            return known
    raise InputError(f"Cannot read {path}: it is a .{suffix} file. Convert it to Markdown, MDX, HTML or plain text.")


def read(text: str, format: str | None = None) -> Reading:
    """Find the prose that may be judged and changed. With no format, the text is a table's cell or a user's comment."""
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"This text has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}. Split it.")
    if format is not None and format not in FORMATS:
        raise InputError(f"There is no reader for the format {format!r}. Choose from: {listing(FORMATS)}.")
    text = re.sub(r"\r(?!\n)", "\n", text)
    reading = Reading(text)
    slots = list(placeholders.slots(text))
    reader = FORMATS[format] if format else plain.read_comment
    reader(reading, placeholders.masked(text, slots))
    placeholders.mark_slots(reading, slots)
    placeholders.mark_addresses(reading)
    if format:
        reading.skipped += _switched_off(reading)
    for start, end in reading.skipped:
        reading.mark(start, end, Role.LAYOUT)
    return reading


def structure(text: str, format: str | None = None) -> list[tuple[int, str]]:
    """List a text's elements, layout and code, each with its offset. A rewrite must leave these the same."""
    reading = read(text, format)
    unchanging = [(start, text[start:end]) for start, end, role in reading.runs() if role in _UNCHANGING]
    return reading.outline + unchanging


def _switched_off(reading: Reading) -> list[Span]:
    """Return the spans from each comment `dlmsteer off` to the next `dlmsteer on`, or any other word after the name."""
    spans = []
    off_since = None
    for start, end in sorted(reading.comments):
        switch = _SWITCH.fullmatch(reading.text, start, end)
        if not switch:
            continue
        if off_since is not None:
            spans.append((off_since, start))
        off_since = end if switch[1].lower() == "off" else None
    return spans if off_since is None else [*spans, (off_since, len(reading.text))]
