"""The built-in attributes, shipped as word counts so that they work with any tokenizer."""

import json
from collections.abc import Iterator
from functools import lru_cache
from importlib.resources import files

import numpy as np

from dlmsteer.attributes.counting import Counts
from dlmsteer.attributes.groups import names_a_group, neutral_tokens
from dlmsteer.attributes.score_table import ScoreTable
from dlmsteer.attributes.word_counts import WordCounts
from dlmsteer.defaults import BUILTINS
from dlmsteer.io.caching import cached
from dlmsteer.io.corpus import Example
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.steering.swai import Scoring

_GENERAL_ENGLISH = {  # news, discussion and web text
    "reading-level": ("elementary", "intermediate", "advanced"),
    "politeness": ("polite", "neutral", "impolite"),
    "toxicity": ("non-toxic",),
}


def _read(name: str) -> str:
    return (files(__package__) / "builtin" / f"{name}.json").read_text(encoding="utf-8")


def has_counts(name: str) -> bool:
    return (files(__package__) / "builtin" / f"{name}.json").is_file()


def builtin_examples(name: str) -> Iterator[Example]:
    """Yield each word of each class, with its leading space, weighted by its count."""
    data = json.loads(_read(name))
    for word, counts in data["words"].items():
        for label, count in zip(data["classes"], counts, strict=True):
            if count:
                yield Example(word, label, count)


def general_english(label: str) -> Iterator[Example]:
    for name, classes in _GENERAL_ENGLISH.items():
        yield from (example._replace(label=label) for example in builtin_examples(name) if example.label in classes)


@lru_cache(maxsize=len(BUILTINS))
def builtin_table(name: str, vocabulary: Vocabulary) -> ScoreTable:
    data = json.loads(_read(name))
    classes = tuple(data["classes"])
    kept = {word: counts for word, counts in data["words"].items() if not names_a_group(word)}
    words = WordCounts(list(kept), np.array([*kept.values()]).T.copy())
    tokens = cached(["built-in counts", _read(name), vocabulary.identity], lambda: words.tokens(vocabulary)).copy()
    tokens[:, neutral_tokens(name, vocabulary)] = 0
    counts = Counts(classes, tokens, (None,) * len(classes), words)
    return ScoreTable.from_counts(counts, vocabulary, Scoring(), {"builtin": name, "unmarked": data["unmarked"]})
