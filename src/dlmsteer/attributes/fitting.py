"""Making a score table: from a corpus, or from the DLM-SWAI authors' folder of scores_<CLASS>.json."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from dlmsteer.attributes.counting import Counts, WordCounts, count_tokens
from dlmsteer.attributes.score_table import ScoreTable
from dlmsteer.defaults import BUILTINS, MIN_DOCS
from dlmsteer.errors import InputError, check_number, first_line, warn
from dlmsteer.io.corpus import Corpus, Example, read_corpus, read_texts, require_contrast
from dlmsteer.io.disk import read_text
from dlmsteer.io.storage import cached
from dlmsteer.io.tables import cell_text, table_of
from dlmsteer.models.loading import load_vocabulary
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import fold
from dlmsteer.steering.swai import Scoring

# Names of groups of people, which the built-in attributes neither boost nor suppress.
#
# Abuse names its targets, so counts alone would make "Muslims" or "gay" a cue, and steering would erase those people.


@cache
def _names() -> frozenset[str]:
    lines = _read_groups("groups.txt").splitlines()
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
    words = json.loads(_read_groups("toxicity.json"))["words"]
    cues = (word for word, (clean, toxic) in words.items() if toxic >= 2 + 4 * clean)
    return [word for word in cues if re.fullmatch(" [A-Za-z]{3,}", word) and not names_a_group(word)]


def _read_groups(name: str) -> str:
    return (files(__package__) / "builtin" / name).read_text(encoding="utf-8")


# The built-in attributes, shipped as word counts so that they work with any tokenizer.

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


BACKGROUND = "background"
_PREFIX = "scores_"


def fit_table(
    corpus: Corpus,
    vocabulary: Vocabulary,
    scoring: Scoring,
    *,
    text_column: str | None = None,
    label_column: str | None = None,
    bins: str | None = None,
    background: Corpus | None = None,
    min_docs: int = MIN_DOCS,
    exclude: Sequence[str] = (),
) -> ScoreTable:
    check_number("min_docs", min_docs, 1, whole=True)
    if isinstance(corpus, str | os.PathLike) and score_files(Path(corpus)):
        if (
            scoring != Scoring()
            or text_column
            or label_column
            or bins
            or background is not None
            or min_docs != MIN_DOCS
            or exclude
        ):
            raise InputError(f"{corpus} holds finished scores, so the options for counting do not apply. Drop them.")
        return import_scores(Path(corpus), vocabulary)

    examples = read_corpus(
        corpus, text_column=text_column, label_column=label_column, bins=bins, labelled=background is None
    )
    counts = count_tokens(examples, vocabulary, min_docs=min_docs, exclude=exclude)
    if background is not None and counts.classes:
        if BACKGROUND in map(fold, counts.classes):
            raise InputError(f"The corpus already has a class named {BACKGROUND!r}. Rename it, or drop --background.")
        # Counted apart, so that a name in the background does not help one in the corpus past `min_docs`.
        counts += _count_background(background, vocabulary, text_column, min_docs, exclude)
    require_contrast(counts.classes)
    source = {
        "corpus": _name(corpus),
        "text_column": text_column,
        "label_column": label_column,
        "bins": bins,
        "background": _name(background),
        "min_docs": min_docs,
        "exclusions": len(exclude),  # not the patterns, which may be the very names that must stay private
    }
    return ScoreTable.from_counts(counts, vocabulary, scoring, source)


def _count_background(
    background: Corpus, vocabulary: Vocabulary, text_column: str | None, min_docs: int, exclude: Sequence[str]
) -> Counts:
    if isinstance(background, str) and fold(background) == "english":
        return replace(count_tokens(general_english(BACKGROUND), vocabulary, exclude=exclude), texts=(None,))
    texts: Any = Path(background) if isinstance(background, str) else background
    if isinstance(texts, os.PathLike) and Path(texts).is_dir():
        texts = read_texts(Path(texts))
    elif table := table_of(texts, [text_column]):
        column = table.text_column(table.find([text_column]) if text_column else None)
        texts = (cell_text(row.get(column)) for row in table.rows)
    return count_tokens(read_corpus({BACKGROUND: texts}), vocabulary, min_docs=min_docs, exclude=exclude)


def _name(corpus: Corpus | None) -> str | None:
    return Path(corpus).name if isinstance(corpus, str | os.PathLike) else None


def score_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{_PREFIX}*.json"))


def import_scores(folder: Path, vocabulary: Vocabulary) -> ScoreTable:
    """The files do not name their tokenizer, so the caller vouches for `vocabulary`."""
    files = score_files(folder)
    scores = np.zeros((len(files), vocabulary.size), np.float32)
    for row, file in zip(scores, files, strict=True):
        try:
            entries = {int(token): float(score) for token, score in json.loads(read_text(file)).items()}
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"{file} must map token ids to scores: {first_line(error)}") from None
        # The authors' tables may list unused ids up to the width of the model's head, with a score of 0.
        entries = {token: score for token, score in entries.items() if score}
        if not entries or not all(abs(score) < 1e30 for score in entries.values()):
            raise InputError(f"{file} must hold finite scores, and at least one that is not 0.")
        if foreign := [token for token in entries if not 0 <= token < vocabulary.size]:
            raise InputError(
                f"{file} scores the token id {foreign[0]}, which {vocabulary.name} does not have. "
                "Name the model that these scores were made for with --model."
            )
        row[list(entries)] = list(entries.values())
    return ScoreTable(
        classes=tuple(file.stem.removeprefix(_PREFIX) for file in files),
        tokenizer=vocabulary.name,
        fingerprint=vocabulary.fingerprint,
        imported=scores,
        texts=(None,) * len(files),
    )


# Carrying a score table to another tokenizer.


@lru_cache(maxsize=16)
def carried(table: ScoreTable, vocabulary: Vocabulary) -> ScoreTable:
    """Count the table's words under `vocabulary`. If it has none, match its tokens by their text."""
    if vocabulary.fingerprint == table.fingerprint:
        return table
    moved = replace(table, tokenizer=vocabulary.name, fingerprint=vocabulary.fingerprint)
    if table.words and (counts := table.words.tokens(vocabulary)).any(axis=1).all():
        counts[:, neutral_tokens(table.source.get("builtin"), vocabulary)] = 0
        return replace(moved, counts=counts)
    ids = {text: token for token, text in enumerate(_own_vocabulary(table, vocabulary).texts) if "\ufffd" not in text}
    sources = np.array(
        [-1 if token in vocabulary.added else ids.get(text, -1) for token, text in enumerate(vocabulary.texts)]
    )
    values: Any = (table.scores if table.counts is None else table.counts)[:, sources] * (sources >= 0)
    if not values.any(axis=1).all():
        table.check_vocabulary(vocabulary)
    warn(
        f"This table holds only the tokens of {table.tokenizer}, so it steers {vocabulary.name} by those that the two "
        "share. Fit it again, and it will suit any model."
    )
    return replace(moved, imported=values) if table.counts is None else replace(moved, counts=values)


def _own_vocabulary(table: ScoreTable, wanted: Vocabulary) -> Vocabulary:
    try:
        own = load_vocabulary(table.tokenizer)
    except InputError:
        table.check_vocabulary(wanted)  # which says how to refit it
        raise
    table.check_vocabulary(own)
    return own
