"""Running a task over many inputs. Each result goes to a journal at once, and the output file is written from that."""

import shutil
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from dlmsteer.digests import file_digest
from dlmsteer.errors import InputError, listing, warn
from dlmsteer.io.disk import Destination, copy_permissions, explaining_write_errors
from dlmsteer.io.writing import WRITERS
from dlmsteer.tasks.base import Event, Request, Result, Task, failure, target_of
from dlmsteer.tasks.runs.inputs import Input
from dlmsteer.tasks.runs.journal import Identity, Journal, Key, from_record, journal_of, locked, to_record
from dlmsteer.tasks.runs.workers import Workers

_BLANK_BYTES = 1000  # a file up to this size may count as empty, since an editor may leave line breaks in one


def check_output(output: Path) -> None:
    if output.is_dir() or output.suffix.lower() not in WRITERS:
        raise InputError(f"Cannot write {output}: the output must be a file name that ends in {listing(WRITERS)}.")


def run_rows(
    task: Task | Workers, requests: Sequence[Request], rows: Sequence[Input], done: Collection[Key] = ()
) -> Iterator[Event]:
    """Run the requests that are not `done`. Each result gets the other columns of its row."""
    usable = []
    failures = []
    for request in requests:
        if (request.index, request.sample) in done:
            continue
        error = rows[request.index].error
        if error:
            failures.append(failure(request, task.name, error))
        else:
            usable.append(request)
    for event in chain(failures, task.run(usable)):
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
            journal = self._open_journal()
            done = journal.finished
            for result in self._results(journal):
                if result.finish_reason == "error":
                    continue  # it runs again
                if isinstance(self.task, Task):
                    self.task.recall(result)
                yield Event.of(result)
            for event in run_rows(self.task, self.requests, self.rows, done):
                if event.result:
                    journal.add(to_record(event.result))
                yield event
            self._write_output(journal, has_new_rows=journal.finished != done)
        _report(journal)

    def _open_journal(self) -> Journal:
        """Return the stored journal if it has rows to resume from, or else a new one."""
        path = journal_of(self.output)
        journal = Journal.open(path, self.identity) if path.exists() and not self.overwrite else None
        if journal and not journal.output_digest and self.output.exists() and self._has_same_rows(journal):
            # The journal has no digest of the output, so take that of what its rows give. Any other file is a user's.
            with self._rendered(journal) as file:
                journal.output_digest = file_digest(file)
        if journal and journal.finished:
            self._resume(journal)
            return journal
        may_replace = self.overwrite or (journal and self._may_replace(journal))
        if self.output.exists() and not may_replace:
            raise InputError(f"{self.output} exists and has no journal to resume. Choose another, or add --overwrite.")
        # An earlier output stays until the new one is whole. The journal gets its permissions, having the same texts.
        journal = Journal.start(path, self.identity, Destination(self.output).digest)
        if self.output.exists():
            copy_permissions(self.output, path)
        return journal

    def _resume(self, journal: Journal) -> None:
        """Refuse a journal whose settings conflict with this run's. Adopt one of another release, with a warning."""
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
            kept = len(journal.finished)
            changes = self.identity.differences(journal.identity)
            new_defaults = listing(change for name, change in changes.items() if name not in ("inputs", "outputs"))
            with_defaults = f", with {new_defaults}" if new_defaults else ""
            warn(
                f"{self.output} was begun by another release of dlmsteer. Its {kept:,} finished row(s) are kept, and "
                f"this release writes the other {len(self.requests) - kept:,}{with_defaults}. "
                "Add --overwrite to write them all again."
            )
            journal.identity = self.identity
            journal.save_header()

    def _has_same_rows(self, journal: Journal) -> bool:
        """Say whether each stored row has the input and the target that this run gives it."""
        asked = {(request.index, request.sample): (request.text, target_of(request)) for request in self.requests}
        rows = journal.records()
        return all(asked.get((row["index"], row["sample"])) == (row["input"], row["target"]) for row in rows)

    def _results(self, journal: Journal) -> Iterator[Result]:
        """Yield the journal's results. Their other columns come from the input, since JSON has no dates."""
        is_checked = self.identity.settings.get("checked", False)
        return (_with_columns(from_record(row, is_checked=is_checked), self.rows) for row in journal.records())

    def _may_replace(self, journal: Journal) -> bool:
        """Say whether replacing the output loses nothing: it is missing, blank, or the file that the journal knows."""
        if not self.output.exists() or file_digest(self.output) == journal.output_digest:
            return True
        return self.output.stat().st_size < _BLANK_BYTES and not self.output.read_bytes().strip()

    @contextmanager
    def _rendered(self, journal: Journal) -> Iterator[Path]:
        """Write the journal's rows to a temporary file, in the output's format."""
        with explaining_write_errors(self.output), TemporaryDirectory(prefix=".", dir=self.output.parent) as folder:
            file = Path(folder) / self.output.name
            write_rows = WRITERS[self.output.suffix.lower()]
            try:
                write_rows(map(to_record, self._results(journal)), file)
            except InputError as error:
                other = self.output.with_suffix(".csv")
                remedy = f"Nothing is lost: rename {journal.path} to {journal_of(other)}, and run again into {other}."
                raise InputError(f"Cannot write {self.output}. {error} {remedy}") from None
            yield file

    def _write_output(self, journal: Journal, has_new_rows: bool) -> None:
        """Write the output from the journal, unless someone has edited it."""
        with self._rendered(journal) as file:
            new_digest = file_digest(file)
            is_written = self.output.exists() and file_digest(self.output) == new_digest
            if is_written or self._may_replace(journal):
                if not is_written:
                    with Destination(self.output).replacing() as partial:
                        shutil.move(file, partial)
                journal.output_digest = new_digest
                journal.save_header()
                return
        edited = f"{self.output} has changed since this run wrote it, and is left as it is."
        if has_new_rows:
            raise InputError(f"{edited} The new rows are in the journal: move that file away, and repeat the command.")
        warn(f"{edited} Delete it to have it again.")


def _report(journal: Journal) -> None:
    """Tell the user of failed and empty outputs."""
    entries = [entry for _, entry in sorted(journal.entries.items())]
    errors = [entry.error for entry in entries if entry.finish_reason == "error"]
    if errors and len(errors) == len(entries):
        raise InputError(f"Every row failed. The first: {errors[0]}")
    if errors:
        warn(f"{len(errors):,} of {len(entries):,} outputs failed and are null. The first: {errors[0]}")
    empty = sum(entry.finish_reason == "empty" for entry in entries)
    if empty:
        warn(f"{empty:,} of {len(entries):,} outputs are empty. Try --eos-last, or a lower strength.")
