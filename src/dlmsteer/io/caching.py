"""Results that are slow to derive and safe to lose, kept on disk between runs."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import safe_open

from dlmsteer.digests import digest, release_digest
from dlmsteer.errors import InputError
from dlmsteer.io.disk import replacing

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
