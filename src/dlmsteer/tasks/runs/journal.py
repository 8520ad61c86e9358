"""How a run is stored: a record for each output, and a journal of those from which a killed run resumes.

The run file is the user's output, with a row for each record. docs/files.md describes both formats.
"""

import json
import math
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from filelock import FileLock, Timeout

from dlmsteer import defaults
from dlmsteer.config import Config
from dlmsteer.digests import bytes_digest, digest
from dlmsteer.engine.jobs import Commit, Frame
from dlmsteer.errors import InputError
from dlmsteer.io.disk import replacing, to_line
from dlmsteer.io.rows import Row, TypedRow, is_missing, source_of
from dlmsteer.models.loading import checkpoint_folder, sampled_digest
from dlmsteer.tasks.base import Attempt, Outcome, Request, Result

RUN_FILE_VERSION = 1
JOURNAL_VERSION = 2
Key = tuple[int, int]  # an input's index and a sample's number
Settings = dict[str, Any]


def to_record(result: Result) -> Row:
    """Make a result into a row. An input column whose name is taken, such as `output`, is kept as `input_output`.

    Cells keep their types for the writers of tables, and `to_line` makes JSON of them.
    """
    record: Row = {
        "version": RUN_FILE_VERSION,
        "index": result.index,
        "sample": result.sample,
        "task": result.task,
        "target": result.target,
        "input": result.input,
        "output": result.text,
        "finish_reason": result.finish_reason,
        "error": result.error,
    }
    for name in _review_columns(result.task, is_checked=result.needs_review is not None):
        record[name] = getattr(result, name)
    for name in ("attempts", "passages", "trace"):
        if getattr(result, name) is not None:
            record[name] = [asdict(entry) for entry in getattr(result, name)]
    if result.frames:
        record["frames"] = [vars(frame) for frame in result.frames]
    sources = {}  # how each input cell was stored, such as its number format, so that the output can keep that
    for name, value in result.columns.items():
        free_name = name
        while free_name in record or (free_name != name and free_name in result.columns):
            free_name = f"input_{free_name}"
        record[free_name] = _plain(value)
        sources[free_name] = source_of(result.columns, name)
    return TypedRow(record, sources, result.columns.position) if isinstance(result.columns, TypedRow) else record


def from_record(record: Row, *, is_checked: bool = False) -> Result:
    """Make a row into a result, without the input's columns.

    One of those may be called `trace` or `frames`, so these count only if they have the right shape. One may be called
    `needs_review` too, so the caller says whether the run `is_checked`.
    """
    fields = {name: record[name] for name in ("index", "sample", "task", "target", "input", "finish_reason", "error")}
    review: Row = {name: record.get(name) for name in _review_columns(record["task"], is_checked)}
    if review and not isinstance(review["needs_review"], bool):
        review |= {"needs_review": True, "review_reason": "An earlier release wrote it, with weaker checks."}
    for name, kind in (("trace", Commit), ("frames", Frame), ("attempts", Attempt), ("passages", Outcome)):
        if isinstance(record.get(name), list):
            with suppress(TypeError):
                fields[name] = tuple(kind(**entry) for entry in record[name])
    return Result(text=record["output"], **fields | review)


def _review_columns(task: str, is_checked: bool) -> tuple[str, ...]:
    if task == "rewrite":
        return ("rewrite_status", "needs_review", "review_reason")
    return ("needs_review", "review_reason") if is_checked else ()


def _plain(value: Any) -> Any:
    """Turn NumPy's values into Python's, and remove what JSON lacks: NaN, infinity, and keys that are not texts."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.char}8[us]")  # a finer one would become an integer
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and math.isinf(value):
        return str(value)
    return None if is_missing(value) else value


@dataclass(frozen=True)
class Identity:
    """All that a run's results depend on. Stored results are resumed or reused only by a run that agrees with it."""

    release: str  # the version of dlmsteer that ran
    settings: Settings  # the resolved options, with digests of the models, steering and inputs
    given: Collection[str]  # the names of the settings that must match even a run of another release

    @classmethod
    def of(cls, of_task: Settings, defaulted: set[str], requests: Sequence[Request], columns: Sequence[Row]) -> Self:
        """Identify a run by the settings of its task, its requests, and the other `columns` of each input row.

        `defaulted` names the settings that the user left to a default which another release may change.
        """
        distinct_steering = dict.fromkeys(steering for request in requests for steering in request.steering)
        numbers = {steering: number for number, steering in enumerate(distinct_steering)}
        inputs = (
            [request.text, request.history, columns[request.index], list(map(numbers.get, request.steering))]
            for request in requests
        )
        settings = {
            **of_task,
            "steering": [steering.identity() for steering in distinct_steering],
            "seed": requests[0].seed if requests else None,
            "outputs": len(requests),
            "inputs": bytes_digest(map(to_line, inputs)),
        }
        # Another release may parse a table into other values, so across releases the finished rows' texts are compared.
        given = sorted(settings.keys() - {*defaulted, "inputs", "outputs"})
        as_stored = json.loads(to_line(settings))  # tuples become lists, or they would differ from a journal's
        return cls(defaults.VERSION, as_stored, given)

    @property
    def fingerprint(self) -> str:
        return digest(self.release, self.settings)

    def differences(self, earlier: "Identity") -> dict[str, str]:
        """Say how each setting that both have has changed since an `earlier` run."""
        changes = {}
        for name, old in earlier.settings.items():
            new = self.settings.get(name, old)
            if new != old:
                changes[name] = "the inputs" if name == "inputs" else f"{name} ({old} → {new})"
        return changes

    def conflicts(self, earlier: "Identity") -> list[str]:
        """Return the differences that forbid going on with an `earlier` run."""
        changes = self.differences(earlier)
        if "dtype" not in self.given:  # then it follows the hardware, and a run may resume on another machine
            changes.pop("dtype", None)
        if self.release != earlier.release:  # defaults follow the release
            return [change for name, change in changes.items() if name in self.given or name in earlier.given]
        return list(changes.values())


