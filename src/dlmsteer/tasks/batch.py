"""Running a task over many inputs into a run file."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dlmsteer.errors import InputError, warn
from dlmsteer.tables import Row
from dlmsteer.tasks.base import Task
from dlmsteer.tasks.distributed import Distributed
from dlmsteer.tasks.journal import journalled
from dlmsteer.tasks.records import to_line, to_record
from dlmsteer.tasks.results import Request, failure


def run_identity(task: Task | Distributed, requests: Sequence[Request], columns: Sequence[Row]) -> dict[str, Any]:
    """Return all that a run's file depends on."""
    digest = hashlib.sha256()
    for request in requests:
        if request.sample == 0:
            digest.update(to_line([request.text, columns[request.index]]))
    return task.identity() | {
        "steering": [each.identity() for each in dict.fromkeys(s for request in requests for s in request.steering)],
        "seed": requests[0].seed,
        "outputs": len(requests),
        "input_sha256": digest.hexdigest()[:16],
    }


def run_to_file(
    task: Task | Distributed,
    requests: Sequence[Request],
    columns: Sequence[Row],
    output: Path,
    *,
    overwrite: bool = False,
    progress: Callable[[int], None] = lambda done: None,
) -> None:
    """Write a record for each request, skipping those that the journal has. `columns` go by request index."""
    with journalled(output, run_identity(task, requests, columns), overwrite=overwrite) as journal:
        pending = [request for request in requests if (request.index, request.sample) not in journal.offsets]
        unprompted = not any(request.text for request in requests)  # else an empty text is a hole in the input
        for request in pending:
            if not (request.text or unprompted):
                journal.add(to_record(failure(request, task.name, "The row has no text."), columns[request.index]))
        progress(len(journal.offsets))
        for result in task.run(request for request in pending if request.text or unprompted):
            journal.add(to_record(result, columns[result.index]))
            progress(len(journal.offsets))
    failed, empty = journal.reasons["error"], journal.reasons["empty"]
    if failed == len(requests):
        raise InputError(f"Every row failed. The first: {journal.first_error}")
    if failed:
        warn(f"{failed:,} of {len(requests):,} outputs failed and are null. The first: {journal.first_error}")
    if empty:
        warn(f"{empty:,} of {len(requests):,} outputs are empty. Try --eos-last, or a lower strength.")
