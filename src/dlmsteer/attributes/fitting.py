"""Making a score table: from a corpus, or from the DLM-SWAI authors' folder of scores_<CLASS>.json."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dlmsteer.attributes.builtin_tables import general_english
from dlmsteer.attributes.counting import Counts, count_tokens
from dlmsteer.attributes.score_table import ScoreTable
from dlmsteer.defaults import MIN_DOCS
from dlmsteer.errors import InputError, check_number, first_line
from dlmsteer.io.corpus import Corpus, read_corpus, read_texts, require_contrast
from dlmsteer.io.disk import read_text
from dlmsteer.io.tables import cell_text, table_of
from dlmsteer.models.vocabulary import Vocabulary
from dlmsteer.names import fold
from dlmsteer.steering.swai import Scoring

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
