"""Cutting a document's prose into passages, and splicing rewrites back in so that all else keeps its bytes.

A passage is a list of pieces: words, punctuation marks, and placeholders such as {A} for code, links and tags.
A kept phrase is a match of the user's --keep. A `Reading` has a role for each character, such as prose or layout.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from html import unescape
from itertools import count, groupby, pairwise, product, takewhile
from string import ascii_uppercase
from typing import NamedTuple
from unicodedata import normalize

import regex
from rapidfuzz.distance import Indel, Prefix

from dlmsteer.io.rows import check_text
from dlmsteer.text import formats
from dlmsteer.text.formats import Reading, Role, Span
from dlmsteer.text.sentences import sentence_ends
from dlmsteer.text.words import UNSPACED, is_grammar, match_spans, prose_words, tidy, word_pattern

_PADDING = "\udfff"  # fills out a decoded entity to the length of its spelling. No valid text has it
_LETTER = rf"(?:[[\p{{L}}\p{{M}}\p{{N}}\xad]--{UNSPACED}]{_PADDING}*+)"
_CLITIC = rf"(?: ?n?['’]{_PADDING}*+(?:t|s|m|d|re|ve|ll)\b)"  # 's or 'll, and the "n't" of "did n't"
_NUMBER = r"\d+(?:[.,:/]\d+)+"  # 1,200.50 or 9:30. The next also takes well-known, it's and f**k as one word
_WORD = rf"(?:{_NUMBER}|{_LETTER}+(?:(?:['’-]{_PADDING}*+|(?<=\b\p{{L}}{{1,2}})\*+){_LETTER}+)*){_CLITIC}?"
_PLACEHOLDER = re.compile(r"\{[A-Z]+\}")
_PIECE = regex.compile(rf"(?V1){_PLACEHOLDER.pattern}|{_WORD}|\*+|_+|~~|\S{_PADDING}*+")
_EMPHASIS = re.compile(r"\*+|_+|~~|\|")  # and a table's bar
MARK = re.compile(rf"{_PLACEHOLDER.pattern}|(?<![^\W_])[*_~]+|[*_~]+(?![^\W_])|[{{}}|]")  # {A}, *, but not in f*k

_SHORT_LINE = 12  # the most pieces in a greeting, a sign-off or a line of a signature
_MAX_SENTENCE = 120  # pieces; a longer sentence is cut
_WRAPPED_LINE = 50  # characters from which a line may have been broken only for its length
_SLACK = 8  # columns by which a wrapped line may grow before its paragraph is wrapped again


@dataclass(frozen=True, slots=True)
class Piece:
    space: str  # what stands before it: whitespace, or a line break with its indent and quote marks
    text: str  # as in the document
    shown: str  # to models: tidied, or a placeholder
    protected: bool = False  # whether a rewrite must keep it
    phrase: int = 0  # the pieces of one kept phrase share a number; 0 for any other
    start: int = field(default=0, compare=False)  # its offset in the document
    column: int = field(default=0, compare=False)  # its offset in its line

    @classmethod
    def of(cls, space: str, text: str) -> "Piece":
        return cls(space, text, _tidied(text))

    @property
    def is_word(self) -> bool:
        return self.shown[:1].isalnum()

    @property
    def is_placeholder(self) -> bool:
        return bool(_PLACEHOLDER.fullmatch(self.shown))


class Passage(NamedTuple):
    """One or a few sentences of a paragraph, which are rewritten together."""

    start: int  # in the document
    pieces: Sequence[Piece]  # the first has no space
    is_comment: bool = False  # whether its text is a table's cell or a user's post, and no document
    is_short_line: bool = False  # whether it stands as a greeting or a signature would

    @property
    def end(self) -> int:
        return self.start + len(join(self.pieces))

    def for_style_check(self, pieces: Sequence[Piece]) -> str:
        """Return the text of its own pieces or a rewrite's. In a comment, code and links count, and so are shown."""
        return unmasked(pieces) if self.is_comment else shown(pieces)


def _tidied(text: str) -> str:
    return tidy(text).replace(" ", "").replace("’", "'")


def pieces_of(text: str) -> list[Piece]:
    """Cut up a line that a model wrote."""
    return [Piece.of(" " if text.endswith(" ", 0, match.start()) else "", match[0]) for match in _PIECE.finditer(text)]


def join(pieces: Sequence[Piece]) -> str:
    """Return the text as it stands in the document."""
    return "".join(piece.space + piece.text for piece in pieces)


