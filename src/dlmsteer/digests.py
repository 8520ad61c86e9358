"""Short hashes that stand for values, code and files, so that stored work is reused only while it is still right."""

import hashlib
import inspect
import json
import os
import sysconfig
from collections.abc import Iterable, Mapping, Set
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_PACKAGE = Path(__file__).parent
_INSTALLED = (str(_PACKAGE), *(sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib")))


def digest(*data: Any) -> str:
    """Hash JSON data."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:12]


def bytes_digest(chunks: Iterable[bytes]) -> str:
    total = hashlib.sha256()
    for chunk in chunks:
        total.update(chunk)
    return total.hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def path_digest(name: str) -> str:
    """Hash the file or folder that a user names. Any other name, such as a model's on the Hub, stands for itself."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (it never raises)
    if not (name and path.exists()):
        return name
    return digest(
        [file_digest(each) for each in (sorted(path.iterdir()) if path.is_dir() else [path]) if each.is_file()]
    )


@cache
def release_digest(part: str = "") -> str:
    """Hash this package's code and data, or one `part` of it. Unlike a version number, it follows every change."""
    paths = sorted(path for path in (_PACKAGE / part).rglob("*") if path.suffix in (".py", ".json", ".toml", ".txt"))
    return bytes_digest(path.read_bytes() for path in paths)


def object_digest(value: object) -> str:
    """Hash a user's function or object by what it does: its code, its fields, and the values that the code refers to.

    The hash is the same in every process, and does not depend on comments or line numbers.
    """
    return digest(_Describer().describe(value))


class _Describer:
    """Turns any object into JSON data."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, object]] = {}  # it holds each object, so that no other can take its id

    def describe(self, value: Any) -> object:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes | bytearray):
            return bytes_digest([bytes(value)])
        if isinstance(value, tuple):
            return [self.describe(each) for each in value]
        if isinstance(value, Set):  # whose order differs from process to process
            return sorted(map(object_digest, value))
        if id(value) in self._seen:
            return {"seen": self._seen[id(value)][0]}
        self._seen[id(value)] = len(self._seen), value
        return [self.describe(each) for each in _parts(value)]


def _parts(value: Any) -> Iterable[object]:
    """Return the objects that make `value` what it is."""
    if isinstance(value, list):
        return value
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, MethodType | staticmethod | classmethod):
        return value.__func__, getattr(value, "__self__", None)
    if isinstance(value, property | cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    if isinstance(value, ModuleType):
        return [value.__name__, *([] if _is_installed(value) else _members(value))]
    if isinstance(value, type):
        return [value.__name__, *([] if _is_installed(value) else [*value.__bases__, *_members(value)])]
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if hasattr(value, "__wrapped__"):  # such as a function behind `functools.cache`
        return [value.__wrapped__]
    if hasattr(type(value), "untyped_storage"):  # a tensor
        return [value.detach().cpu().double().numpy()]
    return type(value), *_state(value)


def _function_parts(function: FunctionType) -> Iterable[object]:
    code = function.__code__
    if code.co_filename.startswith(_INSTALLED):
        return function.__qualname__, getattr(function, "__wrapped__", None)
    names = sorted(_names(code) & function.__globals__.keys())
    used = [function.__globals__[name] for name in names], inspect.getclosurevars(function).nonlocals
    return code, function.__defaults__, function.__kwdefaults__, *used


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def _members(owner: type | ModuleType) -> list[tuple[str, object]]:
    """Leave out Python's own bookkeeping, such as `__doc__` and `__file__`."""
    members = vars(owner).items()
    return [(name, each) for name, each in members if not name.startswith("__") or name in ("__init__", "__call__")]


def _is_installed(owner: type | ModuleType) -> bool:
    """A library's code is known by its name. Only the user's own is read."""
    module = inspect.getmodule(owner)
    if module is None or module.__name__ == "__main__":  # whose file may be a launcher's, as under `python -m`
        return False
    file = getattr(module, "__file__", None)
    return not file or file.startswith(_INSTALLED)


def _state(value: Any) -> list[object]:
    """Return what `pickle` would store, less what a `cached_property` has left behind."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # a lock, a socket or the like, which no result depends on
        return []
    parts = [reduced] if isinstance(reduced, str) else list(reduced[1:])
    if len(parts) > 1 and isinstance(parts[1], dict):
        kind = type(value)
        parts[1] = {k: v for k, v in parts[1].items() if not isinstance(getattr(kind, str(k), None), cached_property)}
    return [list(each) if inspect.isgenerator(each) or hasattr(each, "__next__") else each for each in parts]
