"""The pairs that a rewriter learns from: reading them, refusing those that can teach nothing, and holding some out."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dlmsteer.errors import InputError, listing
from dlmsteer.io.corpus import Example, split
from dlmsteer.io.rows import cell_text
from dlmsteer.io.tables import table_of, without_totals
from dlmsteer.names import fold
from dlmsteer.text.words import tidy

LEAST_PAIRS = 20
UNNAMED_STYLE = "house style"
_COLUMNS = ("before", "after", "style")


class Pair(NamedTuple):
    before: str
    after: str
    style: str = UNNAMED_STYLE


def read_training_pairs(source: Any) -> list[Pair]:
    """Read a table or frame with the columns before, after and perhaps style, or a list of such rows or tuples."""
    pairs = []
    for number, cells in enumerate(_rows(source), 1):
        before, after, style = (" ".join(tidy(cell_text(cell)).split()) for cell in cells)
        if before and after:
            pairs.append(Pair(before, after, fold(style) or UNNAMED_STYLE))
        elif before or after:
            empty = "after" if before else "before"
            raise InputError(f"Pair {number:,} has nothing in the column {empty}. Fill it in, or delete that row.")
    pairs = list(dict.fromkeys(pairs))
    changed = sum(pair.before != pair.after for pair in pairs)
    if pairs and not changed:
        raise InputError("The columns before and after are identical, so there is nothing to learn.")
    if changed < LEAST_PAIRS:
        raise InputError(
            f"There are {changed} different pairs whose texts differ, and training needs at least {LEAST_PAIRS}. "
            "A few hundred work well. To show a chat model up to 8, use rewrite --examples."
        )
    return pairs


def _rows(source: Any) -> Iterable[Sequence[Any]]:
    """Yield each row's before, after and style. A spreadsheet's row of totals is left out."""
    table = table_of(Path(source) if isinstance(source, str | os.PathLike) else source, _COLUMNS)
    if table is not None:
        columns = [table.find([name]) for name in _COLUMNS]
        if not all(columns[:2]):
            raise InputError(f"Pairs need the columns before and after. Those given are: {listing(table.columns)}.")
        yield from ([row.get(column or "") for column in columns] for row in without_totals(table))
        return
    for item in source:
        if isinstance(item, Mapping):
            yield [item.get(name) for name in _COLUMNS]
        elif isinstance(item, tuple | list) and len(item) in (2, 3):
            yield [*item, None][:3]
        else:
            raise InputError("Each pair is a text before rewriting, a text after, and perhaps the name of a style.")


def hold_out(pairs: Sequence[Pair], share: float, seed: int) -> tuple[list[Pair], list[Pair]]:
    """Return the pairs to train on and those held out. All with one `before`, in any letter case, stay on one side."""
    parts = split([Example(pair.before, "source") for pair in pairs], {"held out": share, "train": 1 - share}, seed)
    ranks = {fold(example.text): rank for rank, example in enumerate(parts["held out"])}
    train = [pair for pair in pairs if fold(pair.before) not in ranks]
    if not train:
        raise InputError("No pair is left to train on. Add pairs, or lower --held-out.")
    held_out = [pair for pair in pairs if fold(pair.before) in ranks]
    return train, sorted(held_out, key=lambda pair: ranks[fold(pair.before)])
