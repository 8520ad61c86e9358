"""The samples that are evaluated, and reading them from run files: ours or another tool's."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from narwhals.typing import IntoFrame

from dlmsteer.errors import InputError, listing
from dlmsteer.io.rows import Row, SheetNumber, cell_text, check_text, source_of
from dlmsteer.io.tables import table_of, without_totals
from dlmsteer.names import fold
from dlmsteer.tasks.runs.journal import RUN_FILE_VERSION

Frame = Mapping[str, Any]  # one step of a traced run
_COLUMNS = ("input", "output", "task", "target", "version", "finish_reason")


class Aim(NamedTuple):
    label: str
    away: bool  # whether the run steered away from that class


@dataclass(frozen=True)
class Sample:
    input: str
    output: str | None  # None: the row failed
    task: str = "continue"
    target: str | None = None
    source: str | None = None  # what the output should stay close to, if not the input
    frames: Sequence[Frame] = ()  # from --trace, for a process that revises

    @property
    def context(self) -> str:
        """The text that the output continues."""
        return self.input if self.task == "continue" else ""

    @property
    def whole_text(self) -> str:
        return self.context + (self.output or "")

    @property
    def original(self) -> str:
        return self.input if self.source is None else self.source

    @property
    def usable(self) -> bool:
        return bool(self.output and self.output.strip())

    @property
    def aims(self) -> list[Aim]:
        """The parts of a target such as "formal + not toxic"."""
        parts = self.target.split(" + ") if self.target else []
        return [Aim(part.removeprefix("not "), part.startswith("not ")) for part in parts]


def read_run(run: Path | IntoFrame, *, target: str | None = None, source_column: str | None = None) -> list[Sample]:
    """Read a run's rows as samples. `target` replaces its targets, and with no `task` they are continuations."""
    table = table_of(run, ["output", source_column])
    if table is None:
        raise InputError(f"Cannot evaluate {run!r:.60}. Give results, run files or data frames.")
    column = {name: table.find([name]) or "" for name in _COLUMNS}  # as the table spells it, or "" if it has none
    if not (column["input"] and column["output"]):
        raise InputError(f"A run needs the columns input and output, and {table.name} has: {listing(table.columns)}.")
    column["source"] = table.column(source_column, (), "--source-column") if source_column else ""
    is_ours = bool(column["finish_reason"])
    samples = []
    for number, row in enumerate(table.rows if is_ours else without_totals(table), 1):
        version = cell_text(row.get(column["version"]))
        if is_ours and version.isdecimal() and int(version) > RUN_FILE_VERSION:
            raise InputError(f"{table.name} was written by a newer dlmsteer. Upgrade to read it.")
        samples.append(_sample(row, column, target, f"{table.name}, data row {number}"))
    return samples


def _sample(row: Row, column: Mapping[str, str], target: str | None, where: str) -> Sample:
    """Make a sample of a row, and undo what a spreadsheet or another tool may have done to its texts."""
    prompt = _as_typed(row, column["input"]) or ""
    output = _as_typed(row, column["output"])
    reason = row.get(column["finish_reason"])
    if reason in ("error", "empty"):  # a spreadsheet has one kind of blank cell for both
        output = None if reason == "error" else output or ""
    if not isinstance(prompt, str) or not isinstance(output, str | None):
        raise InputError(f"In {where}: the input and output must be text.")
    check_text(prompt + (output or ""))
    if not column["task"] and output and prompt[-1:].strip() and output[0].isalnum():
        output = " " + output  # other tools, and spreadsheets, trim a continuation's leading space
    return Sample(
        prompt,
        output,
        task=fold(cell_text(row.get(column["task"]))) or "continue",
        target=target or cell_text(row.get(column["target"])) or None,
        source=cell_text(row.get(column["source"])) if column["source"] else None,
        frames=row["frames"] if "trace" in row and isinstance(row.get("frames"), list) else (),
    )


def _as_typed(row: Row, column: str) -> Any:
    """Return a cell's value, but as text if a spreadsheet has made a number of a text such as 42."""
    source = source_of(row, column)
    return str(source) if isinstance(source, SheetNumber) else row.get(column)


def choice_groups(samples: Sequence[Sample], classes: Sequence[str]) -> list[list[int]]:
    """Group the samples' numbers for forced choice. A group has one input's nth output toward each class."""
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
