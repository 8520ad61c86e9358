"""The journal beside a run file, from which a killed run resumes. docs/files.md describes it."""

import json
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from filelock import FileLock, Timeout

from dlmsteer.config import Config
from dlmsteer.digests import bytes_digest, digest, release_digest
from dlmsteer.errors import InputError
from dlmsteer.io.disk import replacing, to_line
from dlmsteer.io.tables import Row
from dlmsteer.models.loading import checkpoint_folder, sampled_digest
from dlmsteer.tasks.base import Request

# A run's identity: all that its results depend on. Resuming and recipes both go by it.


@dataclass(frozen=True)
class Identity:
    release: str  # a digest of the code that ran
    settings: dict[str, Any]  # the resolved options, with digests of the models, steering and inputs
    given: Collection[str]  # the settings that the user chose. The rest are defaults, which a release may change

    @classmethod
    def of(cls, options: Row, defaults: Collection[str], requests: Sequence[Request], columns: Sequence[Row]) -> Self:
        """`options` are a task's, and `defaults` names those that the user left alone."""
        steering = {each: number for number, each in enumerate(dict.fromkeys(s for r in requests for s in r.steering))}
        rows = ([r.text, r.history, columns[r.index], [steering[each] for each in r.steering]] for r in requests)
        settings = {
            **options,
            "steering": [each.identity() for each in steering],
            "seed": requests[0].seed if requests else None,
            "outputs": len(requests),
            "inputs": bytes_digest(map(to_line, rows)),
        }
        # Another release may read a table into other values, so there each finished row's text is compared instead.
        given = sorted(settings.keys() - {*defaults, "inputs", "outputs"})
        return cls(release_digest(), json.loads(to_line(settings)), given)

    @property
    def fingerprint(self) -> str:
        return digest(self.release, self.settings)

    def differences(self, earlier: "Identity") -> dict[str, str]:
        """Say how each setting that both have has changed since an `earlier` run."""
        pairs = {name: (old, self.settings[name]) for name, old in earlier.settings.items() if name in self.settings}
        changed = {name: f"{name} ({old} → {new})" for name, (old, new) in pairs.items() if old != new}
        return {name: "the inputs" if name == "inputs" else text for name, text in changed.items()}

    def conflicts(self, earlier: "Identity") -> list[str]:
        """Return the differences that forbid going on with an `earlier` run.

        The precision follows the hardware unless it is named, and defaults follow the release.
        """
        found = self.differences(earlier)
        if "dtype" not in self.given:
            found.pop("dtype", None)
        chosen = found if self.release == earlier.release else {*self.given, *earlier.given}
        return [text for name, text in found.items() if name in chosen]


VERSION = 2
Key = tuple[int, int]  # an input's index and a sample's number
_KEEP_EDGE = r"(?!(?<=[^\W\d_])[^\W\d_])"  # version 1 has each --keep between two of these


class Entry(NamedTuple):
    offset: int  # in bytes, after the header
    finish_reason: str
    error: str | None


class Journal:
    """A header, then one record a line in the order of finishing. A row that was tried again has its last record."""

    def __init__(self, path: Path, identity: Identity, written: str | None = None) -> None:
        self.path, self.identity = path, identity
        self.written = written  # the digest of the run file that this run may replace: its own, or the one before it
        self.entries: dict[Key, Entry] = {}
        self._size = 0

    @classmethod
    def start(cls, path: Path, identity: Identity, written: str | None) -> Self:
        journal = cls(path, identity, written)
        with replacing(path) as partial:
            partial.write_bytes(journal._header())
        return journal

    @classmethod
    def open(cls, path: Path, today: Identity) -> Self:
        """`today` is the identity of the run that means to go on with it."""
        try:
            with path.open("r+b") as file:
                journal = cls._from_header(path, json.loads(header := file.readline()), today)
                for line in file:
                    if line.endswith(b"\n"):  # or else a kill cut it short, and its row will run again
                        journal._note(json.loads(line), len(line))
                file.truncate(len(header) + journal._size)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Add --overwrite to start again.") from None
        return journal

    @classmethod
    def _from_header(cls, path: Path, header: Row, today: Identity) -> Self:
        if header["version"] > VERSION:
            raise InputError(f"{path} was started by a newer dlmsteer. Upgrade to resume it.")
        if header["version"] == 1:
            return cls(path, from_version_1(header["settings"], today))
        return cls(path, Identity(header["release"], header["settings"], header["given"]), header["written"])

    @property
    def finished(self) -> set[Key]:
        """The rows that need not run again: all but those that failed."""
        return {key for key, entry in self.entries.items() if entry.finish_reason != "error"}

    def add(self, record: Row) -> None:
        with self.path.open("ab") as file:
            self._note(record, file.write(to_line(record)))

    def records(self) -> Iterator[Row]:
        """Yield the records in the order of the inputs."""
        with self.path.open("rb") as file:
            start = len(file.readline())
            for _, entry in sorted(self.entries.items()):
                file.seek(start + entry.offset)
                yield json.loads(file.readline())

    def save_header(self) -> None:
        with replacing(self.path) as partial, self.path.open("rb") as old, partial.open("wb") as new:
            old.readline()
            new.write(self._header())
            shutil.copyfileobj(old, new)

    def _header(self) -> bytes:
        return to_line({"version": VERSION, **asdict(self.identity), "written": self.written})

    def _note(self, record: Row, size: int) -> None:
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
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another run is writing {output}. Wait for it, or choose another output.") from None
    try:
        yield
    finally:
        lock.release()


def from_version_1(stored: Row, today: Identity) -> Identity:
    """Say in today's terms what a version 1 header says. What it did not record is not compared."""
    # It leaves out a setting that has the published algorithm's value.
    settings: dict[str, Any] = dict(Config()) | {"stop": []}
    settings |= {
        name: None if name in Config.model_fields and value == "auto" else value for name, value in stored.items()
    }
    settings |= zip(("describe", "examples"), stored.get("rewriting", [])[2:], strict=False)
    settings["keep"] = [each[len(_KEEP_EDGE) + 3 : -len(_KEEP_EDGE) - 1] for each in stored.get("keep", [])]
    settings["sentences"] = settings["sentences"] or int(settings.pop("stop_at_sentence", False))
    settings["steering"] = _steering(stored["steering"], today.settings["steering"])
    if "guide_strength" not in stored:  # which every other preset sets
        settings["preset"] = "paper"
    if "weights" in stored and stored["model"] == today.settings["model"]:
        files = sorted(checkpoint_folder(stored["model"]).glob("model*.safetensors"))
        is_same = stored["weights"] == sampled_digest(files)
        settings["weights"] = today.settings["weights"] if is_same else stored["weights"]
    return Identity("", settings, given=["preset"])


def _steering(stored: list[Any], today: list[Any]) -> list[Any]:
    """Version 1 knew guides and users' own steering by name alone, and a built-in table by that release's scores."""

    def without_digests(entry: Any) -> Any:
        is_list = isinstance(entry, list)
        return [without_digests(each) for each in entry if not isinstance(each, dict)] if is_list else entry

    def is_same(old: Any, new: Any) -> bool:
        is_builtin = isinstance(new, list) and isinstance(new[-1], dict) and "built-in" in new[-1]
        return old == new or without_digests(new) == (old[:1] if is_builtin else old)

    return today if len(stored) == len(today) and all(map(is_same, stored, today)) else stored
