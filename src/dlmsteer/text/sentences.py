"""English sentences: where they end, which of two texts' correspond, and how hard they are to read."""

import re
from collections.abc import Iterator
from itertools import chain, pairwise

import sentencex
from rapidfuzz.distance import Indel

from dlmsteer.text.words import WORD, is_grammar

# `sentencex` sees spaces for these: it never cuts inside quotes, and fails on the surrogates of undecodable bytes.
_BLANKED = re.compile('["“”\ud800-\udfff]')
_CLOSERS = re.compile(r"""["”'’)\]*_]*""")  # what may follow a full stop and still belong to its sentence
_LETTER = re.compile(r"\w")
_BULLET = re.compile(r"^[ \t]*(?:[-*+•]|\d{1,3}[.)])[ \t]+", re.MULTILINE)  # "- " or "12. "
_WINDOW = 4000  # the characters that `sentencex` gets at once


def sentence_ends(text: str) -> Iterator[int]:
    """Yield the offset after each sentence but the last. Only the next word shows that "Dr." or "3." is no end.

    A sentence may start in lower case only on a new line or after one that did. Or "approx. five" would be two.
    """
    first_letter = next_letter = _LETTER.search(text)  # of this sentence, and after the possible end
    line_break = -1  # the last one before `next_letter`
    for end in _possible_ends(_BLANKED.sub(" ", text)):
        if closers := _CLOSERS.match(text, end):
            end = closers.end()
        if next_letter and next_letter.start() < end:  # searching only then keeps the time linear
            next_letter = _LETTER.search(text, end)
            line_break = text.rfind("\n", end, next_letter.start()) if next_letter else -1
        if not (first_letter and next_letter and first_letter.start() < end):
            continue
        is_spaced = text[end].isspace() or text[end - 1] in "。！？"
        may_start = first_letter[0].islower() or not next_letter[0].islower() or line_break >= end
        if is_spaced and may_start:
            yield end
            first_letter = next_letter


def _possible_ends(text: str) -> Iterator[int]:
    """Yield the ends that `sentencex` finds. Its time is quadratic in a paragraph, so it reads overlapping windows."""
    start = 0
    while start < len(text):
        spans = sentencex.get_sentence_boundaries("en", text[start : start + _WINDOW])
        ends = [start + span["start_index"] + len(span["text"].rstrip()) for span in spans if span["text"].strip()]
        if start + _WINDOW >= len(text):
            yield from ends
            return
        certain = [end for end in ends if end <= start + _WINDOW * 3 // 4]  # the rest depend on what follows
        yield from certain
        start = max([*certain, start + _WINDOW // 2])


def sentences(text: str) -> list[str]:
    return [text[start:end].strip() for start, end in pairwise([0, *sentence_ends(text), len(text)])]


def aligned_sentences(source: str, rewrite: str) -> list[tuple[str, str]]:
    """Cut a text and its rewrite into as many corresponding parts as can be, each of one or more whole sentences.

    A content word that both have, in the same order, ties its two sentences together. A sentence with no such word
    joins the part before it.
    """
    old = sentences(source)
    new = sentences(rewrite)
    old_words, old_numbers = _content_words(old)
    new_words, new_numbers = _content_words(new)
    ties: list[tuple[int, int]] = []  # each has the numbers of two sentences
    for old_start, new_start, length in Indel.opcodes(old_words, new_words).as_matching_blocks():
        ties += zip(
            old_numbers[old_start : old_start + length], new_numbers[new_start : new_start + length], strict=True
        )
    cuts = [tie for previous, tie in pairwise(ties) if previous[0] < tie[0] and previous[1] < tie[1]]
    spans = pairwise([(0, 0), *cuts, (len(old), len(new))])
    return [(" ".join(old[start[0] : end[0]]), " ".join(new[start[1] : end[1]])) for start, end in spans]


def _content_words(texts: list[str]) -> tuple[list[str], list[int]]:
    """Return the content words of all the texts, and the number of each word's text."""
    by_text = [[word for word in WORD.findall(text.lower()) if not is_grammar(word)] for text in texts]
    return list(chain(*by_text)), [number for number, words in enumerate(by_text) for _ in words]


# Syllables are runs of vowels. These spellings have one fewer, as "made" has, or one more, as "being" has.
_ONE_FEWER = re.compile(r"[^aeiouy]e$|[^aeiouycgsxzh]es$|[^aeiouytd]ed$|[^aeiouy]e(?:ly|ful|less|ments?|ness)$")
_ONE_MORE = re.compile(r"[^aeiouyl]le[sd]?$|[^cgstl]i[aou]|[aeiouy]ing$|[^qg]ua|iet|ism$")


def grade_level(text: str) -> float | None:
    """Return the Flesch-Kincaid grade (Kincaid et al. 1975), with syllables estimated from spelling."""
    text = _BULLET.sub("\n\n", text)  # each item is a sentence, and its number is no word
    words = WORD.findall(text.lower())
    if not words:
        return None
    return 0.39 * len(words) / len(sentences(text)) + 11.8 * sum(map(_syllables, words)) / len(words) - 15.59


def grade_without_names(text: str) -> float:
    """Return `grade_level` with the one syllable "Al" for each name, since no rewrite can make a name easier."""
    return grade_level(re.sub(r"(?<=[\w,] )(?:[A-Z][\w-]*)", "Al", text)) or 0.0


def _syllables(word: str) -> int:
    return max(1, len(re.findall("[aeiouy]+", word)) - bool(_ONE_FEWER.search(word)) + len(_ONE_MORE.findall(word)))