def shown(pieces: Sequence[Piece]) -> str:
    """Return the text as a model should read it: on one line, with no space before a full stop."""
    text = "".join(f" {piece.shown}" if piece.space else piece.shown for piece in pieces)
    return re.sub(r" (?=[.,!?;:](?: |$))", "", text).strip()


def unmasked(pieces: Sequence[Piece]) -> str:
    """Return the text as `shown` does, but with the code, links and tags in place of their placeholders."""
    return shown([replace(piece, shown=piece.text) if piece.is_placeholder else piece for piece in pieces])


def placeholders() -> Iterator[str]:
    """Yield {A}, {B} and so on."""
    for length in count(1):
        for letters in product(ascii_uppercase, repeat=length):
            yield "{" + "".join(letters) + "}"


def protected_phrases(pieces: Sequence[Piece]) -> tuple[str, ...]:
    """Return what a rewrite must still say: each kept phrase whole, and each word of a link's label."""
    phrases = []
    for phrase, group in groupby(pieces, key=lambda piece: piece.phrase):
        if phrase:
            phrases.append(shown(list(group)))
        else:
            phrases += [piece.shown for piece in group if piece.protected and piece.is_word]
    return tuple(dict.fromkeys(phrases))


def content_words(text: str) -> set[str]:
    return {word for word in re.findall(r"[^\W_]+", MARK.sub(" ", text).lower()) if not is_grammar(word)}


def between_marks(text: str) -> dict[int, str]:
    """Return what two marks enclose tightly, by the first one's number: {0: "this"} for "See {A}this{B} now"."""
    parts = MARK.split(text)[1:-1]
    return {number: part for number, part in enumerate(parts) if re.fullmatch(r"[^ ,.;:!?].*(?<! )", part)}


class Rest(NamedTuple):
    """The words of a text that are in no passage. Code, and what the user has set apart, are in neither list."""

    asides: list[Span]  # such as a title or alt text, whose style is judged although they cannot change
    unread: list[Span]  # which look like prose, but cannot be read safely
    lacks_prose: bool  # whether the text has only figures, links, code or symbols


class Splitter:
    """Cuts texts into passages. `keep` has patterns to protect. With no `format`, a text is a comment, as in a cell."""

    def __init__(self, keep: Sequence[str] = (), format: str | None = None) -> None:
        self.expressions = [normalize(form, expression) for expression in keep for form in ("NFC", "NFD")]
        self._patterns = [word_pattern(expression) for expression in self.expressions]
        self.format = format

    def passages(self, text: str, min_pieces: int = 1) -> list[Passage]:
        """Return a text's passages. Each takes whole sentences of one paragraph until it has `min_pieces`."""
        reading = formats.read(check_text(text), self.format)
        kept = sorted(span for pattern in self._patterns for span in match_spans(pattern, text))
        paragraphs = list(_paragraphs(reading, _pieces(text, reading, kept)))
        passages = []
        for paragraph in paragraphs:
            groups: list[list[Piece]] = []
            for sentence in _sentences(paragraph):
                if not groups or len(groups[-1]) >= min_pieces:
                    groups.append([])
                groups[-1] += sentence
            is_short = len(paragraphs) > 1 and len(paragraph) <= _SHORT_LINE and paragraph[-1].shown not in (".", "?")
            for group in groups:
                if prose_words(" ".join(piece.shown for piece in group)):
                    labels = placeholders()
                    pieces = [piece if piece.shown else replace(piece, shown=next(labels)) for piece in group]
                    pieces[0] = replace(pieces[0], space="")
                    start = pieces[0].start
                    passages.append(Passage(start, pieces, is_comment=not self.format, is_short_line=is_short))
        return passages

    def rest(self, text: str, passages: Sequence[Passage]) -> Rest:
        """Account for what is in none of a text's passages. In a comment, all of that is an aside."""
        reading = formats.read(check_text(text), self.format)
        asides = _with_letters(text, reading.asides if self.format else gaps(text, passages), reading.skipped)
        unread = _with_letters(text, reading.unread, reading.skipped + asides)
        is_judged = passages or any(prose_words(text[start:end]) for start, end in asides)
        is_blank = not text.strip("\ufeff \t\r\n")
        return Rest(asides, unread, lacks_prose=not (is_blank or is_judged or unread or reading.skipped))


