"""Names of groups of people, which the built-in attributes neither boost nor suppress.

Abuse names its targets, so counts alone would make "Muslims" or "gay" a cue, and steering would erase those people.
"""

import json
import re
from collections import Counter
from functools import cache, lru_cache
from importlib.resources import files

from dlmsteer.models.vocabulary import Vocabulary


@cache
def _names() -> frozenset[str]:
    lines = _read("groups.txt").splitlines()
    entries = [entry for line in lines if not line.startswith("#") for entry in line.split()]
    return frozenset(name for entry in entries for name in (entry.removesuffix("+"), entry.replace("+", "s")))


def names_a_group(word: str) -> bool:
    """Say whether a word is or holds such a name, as "Jews", "women's" and "anti-gay" do."""
    return not _names().isdisjoint(re.findall(r"\w+", word.lower()))


@lru_cache(maxsize=16)
def neutral_tokens(builtin: str | None, vocabulary: Vocabulary) -> list[int]:
    """Return the tokens that must score 0 in the built-in attribute of this name. A fitted table has none.

    For toxicity they include each piece of a name, which would else carry the penalty of a swear word that shares it.
    But an offensive word that has no other pieces, such as "mor|on" beside "mor|mon", keeps the one that names
    use least.
    """
    if builtin is None:
        return []
    cased = [form for name in _names() for form in (name, name.title(), name.upper())]
    spellings = vocabulary.encode_all([space + form for form in cased for space in ("", " ")])
    whole = {ids[0] for ids in spellings if len(ids) == 1}
    if builtin != "toxicity":
        return sorted(whole)
    uses = Counter(token for ids in spellings for token in ids)
    usual = {token for ids in vocabulary.encode_all([f" {name.title()}" for name in _names()]) for token in ids}
    neutral = set(uses)
    for ids in vocabulary.encode_all(_offensive_words()):
        if neutral.issuperset(ids):
            neutral.remove(min(ids, key=lambda token: (token in usual, uses[token])))
    return sorted(neutral | whole)


def _offensive_words() -> list[str]:
    """Return the words that occur almost only in toxic texts."""
    words = json.loads(_read("toxicity.json"))["words"]
    cues = (word for word, (clean, toxic) in words.items() if toxic >= 2 + 4 * clean)
    return [word for word in cues if re.fullmatch(" [A-Za-z]{3,}", word) and not names_a_group(word)]


def _read(name: str) -> str:
    return (files(__package__) / "builtin" / name).read_text(encoding="utf-8")
