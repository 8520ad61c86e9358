"""The container for what `fit` saves: a safetensors file with a format name, a version and a JSON header."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from dlmsteer.errors import InputError, first_line
from dlmsteer.io.overwriting import Destination, check_replaceable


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
