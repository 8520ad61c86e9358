"""Checks of what a rewrite must copy: figures with their units, names, marks, placeholders and kept phrases."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import regex

from dlmsteer.errors import InputError
from dlmsteer.tasks.rewrite.checks import QUESTIONS, Pair, Reader, Verdict, joined
from dlmsteer.tasks.rewrite.passages import MARK, content_words, enclosed
from dlmsteer.text.facts import Figure, figures, possible_names
from dlmsteer.text.words import WORD, phrases

_SYMBOL = regex.compile(r"""[^\p{L}\p{M}\p{N} .,;:!?'"‘’“”()/…–—-]""")  # which could be markup, or invisible
_DOUBT = 0.5  # such a rewrite is sound, but is worth another try, or a look


def exact(pairs: Sequence[Pair]) -> list[Verdict]:
    """Refuse a rewrite that changes a figure, a mark or a kept phrase."""
    faults = (next(_faults(pair.source or "", pair.text, pair.protected), "") for pair in pairs)
    return [Verdict(float(not fault), fault) for fault in faults]


def doubts(pairs: Sequence[Pair]) -> list[Verdict]:
    """Doubt a rewrite that may have changed a fact, or that repeats the text before it, as with a second apology."""
    reasons = (next(_doubts(pair), "") for pair in pairs)
    return [Verdict(_DOUBT if reason else 1, reason) for reason in reasons]


def names(reader: Reader | None, pairs: Sequence[Pair]) -> list[Verdict]:
    """Refuse a rewrite that loses a name, and doubt one that adds one. The reader tells a name from an insult."""
    changes = (_changed_names(pair.source or "", pair.text) for pair in pairs)
    return [joined([_if_name(reader, word, verdict) for word, verdict in own]) for own in changes]


def _if_name(reader: Reader | None, word: str, verdict: Verdict) -> Verdict:
    if not reader:
        return Verdict(_DOUBT, verdict.reason)
    [answer] = reader.styles([(QUESTIONS["name"], word)])
    if isinstance(answer, InputError):
        return Verdict(0, error=answer)
    return verdict if answer[0] > 0 else Verdict(1)


def _changed_names(source: str, text: str) -> Iterator[tuple[str, Verdict]]:
    """Yield each possible name that only one side has, with the verdict if it is a name."""
    capitalised = {word.title() for word in regex.findall(r"\b\p{Lu}\p{L}+", text)}
    said = set(re.findall(r"\w+", source.lower()))
    for word in possible_names(source):
        if word.title() not in capitalised:
            yield word, Verdict(0, f"loses {word!r}")
    for word in possible_names(text):
        if word.lower() not in said:
            yield word, Verdict(_DOUBT, f"adds the name {word!r}")


def _faults(source: str, text: str, protected: Sequence[str]) -> Iterator[str]:
    if not WORD.search(text):
        yield "has no words"
    for phrase in protected:
        edge = r"(?!(?<=[^\W_])[^\W_])" * phrase.isascii()  # not inside a word
        if not re.search(edge + re.escape(phrase) + edge, text, re.I):
            yield f"loses {phrase!r}"
    yield from _figure_faults(figures(MARK.sub(" ", source)), figures(MARK.sub(" ", text)))
    adds_symbols = Counter(_SYMBOL.findall(text)) - Counter(_SYMBOL.findall(source))
    if adds_symbols or MARK.findall(source) != MARK.findall(text) or _moves_marks(source, text):
        yield "changes a link, code or other markup"


def _figure_faults(old: list[Figure], new: list[Figure]) -> Iterator[str]:
    """A number in words may go, as it does with a jab. Any other figure stays, in its order and with its unit."""
    kept = _kept(old, new)
    before = [each.text for each in kept]
    after = [each.text for each in new]
    yield from (f"loses {each!r}" for each in Counter(before) - Counter(after))
    yield from (f"invents {each!r}" for each in Counter(after) - Counter(before))
    for was, now in zip(kept, new, strict=True):
        if was.text != now.text:
            yield f"swaps {was.text} and {now.text}"
        is_shared = {*was.following[:1]} & {*now.following} or {*now.following[:1]} & {*was.following}
        if was.following and now.following and not is_shared:
            yield f"changes the unit of '{was.text} {was.following[0]}'"


def _kept(old: list[Figure], new: list[Figure]) -> list[Figure]:
    said = {each.text for each in new}
    return [each for each in old if each.text in said or not each.is_spelt]


def _moves_marks(source: str, text: str) -> bool:
    """Say whether a pair of marks, as of a link or of emphasis, no longer encloses the same part."""
    now = enclosed(text)
    for number, was in enclosed(source).items():
        if number not in now:
            return True
        inside = [content_words(was), content_words(now[number])]
        outside = [content_words(source) - inside[0], content_words(text) - inside[1]]
        if (inside[0] - inside[1]) & (outside[1] - outside[0]) or (inside[1] - inside[0]) & (outside[0] - outside[1]):
            return True
    return False


def _doubts(pair: Pair) -> Iterator[str]:
    source = pair.source or ""
    old = figures(MARK.sub(" ", source))
    new = figures(MARK.sub(" ", pair.text))
    kept = _kept(old, new)
    for was, now in zip(kept, new, strict=False):
        if was.following[:1] != now.following[:1]:
            yield f"may change the unit of {was.text!r}"
    if len(kept) < len(old) and not any(style.drops for style in pair.target.styles):
        yield f"loses {next(each.text for each in old if each not in kept)!r}"
    capitalised = [dict.fromkeys(regex.findall(r"\b\p{Lu}\p{L}+", each)) for each in (source, pair.text)]
    shared = {word for word in capitalised[0] if word in capitalised[1] and content_words(word)}
    for first, second in zip(*([word for word in each if word in shared] for each in capitalised), strict=True):
        if first != second:
            yield f"may swap {first} and {second}"
    repeated = (phrases(pair.text) & phrases(pair.before)) - phrases(source)
    yield from (f"says {each!r} again" for each in sorted(repeated))
