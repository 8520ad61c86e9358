"""Words and punctuation marks, as they stand in a document and as models are shown them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise

import regex
from rapidfuzz.distance import Indel

from dlmsteer.text.claims import is_grammar
from dlmsteer.text.words import UNSPACED, tidy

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