class Entry(NamedTuple):
    offset: int  # of a row's latest record, in bytes after the header
    finish_reason: str
    error: str | None


class Journal:
    """A header, then one record a line in the order of finishing. A row that was tried again has its last record."""

    def __init__(self, path: Path, identity: Identity, output_digest: str | None = None) -> None:
        self.path = path
        self.identity = identity
        self.output_digest = output_digest  # of the run file that this run may replace: its own, or the one before it
        self.entries: dict[Key, Entry] = {}
        self._size = 0  # of the records, in bytes

    @classmethod
    def start(cls, path: Path, identity: Identity, output_digest: str | None) -> Self:
        journal = cls(path, identity, output_digest)
        with replacing(path) as partial:
            partial.write_bytes(journal._header())
        return journal

    @classmethod
    def open(cls, path: Path, current: Identity) -> Self:
        """Read a journal for the `current` run, and drop a last line that a kill cut short."""
        try:
            with path.open("r+b") as file:
                first_line = file.readline()
                header = json.loads(first_line)
                if header["version"] > JOURNAL_VERSION:
                    raise InputError(f"{path} was started by a newer dlmsteer. Upgrade to resume it.")
                if header["version"] == 1:
                    journal = cls(path, _identity_of_version_1(header["settings"], current))
                else:
                    stored = Identity(header["release"], header["settings"], header["given"])
                    journal = cls(path, stored, header["written"])
                for line in file:
                    if line.endswith(b"\n"):
                        journal._index(json.loads(line), len(line))
                file.truncate(len(first_line) + journal._size)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Add --overwrite to start again.") from None
        return journal

    @property
    def finished(self) -> set[Key]:
        """The rows that need not run again: all but those that failed."""
        return {key for key, entry in self.entries.items() if entry.finish_reason != "error"}

    def add(self, record: Row) -> None:
        with self.path.open("ab") as file:
            size = file.write(to_line(record))
        self._index(record, size)

    def records(self) -> Iterator[Row]:
        """Yield the records in the order of the inputs."""
        with self.path.open("rb") as file:
            header_size = len(file.readline())
            for _, entry in sorted(self.entries.items()):
                file.seek(header_size + entry.offset)
                yield json.loads(file.readline())

    def save_header(self) -> None:
        with replacing(self.path) as partial, self.path.open("rb") as old, partial.open("wb") as new:
            old.readline()
            new.write(self._header())
            shutil.copyfileobj(old, new)

    def _header(self) -> bytes:
        return to_line({"version": JOURNAL_VERSION, **asdict(self.identity), "written": self.output_digest})

    def _index(self, record: Row, size: int) -> None:
        """Note where the file's next record lies, and how its row ended."""
        self.entries[record["index"], record["sample"]] = Entry(self._size, record["finish_reason"], record["error"])
        self._size += size


def journal_of(output: Path) -> Path:
    return output.with_name(output.name + ".journal")


@contextmanager
def locked(output: Path) -> Iterator[None]:
    """Be the only run that writes `output`."""
    lock = FileLock(output.with_name(f".{journal_of(output).name}.lock"))
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another run is writing {output}. Wait for it, or choose another output.") from None
    with held:
        yield


def _identity_of_version_1(stored: Settings, current: Identity) -> Identity:
    """Translate the settings of a version 1 header. What it did not record is not compared."""
    settings: dict[str, Any] = dict(Config()) | {"stop": []}  # it left out values that are the published algorithm's
    for name, value in stored.items():
        settings[name] = None if name in Config.model_fields and value == "auto" else value
    settings |= zip(("describe", "examples"), stored.get("rewriting", [])[2:], strict=False)  # its 3rd and 4th
    edge = r"(?!(?<=[^\W\d_])[^\W\d_])"  # each --keep was stored as a pattern between two word edges
    settings["keep"] = [keep.removeprefix(f"{edge}(?:").removesuffix(f"){edge}") for keep in stored.get("keep", [])]
    settings["sentences"] = settings["sentences"] or int(settings.pop("stop_at_sentence", False))
    old_steering = stored["steering"]
    new_steering = current.settings["steering"]
    if len(old_steering) == len(new_steering) and all(map(_is_same_in_version_1, old_steering, new_steering)):
        settings["steering"] = new_steering
    if "guide_strength" not in stored:  # which every other preset sets
        settings["preset"] = "paper"
    if "weights" in stored and stored["model"] == current.settings["model"]:
        files = sorted(checkpoint_folder(stored["model"]).glob("model*.safetensors"))
        if stored["weights"] == sampled_digest(files):  # as version 1 hashed them
            settings["weights"] = current.settings["weights"]
    return Identity(release="", settings=settings, given=["preset"])


def _is_same_in_version_1(old: Any, new: Any) -> bool:
    """Compare steering as version 1 knew it: a guide or a user's method by name, and a built-in table by its scores."""
    if isinstance(new, list) and isinstance(new[-1], dict) and "built-in" in new[-1]:
        return old[:1] == new[:1]
    return old in (new, _without_digests(new))


def _without_digests(identity: Any) -> Any:
    """Drop the dicts from a steering's identity at any depth. They hold digests, which version 1 did not store."""
    if not isinstance(identity, list):
        return identity
    return [_without_digests(part) for part in identity if not isinstance(part, dict)]
