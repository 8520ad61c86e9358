"""Running a task over many inputs, and into a run file."""

import shutil
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from dlmsteer.digests import file_digest
from dlmsteer.errors import InputError, listing, warn
from dlmsteer.io.disk import Destination, copy_permissions, writing
from dlmsteer.io.tables.writing import WRITERS
from dlmsteer.tasks.base import Event, Request, Result, Task, failure, target_of
from dlmsteer.tasks.runs.inputs import Input
from dlmsteer.tasks.runs.journal import Identity, Journal, Key, journal_of, locked
from dlmsteer.tasks.runs.records import from_record, to_record
from dlmsteer.tasks.runs.workers import Workers

_BLANK_BYTES = 1000  # an editor may leave a few line breaks in a file that it has emptied


def check_output(output: Path) -> None:
    if output.is_dir() or output.suffix.lower() not in WRITERS:
        raise InputError(f"Cannot write {output}: the output must be a file name that ends in {listing(WRITERS)}.")


def run_rows(
    task: Task | Workers, requests: Sequence[Request], rows: Sequence[Input], done: Collection[Key] = ()
) -> Iterator[Event]:
    """Run the requests that are not `done`. Each result gets the other columns of its row."""
    pending = [each for each in requests if (each.index, each.sample) not in done]
    unusable = (failure(each, task.name, error) for each in pending if (error := rows[each.index].error))
    for events in (unusable, task.run(each for each in pending if not rows[each.index].error)):
        for event in events:
            yield replace(event, result=_with_columns(event.result, rows)) if event.result else event


def _with_columns(result: Result, rows: Sequence[Input]) -> Result:
    return replace(result, columns=rows[result.index].columns)


@dataclass
class FileRun:
    """A run into a file. It resumes from its journal, and never replaces a file that it did not write."""

    task: Task | Workers
    requests: Sequence[Request]
    rows: Sequence[Input]
    identity: Identity
    output: Path
    overwrite: bool = False

    def events(self) -> Generator[Event, None, None]:
        """Yield the results that the journal has, and then the events of the rest."""
        with locked(self.output):
            journal = self._journal()
            done = journal.finished
            for result in (each for each in self._results(journal) if each.finish_reason != "error"):
                if isinstance(self.task, Task):
                    self.task.recall(result)
                yield Event.of(result)
            for event in run_rows(self.task, self.requests, self.rows, done):
                if event.result:
                    journal.add(to_record(event.result))
                yield event
            self._publish(journal, has_new_rows=journal.finished != done)
        _report(journal)

    def _journal(self) -> Journal:
        path = journal_of(self.output)
        journal = Journal.open(path, self.identity) if path.exists() and not self.overwrite else None
        if journal and not journal.written and self.output.exists() and self._has_same_rows(journal):
            with self._rendered(journal) as file:
                journal.written = file_digest(file)
        if journal and journal.finished:
            self._adopt(journal)
            return journal
        if self.output.exists() and not (self.overwrite or (journal and self._may_replace(journal))):
            raise InputError(f"{self.output} exists and has no journal to resume. Choose another, or add --overwrite.")
        # An earlier output stays until the new one is whole. The journal has the same texts, so it is as private.
        journal = Journal.start(path, self.identity, Destination(self.output).digest)
        if self.output.exists():
            copy_permissions(self.output, path)
        return journal

    def _adopt(self, journal: Journal) -> None:
        """Go on with a stored run, unless it is another run than this."""
        is_upgraded = journal.identity.release != self.identity.release
        conflicts = self.identity.conflicts(journal.identity)
        if is_upgraded and not conflicts and not self._has_same_rows(journal):
            conflicts = ["the inputs"]
        if conflicts:
            raise InputError(
                f"{self.output} was started with other settings: {listing(conflicts)}. "
                "Restore them to resume, choose another output, or add --overwrite to start again."
            )
        if is_upgraded:
            kept, changed = len(journal.finished), self.identity.differences(journal.identity)
            defaults = listing(text for name, text in changed.items() if name not in ("inputs", "outputs"))
            warn(
                f"{self.output} was begun by another release of dlmsteer. Its {kept:,} finished row(s) are kept, and "
                f"this release writes the other {len(self.requests) - kept:,}{defaults and f', with {defaults}'}. "
                "Add --overwrite to write them all again."
            )
            journal.identity = self.identity
            journal.save_header()

    def _has_same_rows(self, journal: Journal) -> bool:
        asked = {(each.index, each.sample): (each.text, target_of(each)) for each in self.requests}
        stored = (((r["index"], r["sample"]), (r["input"], r["target"])) for r in journal.records())
        return all(asked.get(key) == row for key, row in stored)

    def _results(self, journal: Journal) -> Iterator[Result]:
        """JSON has no dates, so the columns come from the input and not from the journal."""
        is_checked = "checked" in self.identity.settings
        return (_with_columns(from_record(each, is_checked=is_checked), self.rows) for each in journal.records())

    def _may_replace(self, journal: Journal) -> bool:
        """Say whether the output holds nothing but what this journal's run wrote."""
        if not self.output.exists() or file_digest(self.output) == journal.written:
            return True
        return self.output.stat().st_size < _BLANK_BYTES and not self.output.read_bytes().strip()

    @contextmanager
    def _rendered(self, journal: Journal) -> Iterator[Path]:
        """Write the journal's rows to a temporary file, in the output's format."""
        with writing(self.output), TemporaryDirectory(prefix=".", dir=self.output.parent) as folder:
            try:
                WRITERS[self.output.suffix.lower()](
                    map(to_record, self._results(journal)), file := Path(folder) / self.output.name
                )
            except InputError as error:
                other = self.output.with_suffix(".csv")
                remedy = f"Nothing is lost: rename {journal.path} to {journal_of(other)}, and run again into {other}."
                raise InputError(f"Cannot write {self.output}. {error} {remedy}") from None
            yield file

    def _publish(self, journal: Journal, has_new_rows: bool) -> None:
        with self._rendered(journal) as file:
            fresh = file_digest(file)
            is_written = self.output.exists() and file_digest(self.output) == fresh
            if is_written or self._may_replace(journal):
                if not is_written:
                    with Destination(self.output).replacing() as partial:
                        shutil.move(file, partial)
                journal.written = fresh
                journal.save_header()
                return
        edited = f"{self.output} has changed since this run wrote it, and is left as it is."
        if has_new_rows:
            raise InputError(f"{edited} The new rows are in the journal: move that file away, and repeat the command.")
        warn(f"{edited} Delete it to have it again.")


def _report(journal: Journal) -> None:
    entries = [entry for _, entry in sorted(journal.entries.items())]
    errors = [each.error for each in entries if each.finish_reason == "error"]
    if errors and len(errors) == len(entries):
        raise InputError(f"Every row failed. The first: {errors[0]}")
    if errors:
        warn(f"{len(errors):,} of {len(entries):,} outputs failed and are null. The first: {errors[0]}")
    if empty := sum(each.finish_reason == "empty" for each in entries):
        warn(f"{empty:,} of {len(entries):,} outputs are empty. Try --eos-last, or a lower strength.")
