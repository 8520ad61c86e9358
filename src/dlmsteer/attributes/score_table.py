"""A score table as data: each class's token counts, how they are to be scored, and its file format.

steering/swai.py turns the counts into scores.
"""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlmsteer.attributes.style import Style
from dlmsteer.errors import InputError, check_number
from dlmsteer.io.storage import Stored, damaged
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import choose

FORMAT = "token scores"
VERSION = 2


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """The options of DLM-SWAI's §3.2. The defaults are the paper's."""

    alpha: float = 0.01  # the weight of the Dirichlet prior
    prior: str = "pooled"
    score: str = "z"

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha, 1e-9, 10**6)
        object.__setattr__(self, "prior", choose(self.prior, ("pooled", "uniform"), "prior"))
        object.__setattr__(self, "score", choose(self.score, ("z", "log-odds"), "score"))


class WordCounts(NamedTuple):
    """Counts of whole words, from which a table can be counted again under any tokenizer."""

    words: Sequence[str]
    counts: NDArray[np.int64]  # [classes, words]

    def token_counts(self, vocabulary: Vocabulary) -> NDArray[np.int64]:
        """Return the token counts [classes, vocab] of a text of these words. They may be private, so none is cached."""
        encoded = vocabulary.encode_all(self.words)
        token_ids = np.fromiter(chain.from_iterable(encoded), np.int64)  # [tokens]
        word_of_token = np.repeat(np.arange(len(encoded)), [len(ids) for ids in encoded])  # [tokens]
        counts = np.zeros((vocabulary.size, len(self.counts)), np.int64)
        np.add.at(counts, token_ids, self.counts.T[word_of_token])
        counts[vocabulary.tokenizer.all_special_ids] = 0
        return np.ascontiguousarray(counts.T)


@dataclass(frozen=True, eq=False, kw_only=True)
class ScoreTable:
    """What is known of every class and token id of one vocabulary: either counts, or imported scores."""

    classes: tuple[str, ...]
    tokenizer: str  # the name of the model whose tokenizer it was counted with
    fingerprint: str  # of the tokenizer's vocabulary
    counts: NDArray[np.int64] | None = None  # [classes, vocab]
    imported: NDArray[np.float32] | None = None  # [classes, vocab]
    words: WordCounts | None = None  # version 1 and imported scores have none
    texts: tuple[int | None, ...]  # how many each class has, where known
    scoring: Scoring = field(default_factory=Scoring)
    source: Mapping[str, Any] = field(default_factory=dict)  # the corpus and the options it was read with
    styles: Mapping[str, Style] = field(default_factory=dict)  # of those classes that have been described

    @property
    def values(self) -> NDArray[Any]:
        """The counts, or else the imported scores."""
        values = self.imported if self.counts is None else self.counts
        assert values is not None
        return values

    def is_marked(self, label: str) -> bool:
        """Say whether a class has words of its own. "non-toxic" has none: its best scores are mere topic words."""
        return label not in self.source.get("unmarked", ())

    def check_vocabulary(self, vocabulary: Vocabulary) -> None:
        if vocabulary.fingerprint != self.fingerprint:
            corpus = self.source.get("corpus") or "CORPUS"
            raise InputError(
                f"This table was made for the tokenizer of {self.tokenizer}, and {vocabulary.name} has another. "
                f"Refit it with its other options: dlmsteer fit {shlex.quote(corpus)} "
                f"--model {shlex.quote(vocabulary.name)} -o FILE"
            )

    def save(self, path: Path) -> None:
        header = {
            "classes": self.classes,
            "tokenizer": self.tokenizer,
            "vocabulary_sha256": self.fingerprint,
            "texts": self.texts,
            "scoring": asdict(self.scoring),
            "source": self.source,
            "styles": {name: style.model_dump(exclude_defaults=True) for name, style in self.styles.items()},
        }
        arrays = {"scores" if self.counts is None else "counts": self.values}
        if self.words:
            arrays["words"] = np.frombuffer(json.dumps(self.words.words).encode(), np.uint8)
            arrays["word_counts"] = self.words.counts
        Stored(FORMAT, VERSION, header, arrays).save(path)

    @classmethod
    def from_stored(cls, stored: Stored, path: Path) -> "ScoreTable":
        """Build the table that a file holds, or say that the file is damaged."""
        stored.require(path, FORMAT, VERSION)
        header = stored.header
        try:
            words = None
            if "words" in stored.arrays:
                words = WordCounts(json.loads(stored.arrays["words"].tobytes()), stored.arrays["word_counts"])
                if words.counts.shape != (len(header["classes"]), len(words.words)):
                    raise ValueError("its word counts are not one row per class")
            table = cls(
                classes=tuple(header["classes"]),
                tokenizer=header["tokenizer"],
                fingerprint=header["vocabulary_sha256"],
                counts=stored.arrays.get("counts"),
                imported=None if "counts" in stored.arrays else stored.arrays["scores"],
                words=words,
                texts=tuple(header["texts"]),
                scoring=Scoring(**header["scoring"]),
                source=header["source"],
                styles={name: Style(**keys) for name, keys in header.get("styles", {}).items()},
            )
            if table.values.shape[:-1] != (len(table.classes),) or not np.isfinite(table.values).all():
                raise ValueError("its scores are not one finite row per class")
            if table.counts is not None and table.counts.min() < 0:
                raise ValueError("it has a negative count")
        except (KeyError, TypeError, ValueError) as error:
            raise damaged(path, error) from None
        return table
