"""Counting each class's tokens in a stream of weighted texts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import regex
from numpy.typing import NDArray

from dlmsteer.attributes.word_counts import WordCounter, WordCounts
from dlmsteer.io.corpus import Classes, Example
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.text.words import match_spans, word_pattern

_BATCH_CHARACTERS = 500_000  # of text that is held at once


@dataclass(frozen=True)
class Counts:
    classes: tuple[str, ...]
    tokens: NDArray[np.int64]  # [classes, vocab]
    texts: tuple[int | None, ...]  # per class, where known
    words: WordCounts

    def __add__(self, other: "Counts") -> "Counts":
        """Append another corpus's classes."""
        tokens = np.vstack([self.tokens, other.tokens])
        return Counts(self.classes + other.classes, tokens, self.texts + other.texts, self.words + other.words)


def count_tokens(
    examples: Iterable[Example], vocabulary: Vocabulary, *, min_docs: int = 1, exclude: Sequence[str] = ()
) -> Counts:
    """Count whole texts without special tokens. A token or word in fewer than `min_docs` texts counts as unseen.

    Copies of a text are one text for that rule, so that a row that was exported thrice cannot give its words away.
    """
    patterns = [word_pattern(each) for each in exclude]
    classes, words = Classes(), WordCounter()
    tokens = np.zeros((0, vocabulary.size), np.int64)
    texts = np.zeros(0, np.int64)
    documents = np.zeros(vocabulary.size, np.int64)
    seen: set[int] = set()
    for batch in _batches(examples):
        labels = np.array([classes.number(example.label) for example in batch])
        weights = np.array([example.weight for example in batch])
        contents = [example.text for example in batch]
        for pattern in patterns:
            contents = [_without(pattern, content) for content in contents]
        are_new = [min_docs == 1 or _is_new(content, seen) for content in contents]
        words.add(contents, labels.tolist(), weights.tolist(), are_new)
        encoded = vocabulary.encode_all(contents)
        ids = np.fromiter(chain.from_iterable(encoded), np.int64)
        owners = np.repeat(np.arange(len(batch)), [len(row) for row in encoded])
        if (new := labels.max() + 1 - len(texts)) > 0:
            tokens, texts = np.pad(tokens, ((0, new), (0, 0))), np.pad(texts, (0, new))
        np.add.at(tokens, (labels[owners], ids), weights[owners])
        np.add.at(texts, labels, weights)
        if min_docs > 1:
            owners, ids = np.divmod(np.unique(owners * vocabulary.size + ids), vocabulary.size)
            np.add.at(documents, ids, np.array(are_new)[owners])
    if min_docs > 1:
        tokens[:, documents < min_docs] = 0
    tokens[:, vocabulary.tokenizer.all_special_ids] = 0
    return Counts(tuple(classes.names), tokens, tuple(texts.tolist()), words.result(min_docs))


def _is_new(text: str, seen: set[int]) -> bool:
    """Say whether no earlier text had these words, whatever their case, spacing and punctuation, and note them."""
    count = len(seen)
    seen.add(hash(regex.sub(r"[\s\p{P}]+", "", text.casefold())))
    return len(seen) > count


def _without(pattern: regex.Pattern[str], text: str) -> str:
    """Remove each match, with the space before it."""
    parts, position = [], 0
    for start, end in match_spans(pattern, text):
        parts.append(text[position:start].removesuffix(" "))
        position = end
    return "".join([*parts, text[position:]])


def _batches(examples: Iterable[Example]) -> Iterator[list[Example]]:
    batch: list[Example] = []
    size = 0
    for example in examples:
        batch.append(example)
        size += len(example.text) + 20  # an encoding has a fixed cost too
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
