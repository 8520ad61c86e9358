"""The journal beside a run file, from which a killed run resumes."""

import json
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from dlmsteer.errors import InputError, listing
from dlmsteer.files.disk import replacing, to_line
from dlmsteer.files.tables import Row

VERSION = 1
_ADDED_LATER = ("rewriting", "weights")  # a journal of the first release has neither, and goes on with any


class Journal:
    """A line of settings, then one record a line in the order of finishing."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.offsets: dict[tuple[int, int], int] = {}  # by index and sample
        self.reasons: Counter[str] = Counter()
        self.first_error: str | None = None
        offset = file.tell()
        for line in file:
            if not line.endswith(b"\n"):  # a kill cut this line short, and its row will run again
                break
            self._note(json.loads(line), offset)
            offset += len(line)
        file.seek(offset)
        file.truncate()

    def add(self, record: Row) -> None:
        self._note(record, self._file.seek(0, os.SEEK_END))
        self._file.write(to_line(record))
        self._file.flush()

    def records(self) -> Iterator[Row]:
        """Yield the records in the order of the inputs."""
        for _, offset in sorted(self.offsets.items()):
            self._file.seek(offset)
            yield json.loads(self._file.readline())

    def _note(self, record: Row, offset: int) -> None:
        self.offsets[record["index"], record["sample"]] = offset
        self.reasons[record["finish_reason"]] += 1
        self.first_error = self.first_error or record["error"]


def journal_of(output: Path) -> Path:
    return output.with_name(output.name + ".journal")


def settings_of_first_release(output: Path) -> Row | None:
    """Return the settings of a run that began before journals named the model's weights."""
    with suppress(OSError, ValueError, KeyError, TypeError), journal_of(output).open("rb") as file:
        settings = json.loads(file.readline())["settings"]
        return None if "weights" in settings or not file.readline() else settings
    return None


@contextmanager
def journalled(
    output: Path, settings: Mapping[str, Any], *, overwrite: bool = False, free: Collection[str] = ()
) -> Iterator[Journal]:
    """Open or start the journal of `output`. The `free` settings may differ from those that it began with."""
    path = journal_of(output)
    header = to_line({"version": VERSION, "settings": settings})
    with _alone(path):
        if output.exists() and not (path.exists() or overwrite):
            raise InputError(f"{output} exists and has no journal to resume. Choose another, or add --overwrite.")
        try:
            if overwrite or not _resumable(path, json.loads(header), output, free):
                output.unlink(missing_ok=True)
                with replacing(path) as partial:
                    partial.write_bytes(header)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Add --overwrite to start again.") from None
        with path.open("r+b") as file:
            file.readline()
            yield Journal(file)


@contextmanager
def _alone(path: Path) -> Iterator[None]:
    lock = FileLock(path.with_name(f".{path.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing {path}. Wait for it, or choose another output.") from None
    try:
        yield
    finally:
        lock.release()


def _resumable(path: Path, wanted: Row, output: Path, free: Collection[str]) -> bool:
    """Say whether a journal holds work to keep, and refuse one whose work was done under other settings."""
    if not path.exists():
        return False
    with path.open("r+b") as file:
        stored = json.loads(file.readline())
        if stored["version"] > VERSION:
            raise InputError(f"{output} was started by a newer dlmsteer. Upgrade to resume it.")
        reasons = Journal(file).reasons
    if reasons.total() == reasons["error"]:
        return False
    before, now = stored["settings"], wanted["settings"]
    compared = [key for key in before | now if key not in free and (key in before or key not in _ADDED_LATER)]
    if changed := [
        f"{key} ({before.get(key)} → {now.get(key)})" for key in compared if before.get(key) != now.get(key)
    ]:
        raise InputError(
            f"{output} was started with other settings: {listing(changed)}. "
            "Restore them to resume, choose another output, or add --overwrite to start again."
        )
    return True
