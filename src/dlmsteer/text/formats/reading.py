"""What the parser of a format makes of a document: a role for each character, which says if it may be rewritten."""

import re
from collections.abc import Iterator
from enum import IntEnum

Span = tuple[int, int]  # a start and an end, as offsets in a text

_RUN = re.compile(rb"\x00+|\x01+|\x02+|\x03+|\x04+|\x05+")  # a stretch of one `Role`
_SENTENCE = re.compile(  # with a capital and a full stop, or a line that has only words
    r"(?m)(?<![\w'’])[A-Z][a-z'’]{0,30}(?:,?\s[A-Za-z'’-]{1,30}){1,60}[.!?](?!\w)"
    r"|^[ \t]*+(?:[\w'’]++[,.!?]? ){4,}+\w++\W?$"
)
_VALUE = re.compile(  # alt="A cat", title={'Hi'} or width=5, or with no key a link's "Title"
    r"""(?:(?<![\w-])(?P<key>[\w-]++)=\{?|\s)(?:"(?P<a>[^"]*+)"|'(?P<b>[^']*+)'|(?<==)(?P<c>[^\s"'<>{}]++))"""
)
_SHOWN_KEY = re.compile(r"(?:alt|title|label|placeholder|description)$", re.IGNORECASE)  # whose value people see
_TWO_WORDS = re.compile(r"(?<!\S)[^\W\d_]++[,.!?]*+\s++[^\W\d_]++(?![\w=-])")


class Role(IntEnum):
    LAYOUT = 0  # outside any prose: code blocks, list markers, block tags, front matter, quoted mail
    PROSE = 1
    WRAP = 2  # a line break inside a paragraph, with the next line's indent and quote marks
    VERBATIM = 3  # part of a sentence, but not its words: code, an address, an inline tag, a placeholder
    LABEL = 4  # words that are judged but cannot change, since a link is looked up by them, as in [the guide][]
    ENTITY = 5  # a character of prose that is spelt like &rsquo;


class Reading:
    """A document with a role for each character. All is layout until a format's reader marks it otherwise."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.roles = bytearray(len(text))
        self.outline: list[tuple[int, str]] = []  # an offset in each element that the parser found, and its type
        self.comments: list[Span] = []
        self.skipped: list[Span] = []  # quoted mail, and what the user has switched off
        self.asides: list[Span] = []  # words that are judged but cannot change, such as a title
        self.unread: list[Span] = []  # what looks like prose, in a place where no change is safe

    def mark(self, start: int, end: int, role: Role) -> None:
        self.roles[start:end] = bytes([role]) * (end - start)

    def note_unread(self, start: int, end: int) -> None:
        """Note each whole sentence in a span that is not taken as prose, so that the user learns it was left out."""
        self.unread += [match.span() for match in _SENTENCE.finditer(self.text, start, end)]

    def note_value(self, key: str, start: int, end: int) -> None:
        """Note a value as an aside if it is text for people, as its key or its words show."""
        has_words = key not in ("class", "className", "rel", "style") and _TWO_WORDS.search(self.text[start:end])
        if has_words or _SHOWN_KEY.search(key):
            self.asides.append((start, end))

    def note_markup(self, start: int, end: int) -> None:
        """Note the text in a tag, a component or a link: its values are judged, and any other sentence is unread."""
        for match in _VALUE.finditer(self.text, start, end):
            self.note_value(match["key"] or "title", *match.span(match.lastgroup or 0))
        self.note_unread(start, end)

    def runs(self) -> Iterator[tuple[int, int, int]]:
        """Yield the start, end and role of each stretch that has one role."""
        return ((match.start(), match.end(), match[0][0]) for match in _RUN.finditer(bytes(self.roles)))
