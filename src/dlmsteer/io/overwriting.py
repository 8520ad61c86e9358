"""Writing a user's file, so that nothing that it holds or allows is lost."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from dlmsteer.digests import file_digest
from dlmsteer.errors import InputError
from dlmsteer.io.disk import replacing


class Destination:
    """A file as it was before the work began. It is written only if it is still the same afterwards."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.digest = self._inspect()  # None if there is no such file

    def replacing(self) -> AbstractContextManager[Path]:
        """Lend a temporary path, which then takes the file's place with its owner and permissions."""
        return replacing(self.path, self._require_unchanged)

    def _require_unchanged(self) -> None:
        if self._inspect() != self.digest:
            raise InputError(f"{self.path} changed while dlmsteer was working, and is left as it is. Run this again.")

    def _inspect(self) -> str | None:
        """Hash the file, or refuse it if a new one cannot stand in for it."""
        path = self.path
        if not path.exists():
            return None
        if not path.is_file():
            raise InputError(f"{path} is a folder or a device. Give the name of a file.")
        if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):  # the mode binds root too
            raise InputError(f"{path} is read-only. Make it writable, or write to another file.")
        if path.stat().st_nlink > 1:
            raise InputError(f"{path} has other hard links, which would keep the old content. Write to another file.")
        return file_digest(path)


def check_replaceable(path: Path, kind: str, is_kind: Callable[[Path], bool]) -> Destination:
    """Refuse a path that holds anything but an empty file, or one that `is_kind` knows by its content."""
    if path.is_file() and path.stat().st_size > 0 and not is_kind(path):
        raise InputError(f"{path} already exists and is not {kind} from dlmsteer. Move it, or write somewhere else.")
    return Destination(path)
