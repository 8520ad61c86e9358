"""Labelled texts: reading them from a table, a folder per class or a mapping, and splitting them into parts."""

import hashlib
import math
import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from narwhals.typing import IntoFrame

from dlmsteer.errors import InputError, listing, warn
from dlmsteer.io.disk import read_text
from dlmsteer.io.rows import cell_text, check_text
from dlmsteer.io.tables import LABEL_COLUMNS, TEXT_COLUMNS, Table, read_table, rows_of_columns, table_of, without_totals
from dlmsteer.names import fold
from dlmsteer.text.words import tidy

Corpus = str | os.PathLike[str] | Mapping[str, Iterable[str]] | Iterable[str] | Iterable[tuple[str, str]] | IntoFrame

MAX_CLASSES = 256
UNLABELLED = "target"  # the class of texts that come with no label
_SCORE_COLUMNS = ("score", "rating", "stars", "grade", *LABEL_COLUMNS)


class Example(NamedTuple):
    text: str
    label: str
    weight: int = 1  # how many times the text occurs
    group: str | None = None  # related examples share one, so that a split keeps them together


@dataclass(frozen=True)
class Bins:
    """Classes cut from a numeric score. A score equal to an edge goes to the class above it."""

    names: tuple[str, ...]
    edges: tuple[float, ...]

    @classmethod
    def parse(cls, spec: str) -> "Bins":
        """Read `low,2.5,middle,3.5,high`, or the edges alone. Rows in a bin named `_` are left out."""
        parts = [part.strip() for part in spec.split(",")]
        if all(_number(part) is not None for part in parts):
            spans = [f"{low} to {high}" for low, high in pairwise(parts)]
            names = [f"below {parts[0]}", *spans, f"{parts[-1]} and up"]
            edges = parts
        else:
            names = parts[::2]
            edges = parts[1::2]
        numbers = [number for number in map(_number, edges) if number is not None]
        alternates = len(names) - 1 == len(edges) == len(numbers) > 0
        if not (alternates and all(names) and numbers == sorted(set(numbers))):
            raise InputError(
                f"Cannot read the bins {spec!r}. Give class names with rising numbers between them, "
                "such as negative,2.5,neutral,3.5,positive."
            )
        return cls(tuple(names), tuple(numbers))

    def label(self, cell: str, where: str) -> str:
        """Return the class of the score in a cell. `where` starts the message if it holds none."""
        score = _number(cell)
        if score is None:
            raise InputError(
                f"{where} {cell[:40]!r} is not a number. --bins needs numbers with a decimal point, such as 2.5."
            )
        return self.names[bisect_right(self.edges, score)]


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def read_corpus(
    corpus: Corpus,
    *,
    text_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    bins: str | None = None,
    labelled: bool = True,
) -> Iterator[Example]:
    """Stream a corpus's examples. With `labelled` off, a table of several columns may lack one of labels."""
    usual_names = _SCORE_COLUMNS if bins else LABEL_COLUMNS
    parsed_bins = None if bins is None else Bins.parse(bins)
    source: Any = Path(corpus) if isinstance(corpus, str) else corpus
    if isinstance(source, Mapping) and _are_columns(source, text_column, label_column, usual_names):
        source = rows_of_columns(source)
    is_folder = isinstance(source, os.PathLike) and Path(source).is_dir()
    table = None if is_folder else table_of(source, [text_column, label_column, group_column, *usual_names])
    if table:
        return _read_rows(table, text_column, label_column, group_column, parsed_bins, labelled)
    if label_column or group_column or bins:
        raise InputError("Label columns, group columns and bins apply only to a corpus that is one table.")
    if isinstance(corpus, str | os.PathLike):
        return _read_classes(_class_folders(Path(corpus), text_column))
    if isinstance(corpus, Mapping):
        return _read_classes(corpus)
    items: Iterator[Any] = iter(corpus)  # type: ignore[arg-type]
    first = list(islice(items, 1))
    if first and isinstance(first[0], tuple):
        pairs = ((_clean(cell_text(text)), cell_text(label)) for text, label, *_ in chain(first, items))
        return (Example(text, label) for text, label in pairs if text and label)
    return _read_classes({UNLABELLED: chain(first, items)})


def _are_columns(keys: Iterable[Any], text: str | None, label: str | None, usual_names: Sequence[str]) -> bool:
    """Say whether a mapping's keys name a `text` and a `label` column, or usual ones. If not, they are classes."""
    names = {fold(str(key)) for key in keys}
    has_texts = not names.isdisjoint([fold(text)] if text else TEXT_COLUMNS)
    has_labels = not names.isdisjoint([fold(label)] if label else usual_names)
    return has_texts and has_labels


def read_texts(path: Path, text_column: str | None = None) -> Iterator[str]:
    """Stream the texts of a table, or of every file under a folder, where a .txt file is one text."""
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_dir() or any(part.startswith(".") for part in file.relative_to(path).parts):
            continue
        if file != path and file.suffix.lower() in (".txt", ".md", ""):
            yield read_text(file)
        else:
            table = read_table(file, [text_column])
            column = table.text_column(text_column)
            yield from (cell_text(row.get(column)) for row in without_totals(table))


def _class_folders(root: Path, text_column: str | None) -> Mapping[str, Iterable[str]]:
    """Return the texts of each subfolder, by its name. With no subfolders, all texts are of one class."""
    entries = sorted(entry for entry in root.iterdir() if not entry.name.startswith("."))
    folders = [entry for entry in entries if entry.is_dir()]
    if not folders:
        return {UNLABELLED: read_texts(root, text_column)}
    loose = [entry.name for entry in entries if not entry.is_dir()]
    if loose:
        warn(f"Skipped the files in {root} that are in no class's folder: {listing(loose, 5)}.")
    return {folder.name: read_texts(folder, text_column) for folder in folders}