def _pieces(text: str, reading: Reading, kept: Sequence[Span]) -> Iterator[Piece]:
    """Yield a document's pieces. `kept` has the sorted spans of its kept phrases, of which those that overlap merge."""
    previous_end = line_start = 0
    phrase = phrase_end = 0  # the number and the end of the latest kept phrase
    upcoming = list(reversed(kept))
    for start, end, letters in _piece_spans(reading):
        while upcoming and upcoming[-1][0] < end:
            kept_start, kept_end = upcoming.pop()
            if kept_start >= phrase_end:
                phrase += 1
            phrase_end = max(phrase_end, kept_end)
        line_start = reading.text.rfind("\n", previous_end, start) + 1 or line_start
        seen = _tidied(letters)  # empty for code and the like, until its passage gives it a placeholder
        is_kept = start < phrase_end
        protected = is_kept or not seen or reading.roles[start] == Role.LABEL or bool(_EMPHASIS.fullmatch(seen))
        space = text[previous_end:start]
        yield Piece(space, text[start:end], seen, protected, phrase if is_kept else 0, start, column=start - line_start)
        previous_end = end


def _piece_spans(reading: Reading) -> Iterator[tuple[int, int, str]]:
    """Yield each piece's start and end, and its letters with entities decoded. Code, a tag or an address has none."""
    prose_start = 0
    prose: list[str] = []
    for start, end, role in [*reading.runs(), (len(reading.text), len(reading.text), Role.LAYOUT)]:
        part = reading.text[start:end]
        if role in (Role.PROSE, Role.LABEL, Role.ENTITY):
            prose.append(re.sub("&[^&]+", _decoded, part) if role == Role.ENTITY else part)
            continue
        for match in _PIECE.finditer("".join(prose)):
            yield prose_start + match.start(), prose_start + match.end(), match[0].replace(_PADDING, "")
        if role == Role.VERBATIM:
            yield start, end, ""
        prose_start = end
        prose = []


def _decoded(entity: re.Match[str]) -> str:
    """Return an entity's character, padded to the entity's length so that offsets hold."""
    character = unescape(entity[0])
    return " " * len(entity[0]) if character.isspace() else character.ljust(len(entity[0]), _PADDING)


