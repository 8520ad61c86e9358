"""Carrying a score table to another tokenizer."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from dlmsteer.attributes.groups import neutral_tokens
from dlmsteer.attributes.score_table import ScoreTable
from dlmsteer.errors import InputError, warn
from dlmsteer.models.loading import load_vocabulary
from dlmsteer.models.vocabulary import Vocabulary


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
