"""A document cut into words that join back into it byte for byte, with those that must not change marked."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from dlmsteer.tasks.rewriting.claims import NUMBER, carries_claim
from dlmsteer.text.sentences import sentence_ends
from dlmsteer.text.words import tidy

_LETTER = r"[\w\u0300-\u036f]"
_PIECE = re.compile(rf"(\s*+)({_LETTER}+(?: n?['’]t\b|(?:['’-]|\*+){_LETTER}+)*|\S)")
_VERBATIM = [
    re.compile(r"```.*?```|`[^`\n]{1,200}`", re.DOTALL),  # code
    re.compile(r"\{\{[^}]{0,200}\}\}|\{%[^}]{0,200}%\}|\$?\{\w{0,99}\}|</?\w[^<>\n]{0,200}>"),  # placeholders and tags
    re.compile(r"(?<!\S)\S*?(?:\d|\w(?:[@_./\\]|://)\w|[@#]\w)\S*"),  # numbers, addresses, paths and handles
    NUMBER,
]
_MOST_PIECES = 80  # in a sentence; a longer one is cut


@dataclass(frozen=True)
class Piece:
    """A word or a punctuation mark."""

    space: str  # the whitespace before it
    text: str
    protected: bool = False
    tried: bool = False  # editing has written it, or has chosen to keep it


Sentence = list[Piece]


def join(pieces: Sequence[Piece]) -> str:
    return "".join(piece.space + piece.text for piece in pieces)


def flatten(pieces: Sequence[Piece]) -> str:
    """Return the text as a model should read it: on one line, and with "did n't" closed up."""
    text = "".join(" " * bool(piece.space) + piece.text for piece in pieces)
    return re.sub(r" (?=n?['’]t\b|['’](?:s|m|d|re|ve|ll)\b|[.,!?;:](?: |$))", "", tidy(text))


def cut(text: str, keep: Sequence[re.Pattern[str]], is_common: Callable[[str], bool]) -> list[list[Sentence]]:
    """Return the paragraphs, each a list of sentences. Only the whitespace at the very end is left out.

    Numbers, addresses, placeholders, code, names and matches of `keep` are protected. `is_common` says whether
    a word is usually written in lower case, which tells a name from a sentence's first word.
    """
    shielded = bytearray(len(text))
    for match in (match for pattern in (*_VERBATIM, *keep) for match in pattern.finditer(text)):
        shielded[match.start() : match.end()] = b"\1" * len(match[0])
    paragraphs = [list(sentences) for sentences in _paragraphs(list(_PIECE.finditer(text.rstrip())), text)]
    names = {name for sentences in paragraphs for sentence in sentences for name in _names(sentence, is_common)}
    return [
        [[Piece(m[1], m[2], m[2] in names or any(shielded[m.start(2) : m.end()])) for m in each] for each in sentences]
        for sentences in paragraphs
    ]


def _paragraphs(matches: list[re.Match[str]], text: str) -> Iterator[list[list[re.Match[str]]]]:
    """A line break ends a paragraph, unless it only wraps a sentence."""
    ends = set(sentence_ends(text))
    paragraph: list[list[re.Match[str]]] = []
    for match in matches:
        breaks = match[1].count("\n")
        wraps = breaks == 1 and match[2][0].islower() and text[match.start() - 1] not in ".!?"
        if paragraph and breaks and not wraps:
            yield paragraph
            paragraph = []
        if not paragraph or match.start() in ends or len(paragraph[-1]) == _MOST_PIECES:
            paragraph.append([])
        paragraph[-1].append(match)
    if paragraph:
        yield paragraph


def _names(sentence: list[re.Match[str]], is_common: Callable[[str], bool]) -> Iterator[str]:
    """A capital marks a name, except in an everyday word that is SHOUTED, In A Title, or opens a sentence alone."""
    words = [match[2] for match in sentence if match[2][0].isalpha()]
    is_title = len(words) > 2 and all(word[0].isupper() for word in words)
    for number, (word, following) in enumerate(pairwise([*words, ""])):
        shouted = word.isupper() and len(word) > 2
        opening = number == 0 and not (following.istitle() and not carries_claim(following))
        everyday = (shouted or is_title or opening) and (carries_claim(word) or is_common(word.lower()))
        if word != word.lower() and not everyday and not re.match(r"I\b", word):
            yield word
