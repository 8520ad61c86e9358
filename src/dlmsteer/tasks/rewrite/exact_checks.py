"""Checks by rule of what a rewrite must copy: figures with their units, names, markup and kept phrases.

A figure is compared as it is spelt, and never parsed. A `MARK` is emphasis, or a placeholder such as {A} for a tag.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import regex

from dlmsteer.tasks.rewrite.checks import IN_DOUBT, Pair, Verdict, all_of, verdict_of
from dlmsteer.tasks.rewrite.passages import MARK, between_marks, content_words
from dlmsteer.tasks.rewrite.prompts import QUESTIONS
from dlmsteer.tasks.rewrite.readers import Reader
from dlmsteer.text.words import WORD, is_grammar

_SYMBOL = regex.compile(r"""[^\p{L}\p{M}\p{N} .,;:!?'"‘’“”()/…–—-]""")  # not in ordinary prose: markup, or invisible
_CAPITALISED = regex.compile(r"\b\p{Lu}\p{L}+")
_CAPITAL_RATIO = 4  # a word may be a name if corpora capitalise it so many times for each time that they do not
# What stands between spaces, less the sentence's punctuation: "$1,200.50", "5pm", "cats". "< 5" is one term too.
_TERM = regex.compile(
    r"""(?:[-+−]?[\p{Sc}\p{Sm}]\ (?=\d))? (?:[^\s.,;:!?"“”'‘()\[\]—…] | [.,:'](?=\w)(?<!\.\.)(?<![\d][.,:](?=\D)))++""",
    regex.VERBOSE,
)
_DISGUISED_WORD = regex.compile(r"\p{L}++(?:\d\p{Ll}++)++")  # as in "id1ot"
_NUMBER_WORD = regex.compile(
    r"\b(?:two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:twen|thir|four|for|fif|six|seven|eigh|nine)"
    r"(?:teen|ty)|hundred|thousand|[mb]illion|trillion)\b",
    regex.IGNORECASE,
)


def check_copied(pairs: Sequence[Pair]) -> list[Verdict]:
    """Refuse a rewrite that changes a figure, markup or a kept phrase."""
    faults = [next(_faults(pair), "") for pair in pairs]
    return [Verdict(0 if fault else 1, fault) for fault in faults]


def check_doubts(pairs: Sequence[Pair]) -> list[Verdict]:
    """Doubt a rewrite that may have changed a fact, or that repeats the text before it, as with a second apology."""
    doubts = [next(_doubts(pair), "") for pair in pairs]
    return [Verdict(IN_DOUBT if doubt else 1, doubt) for doubt in doubts]


def check_terms(reader: Reader, pairs: Sequence[Pair]) -> list[Verdict]:
    """Refuse a rewrite that changes a unit or loses a name, and doubt one that adds a name.

    The reader says which amounts differ, and which words are names. With none, refuse any new unit, and doubt a name.
    """

    def if_yes(question: str, subject: str, verdict: Verdict, unasked: float) -> Verdict:
        if not reader.can_answer(QUESTIONS[question]):
            return Verdict(unasked, verdict.reason)
        [answer] = reader.ask([(QUESTIONS[question], subject)])
        yes = verdict_of(answer, "style")
        if yes.error:
            return yes
        return verdict if yes.probability > IN_DOUBT else Verdict(1)

    def of_pair(pair: Pair) -> Verdict:
        units = [if_yes("differs", amounts, verdict, unasked=0) for amounts, verdict in _changed_units(pair)]
        names = [if_yes("name", word, verdict, unasked=IN_DOUBT) for word, verdict in _changed_names(pair)]
        return all_of(units + names)

    return [of_pair(pair) for pair in pairs]


def _faults(pair: Pair) -> Iterator[str]:
    """Yield each reason to refuse a rewrite. Only the first is read, so a later test may rely on the earlier ones."""
    if not WORD.search(pair.text):
        yield "has no words"
    for phrase in pair.protected:
        edge = r"(?!(?<=[^\W_])[^\W_])" if phrase.isascii() else ""  # not inside a word
        if not re.search(edge + re.escape(phrase) + edge, pair.text, re.IGNORECASE):
            yield f"loses {phrase!r}"

    old_counts = Counter(figure.text for figure in _required_figures(pair))
    new_counts = Counter(figure.text for figure in figures(pair.text))
    yield from (f"loses {text!r}" for text in old_counts - new_counts)
    yield from (f"invents {text!r}" for text in new_counts - old_counts)
    yield from (f"swaps {was.text} and {now.text}" for was, now in _paired_figures(pair) if was.text != now.text)

    added_symbols = Counter(_SYMBOL.findall(pair.text)) - Counter(_SYMBOL.findall(pair.source))
    if added_symbols or MARK.findall(pair.source) != MARK.findall(pair.text) or _moves_marks(pair.source, pair.text):
        yield "changes a link, code or other markup"


def _moves_marks(source: str, text: str) -> bool:
    """Say whether a word has moved into or out of a pair of marks, such as those of a link or of emphasis."""
    now_between = between_marks(text)
    for number, part in between_marks(source).items():
        if number not in now_between:
            return True
        was_inside = content_words(part)
        is_inside = content_words(now_between[number])
        was_outside = content_words(source) - was_inside
        is_outside = content_words(text) - is_inside
        if was_inside & is_outside or was_outside & is_inside:
            return True
    return False


def _doubts(pair: Pair) -> Iterator[str]:
    """Yield each reason to have a person look at a rewrite."""
    for was, now in _paired_figures(pair):
        if was.units[:1] != now.units[:1]:
            yield f"may change the unit of {was.text!r}"
    if not pair.target.drops:  # a style that drops insults may lose a number word with one
        required = _required_figures(pair)
        yield from (f"loses {figure.text!r}" for figure in figures(pair.source) if figure not in required)

    old_names = dict.fromkeys(filter(content_words, _CAPITALISED.findall(pair.source)))
    new_names = dict.fromkeys(filter(content_words, _CAPITALISED.findall(pair.text)))
    old_order = [name for name in old_names if name in new_names]
    new_order = [name for name in new_names if name in old_names]
    for first, second in zip(old_order, new_order, strict=True):
        if first != second:
            yield f"may swap {first} and {second}"

    repeated = (_trigrams(pair.text) & _trigrams(pair.before)) - _trigrams(pair.source)
    yield from (f"says {trigram!r} again" for trigram in sorted(repeated))


def _trigrams(text: str) -> set[str]:
    words = WORD.findall(text.lower().replace("’", "'"))
    return {" ".join(words[start : start + 3]) for start in range(len(words) - 2)}


class Figure(NamedTuple):
    text: str  # as it stands, with its sign and symbol: "-$40", "03/04/2027", "5pm" or "three"
    units: list[str]  # the words after it that may be its unit: up to two, until a word such as "of" or "the"
    has_digits: bool


def figures(text: str) -> list[Figure]:
    """Find each term that has a digit or a number word."""
    text = MARK.sub(" ", text)
    terms = list(_TERM.finditer(text))
    in_text = []
    for number, term in enumerate(terms):
        has_digits = bool(regex.search(r"\p{N}", term[0])) and not _DISGUISED_WORD.fullmatch(term[0])
        if has_digits or _NUMBER_WORD.search(term[0]):
            units = _units(text, term.end(), terms[number + 1 : number + 3])
            in_text.append(Figure(term[0] if has_digits else term[0].lower(), units, has_digits))
    return in_text


def _units(text: str, end: int, terms: list[regex.Match[str]]) -> list[str]:
    """Return those of the `terms` after a figure that may be its unit. The figure ends at the offset `end`."""
    units = []
    for term in terms:
        word = term[0]
        if word.isupper() and len(word) > 3:  # shouted, unlike "MB"
            word = word.lower()
        may_be_unit = word != word.lower() or word == "am" or not is_grammar(word)  # as in "5 A" and "5 am"
        if not may_be_unit or word == "I" or not text[end : term.start()].isspace():
            break
        units.append(word)
        end = term.end()
    return units


def _required_figures(pair: Pair) -> list[Figure]:
    """Return the source's figures that must survive: all with digits, and those in words that the rewrite still has."""
    new_texts = {figure.text for figure in figures(pair.text)}
    return [figure for figure in figures(pair.source) if figure.has_digits or figure.text in new_texts]


def _paired_figures(pair: Pair) -> Iterator[tuple[Figure, Figure]]:
    return zip(_required_figures(pair), figures(pair.text), strict=False)


def _changed_units(pair: Pair) -> Iterator[tuple[str, Verdict]]:
    """Yield each figure that other words now follow, as "20 mins or 20 minutes", with the verdict if those differ."""
    for was, now in _paired_figures(pair):
        if was.units and now.units and was.units[0] not in now.units and now.units[0] not in was.units:
            amounts = " ".join([was.text, *was.units, "or", now.text, *now.units])
            yield amounts, Verdict(0, f"changes the unit of '{was.text} {was.units[0]}'")


def _changed_names(pair: Pair) -> Iterator[tuple[str, Verdict]]:
    """Yield each possible name that only one side has, with the verdict if it is a name."""
    capitalised = {word.title() for word in _CAPITALISED.findall(pair.text)}
    for word in _possible_names(pair.source):
        if word.title() not in capitalised:
            yield word, Verdict(0, f"loses {word!r}")
    source_words = set(re.findall(r"\w+", pair.source.lower()))
    for word in _possible_names(pair.text):
        if word.lower() not in source_words:
            yield word, Verdict(IN_DOUBT, f"adds the name {word!r}")


def _possible_names(text: str) -> Iterator[str]:
    """Yield the capitalised words that stand inside a sentence, or that corpora seldom have in lower case."""
    counts = _spelling_counts()
    inside_sentence = regex.findall(r"(?<=[\w,] )\p{Lu}\p{Ll}++\b", text)
    for word in regex.findall(r"\b\p{Lu}\p{L}++\b(?!'t)", text):  # not the "Don" of "Don't"
        if word in inside_sentence or max(counts[word], counts[word.title()]) >= _CAPITAL_RATIO * counts[word.lower()]:
            yield word


@cache
def _spelling_counts() -> Counter[str]:
    """Count each spelling of each word in the corpora of the built-in attributes."""
    counts = Counter[str]()
    for path in (files("dlmsteer.attributes") / "builtin").iterdir():
        if path.name.endswith(".json"):
            words = json.loads(path.read_bytes())["words"]
            counts.update({word.strip(): sum(by_class) for word, by_class in words.items() if word[0] == " "})
    return counts
