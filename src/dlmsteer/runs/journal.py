"""The journal beside a run file, from which a killed run resumes."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from dlmsteer.errors import InputError, listing
from dlmsteer.files.disk import replacing, to_line
from dlmsteer.files.tables import Row

VERSION = 1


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
        return map(json.loads, self.lines())

    def lines(self) -> Iterator[bytes]:
        """Yield the records' lines in the order of the inputs."""
        for _, offset in sorted(self.offsets.items()):
            self._file.seek(offset)
            yield self._file.readline()

    def _note(self, record: Row, offset: int) -> None:
        self.offsets[record["index"], record["sample"]] = offset
        self.reasons[record["finish_reason"]] += 1
        self.first_error = self.first_error or record["error"]


@contextmanager
def journalled(output: Path, settings: Mapping[str, Any], *, overwrite: bool = False) -> Iterator[Journal]:
    """Open or start the journal of `output`, and write `output` itself when the block succeeds."""
    if output.is_dir() or output.suffix.lower() != ".jsonl":
        raise InputError(f"The output is a JSON Lines file, so {output} must be a file name that ends in .jsonl.")
    path = output.with_name(output.name + ".journal")
    header = to_line({"version": VERSION, "settings": settings})
    with _alone(path):
        if output.exists() and not (path.exists() or overwrite):
            raise InputError(f"{output} exists and has no journal to resume. Choose another, or add --overwrite.")
        try:
            if overwrite or not _resumable(path, json.loads(header), output):
                output.unlink(missing_ok=True)
                with replacing(path) as partial:
                    partial.write_bytes(header)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Add --overwrite to start again.") from None
        with path.open("r+b") as file:
            file.readline()
            yield (journal := Journal(file))
            if not output.exists():  # a finished output may have been edited since
                with replacing(output) as partial, partial.open("wb") as ordered:
                    ordered.writelines(journal.lines())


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


def _resumable(path: Path, wanted: Row, output: Path) -> bool:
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
    if "rewriting" not in before:  # it was started before rewriting had helpers, and goes on with them
        now.pop("rewriting", None)
    if changed := [
        f"{key} ({before.get(key)} → {now.get(key)})" for key in before | now if before.get(key) != now.get(key)
    ]:
        raise InputError(
            f"{output} was started with other settings: {listing(changed)}. "
            "Restore them to resume, choose another output, or add --overwrite to start again."
        )
    return True
