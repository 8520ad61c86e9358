"""Results that are slow to derive and safe to lose, kept on disk between runs."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from dlmsteer.digests import digest, release_digest
from dlmsteer.errors import InputError
from dlmsteer.files.disk import replacing

A = TypeVar("A")

KINDS = {
    "weights": "Models' weights in int8.",
    "derived": "Tables from tokenizers, checkpoints' digests, and helper models' reading of their instructions.",
    "checks": "The verdicts of `dlmsteer check`.",
}
_MOST_BYTES = {"weights": 12e9, "derived": 2e9}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dlmsteer"


def entries(kind: str) -> dict[Path, os.stat_result]:
    """Return a kind's files, with those that a killed process left half written. Another may be deleting them."""
    found = {}
    for path in (cache_folder() / kind).glob("*"):
        with suppress(FileNotFoundError):
            found[path] = path.stat()
    return found


def cached(key: object, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """Return the array that `key`, which is JSON data, stands for in this release."""
    arrays = cached_arrays("derived", [release_digest(), key], lambda: {"array": np.ascontiguousarray(compute())})
    return arrays["array"]


def cached_arrays(
    kind: str, key: object, compute: Callable[[], Mapping[str, A]], library: ModuleType = safetensors.numpy
) -> Mapping[str, A]:
    """`library` is safetensors' module for the arrays' type. A damaged or read-only cache only costs time."""
    path = cache_folder() / kind / f"{digest(key)}.safetensors"
    with suppress(OSError, SafetensorError, RuntimeError):  # the last is torch's, for a file that has just gone
        arrays = library.load_file(path)
        with suppress(OSError):
            os.utime(path)
        return arrays
    arrays = compute()
    with suppress(OSError, SafetensorError, InputError):
        with replacing(path) as partial:
            library.save_file(arrays, partial)
        _drop_oldest(kind)
    return arrays


def _drop_oldest(kind: str) -> None:
    total = 0
    for path, status in sorted(entries(kind).items(), key=lambda each: -each[1].st_mtime):
        if (total := total + status.st_size) > _MOST_BYTES[kind]:
            path.unlink(missing_ok=True)
