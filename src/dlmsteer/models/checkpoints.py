"""Telling one checkpoint from another, by its files."""

from collections.abc import Iterable
from pathlib import Path

import transformers
from safetensors import safe_open

from dlmsteer.digests import bytes_digest, digest, file_digest
from dlmsteer.io.caching import cached_json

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
    # Samples lie all through the files, so to take them is seconds of a start.
    key = ["sampled digest", weight_files(name, revision)]
    sampled = cached_json("derived", key, lambda: sampled_digest(large)) if large else sampled_digest([])
    return digest([file_digest(path) for path in paths if path not in large], sampled)


def weight_files(name: str, revision: str | None = None) -> list[tuple[str, int, int, int]]:
    """Return each one's path, size, mtime and ctime. They tell of an edit that the digest's samples may miss.

    A copy can keep the size and the mtime of the file that it replaces, but no program can set the ctime.
    """
    found = {str(path.resolve()): path.stat() for path in sorted(checkpoint_folder(name, revision).glob(_FILES[0]))}
    return [(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in found.items()]


def sampled_digest(weights: Iterable[Path]) -> str:
    """Hash values from all through each tensor."""

    def samples() -> Iterable[bytes]:
        for path in weights:
            with safe_open(path, "pt") as file:
                for key in sorted(file.keys()):
                    values = file.get_tensor(key).flatten()
                    yield values[:: 1 + len(values) // _SAMPLED].float().numpy().tobytes()

    return bytes_digest(samples())