def _paragraphs(reading: Reading, pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Group pieces into paragraphs. Layout ends one, and so does a line break, unless it only wraps a sentence."""
    paragraph: list[Piece] = []
    for piece in pieces:
        gap_start = piece.start - len(piece.space)
        follows_layout = Role.LAYOUT in reading.roles[gap_start : piece.start]
        follows_break = not _in_same_phrase(paragraph, piece) and _is_hard_break(reading.text, gap_start, piece.start)
        if paragraph and (follows_layout or follows_break):
            yield paragraph
            paragraph = []
        paragraph.append(piece)
    if paragraph:
        yield paragraph


def _in_same_phrase(before: Sequence[Piece], piece: Piece) -> bool:
    """Say whether a piece is in one kept phrase with the piece before it, so that no cut may part them."""
    return bool(before and piece.phrase) and piece.phrase == before[-1].phrase


def _is_hard_break(text: str, start: int, end: int) -> bool:
    """Say whether the gap `text[start:end]` has a line break that the writer meant, and that wrapping did not make."""
    gap = text[start:end]
    if "\n" not in gap:
        return False
    if gap.count("\n") > 1 or gap.startswith("  ") or text[start - 1] in ".!?:":  # two spaces are Markdown's <br>
        return True
    line_is_long = start >= _WRAPPED_LINE and "\n" not in text[start - _WRAPPED_LINE : start]
    # A short line that ends in a comma is a greeting or a sign-off, as "Hi Ann," is, even if lower case follows.
    sentence_goes_on = text[start - 1] != "," and (text[end].islower() or text[end] in "<[`*_(")
    return not (line_is_long or sentence_goes_on)


def _sentences(paragraph: Sequence[Piece]) -> Iterator[list[Piece]]:
    """Group a paragraph's pieces into sentences. To the sentence splitter, code or a link is the word "X"."""
    texts = [(" " if piece.space else "") + (piece.shown or "X") for piece in paragraph]
    ends = set(sentence_ends("".join(texts)))
    offset = 0
    sentence: list[Piece] = []
    for piece, text in zip(paragraph, texts, strict=True):
        if sentence and not _in_same_phrase(sentence, piece) and (offset in ends or len(sentence) >= _MAX_SENTENCE):
            yield sentence
            sentence = []
        sentence.append(piece)
        offset += len(text)
    yield sentence


def gaps(text: str, passages: Sequence[Passage]) -> list[Span]:
    """Return the span before each passage, and the one after the last."""
    starts = [0, *(passage.end for passage in passages)]
    ends = [*(passage.start for passage in passages), len(text)]
    return list(zip(starts, ends, strict=True))


def _with_letters(text: str, spans: Iterable[Span], excluded: Iterable[Span]) -> list[Span]:
    """Merge spans, take out what is excluded, and return the parts that have a letter, with no space at their ends."""
    covered = bytearray(len(text))
    for start, end in spans:
        covered[start:end] = b"\1" * (end - start)
    for start, end in excluded:
        covered[start:end] = b"\0" * (end - start)
    stripped = re.compile(r"\S(?:.*\S)?", re.DOTALL)
    parts = [stripped.search(text, *run.span()) for run in re.finditer(b"\1+", covered)]
    return [part.span() for part in parts if part and re.search(r"[^\W\d_]", part[0])]


def spliced(source: Sequence[Piece], text: str) -> list[Piece]:
    """Cut a model's rewrite of `source` into pieces. Those that it left alone keep their bytes, spacing and flags."""
    written = pieces_of(_tightened(shown(source), text))
    # A protected piece, or one that is spelt with an entity such as &amp;, is copied wherever it goes.
    copied = {piece.shown: piece for piece in source if piece.protected}
    copied |= {piece.shown: piece for piece in source if "&" in piece.text}
    pieces = [replace(copied[new.shown], space=new.space) if new.shown in copied else new for new in written]
    diff = Indel.opcodes([piece.shown for piece in source], [piece.shown for piece in written])
    for old_start, new_start, length in diff.as_matching_blocks():
        for position, old in enumerate(source[old_start : old_start + length], new_start):
            space = written[position].space
            same_spacing = bool(old.space) == bool(space) or old.shown in ".,!?;:"
            pieces[position] = old if same_spacing else replace(old, space=space)
    if pieces:
        pieces[0] = replace(pieces[0], space="")
    return _rewrapped(source, pieces)


def _tightened(source: str, text: str) -> str:
    """Move out the spaces that a model has put inside two placeholders: "{A} Send it. {B}" to " {A}Send it.{B} "."""
    pairs = list(pairwise(MARK.findall(source)))
    for number in between_marks(source):
        opening, closing = map(re.escape, pairs[number])
        match = re.search(f"({opening})( *)(.*?)( *)({closing})", text)
        if match and content_words(match[3]) and all(map(_PLACEHOLDER.fullmatch, pairs[number])):
            text = text[: match.start()] + match.expand(r"\2\1\3\5\4") + text[match.end() :]
    return text


def _rewrapped(source: Sequence[Piece], pieces: list[Piece]) -> list[Piece]:
    """Fill the lines again from a rewrite's first change, if it has spoilt the way that its source was wrapped."""
    breaks = [piece.space for piece in source if "\n" in piece.space]
    if not (pieces and breaks):
        return pieces
    width = max(piece.column + len(piece.text) for piece in source)
    column = source[0].column
    lines = (" " * column + join(pieces)).split("\n")
    if len(lines) == len(breaks) + 1 and max(map(len, lines)) <= width + _SLACK:
        return pieces

    line_break = re.sub(r"\A[^\r\n]*", "", breaks[-1])  # with the next line's indent and quote marks
    first_change = Prefix.similarity(source, pieces)
    wrapped = []
    for position, piece in enumerate(pieces):
        if position >= first_change and piece.space:
            word = piece.text + join(list(takewhile(lambda following: not following.space, pieces[position + 1 :])))
            space = " " if "\n" in piece.space else piece.space
            may_open_line = word[0].isalpha() or word[0] in '"“('  # "-", "1." or "#" would open a block
            piece = replace(piece, space=line_break if may_open_line and column + len(space + word) > width else space)
        _, newline, last_line = (piece.space + piece.text).rpartition("\n")
        column = len(last_line) if newline else column + len(last_line)
        wrapped.append(piece)
    return wrapped


def assembled(text: str, changes: Iterable[tuple[Passage, str]]) -> str:
    """Replace passages, which come in order. Every other character stays."""
    parts = []
    end = 0
    for passage, new in changes:
        parts += [text[end : passage.start], new]
        end = passage.end
    return "".join([*parts, text[end:]])
