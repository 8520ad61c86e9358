"""Making a score table: from a corpus, the DLM-SWAI authors' files, built-in counts or another tokenizer's table."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray

from dlmsteer.attributes.score_table import ScoreTable, Scoring, WordCounts
from dlmsteer.attributes.style import BUILTIN_FOLDER
from dlmsteer.defaults import BUILTINS, MIN_DOCS
from dlmsteer.digests import file_digest
from dlmsteer.errors import InputError, check_number, first_line, warn
from dlmsteer.io.corpus import Classes, Corpus, Example, read_corpus, read_texts, require_contrast
from dlmsteer.io.disk import read_text
from dlmsteer.io.rows import cell_text
from dlmsteer.io.storage import cached_arrays
from dlmsteer.io.tables import table_of
from dlmsteer.models.loading import load_vocabulary
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import fold
from dlmsteer.text.words import match_spans, word_pattern

BACKGROUND = "background"  # the class of the texts that --background names
# A word with its leading space, or a run of symbols or of whitespace: where tokenizers split too.
PIECE = re.compile(r" ?\w+(?:['’-]\w+)*| ?[^\w\s]+\n*|\s+(?!\S)|\s")
MAX_WORDS = 200_000  # the commonest are kept
_BATCH_CHARACTERS = 500_000  # of text that is held at once
_GENERAL_ENGLISH = {  # the built-in classes that are news, discussion and web text
    "reading-level": ("elementary", "intermediate", "advanced"),
    "politeness": ("polite", "neutral", "impolite"),
    "toxicity": ("non-toxic",),
}


# From a corpus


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
    """Count a corpus into a table, or import it if it is a folder of the authors' scores."""
    check_number("min_docs", min_docs, 1, whole=True)
    if isinstance(corpus, str | os.PathLike) and score_files(Path(corpus)):
        has_options = any([text_column, label_column, bins, exclude, background is not None])
        if has_options or scoring != Scoring() or min_docs != MIN_DOCS:
            raise InputError(f"{corpus} holds finished scores, so the options for counting do not apply. Drop them.")
        return import_scores(Path(corpus), vocabulary)

    examples = read_corpus(
        corpus, text_column=text_column, label_column=label_column, bins=bins, labelled=background is None
    )
    table = count_tokens(examples, vocabulary, min_docs=min_docs, exclude=exclude)
    if background is not None and table.classes:
        if BACKGROUND in map(fold, table.classes):
            raise InputError(f"The corpus already has a class named {BACKGROUND!r}. Rename it, or drop --background.")
        # Counted apart, so that the background cannot lift a person's name in the corpus over `min_docs`.
        table = _joined(table, _count_background(background, vocabulary, text_column, min_docs, exclude))
    require_contrast(table.classes)
    for name, counts in zip(table.classes, table.values, strict=True):
        if not counts.any():
            raise InputError(
                f"No token of the class {name!r} is left to count, since only those that several different texts "
                "share are kept. Add texts. Or relax --min-docs or --exclude."
            )
    source = {
        "corpus": _file_name(corpus),
        "text_column": text_column,
        "label_column": label_column,
        "bins": bins,
        "background": _file_name(background),
        "min_docs": min_docs,
        "exclusions": len(exclude),  # not the patterns, which may be the very names that must stay private
    }
    return replace(table, scoring=scoring, source=source)


def _file_name(corpus: Corpus | None) -> str | None:
    return Path(corpus).name if isinstance(corpus, str | os.PathLike) else None


