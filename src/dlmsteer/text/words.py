"""Words and phrases in running text: matching them, comparing them, and English function words."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import groupby

import regex
from py3langid import langid
from rapidfuzz.distance import LCSseq, Levenshtein

from dlmsteer.errors import InputError, first_line

WORD = re.compile(r"\w+(?:['’-]\w+)*")  # "it's" and "well-known" are one each
UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"  # scripts with no spaces
_LETTER = rf"(?!{UNSPACED})[\p{{L}}\p{{M}}\xad]"
_EDGE = rf"(?!(?<={_LETTER}){_LETTER})"  # anywhere but between two letters
_BEFORE_PATTERN = f"{_EDGE}(?:"
_AFTER_PATTERN = f"){_EDGE}"
_SECONDS = 2  # that a user's pattern may take on one text
_SECONDS_PER_CHARACTER = 2e-5  # on top of those
_NOT_PROSE = re.compile(r"^\W*+\d|^[A-Z\W]*+\d[A-Z\d\W]*+$|[@{%]|\w[.:/]++\w")  # $40, A320, @ann, {A}, a.com
_LEAST_ENGLISH = 1e-3  # a text that is less likely English is foreign. English names often fall under 1e-2
_languages = cache(partial(langid.LanguageIdentifier.from_model_file, langid.MODEL_FILE, norm_probs=True))


def tidy(text: str) -> str:
    """Undo what copying and file systems do to text: decomposed accents, no-break spaces and soft hyphens."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\xad", "")


def prose_words(text: str) -> list[str]:
    """Return the words of a text that are no part of a figure, a code, an address or a placeholder."""
    return [term for term in text.split() if re.search(r"[^\W\d_]", term) and not _NOT_PROSE.search(term)]


def is_foreign(text: str) -> bool:
    """Say whether a text is clearly in another language than English."""
    words = prose_words(text)
    return bool(words) and dict(_languages().rank(" ".join(words)))["en"] < _LEAST_ENGLISH


def literal(phrases: Iterable[str]) -> str:
    """Return a regular expression for any of the phrases, with any spacing and either apostrophe."""
    longest_first = sorted(phrases, key=len, reverse=True)
    expressions = [r"\s+".join(map(re.escape, tidy(phrase).split())) for phrase in longest_first]
    return re.sub("['’]", "['’]", "|".join(expressions))


def word_pattern(expression: str) -> regex.Pattern[str]:
    """Compile an expression to match in any letter case, and never to cut a word, in scripts that have spaces."""
    try:
        pattern = regex.compile(f"{_BEFORE_PATTERN}{expression}{_AFTER_PATTERN}", regex.IGNORECASE)
    except (regex.error, RecursionError) as error:
        cause = first_line(error).partition(" at position")[0]
        raise InputError(
            f"Cannot read {expression!r} as a regular expression: {cause}. Put \\ before a literal symbol."
        ) from None
    if match_spans(pattern, ""):
        raise InputError(f"The pattern {expression!r} matches empty text, and so everywhere. Write + in place of *.")
    return pattern


def match_spans(pattern: regex.Pattern[str], text: str) -> list[tuple[int, int]]:
    """Find a user's `word_pattern`, which may backtrack without end, within a time limit."""
    seconds = _SECONDS + _SECONDS_PER_CHARACTER * len(text)
    try:
        return [match.span() for match in pattern.finditer(text, timeout=seconds)]
    except (TimeoutError, MemoryError):
        expression = pattern.pattern.removeprefix(_BEFORE_PATTERN).removesuffix(_AFTER_PATTERN)
        raise InputError(
            f"The pattern {expression[:100]!r} timed out: it gets {seconds:.0f} seconds for a text of this length. "
            "Simplify it. A repeat of something that can match in several ways is the usual cause."
        ) from None


def word_changes(before: str, after: str) -> Iterator[tuple[str, str | None]]:
    """Yield a diff by words: (text, "removed", "added" or None). With equally many lines, it goes line by line."""
    old_lines = before.splitlines(keepends=True)
    new_lines = after.splitlines(keepends=True)
    for lines in zip(old_lines, new_lines, strict=True) if len(old_lines) == len(new_lines) else [(before, after)]:
        old, new = (re.findall(r"\s*+(?:[\w'’]+|\S)|\s+", line) for line in lines)  # words, with the space before
        for is_equal, run in groupby(Levenshtein.opcodes(old, new), key=lambda step: step.tag == "equal"):
            steps = list(run)
            removed = "".join(old[steps[0].src_start : steps[-1].src_end])
            added = "".join(new[steps[0].dest_start : steps[-1].dest_end])
            changes = [(removed, "removed"), (added, "added")]
            if is_equal:
                yield removed, None
            elif removed.strip() == added.strip():  # only the spaces differ, and so they are shown
                yield from changes
            else:
                leading_spaces = [text.removesuffix(text.lstrip()) for text, _ in changes if text]
                yield max(leading_spaces, key=lambda space: "\n" in space), None
                yield from ((text.strip(), kind) for text, kind in changes if text)


def words_kept(source: str, output: str) -> float | None:
    """Return the length of the longest common subsequence of words, over that of the longer text."""
    old = WORD.findall(source.lower())
    new = WORD.findall(output.lower())
    return LCSseq.normalized_similarity(old, new) if old or new else None


NEGATION = word_pattern(
    r"\b\w{1,9}n['’]t|(?:ca|do|does|did|is|was|are|were|wo|would|could|should|has|have|ai)nt"
    r"|cannot|not|no|never|none|nothing|nobody|nowhere|neither|nor|unable"
)
_GRAMMAR = """
    i me my mine you your yours he him his she her hers it its we us our ours they them their theirs
    a an the this that these those there here who whom whose what which when where why how
    am is are was were be been being do does did have has had can could may might must shall should will would
    and or but if unless because so than then while although though whether until since except
    all any some each every both either few many much more most less least only also too again still
    of to in on at by for from with about as into over under up down out off before after between against
"""
_GRAMMAR_WORDS = frozenset(_GRAMMAR.split())


def is_grammar(word: str) -> bool:
    """Say whether a word is a function word, such as "the", "of" or "not", which carries no content of its own."""
    return word.lower().split("'")[0] in _GRAMMAR_WORDS or bool(NEGATION.fullmatch(word))
