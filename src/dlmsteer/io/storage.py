"""The safetensors files that the package stores: what `fit` saves, and the cache of results that are slow to derive."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from dlmsteer import defaults
from dlmsteer.digests import digest
from dlmsteer.errors import InputError, first_line
from dlmsteer.io.disk import Destination, check_replaceable, replacing


@dataclass(frozen=True)
class Stored:
    """What `fit` saves: arrays, with a format's name, its version and a JSON header."""

    format: str
    version: int
    header: Mapping[str, Any]
    arrays: Mapping[str, NDArray[Any]]

    @staticmethod
    def check_destination(path: Path) -> Destination:
        return check_replaceable(path, "an attribute", _is_stored)

    def save(self, path: Path) -> None:
        description = {"format": self.format, "version": self.version, **self.header}
        with self.check_destination(path).replacing() as partial:
            partial.write_bytes(safetensors.numpy.save(dict(self.arrays), {"dlmsteer": json.dumps(description)}))

    @classmethod
    def load(cls, path: Path) -> "Stored":
        try:
            with safe_open(path, "numpy") as file:
                header = json.loads((file.metadata() or {})["dlmsteer"])
                arrays = file.get_tensors()
            return cls(header.pop("format"), header.pop("version"), header, arrays)
        except (SafetensorError, KeyError, ValueError) as error:
            raise damaged(path, error) from None

    def require(self, path: Path, format: str, version: int) -> None:
        """Refuse this file, read from `path`, if it has another `format`, or a version later than `version`."""
        if self.format != format:
            raise InputError(f"{path} holds {self.format}, but {format} are needed here.")
        if self.version not in range(1, version + 1):
            raise InputError(
                f"{path} has format version {self.version}, and this dlmsteer reads up to {version}. Upgrade dlmsteer."
            )


def _is_stored(path: Path) -> bool:
    """Say whether `fit` saved a file. Weights have no header of ours, and a training checkpoint's names no format."""
    try:
        with safe_open(path, "numpy") as file:
            return "format" in json.loads((file.metadata() or {})["dlmsteer"])
    except (SafetensorError, KeyError, TypeError, ValueError):
        return False


def damaged(path: Path, error: Exception) -> InputError:
    return InputError(
        f"{path} is truncated, damaged or not a file from `dlmsteer fit` ({first_line(error)}). "
        "Copy it again, or refit it."
    )


# The cache. All of it is safe to lose

Array = TypeVar("Array")

KINDS = {  # each is a folder of the cache
    "weights": "Models' weights in int8.",
    "derived": "Tables from tokenizers, checkpoints' digests, and helper models' reading of their instructions.",
    "checks": "The verdicts of `dlmsteer check`.",
    "verdicts": "The replies of LLM judges.",
}
_MOST_BYTES = {"weights": 20e9, "derived": 2e9}  # the other kinds have no limit
_KEPT_ACROSS_VERSIONS = ("weights", "verdicts")  # the other kinds depend on our code, so each version remakes them


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dlmsteer"


def entries(kind: str) -> dict[Path, os.stat_result]:
    """Return the files of one kind of cache, including those that a killed process left half written."""
    statuses = {}
    for folder, _, names in os.walk(cache_folder() / kind):
        for name in names:
            with suppress(FileNotFoundError):  # another process may be deleting them
                statuses[Path(folder, name)] = Path(folder, name).stat()
    return statuses


def cached_arrays(
    kind: str, key: object, compute: Callable[[], Mapping[str, Array]], library: ModuleType = safetensors.numpy
) -> Mapping[str, Array]:
    """Return the arrays that `key`, which is JSON data, stands for, and compute them if the cache has none.

    `library` is safetensors' module for the arrays' type. A damaged or read-only cache only costs time.
    """
    name = digest(key) if kind in _KEPT_ACROSS_VERSIONS else digest(key, defaults.VERSION)
    path = cache_folder() / kind / f"{name}.safetensors"
    if (stored := _read_entry(path, library)) is not None:
        return stored
    arrays = compute()
    with suppress(OSError, InputError):
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path) as partial:
            library.save_file(arrays, partial, _checksums(arrays))
        if kind in _MOST_BYTES:
            _evict_least_recently_used(kind)
        if kind == "weights":  # mapped, they are shared between processes, and the system can drop them at need
            return _read_entry(path, library) or arrays
    return arrays


def _read_entry(path: Path, library: ModuleType) -> Mapping[str, Any] | None:
    # Each library has its own errors for a file that is damaged or has just gone.
    with suppress(Exception), safe_open(path, library.__name__.removeprefix("safetensors.")) as file:
        arrays = file.get_tensors()
        if file.metadata() == _checksums(arrays):
            with suppress(OSError):
                os.utime(path)  # eviction goes by this time
            return arrays
    return None


def cached_json(kind: str, key: object, compute: Callable[[], Any]) -> Any:
    """Cache JSON data, as an array of its bytes. Nothing is stored if `compute` raises."""
    arrays = cached_arrays(kind, key, lambda: {"json": np.frombuffer(json.dumps(compute()).encode(), np.uint8)})
    return json.loads(arrays["json"].tobytes())


def _checksums(arrays: Mapping[str, Any]) -> dict[str, str]:
    """Sum each array as 64-bit words. Any flipped bit changes that, and it is far quicker than a hash."""
    checksums = {}
    for name, array in arrays.items():
        data = np.asarray(array).reshape(-1).view(np.uint8)
        words, rest = np.split(data, [len(data) - len(data) % 8])
        checksums[name] = digest(str(array.dtype), array.shape, int(words.view(np.uint64).sum()), rest.tolist())
    return checksums


def _evict_least_recently_used(kind: str) -> None:
    newest_first = sorted(entries(kind).items(), key=lambda entry: entry[1].st_mtime, reverse=True)
    total = 0
    for path, status in newest_first:
        total += status.st_size
        if total > _MOST_BYTES[kind]:
            path.unlink(missing_ok=True)
