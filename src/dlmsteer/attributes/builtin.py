"""The built-in attributes, shipped as word counts so that they work with any tokenizer."""

import json
from collections.abc import Iterator
from functools import lru_cache
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from dlmsteer.attributes.corpus import Example
from dlmsteer.attributes.counting import Counts, count_tokens
from dlmsteer.attributes.score_table import ScoreTable
from dlmsteer.attributes.scores import Scoring
from dlmsteer.backbones.vocabulary import Vocabulary
from dlmsteer.defaults import BUILTINS
from dlmsteer.files.caching import cached

_GENERAL_ENGLISH = {  # news, discussion and web text
    "reading-level": ("elementary", "intermediate", "advanced"),
    "politeness": ("polite", "neutral", "impolite"),
    "toxicity": ("non-toxic",),
}


def _read(name: str) -> str:
    return (files(__package__) / "data" / f"{name}.json").read_text(encoding="utf-8")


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
    words = _read(name)
    classes = tuple(json.loads(words)["classes"])

    def count() -> NDArray[np.int64]:
        counted = count_tokens(builtin_examples(name), vocabulary)
        return counted.tokens[[counted.classes.index(label) for label in classes]]

    counts = Counts(classes=classes, tokens=cached([words, vocabulary.identity], count), texts=(None,) * len(classes))
    return ScoreTable.from_counts(counts, vocabulary, Scoring(), {})
