"""The container for what `fit` saves: a safetensors file with a format name, a version and a JSON header."""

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
from safetensors.numpy import save

from dlmsteer.digests import digest, release_digest
from dlmsteer.errors import InputError, first_line
from dlmsteer.io.disk import Destination, check_replaceable, replacing


@dataclass(frozen=True)
class Stored:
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
            partial.write_bytes(save(dict(self.arrays), metadata={"dlmsteer": json.dumps(description)}))

    @classmethod
    def load(cls, path: Path) -> "Stored":
        try:
            with safe_open(path, "numpy") as file:
                header = json.loads((file.metadata() or {})["dlmsteer"])
                names = file.keys()
                arrays = {name: file.get_tensor(name) for name in names}
            return cls(header.pop("format"), header.pop("version"), header, arrays)
        except (SafetensorError, KeyError, ValueError) as error:
            raise damaged(path, error) from None

    def require(self, path: Path, format: str, version: int) -> None:
        if self.format != format:
            raise InputError(f"{path} holds {self.format}, but {format} are needed here.")
        if self.version not in range(1, version + 1):
            raise InputError(
                f"{path} has format version {self.version}, and this dlmsteer reads up to {version}. Upgrade dlmsteer."
            )


def _is_stored(path: Path) -> bool:
    """Weights have no header of ours, and a training checkpoint's names no format."""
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


# Results that are slow to derive and safe to lose, kept on disk between runs.

A = TypeVar("A")

KINDS = {
    "weights": "Models' weights in int8.",
    "derived": "Tables from tokenizers, checkpoints' digests, and helper models' reading of their instructions.",
    "checks": "The verdicts of `dlmsteer check`.",
    "verdicts": "The replies of LLM judges.",
}
_MOST_BYTES = {"weights": 12e9, "derived": 2e9}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dlmsteer"


def entries(kind: str) -> dict[Path, os.stat_result]:
    """Return a kind's files, with those that a killed process left half written. Another may be deleting them."""
    found = {}
    for folder, _, names in os.walk(cache_folder() / kind):
        for name in names:
            with suppress(FileNotFoundError):
                found[Path(folder, name)] = Path(folder, name).stat()
    return found


def cached(key: object, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """Return the array that `key`, which is JSON data, stands for in this release."""
    arrays = cached_arrays("derived", [release_digest(), key], lambda: {"array": np.ascontiguousarray(compute())})
    return arrays["array"]


def cached_json(kind: str, key: object, compute: Callable[[], Any]) -> Any:
    """Return the JSON data that `key` stands for. Nothing is stored if `compute` raises."""
    arrays = cached_arrays(kind, key, lambda: {"json": np.frombuffer(json.dumps(compute()).encode(), np.uint8)})
    return json.loads(arrays["json"].tobytes())


def cached_arrays(
    kind: str, key: object, compute: Callable[[], Mapping[str, A]], library: ModuleType = safetensors.numpy
) -> Mapping[str, A]:
    """`library` is safetensors' module for the arrays' type. A damaged or read-only cache only costs time."""
    path = cache_folder() / kind / f"{digest(key)}.safetensors"
    # Each library has its own errors for a file that is damaged or has just gone.
    with suppress(Exception), safe_open(path, library.__name__.removeprefix("safetensors.")) as file:
        arrays = file.get_tensors()
        if file.metadata() == _checksums(arrays):
            with suppress(OSError):
                os.utime(path)
            return arrays
    arrays = compute()
    with suppress(OSError, InputError):
        cache_folder().mkdir(0o700, parents=True, exist_ok=True)
        with replacing(path) as partial:
            library.save_file(arrays, partial, _checksums(arrays))
        if kind in _MOST_BYTES:
            _drop_oldest(kind)
    return arrays


def _checksums(arrays: Mapping[str, Any]) -> dict[str, str]:
    """Sum each array as 64-bit words. Any flipped bit changes that, and it is far quicker than a hash."""
    checksums = {}
    for name, array in arrays.items():
        data = np.asarray(array).reshape(-1).view(np.uint8)
        words, rest = np.split(data, [len(data) - len(data) % 8])
        checksums[name] = digest(str(array.dtype), array.shape, int(words.view(np.uint64).sum()), rest.tolist())
    return checksums


def _drop_oldest(kind: str) -> None:
    total = 0
    for path, status in sorted(entries(kind).items(), key=lambda each: -each[1].st_mtime):
        if (total := total + status.st_size) > _MOST_BYTES[kind]:
            path.unlink(missing_ok=True)
