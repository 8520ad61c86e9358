"""Reading what a user gives as `schema`."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from dlmsteer.errors import InputError
from dlmsteer.io.disk import read_text

MAX_SCHEMA_CHARACTERS = 100_000


class Schema(str):
    """A JSON Schema as one line of JSON."""

    model: type[BaseModel] | None = None  # the class that it came from, which may ask for more than it says


def schema_text(given: Any) -> Schema:
    """Return a file's, a mapping's or a pydantic class's schema as one line of JSON. A text may be the JSON itself."""
    if isinstance(given, Schema):
        return given
    model = given if isinstance(given, type) and issubclass(given, BaseModel) else None
    if model:
        given = model.model_json_schema()
    elif isinstance(given, str | os.PathLike):
        given = _read(given)
    if not isinstance(given, Mapping):
        raise InputError(f"A schema is a JSON object, a file that holds one, or a pydantic class, not {given!r:.60}.")
    try:
        text = Schema(json.dumps(dict(given), ensure_ascii=False, allow_nan=False))
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The schema is not JSON: {error}.") from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise InputError(f"A schema may have at most {MAX_SCHEMA_CHARACTERS:,} characters.")
    text.model = model
    return text


def _read(given: str | os.PathLike[str]) -> Any:
    is_inline = isinstance(given, str) and given.lstrip().startswith("{")
    if not (is_inline or os.path.isfile(given)):  # noqa: PTH113 (never raises)
        raise InputError(f"There is no schema file {os.fspath(given)!r:.200}.")
    try:
        return json.loads(str(given) if is_inline else read_text(Path(given)))
    except (ValueError, RecursionError) as error:
        raise InputError(f"The schema{'' if is_inline else f' in {given}'} is not JSON: {error}.") from None
