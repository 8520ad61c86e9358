"""Cutting a document's prose into passages, with all that must survive a rewrite marked."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from html import unescape
from itertools import count, product
from string import ascii_uppercase
from typing import NamedTuple

import regex

from dlmsteer.tasks.rewrite.pieces import PADDING, PIECE, PLACEHOLDER, Piece, join, shown
from dlmsteer.text.formats import Reading, Role, read
from dlmsteer.text.sentences import sentence_ends
from dlmsteer.text.words import match_spans, prose_words

_EMPHASIS = re.compile(r"\*+|_+|~~|\|")
_SHORT_LINE = 12  # the most pieces in a greeting, a sign-off or a line of a signature
_MOST_PIECES = 120  # in a sentence; a longer one is cut
_WRAPPED_LINE = 50  # characters from which a line may have been broken only for its length


class Passage(NamedTuple):
    start: int  # in the document
    pieces: Sequence[Piece]  # the first has no space
    is_comment: bool = False  # whether it is part of a cell or a comment, in which code and links are judged too
    is_short_line: bool = False  # whether it stands as a greeting or a signature would

    @property
    def end(self) -> int:
        return self.start + len(join(self.pieces))

    def judged(self, pieces: Sequence[Piece]) -> str:
        """Return these pieces, the passage's own or a rewrite's, as their style is judged."""
        unmasked = [replace(each, shown=each.text) if PLACEHOLDER.fullmatch(each.shown) else each for each in pieces]
        return shown(unmasked if self.is_comment else pieces)


def passages(
    text: str, keep: Sequence[regex.Pattern[str]], at_least: int = 1, format: str | None = None
) -> list[Passage]:
    """A passage takes whole sentences of one paragraph until it has `at_least` so many pieces."""
    reading = read(text, format)
    kept = sorted(span for pattern in keep for span in match_spans(pattern, text))
    paragraphs = list(_paragraphs(text, reading, kept))
    found = []
    for paragraph in paragraphs:
        groups: list[list[_Placed]] = []
        for sentence in _sentences(paragraph):
            if not groups or len(groups[-1]) >= at_least:
                groups.append([])
            groups[-1] += sentence
        is_short = len(paragraphs) > 1 and len(paragraph) <= _SHORT_LINE and paragraph[-1].piece.shown not in (".", "?")
        for group in groups:
            if prose_words(" ".join(each.piece.shown for each in group)):
                found.append(Passage(group[0].start, _labelled(group), format is None, is_short))
    return found


class _Placed(NamedTuple):
    start: int
    piece: Piece


def _paragraphs(text: str, reading: Reading, kept: Sequence[tuple[int, int]]) -> Iterator[list[_Placed]]:
    """Layout ends a paragraph, and so does a line break, unless it only wraps a sentence."""
    lines = reading.text  # in which every line ends in a line feed
    roles = reading.roles
    paragraph: list[_Placed] = []
    end = line_start = phrase = phrase_end = following = 0
    for start, stop, letters in _spans(reading):
        is_apart = Role.LAYOUT in roles[end:start]
        if paragraph and (is_apart or (start >= phrase_end and _breaks_line(lines, end, start))):
            yield paragraph
            paragraph = []
        while following < len(kept) and kept[following][0] < stop:  # phrases that overlap become one
            phrase += kept[following][0] >= phrase_end
            phrase_end, following = max(phrase_end, kept[following][1]), following + 1
        line_start = lines.rfind("\n", end, start) + 1 or line_start
        seen, own = Piece.of("", letters).shown, phrase if start < phrase_end else 0
        protected = bool(own) or not seen or roles[start] == Role.LABEL or bool(_EMPHASIS.fullmatch(seen))
        paragraph.append(
            _Placed(start, Piece(text[end:start], text[start:stop], seen, protected, own, start - line_start))
        )
        end = stop
    if paragraph:
        yield paragraph


def _spans(reading: Reading) -> Iterator[tuple[int, int, str]]:
    """Yield each piece's start and end, and its letters. What is verbatim has none."""
    since, letters = 0, list[str]()  # of the prose in hand
    for start, end, role in [*reading.runs(), (len(reading.text), len(reading.text), Role.LAYOUT)]:
        part = reading.text[start:end]
        if role in (Role.PROSE, Role.LABEL, Role.ENTITY):
            letters.append(re.sub("&[^&]+", _decoded, part) if role == Role.ENTITY else part)
            continue
        for match in PIECE.finditer("".join(letters)):
            yield since + match.start(), since + match.end(), match[0].replace(PADDING, "")
        if role == Role.VERBATIM:
            yield start, end, ""
        since, letters = end, []


def _decoded(entity: re.Match[str]) -> str:
    """Return an entity's character, padded to the entity's length so that offsets hold."""
    character = unescape(entity[0])
    return " " * len(entity[0]) if character.isspace() else character.ljust(len(entity[0]), PADDING)


def _breaks_line(text: str, end: int, start: int) -> bool:
    gap = text[end:start]
    if "\n" not in gap:
        return False
    if gap.count("\n") > 1 or gap.startswith("  ") or text[end - 1] in ".!?:":
        return True
    is_long = end >= _WRAPPED_LINE and "\n" not in text[end - _WRAPPED_LINE : end]
    goes_on = text[end - 1] != "," and (text[start].islower() or text[start] in "<[`*_(")
    return not (is_long or goes_on)


def _sentences(paragraph: Sequence[_Placed]) -> Iterator[list[_Placed]]:
    texts = [" " * bool(piece.space) + (piece.shown or "X") for _, piece in paragraph]
    ends, offset = set(sentence_ends("".join(texts))), 0
    sentence: list[_Placed] = []
    for placed, text in zip(paragraph, texts, strict=True):
        in_phrase = sentence and placed.piece.phrase and placed.piece.phrase == sentence[-1].piece.phrase
        if sentence and not in_phrase and (offset in ends or len(sentence) >= _MOST_PIECES):
            yield sentence
            sentence = []
        sentence.append(placed)
        offset += len(text)
    yield sentence


def placeholders() -> Iterator[str]:
    """Yield {A}, {B} and so on."""
    return ("{" + "".join(letters) + "}" for size in count(1) for letters in product(ascii_uppercase, repeat=size))


def _labelled(group: Sequence[_Placed]) -> list[Piece]:
    labels = placeholders()
    pieces = [replace(piece, shown=piece.shown or next(labels)) for _, piece in group]
    return [replace(pieces[0], space=""), *pieces[1:]]
