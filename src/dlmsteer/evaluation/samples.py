"""Reading run files, ours or another tool's."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narwhals.typing import IntoFrame

from dlmsteer.errors import InputError, listing
from dlmsteer.io.tables import Row, cell_text, check_text, table_of, without_totals
from dlmsteer.io.tables.cells import SheetNumber, source_of
from dlmsteer.names import fold
from dlmsteer.tasks.runs.records import VERSION


@dataclass(frozen=True)
class Sample:
    input: str
    output: str | None  # None: the row failed
    task: str = "continue"
    target: str | None = None
    source: str | None = None  # what the output should stay close to, if not the input
    frames: Sequence[Mapping[str, Any]] = ()  # from --trace, for a process that revises

    @property
    def context(self) -> str:
        """The text that the output continues."""
        return self.input if self.task == "continue" else ""

    @property
    def original(self) -> str:
        return self.input if self.source is None else self.source

    @property
    def usable(self) -> bool:
        return bool(self.output and self.output.strip())

    @property
    def aims(self) -> list[tuple[str, bool]]:
        """Each class in the target, with whether the run steered away from it."""
        parts = self.target.split(" + ") if self.target else []
        return [(part.removeprefix("not "), part.startswith("not ")) for part in parts]


def read_run(run: Path | IntoFrame, *, target: str | None = None, source_column: str | None = None) -> list[Sample]:
    """`target` replaces the file's own targets. A file with no `task` is taken to hold continuations."""
    table = table_of(run, ["output", source_column])
    if table is None:
        raise InputError(f"Cannot evaluate {run!r:.60}. Give results, run files or data frames.")
    inputs, outputs, tasks, targets, versions, reasons = (
        table.find([name]) or "" for name in ("input", "output", "task", "target", "version", "finish_reason")
    )
    if not (inputs and outputs):
        raise InputError(f"A run needs the columns input and output, and {table.name} has: {listing(table.columns)}.")
    sources = source_column and table.column(source_column, (), "--source-column")
    samples = []
    for number, row in enumerate(table.rows if reasons else without_totals(table), 1):
        if reasons and (version := cell_text(row.get(versions))).isdecimal() and int(version) > VERSION:
            raise InputError(f"{table.name} was written by a newer dlmsteer. Upgrade to read it.")
        before, after = _as_typed(row, inputs) or "", _as_typed(row, outputs)
        if row.get(reasons) in ("error", "empty"):  # a spreadsheet has one kind of blank cell for both
            after = None if row[reasons] == "error" else after or ""
        if not isinstance(before, str) or not isinstance(after, str | None):
            raise InputError(f"In {table.name}, data row {number}: the input and output must be text.")
        check_text(before + (after or ""))
        if tasks == "" and after and before[-1:].strip() and after[0].isalnum():
            after = " " + after  # other tools, and spreadsheets, trim a continuation's leading space
        task = fold(cell_text(row.get(tasks))) or "continue"
        source = cell_text(row.get(sources)) if sources else None
        frames = row.get("frames") if "trace" in row and isinstance(row.get("frames"), list) else None
        samples.append(Sample(before, after, task, target or cell_text(row.get(targets)) or None, source, frames or ()))
    return samples


def _as_typed(row: Row, column: str) -> Any:
    """A spreadsheet makes a number of a text such as 42."""
    return str(source) if isinstance(source := source_of(row, column), SheetNumber) else row.get(column)


def choice_groups(samples: Sequence[Sample], classes: Sequence[str]) -> list[list[int]]:
    """Group the samples' numbers into sets of one input's outputs, with one for each class."""
    seen: Counter[tuple[str, str]] = Counter()
    groups: dict[tuple[str, int], list[int]] = defaultdict(list)
    for number, sample in enumerate(samples):
        key = sample.input, fold(sample.target or "")
        groups[sample.input, seen[key]].append(number)
        seen[key] += 1
    for (text, _), numbers in groups.items():
        targets = [samples[number].target or "none" for number in numbers]
        if sorted(map(fold, targets)) != sorted(map(fold, classes)):
            raise InputError(
                f"Forced choice needs one output of each input for each of {listing(classes)}, but {text[:40]!r} "
                f"has {listing(targets)}. Give a run for every class."
            )
    return list(groups.values())
