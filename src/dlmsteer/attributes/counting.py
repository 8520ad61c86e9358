"""Counting each class's tokens in a stream of weighted texts."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import regex
from numpy.typing import NDArray

from dlmsteer.io.corpus import Classes, Example
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.text.words import match_spans, word_pattern

# Counts of words, from which an attribute can be counted again under any tokenizer.

# A word with its leading space, or a run of symbols or of whitespace: where tokenizers split too.
PIECE = re.compile(r" ?\w+(?:['’-]\w+)*| ?[^\w\s]+\n*|\s+(?!\S)|\s")
MAX_WORDS = 200_000  # the commonest are kept


@dataclass(frozen=True, eq=False)
class WordCounts:
    words: Sequence[str]
    counts: NDArray[np.int64]  # [classes, words]

    def __add__(self, other: "WordCounts") -> "WordCounts":
        """Append another corpus's classes."""
        columns = {word: column for column, word in enumerate(dict.fromkeys([*self.words, *other.words]))}
        counts = np.zeros((len(self.counts) + len(other.counts), len(columns)), np.int64)
        counts[: len(self.counts), : len(self.words)] = self.counts
        counts[len(self.counts) :, [columns[word] for word in other.words]] = other.counts
        return WordCounts(list(columns), counts)

    @cached_property
    def arrays(self) -> dict[str, NDArray[np.generic]]:
        """As a file holds them."""
        return {"words": np.frombuffer(json.dumps(self.words).encode(), np.uint8), "word_counts": self.counts}

    def tokens(self, vocabulary: Vocabulary) -> NDArray[np.int64]:
        """Return the token counts [classes, vocab] of a text of these words. They may be private, so none is cached."""
        encoded = vocabulary.encode_all(self.words)
        owners = np.repeat(np.arange(len(encoded)), [len(ids) for ids in encoded])
        tokens = np.zeros((vocabulary.size, len(self.counts)), np.int64)
        np.add.at(tokens, np.fromiter(chain.from_iterable(encoded), np.int64), self.counts.T[owners])
        tokens[vocabulary.tokenizer.all_special_ids] = 0
        return np.ascontiguousarray(tokens.T)


class WordCounter:
    """Counts a stream of texts in bounded memory: when it holds too many words, the rarest are forgotten."""

    def __init__(self) -> None:
        self._by_class: dict[int, Counter[str]] = defaultdict(Counter)
        self._texts: Counter[str] = Counter()  # how many different texts have each word

    def add(self, texts: Iterable[str], labels: Iterable[int], weights: Iterable[int], are_new: Iterable[bool]) -> None:
        for text, label, weight, is_new in zip(texts, labels, weights, are_new, strict=True):
            pieces = PIECE.findall(text)
            self._by_class[label].update(pieces if weight == 1 else {w: n * weight for w, n in Counter(pieces).items()})
            if is_new:
                self._texts.update(dict.fromkeys(pieces).keys())
        if len(self._texts) > 3 * MAX_WORDS:
            self._texts = Counter(dict(self._texts.most_common(MAX_WORDS)))
            for label, counter in self._by_class.items():
                self._by_class[label] = Counter({word: counter[word] for word in counter.keys() & self._texts.keys()})

    def result(self, min_docs: int) -> WordCounts:
        words = sorted(word for word, texts in self._texts.most_common(MAX_WORDS) if texts >= min_docs)
        rows = [[self._by_class[label][word] for word in words] for label in range(len(self._by_class))]
        return WordCounts(words, np.array(rows, np.int64).reshape(len(rows), len(words)))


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