def count_tokens(
    examples: Iterable[Example], vocabulary: Vocabulary, *, min_docs: int = 1, exclude: Sequence[str] = ()
) -> ScoreTable:
    """Count each class's tokens and words. One in fewer than `min_docs` texts is left out, since it may be private.

    Copies of a text are one text for that rule, so that a row that was exported thrice cannot give its words away.
    """
    patterns = [word_pattern(expression) for expression in exclude]
    classes = Classes()
    tokens = _FrequencyCounter()
    words = _FrequencyCounter()
    class_sizes: Counter[int] = Counter()
    seen_texts: set[int] = set()
    for batch in _batches(examples):
        texts = [_without_matches(example.text, patterns) for example in batch]
        for example, text, token_ids in zip(batch, texts, vocabulary.encode_all(texts), strict=True):
            number = classes.number(example.label)
            is_copy = min_docs > 1 and _is_repeat(text, seen_texts)
            tokens.add(token_ids, number, example.weight, is_copy)
            words.add(PIECE.findall(text), number, example.weight, is_copy)
            class_sizes[number] += example.weight
        if len(words.text_counts) > 3 * MAX_WORDS:  # bound the memory
            words.keep_commonest(MAX_WORDS)

    counts = np.zeros((len(class_sizes), vocabulary.size), np.int64)
    kept_tokens = [token for token, count in tokens.text_counts.items() if count >= min_docs]
    counts[:, kept_tokens] = tokens.matrix(kept_tokens)
    counts[:, vocabulary.tokenizer.all_special_ids] = 0
    kept_words = sorted(word for word, count in words.text_counts.most_common(MAX_WORDS) if count >= min_docs)
    return ScoreTable(
        classes=tuple(classes.names),
        tokenizer=vocabulary.name,
        fingerprint=vocabulary.fingerprint,
        counts=counts,
        words=WordCounts(kept_words, words.matrix(kept_words)),
        texts=tuple(class_sizes.values()),
    )


class _FrequencyCounter:
    """Counts terms, which are tokens or words: how often each class has one, and how many different texts do."""

    def __init__(self) -> None:
        self.by_class: dict[int, Counter[Any]] = defaultdict(Counter)
        self.text_counts: Counter[Any] = Counter()  # by term: its document frequency

    def add(self, terms: Sequence[Any], class_number: int, weight: int, is_copy: bool) -> None:
        """Count the terms of one text, which occurs `weight` times. A copy of an earlier one is no different text."""
        weighted = terms if weight == 1 else {term: count * weight for term, count in Counter(terms).items()}
        self.by_class[class_number].update(weighted)
        if not is_copy:
            self.text_counts.update(dict.fromkeys(terms).keys())

    def keep_commonest(self, size: int) -> None:
        self.text_counts = Counter(dict(self.text_counts.most_common(size)))
        for number, counts in self.by_class.items():
            self.by_class[number] = Counter({term: counts[term] for term in counts.keys() & self.text_counts.keys()})

    def matrix(self, terms: Sequence[Any]) -> NDArray[np.int64]:
        """Return the counts of these terms [classes, terms]."""
        matrix = np.zeros((len(self.by_class), len(terms)), np.int64)
        for number, counts in self.by_class.items():
            matrix[number] = [counts[term] for term in terms]
        return matrix


