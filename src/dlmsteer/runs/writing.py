"""Running a task over many inputs into a run file."""

import hashlib
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from dlmsteer.errors import InputError, warn
from dlmsteer.files.disk import to_line
from dlmsteer.files.tables import Row
from dlmsteer.runs.journal import journalled
from dlmsteer.runs.records import from_record, to_record
from dlmsteer.runs.workers import Workers
from dlmsteer.tasks.base import Task
from dlmsteer.tasks.results import Event, Request, failure


def run_identity(task: Task | Workers, requests: Sequence[Request], columns: Sequence[Row]) -> dict[str, Any]:
    """Return all that a run's file depends on."""
    digest = hashlib.sha256()
    for request in requests:
        if request.sample == 0:
            digest.update(to_line([request.text, columns[request.index], *request.history]))
    return task.identity() | {
        "steering": [each.identity() for each in dict.fromkeys(s for request in requests for s in request.steering)],
        "seed": requests[0].seed if requests else None,
        "outputs": len(requests),
        "input_sha256": digest.hexdigest()[:16],
    }


def run_to_file(
    task: Task | Workers, requests: Sequence[Request], columns: Sequence[Row], output: Path, *, overwrite: bool = False
) -> Generator[Event, None, None]:
    """Yield the results that the journal has, and then the events of the rest. `columns` go by request index."""
    with journalled(output, run_identity(task, requests, columns), overwrite=overwrite) as journal:
        pending = [request for request in requests if (request.index, request.sample) not in journal.offsets]
        yield from (Event.of(from_record(record)) for record in journal.records())
        unprompted = not any(request.text for request in requests)  # else an empty text is a hole in the input
        holes = [failure(each, task.name, "The row has no text.") for each in pending if not (each.text or unprompted)]
        for events in (holes, task.run(each for each in pending if each.text or unprompted)):
            for event in events:
                if event.result:
                    journal.add(to_record(event.result, columns[event.index]))
                yield event
    failed, empty = journal.reasons["error"], journal.reasons["empty"]
    if requests and failed == len(requests):
        raise InputError(f"Every row failed. The first: {journal.first_error}")
    if failed:
        warn(f"{failed:,} of {len(requests):,} outputs failed and are null. The first: {journal.first_error}")
    if empty:
        warn(f"{empty:,} of {len(requests):,} outputs are empty. Try --eos-last, or a lower strength.")
