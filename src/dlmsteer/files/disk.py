"""Reading text, and writing files so that a crash never leaves half of one."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from safetensors import SafetensorError

from dlmsteer.errors import InputError, first_line


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: 'CSV UTF-8').") from None


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def require_new_folder(folder: Path) -> None:
    """Hidden files do not count, since a write that was killed leaves one."""
    if folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
        raise InputError(f"{folder} already exists and is not an empty folder. Choose another --output.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once the block has succeeded."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a file name.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with writing(path):
            yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """safetensors has an error of its own for a full disk or a folder that cannot be written."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(f"Cannot write {path}: {first_line(error)}") from None


def to_line(data: Any) -> bytes:
    """Dates and decimals become text, and half of a surrogate pair stays an escape."""
    return (json.dumps(data, ensure_ascii=False, default=str) + "\n").encode(errors="backslashreplace")