def _batches(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Group examples by their total length, so that the tokenizer works on many at once in bounded memory."""
    batch: list[Example] = []
    size = 0
    for example in examples:
        batch.append(example)
        size += len(example.text) + 20  # an encoding has a fixed cost too
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _without_matches(text: str, patterns: Sequence[regex.Pattern[str]]) -> str:
    """Remove each pattern's matches, with the space before each."""
    for pattern in patterns:
        parts = []
        position = 0
        for start, end in match_spans(pattern, text):
            parts.append(text[position:start].removesuffix(" "))
            position = end
        text = "".join(parts) + text[position:]
    return text


def _is_repeat(text: str, seen: set[int]) -> bool:
    """Say whether an earlier text had these words, whatever their case, spacing and punctuation, and note them."""
    key = hash(regex.sub(r"[\s\p{P}]+", "", text.casefold()))
    was_seen = key in seen
    seen.add(key)
    return was_seen


def _count_background(
    background: Corpus, vocabulary: Vocabulary, text_column: str | None, min_docs: int, exclude: Sequence[str]
) -> ScoreTable:
    """Count a folder, a table or a list of texts as one class. "english" stands for the built-in general prose."""
    if isinstance(background, str) and fold(background) == "english":
        return replace(count_tokens(_general_english(), vocabulary, exclude=exclude), texts=(None,))
    texts: Any = Path(background) if isinstance(background, str) else background
    if isinstance(texts, os.PathLike) and Path(texts).is_dir():
        texts = read_texts(Path(texts))
    elif table := table_of(texts, [text_column]):
        column = table.text_column(table.find([text_column]) if text_column else None)
        texts = (cell_text(row.get(column)) for row in table.rows)
    return count_tokens(read_corpus({BACKGROUND: texts}), vocabulary, min_docs=min_docs, exclude=exclude)


def _general_english() -> Iterator[Example]:
    """Yield each word of the built-in classes that are ordinary prose, weighted by its count."""
    for name, labels in _GENERAL_ENGLISH.items():
        data = _builtin_counts(name)
        for word, counts in data["words"].items():
            for label, count in zip(data["classes"], counts, strict=True):
                if count and label in labels:
                    yield Example(word, BACKGROUND, count)


def _joined(first: ScoreTable, second: ScoreTable) -> ScoreTable:
    """Return a table that has the classes of both."""
    assert first.words and second.words
    all_words = list(dict.fromkeys(chain(first.words.words, second.words.words)))
    column_of = {word: column for column, word in enumerate(all_words)}
    classes = first.classes + second.classes
    word_counts = np.zeros((len(classes), len(all_words)), np.int64)
    word_counts[: len(first.classes), : len(first.words.words)] = first.words.counts
    word_counts[len(first.classes) :, [column_of[word] for word in second.words.words]] = second.words.counts
    counts = np.vstack([first.values, second.values])
    words = WordCounts(all_words, word_counts)
    return replace(first, classes=classes, counts=counts, words=words, texts=first.texts + second.texts)


# From the DLM-SWAI authors' folder of scores_<CLASS>.json


def score_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("scores_*.json"))


def import_scores(folder: Path, vocabulary: Vocabulary) -> ScoreTable:
    """Read one file of scores for each class. The files do not name their tokenizer, so the caller vouches for it."""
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
        for token, score in entries.items():
            if not 0 <= token < vocabulary.size:
                raise InputError(
                    f"{file} scores the token id {token}, which {vocabulary.name} does not have. "
                    "Name the model that these scores were made for with --model."
                )
            row[token] = score
    return ScoreTable(
        classes=tuple(file.stem.removeprefix("scores_") for file in files),
        tokenizer=vocabulary.name,
        fingerprint=vocabulary.fingerprint,
        imported=scores,
        texts=(None,) * len(files),
    )


# From the built-in word counts, which suit any tokenizer


def has_counts(name: str) -> bool:
    return (BUILTIN_FOLDER / f"{name}.json").is_file()


def _builtin_counts(name: str) -> dict[str, Any]:
    return json.loads(read_text(BUILTIN_FOLDER / f"{name}.json"))


@lru_cache(maxsize=len(BUILTINS))
def builtin_table(name: str, vocabulary: Vocabulary) -> ScoreTable:
    """Count a built-in attribute's words as tokens, without the names of groups of people.

    Abuse names its targets, so counts alone would make "Muslims" or "gay" a cue, and steering would erase those people.
    """
    data = _builtin_counts(name)
    kept = {word: counts for word, counts in data["words"].items() if not _names_a_group(word)}
    words = WordCounts(list(kept), np.array(list(kept.values())).T.copy())
    key = ["built-in counts", file_digest(BUILTIN_FOLDER / f"{name}.json"), sorted(_group_names()), vocabulary.identity]
    counts = cached_arrays("derived", key, lambda: {"counts": words.token_counts(vocabulary)})["counts"].copy()
    counts[:, _group_tokens(name, vocabulary)] = 0
    return ScoreTable(
        classes=tuple(data["classes"]),
        tokenizer=vocabulary.name,
        fingerprint=vocabulary.fingerprint,
        counts=counts,
        words=words,
        texts=(None,) * len(counts),
        source={"builtin": name, "unmarked": data["unmarked"]},
    )


