"""The built-in attributes, shipped as word counts so that they work with any tokenizer."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from importlib.resources import files

from dlmsteer.attributes.corpus import Example
from dlmsteer.attributes.counting import count_tokens
from dlmsteer.attributes.scores import Scoring
from dlmsteer.attributes.table import ScoreTable
from dlmsteer.backbones.vocabulary import Vocabulary

BUILTINS = ("reading-level", "politeness", "toxicity", "sentiment")
_GENERAL_ENGLISH = {  # news, discussion and web text
    "reading-level": ("elementary", "intermediate", "advanced"),
    "politeness": ("polite", "neutral", "impolite"),
    "toxicity": ("non-toxic",),
}


def builtin_examples(name: str) -> Iterator[Example]:
    """Yield each word of each class, with its leading space, weighted by its count."""
    data = json.loads((files(__package__) / "data" / f"{name}.json").read_text(encoding="utf-8"))
    for word, counts in data["words"].items():
        for label, count in zip(data["classes"], counts, strict=True):
            if count:
                yield Example(word, label, count)


def general_english(label: str) -> Iterator[Example]:
    for name, classes in _GENERAL_ENGLISH.items():
        yield from (example._replace(label=label) for example in builtin_examples(name) if example.label in classes)


@lru_cache(maxsize=len(BUILTINS))
def builtin_table(name: str, vocabulary: Vocabulary) -> ScoreTable:
    table = ScoreTable.from_counts(count_tokens(builtin_examples(name), vocabulary), vocabulary, Scoring(), {})
    return replace(table, texts=(None,) * len(table.classes))
