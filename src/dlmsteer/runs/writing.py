"""Running a task over many inputs, and into a run file."""

import filecmp
import hashlib
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dlmsteer.errors import InputError, listing, warn
from dlmsteer.files.disk import to_line
from dlmsteer.files.tables import Row
from dlmsteer.files.tables.grids import UNNAMED
from dlmsteer.files.tables.writing import WRITERS
from dlmsteer.runs.journal import journal_of, journalled
from dlmsteer.runs.records import from_record, to_record
from dlmsteer.runs.workers import Workers
from dlmsteer.tasks.base import Task
from dlmsteer.tasks.results import Event, Request, Result, failure

_BLANK_BYTES = 1000  # an editor may leave a few line breaks in a file that it has emptied


def run_identity(task: Task | Workers, requests: Sequence[Request], columns: Sequence[Row]) -> dict[str, Any]:
    """Return all that a run's file depends on."""
    digest = hashlib.sha256()
    for request in requests:
        if request.sample == 0:
            named = {name: cell for name, cell in columns[request.index].items() if not UNNAMED.fullmatch(str(name))}
            digest.update(to_line([request.text, named, *request.history]))
    return task.identity() | {
        "steering": [each.identity() for each in dict.fromkeys(s for request in requests for s in request.steering)],
        "seed": requests[0].seed if requests else None,
        "outputs": len(requests),
        "input_sha256": digest.hexdigest()[:16],
    }


def run_rows(
    task: Task | Workers,
    requests: Sequence[Request],
    columns: Sequence[Row],
    done: Collection[tuple[int, int]] | None = None,
) -> Iterator[Event]:
    """Run the requests that are not `done`, by index and sample. Each result gets its row's `columns`.

    In a table or a file run, an empty text among others is a hole in the input, and fails.
    """
    has_holes = (done is not None or any(columns)) and any(request.text for request in requests)
    pending = [request for request in requests if (request.index, request.sample) not in (done or ())]
    holes = [failure(each, task.name, "The row has no text.") for each in pending if has_holes and not each.text]
    for events in (holes, task.run(each for each in pending if each.text or not has_holes)):
        for event in events:
            yield replace(event, result=replace(event.result, columns=columns[event.index])) if event.result else event


def check_output(output: Path) -> None:
    if output.is_dir() or output.suffix.lower() not in WRITERS:
        raise InputError(f"Cannot write {output}: the output must be a file name that ends in {listing(WRITERS)}.")


def run_to_file(
    task: Task | Workers,
    requests: Sequence[Request],
    columns: Sequence[Row],
    output: Path,
    *,
    overwrite: bool = False,
    free: Collection[str] = (),
) -> Generator[Event, None, None]:
    """Yield the results that the journal has, and then the events of the rest. `columns` go by request index."""
    with journalled(output, run_identity(task, requests, columns), overwrite=overwrite, free=free) as journal:

        def results() -> Iterator[Result]:
            return (replace(from_record(each), columns=columns[each["index"]]) for each in journal.records())

        yield from map(Event.of, results())
        for event in run_rows(task, requests, columns, set(journal.offsets)):
            if event.result:
                journal.add(to_record(event.result))
            yield event
        # JSON has no dates, so the other formats take the input's own values.
        _publish(journal.records() if output.suffix.lower() == ".jsonl" else map(to_record, results()), output)
    failed, empty = journal.reasons["error"], journal.reasons["empty"]
    if requests and failed == len(requests):
        raise InputError(f"Every row failed. The first: {journal.first_error}")
    if failed:
        warn(f"{failed:,} of {len(requests):,} outputs failed and are null. The first: {journal.first_error}")
    if empty:
        warn(f"{empty:,} of {len(requests):,} outputs are empty. Try --eos-last, or a lower strength.")


def _publish(records: Iterable[Row], output: Path) -> None:
    """Write the output, unless it is there and someone has edited it."""
    with TemporaryDirectory(prefix=".", dir=output.parent) as folder:
        try:
            WRITERS[output.suffix.lower()](records, fresh := Path(folder) / output.name)
        except InputError as error:
            other = output.with_suffix(".csv")
            remedy = f"Nothing is lost: rename {journal_of(output)} to {journal_of(other)}, and run again into {other}."
            raise InputError(f"Cannot write {output}. {error} {remedy}") from None
        if not output.exists() or (output.stat().st_size < _BLANK_BYTES and not output.read_bytes().strip()):
            fresh.replace(output)
        elif not filecmp.cmp(fresh, output, shallow=False):
            warn(f"{output} has changed since this run wrote it, and is left as it is. Delete it to have it again.")
