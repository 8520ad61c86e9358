"""Reading text, and writing files so that a crash never leaves half of one and nothing of a user's is lost."""

import base64
import datetime
import errno
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

from safetensors import SafetensorError

from dlmsteer.digests import file_digest
from dlmsteer.errors import InputError, first_line

MAX_LINE_CHARACTERS = 50_000_000


def refuse_utf16(start: bytes, name: object) -> None:
    """Refuse UTF-16 or UTF-32 with no byte order mark, which would pass for UTF-8 with a NUL after each letter."""
    if re.match(rb"[^\n]*\n?\0", start):  # a NUL in the first line, or right after it
        raise InputError(f"{name} is not UTF-8 text: it has NUL bytes, as UTF-16 does. Save it as UTF-8.")


@contextmanager
def open_text(path: Path, newline: str | None = None, encoding: str = "utf-8-sig") -> Iterator[TextIO]:
    """Open a text file, and explain it if the file turns out not to be UTF-8."""
    try:
        with path.open(encoding=encoding, newline=newline) as file:
            refuse_utf16(file.buffer.peek(), path)  # type: ignore[attr-defined]
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: 'CSV UTF-8').") from None


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def lines_of(path: Path) -> Iterator[str]:
    """Stream a file's lines, each with the line break that it has."""
    with open_text(path, newline="") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise InputError(
                    f"{path}, line {number} is over the limit of {MAX_LINE_CHARACTERS:,} characters. Split it up."
                )
            yield line


def require_new_folder(folder: Path) -> None:
    """Refuse a folder that has files. Hidden ones do not count, since a write that was killed leaves one."""
    if folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
        raise InputError(f"{folder} already exists and is not an empty folder. Choose another --output.")


@contextmanager
def replacing(path: Path, check: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once the block has succeeded and `check` has not raised.

    It lies in a folder that only this user can enter. A symbolic link is followed, and so stays a link.
    """
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    hidden = f".{path.name[:50]}."  # how the folder's name begins. A longer one could pass the system's limit
    with explaining_write_errors(path), TemporaryDirectory(".partial", hidden, dir=target.parent) as folder:
        partial = Path(folder, path.name)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())  # or a power cut could leave an empty file in the old one's place
        check()
        if target.exists():
            copy_permissions(target, partial)
        partial.replace(target)


def copy_permissions(source: Path, copy: Path) -> None:
    """Give `copy` the owner, group, mode and extended attributes of `source`. On Linux, those include its ACL."""
    old = source.stat()
    new = copy.stat()
    if old.st_uid != new.st_uid or old.st_gid != new.st_gid:
        try:
            os.chown(copy, old.st_uid, old.st_gid)
        except PermissionError:
            raise InputError(f"Replacing {source} would change its owner or group. Write to another file.") from None
    with suppress(AttributeError, OSError):  # there may be none to remove, or no ACLs on this system
        os.removexattr(copy, "system.posix_acl_access")  # which a new file inherits from its folder
    shutil.copystat(source, copy)
    os.utime(copy)  # `copystat` has copied the old times too, and the file is new


@contextmanager
def explaining_write_errors(path: Path) -> Iterator[None]:
    """Turn a full disk, or safetensors' own error, into an OSError that names the file that was being written."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(f"Cannot write {path}: {first_line(error)}") from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(f"Cannot write {path}: {error.strerror}. Make room for it, and run this again.") from None


def as_text(value: Any) -> str:
    """Spell a value for a format that lacks its type. Half of a surrogate pair becomes an escape."""
    if isinstance(value, list | tuple | dict) or getattr(value, "ndim", 0) > 0:
        value = json.dumps(value, ensure_ascii=False, default=_for_json)
    elif isinstance(value, bytes):
        value = base64.b64encode(value).decode()
    elif isinstance(value, datetime.timedelta):  # in hours, as a spreadsheet has it: 36:00:00
        hours, rest = divmod(abs(value), datetime.timedelta(hours=1))
        clock = (datetime.datetime.min + datetime.timedelta(seconds=rest.total_seconds())).time()
        sign = "-" if value < datetime.timedelta() else ""
        value = f"{sign}{hours}:{str(clock).removeprefix('00:')}"
    return str(value).encode(errors="backslashreplace").decode()


def _for_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else as_text(value)


def to_line(data: Any) -> bytes:
    """Return a line of JSON. Dates and decimals become text, and half of a surrogate pair stays an escape."""
    return (json.dumps(data, ensure_ascii=False, default=_for_json) + "\n").encode(errors="backslashreplace")


class Destination:
    """A file to be written, with its digest from before the work began. If it changes meanwhile, writing is refused."""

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
        if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):  # `access` alone lets root write
            raise InputError(f"{path} is read-only. Make it writable, or write to another file.")
        if path.stat().st_nlink > 1:
            raise InputError(f"{path} has other hard links, which would keep the old content. Write to another file.")
        return file_digest(path)


def check_replaceable(path: Path, kind: str, is_kind: Callable[[Path], bool]) -> Destination:
    """Refuse to overwrite a file unless it is empty, or `is_kind` knows it as ours. Messages call that `kind`."""
    if path.is_file() and path.stat().st_size > 0 and not is_kind(path):
        raise InputError(f"{path} already exists and is not {kind} from dlmsteer. Move it, or write somewhere else.")
    return Destination(path)