def _read_classes(classes: Mapping[str, Iterable[str]]) -> Iterator[Example]:
    for label, texts in classes.items():
        if isinstance(texts, str):
            raise InputError(f"The class {label!r} must be a list of texts, not one string.")
        cleaned = filter(None, (_clean(cell_text(text)) for text in texts))
        first = next(cleaned, None)
        if first is None:
            raise InputError(f"The class {label!r} is empty. Add texts to it, or remove it.")
        yield from (Example(text, str(label)) for text in chain([first], cleaned))


def _read_rows(
    table: Table, text: str | None, label: str | None, group: str | None, bins: Bins | None, labelled: bool
) -> Iterator[Example]:
    """Stream a table's examples, and then warn of skipped rows. `text`, `label` and `group` name columns."""
    usual_names = _SCORE_COLUMNS if bins else LABEL_COLUMNS
    text = table.text_column(text)
    if label or bins or table.find(usual_names) or (labelled and len(table.columns) > 1):
        label = table.column(label, usual_names, "--label-column")
    if label == text:
        raise InputError(f"The column {text!r} cannot be both the text and the label.")
    group = table.column(group, (), "--group-column") if group else None
    expected_classes = set(bins.names if bins else ())
    filled_classes = set()
    skipped: Counter[str] = Counter()  # by reason
    for number, row in enumerate(without_totals(table), 1):
        content = cell_text(row.get(text))
        class_name = cell_text(row.get(label)) if label else UNLABELLED
        if not class_name:
            skipped[f"no {label}"] += 1
            continue
        if class_name == label and content == text:  # as where files were joined
            skipped["the header again"] += 1
            continue
        if bins:
            class_name = bins.label(class_name, f"In {table.name}, data row {number}: the {label}")
        if not content:
            skipped[f"no {text}"] += 1
            expected_classes.add(class_name)
        elif not (bins and class_name == "_"):  # the bin of the rows to leave out
            filled_classes.add(class_name)
            group_name = cell_text(row.get(group)) if group else ""
            yield Example(_clean(content), class_name, group=group_name or None)
    if not filled_classes:
        reasons = " or ".join(skipped) or "scores in no named bin"
        raise InputError(f"There are no usable rows in {table.name}: they have {reasons}.")
    empty_classes = set(map(fold, expected_classes)) - set(map(fold, filled_classes)) - {"_"}
    if empty_classes:
        raise InputError(f"The class {min(empty_classes)!r} of {table.name} is empty. Add texts to it, or remove it.")
    for reason, count in skipped.items():
        warn(f"Skipped {count:,} of the rows of {table.name}, which have {reason}.")


def _clean(text: str) -> str:
    return tidy(check_text(text))


class Classes:
    """Numbers the labels in order of appearance. Labels such as "Good" and "good", or "1" and "1.0", are one class."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._spellings: list[Counter[str]] = []

    def number(self, label: str) -> int:
        number = self._numbers.setdefault(fold(label), len(self._numbers))
        if number == len(self._spellings):
            if number == MAX_CLASSES:
                raise InputError(
                    f"The corpus has more than {MAX_CLASSES} classes ({listing(self.names, 4)}). "
                    "Check --label-column, or turn a numeric score into classes with --bins."
                )
            self._spellings.append(Counter())
        self._spellings[number][label.strip()] += 1
        return number

    @property
    def names(self) -> list[str]:
        """Each class's commonest spelling. A tie goes to the one in lower case."""
        return [max(seen, key=lambda name: (seen[name], name == fold(name), name)) for seen in self._spellings]


def require_contrast(names: Sequence[str]) -> None:
    if len(names) < 2:
        raise InputError(
            f"The corpus has {f'only one class, {names[0]!r}' if names else 'no texts'}. Label texts of a second "
            "class, or contrast these with general English (--background english) or a file (--background FILE)."
        )


def split(examples: Iterable[Example], shares: Mapping[str, float], seed: int) -> dict[str, list[Example]]:
    """Deal examples into shuffled parts by a hash of their group or text, so that related texts stay together.

    `shares` has each part's fraction. A hash gives the same split on any machine and for any row order. A text that
    repeats is kept once for each label, in the first part that has it. Labels come back in one spelling per class.
    """
    classes = Classes()
    numbered = [(classes.number(example.label), example) for example in examples]
    names = classes.names
    edges = dict(zip(shares, accumulate(shares.values()), strict=True))
    parts: dict[str, list[Example]] = {name: [] for name in shares}
    part_of_text: dict[str, str] = {}
    seen = set()
    numbered.sort(key=lambda pair: (_hash_fraction(pair[1], seed), pair[1].text, pair[1].label))
    for number, example in numbered:
        fraction = _hash_fraction(example, seed)
        part = next((name for name, edge in edges.items() if fraction < edge), list(shares)[-1])
        text = fold(example.text)
        if part_of_text.setdefault(text, part) == part and (text, number) not in seen:
            seen.add((text, number))
            parts[part].append(example._replace(label=names[number]))
    return parts


def _hash_fraction(example: Example, seed: int) -> float:
    """Map an example to a number from 0 to 1, which is the same for all of its group."""
    digest = hashlib.sha256(f"{seed} {example.group or fold(example.text)}".encode(errors="replace")).digest()
    return int.from_bytes(digest[:6]) / 2**48
