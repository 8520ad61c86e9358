"""Counts of words, from which an attribute can be counted again under any tokenizer."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from dlmsteer.models.vocabulary import Vocabulary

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
