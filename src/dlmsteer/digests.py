"""Short hashes that stand for values, files and users' code, so that stored work is reused only while it is right."""

import hashlib
import inspect
import json
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Set
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_LIBRARIES = (str(Path(__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))  # not users'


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
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return digest([file_digest(file) for file in files if file.is_file()])


def object_digest(value: object, *, is_users: bool = False) -> str:
    """Hash a user's function or object by its code, its fields, and the values that the code refers to.

    Its source text would not do: that misses a changed helper or constant, and a shell's functions have none.
    If it `is_users` for certain, its package is read even where that is installed among the libraries.
    """
    seen: dict[int, tuple[int, object]] = {}  # it holds each object, so that no other can take its id
    own_package = _package_of(value.func if isinstance(value, partial) else value) if is_users else None

    def as_json(item: Any) -> object:
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, bytes | bytearray):
            return bytes_digest([bytes(item)])
        if isinstance(item, tuple):
            return [as_json(part) for part in item]
        if isinstance(item, Set):  # whose order differs from process to process
            return sorted(map(object_digest, item))
        if id(item) in seen:
            return {"seen": seen[id(item)][0]}
        seen[id(item)] = len(seen), item
        return [as_json(part) for part in _defining_parts(item, own_package)]

    return digest(as_json(value))


def _package_of(value: object) -> str | None:
    """Name the package that defines a module, function, class or instance, unless that is Python or dlmsteer."""
    module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    package = str(module).partition(".")[0]
    return None if module is None or package in {"dlmsteer", *sys.stdlib_module_names} else package


def _defining_parts(value: Any, own_package: str | None) -> Iterable[object]:
    """Return the objects that make `value` what it is.

    A library's code is known by its name alone. The user's `own_package` is no library, even if it is installed as one.
    """
    is_own = own_package is not None and _package_of(value) == own_package
    match value:
        case list():
            return value
        case Mapping():
            return value.items()
        case CodeType():
            return value.co_code, value.co_consts, value.co_names
        case MethodType() | staticmethod() | classmethod():
            return value.__func__, getattr(value, "__self__", None)
        case property(fget=getter) | cached_property(func=getter):
            return [getter]
        case type() | ModuleType() if not is_own and _is_from_library(value):
            return [value.__name__]
        case type() | ModuleType():  # without Python's bookkeeping, such as `__doc__` and `__file__`
            names = [name for name in vars(value) if not name.startswith("__") or name in ("__init__", "__call__")]
            return [value.__name__, *getattr(value, "__bases__", ()), *((name, vars(value)[name]) for name in names)]
        case FunctionType() if not is_own and value.__code__.co_filename.startswith(_LIBRARIES):
            return value.__qualname__, getattr(value, "__wrapped__", None)
        case FunctionType():
            names = sorted(_names_in(value.__code__) & value.__globals__.keys())
            global_values = [value.__globals__[name] for name in names]
            closure = inspect.getclosurevars(value).nonlocals
            return (
                value.__code__,
                value.__defaults__,
                value.__kwdefaults__,
                global_values,
                closure,
                *vars(value).items(),
            )
    if hasattr(value, "__wrapped__"):  # such as a function behind `functools.cache`
        return [value.__wrapped__]
    if hasattr(type(value), "untyped_storage"):  # only tensors have it, and `isinstance` would need torch imported
        return [value.detach().cpu().double().numpy()]  # NumPy lacks bfloat16, and float64 holds any float exactly
    return type(value), *_pickled_state(value)


def _names_in(code: CodeType) -> set[str]:
    """Return the names that code uses, with those of the functions and comprehensions inside it."""
    nested = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*map(_names_in, nested))


def _is_from_library(owner: type | ModuleType) -> bool:
    module = inspect.getmodule(owner)
    if module is None or module.__name__ == "__main__":  # whose file may be a launcher's, as under `python -m`
        return False
    file = getattr(module, "__file__", None)
    return not file or file.startswith(_LIBRARIES)


def _pickled_state(value: Any) -> list[object]:
    """Return what `pickle` would store, less what a `cached_property` has left behind."""
    try:
        reduced = value.__reduce_ex__(4)  # a name, or (constructor, arguments, fields, iterators over items)
    except Exception:  # a lock, a socket or the like, which no result depends on
        return []
    parts = [reduced] if isinstance(reduced, str) else list(reduced[1:])
    if len(parts) > 1 and isinstance(parts[1], dict):
        memoised = [name for name in parts[1] if isinstance(getattr(type(value), str(name), None), cached_property)]
        parts[1] = {name: field for name, field in parts[1].items() if name not in memoised}
    return [list(part) if isinstance(part, Iterator) else part for part in parts]
