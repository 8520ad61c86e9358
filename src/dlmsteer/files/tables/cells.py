"""The values in a table's cells."""

import re
from typing import Any

from dlmsteer.errors import InputError

Row = dict[str, Any]

MAX_TEXT_CHARACTERS = 1_000_000


def check_text(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(f"A text is over the limit of {MAX_TEXT_CHARACTERS:,} characters. Split it up.")
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise InputError(f"The text {text[:30]!a} is not valid Unicode: it has a lone surrogate. Save it as UTF-8.")
    return text


def is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def cell_text(value: Any) -> str:
    """Return a cell as trimmed text, which is empty for a blank cell."""
    if isinstance(value, list | dict):
        raise InputError(f"Expected text but found {str(value)[:60]}. Give each value its own row or column.")
    if is_blank(value):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