@cache
def _group_names() -> frozenset[str]:
    """Read the names of groups of people. An entry that ends in + also stands for its plural."""
    entries = re.sub(r"(?m)^#.*", "", read_text(BUILTIN_FOLDER / "groups.txt"))
    return frozenset(entries.replace("+", "").split() + entries.replace("+", "s").split())


def _names_a_group(word: str) -> bool:
    """Say whether a word is or holds a group's name, as "Jews", "women's" and "anti-gay" do."""
    return not _group_names().isdisjoint(re.findall(r"\w+", word.lower()))


@lru_cache(maxsize=16)
def _group_tokens(builtin: str, vocabulary: Vocabulary) -> list[int]:
    """Return the tokens that must score 0 in a built-in attribute, since they spell a group's name.

    For toxicity they include each piece of a name, which would else carry the penalty of a swear word that shares it.
    But an offensive word that has only such pieces, as "mor|on" may beside "mor|mon", would then go unpenalised. So
    the one of its pieces that names use least keeps its score.
    """
    forms = [form for name in _group_names() for form in (name, name.title(), name.upper())]
    spellings = vocabulary.encode_all(forms + [f" {form}" for form in forms])
    whole_names = {ids[0] for ids in spellings if len(ids) == 1}
    if builtin != "toxicity":
        return sorted(whole_names)
    uses_in_names = Counter(chain.from_iterable(spellings))
    in_usual_spelling = set(chain.from_iterable(vocabulary.encode_all([f" {name.title()}" for name in _group_names()])))
    pieces = set(uses_in_names)
    for ids in vocabulary.encode_all(_offensive_words()):
        if pieces.issuperset(ids):
            pieces.remove(min(ids, key=lambda token: (token in in_usual_spelling, uses_in_names[token])))
    return sorted(pieces | whole_names)


def _offensive_words() -> list[str]:
    """Return the words that toxic texts have over four times as often as clean ones, and that name no group."""
    counts = _builtin_counts("toxicity")["words"]
    toxic_words = [word for word, (clean, toxic) in counts.items() if toxic >= 2 + 4 * clean]
    return [word for word in toxic_words if re.fullmatch(" [A-Za-z]{3,}", word) and not _names_a_group(word)]


# From a table of another tokenizer


@lru_cache(maxsize=16)
def retokenised(table: ScoreTable, vocabulary: Vocabulary) -> ScoreTable:
    """Count the table's words under `vocabulary`. If it has none, match its tokens by their text."""
    if vocabulary.fingerprint == table.fingerprint:
        return table
    renamed = replace(table, tokenizer=vocabulary.name, fingerprint=vocabulary.fingerprint)
    if table.words:
        counts = table.words.token_counts(vocabulary)
        if counts.any(axis=1).all():  # every class has tokens
            if "builtin" in table.source:
                counts[:, _group_tokens(table.source["builtin"], vocabulary)] = 0
            return replace(renamed, counts=counts)
    values = _values_of_shared_tokens(table, vocabulary)
    if not values.any(axis=1).all():
        table.check_vocabulary(vocabulary)  # raises, and says how to refit the table
    warn(
        f"This table holds only the tokens of {table.tokenizer}, so it steers {vocabulary.name} by those that the two "
        "share. Fit it again, and it will suit any model."
    )
    return replace(renamed, imported=values) if table.counts is None else replace(renamed, counts=values)


def _values_of_shared_tokens(table: ScoreTable, vocabulary: Vocabulary) -> NDArray[Any]:
    """Give each token the table's values [classes, vocab] for the token of the same text, or 0 if it has none."""
    try:
        old_vocabulary = load_vocabulary(table.tokenizer)
    except InputError:
        table.check_vocabulary(vocabulary)  # raises, and says how to refit the table
        raise
    table.check_vocabulary(old_vocabulary)
    old_ids = {text: token for token, text in enumerate(old_vocabulary.texts) if "\ufffd" not in text}
    values = np.zeros((len(table.classes), len(vocabulary.texts)), table.values.dtype)
    for token, text in enumerate(vocabulary.texts):
        if text in old_ids and token not in vocabulary.added:
            values[:, token] = table.values[:, old_ids[text]]
    return values
