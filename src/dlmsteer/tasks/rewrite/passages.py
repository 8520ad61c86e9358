"""Words and punctuation marks, as they stand in a document and as models are shown them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from html import unescape
from itertools import count, groupby, pairwise, product
from string import ascii_uppercase
from typing import NamedTuple
from unicodedata import normalize

import regex
from rapidfuzz.distance import Indel

from dlmsteer.io.tables import check_text
from dlmsteer.text import formats
from dlmsteer.text.formats import Reading, Role, read
from dlmsteer.text.sentences import sentence_ends
from dlmsteer.text.words import UNSPACED, is_grammar, match_spans, prose_words, tidy, word_pattern

PADDING = "\udfff"  # fills out a decoded entity to the length of its spelling. No valid text has it
_LETTER = rf"(?:[[\p{{L}}\p{{M}}\p{{N}}\xad]--{UNSPACED}]{PADDING}*+)"
_CLITIC = rf"(?: ?n?['’]{PADDING}*+(?:t|s|m|d|re|ve|ll)\b)"  # some corpora write "did n't"
_NUMBER = r"\d+(?:[.,:/]\d+)+"
_WORD = rf"(?:{_NUMBER}|{_LETTER}+(?:(?:['’-]{PADDING}*+|(?<=\b\p{{L}}{{1,2}})\*+){_LETTER}+)*){_CLITIC}?"
PLACEHOLDER = re.compile(r"\{[A-Z]+\}")
MARK = re.compile(rf"{PLACEHOLDER.pattern}|(?<![^\W_])[*_~]+|[*_~]+(?![^\W_])|[{{}}|]")
PIECE = regex.compile(rf"(?V1){PLACEHOLDER.pattern}|{_WORD}|\*+|_+|~~|\S{PADDING}*+")
_SLACK = 8  # columns by which a wrapped line may grow before its paragraph is wrapped again


@dataclass(frozen=True, slots=True)
class Piece:
    space: str  # what stands before it: whitespace, or a line break with its indent and quote marks
    text: str  # as in the document
    shown: str  # to models: tidied, or a placeholder such as {A} for code, a link or a tag
    protected: bool = False
    phrase: int = 0  # the pieces of one kept phrase share a number
    column: int = field(default=0, compare=False)  # at which it starts, in the document

    @classmethod
    def of(cls, space: str, text: str) -> "Piece":
        return cls(space, text, tidy(text).replace(" ", "").replace("’", "'"))

    @property
    def is_word(self) -> bool:
        return self.shown[:1].isalnum()


def pieces_of(text: str) -> list[Piece]:
    """Cut up a line that a model wrote."""
    return [Piece.of(" " * text[: each.start()].endswith(" "), each[0]) for each in PIECE.finditer(text)]


def join(pieces: Sequence[Piece]) -> str:
    return "".join(piece.space + piece.text for piece in pieces)


def shown(pieces: Sequence[Piece]) -> str:
    """Return the text as a model should read it: on one line, with no space before a full stop."""
    text = "".join(" " * bool(piece.space) + piece.shown for piece in pieces)
    return re.sub(r" (?=[.,!?;:](?: |$))", "", text).strip()


def content_words(text: str) -> set[str]:
    return {word for word in re.findall(r"[^\W_]+", MARK.sub(" ", text).lower()) if not is_grammar(word)}


def enclosed(text: str) -> dict[int, str]:
    """Return the words that two marks enclose tightly, as a link's text is, by the number of the first mark."""
    parts = enumerate(MARK.split(text)[1:-1])
    return {number: part for number, part in parts if re.fullmatch(r"[^ ,.;:!?].*(?<! )", part)}


def _tightened(source: str, text: str) -> str:
    """Move out the spaces that a model has put inside a pair of placeholders, as in "{A} Send it. {B}"."""
    pairs = list(pairwise(MARK.findall(source)))
    for number in enclosed(source):
        opening, closing = map(re.escape, pairs[number])
        match = re.search(f"({opening})( *)(.*?)( *)({closing})", text)
        if match and content_words(match[3]) and all(map(PLACEHOLDER.fullmatch, pairs[number])):
            text = text[: match.start()] + match.expand(r"\2\1\3\5\4") + text[match.end() :]
    return text


def spliced(source: Sequence[Piece], text: str) -> list[Piece]:
    """Read a model's rewrite of `source`. What it leaves as it was keeps its bytes, spacing and protection."""
    written = pieces_of(_tightened(shown(source), text))
    protected = {piece.shown: piece for piece in source if piece.protected}
    # What the source spells with an entity, such as &amp;, is spelt so wherever it goes.
    protected |= {piece.shown: piece for piece in source if "&" in piece.text}
    result = [replace(protected[new.shown], space=new.space) if new.shown in protected else new for new in written]
    for start, at, size in Indel.opcodes([p.shown for p in source], [p.shown for p in written]).as_matching_blocks():
        for offset, old in enumerate(source[start : start + size]):
            new = written[at + offset]
            same_spacing = bool(old.space) == bool(new.space) or old.shown in ".,!?;:"
            result[at + offset] = old if same_spacing else replace(old, space=new.space)
    return _wrapped(source, [replace(piece, space="") if number == 0 else piece for number, piece in enumerate(result)])


def _wrapped(source: Sequence[Piece], pieces: list[Piece]) -> list[Piece]:
    """Where a rewrite has spoilt the source's wrapping, fill the lines again from its first change."""
    if not (pieces and (breaks := [piece.space for piece in source if "\n" in piece.space])):
        return pieces
    width, lines = max(piece.column + len(piece.text) for piece in source), join(pieces).split("\n")
    longest = max(source[0].column + len(lines[0]), *map(len, lines))
    if len(lines) == len(breaks) + 1 and longest <= width + _SLACK:
        return pieces
    same = next((n for n, (old, new) in enumerate(zip(source, pieces, strict=False)) if old != new), len(source))
    result, column, line_break = [], source[0].column, breaks[-1][breaks[-1].index("\n") - ("\r" in breaks[-1]) :]
    for number, piece in enumerate(pieces):
        if number >= same and piece.space:
            end = next((n for n in range(number + 1, len(pieces)) if pieces[n].space), len(pieces))
            word, space = join(pieces[number:end])[len(piece.space) :], " " if "\n" in piece.space else piece.space
            may_open_line = word[0].isalpha() or word[0] in '"“('  # "-", "1." or "#" would open a block
            piece = replace(piece, space=line_break if may_open_line and column + len(space + word) > width else space)
        _, broken, last = (piece.space + piece.text).rpartition("\n")
        column = len(last) + (0 if broken else column)
        result.append(piece)
    return result


def protected_phrases(pieces: Sequence[Piece]) -> tuple[str, ...]:
    """Return what a rewrite must still say: each kept phrase whole, and each word of a link's label."""
    found = []
    for phrase, group in groupby(pieces, key=lambda piece: piece.phrase):
        own = list(group)
        found += [shown(own)] if phrase else [piece.shown for piece in own if piece.protected and piece.is_word]
    return tuple(dict.fromkeys(found))


# Cutting a document's prose into passages, with all that must survive a rewrite marked.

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


# What both ways of rewriting share: finding a document's passages, and putting new text in their place.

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
