"""Finding the figures and the possible names in an English text. A figure is copied, and never parsed."""

import json
from collections import Counter
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import regex

from dlmsteer.text.words import is_grammar

# Characters between spaces, less the sentence's punctuation. A lone sign, as in "< 5", goes with its digits.
_TERM = regex.compile(
    r"""(?:[-+−]?[\p{Sc}\p{Sm}]\ (?=\d))? (?:[^\s.,;:!?"“”'‘()\[\]—…] | [.,:'](?=\w)(?<!\.\.)(?<![\d][.,:](?=\D)))++""",
    regex.VERBOSE,
)
_DISGUISED = regex.compile(r"\p{L}++(?:\d\p{Ll}++)++")  # a word, as in "id1ot"
_SPELT = regex.compile(
    r"\b(?:two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:twen|thir|four|for|fif|six|seven|eigh|nine)"
    r"(?:teen|ty)|hundred|thousand|[mb]illion|trillion)\b",
    regex.IGNORECASE,
)
_CAPITALS = 4  # how many times a name is written with a capital, for each time without


class Figure(NamedTuple):
    text: str  # as it stands, with its sign and symbol: "-$40", "03/04/2027", "5pm" or "three"
    following: tuple[str, ...]  # the words after it that may be its unit: up to two, until a grammar word

    @property
    def is_spelt(self) -> bool:
        return not any(character.isnumeric() for character in self.text)


def figures(text: str) -> list[Figure]:
    """Find each term that has a digit or a number word, and the words that follow it."""
    terms = list(_TERM.finditer(text))
    found = []
    for number, term in enumerate(terms):
        has_digits = regex.search(r"\p{N}", term[0]) and not _DISGUISED.fullmatch(term[0])
        if has_digits or _SPELT.search(term[0]):
            following = _following(text, term.end(), terms[number + 1 : number + 3])
            found.append(Figure(term[0] if has_digits else term[0].lower(), following))
    return found


def _following(text: str, end: int, terms: list[regex.Match[str]]) -> tuple[str, ...]:
    words = []
    for term in terms:
        word = term[0]
        if word.isupper() and len(word) > 3:  # shouted, unlike "MB"
            word = word.lower()
        is_unit = word != word.lower() or word == "am" or not is_grammar(word)
        if not (is_unit and word != "I" and text[end : term.start()].isspace()):
            break
        words.append(word)
        end = term.end()
    return tuple(words)


def possible_names(text: str) -> list[str]:
    """Return the words that have a capital inside a sentence, or are seldom written without one, as "Dimwit" is."""
    counts = _spellings()
    inner = regex.findall(r"(?<=[\w,] )\p{Lu}\p{Ll}++\b", text)
    words = regex.findall(r"\b\p{Lu}\p{L}++\b(?!'t)", text)
    return [w for w in words if w in inner or max(counts[w], counts[w.title()]) >= _CAPITALS * counts[w.lower()]]


@cache
def _spellings() -> Counter[str]:
    """Count how often each word is spelt so in the corpora of the built-in styles."""
    counts = Counter[str]()
    for path in (files("dlmsteer") / "attributes" / "builtin").iterdir():
        if path.name.endswith(".json"):
            words = json.loads(path.read_bytes())["words"]
            counts.update({word.strip(): sum(row) for word, row in words.items() if word[0] == " "})
    return counts
