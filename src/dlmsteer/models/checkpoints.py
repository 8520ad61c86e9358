"""Telling one checkpoint from another, by its files."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import transformers
from safetensors import safe_open

from dlmsteer.digests import bytes_digest, digest, file_digest
from dlmsteer.files.caching import cached

_FILES = ("model*.safetensors", "*config.json", "tokenizer.json", "*.jinja")
_READ_WHOLE = 2**27  # bytes. To read all of a large model would take minutes
_SAMPLED = 64  # values of each tensor


def checkpoint_folder(name: str, revision: str | None = None) -> Path:
    """Return where the files of a model that has been loaded lie."""
    return Path(transformers.utils.cached_file(name, "config.json", revision=revision, local_files_only=True)).parent


def checkpoint_digest(name: str, revision: str | None = None) -> str:
    """Hash the weights, the config, the tokenizer and the chat template."""
    paths = sorted(path for pattern in _FILES for path in checkpoint_folder(name, revision).glob(pattern))
    large = [path for path in paths if path.suffix == ".safetensors" and path.stat().st_size > _READ_WHOLE]
    sampled = _remembered(weight_files(name, revision), lambda: sampled_digest(large)) if large else sampled_digest([])
    return digest([file_digest(path) for path in paths if path not in large], sampled)


def _remembered(files: object, compute: Callable[[], str]) -> str:
    """Samples lie all through the files, so to take them is seconds of a start."""
    return cached(["sampled digest", files], lambda: np.frombuffer(compute().encode(), np.uint8)).tobytes().decode()


def weight_files(name: str, revision: str | None = None) -> list[tuple[str, int, int]]:
    """Return each one's path, size and time of change. They tell of an edit that the digest's samples may miss."""
    paths = [path.resolve() for path in sorted(checkpoint_folder(name, revision).glob(_FILES[0]))]
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]


def sampled_digest(weights: Iterable[Path]) -> str:
    """Hash values from all through each tensor."""

    def samples() -> Iterable[bytes]:
        for path in weights:
            with safe_open(path, "pt") as file:
                for key in sorted(file.keys()):
                    values = file.get_tensor(key).flatten()
                    yield values[:: 1 + len(values) // _SAMPLED].float().numpy().tobytes()

    return bytes_digest(samples())
