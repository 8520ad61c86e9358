"""Results as the page takes them. They hold only plain text, and the page never reads any of it as markup."""

import math
import re
from collections.abc import Mapping
from typing import Any

from dlmsteer import Event, Result
from dlmsteer.documents.words import word_changes

_FAVOURED = math.log(2)  # the boost from which a token is highlighted


def review(result: Result) -> dict[str, Any]:
    """Cut a rewrite into parts that join to give it back. What lies between two passages has no status."""
    source, end = result.input, 0
    if result.text is None:
        return failed(source, result.error or "")
    parts = []
    for each in result.passages or ():
        assert each.start is not None
        parts += [_part(source[end : each.start]), _part(each.source, each.text, each.status, each.reason)]
        end = each.start + len(each.source)
    if parts:
        parts.append(_part(source[end:]))
    else:  # a free paraphrase, or a text with no prose that can be read
        parts = [_part(source, result.text, result.rewrite_status or "unchecked", result.review_reason)]
    has_own_doubt = result.review_reason and result.review_reason not in [each["reason"] for each in parts]
    return {
        "parts": [each for each in parts if each["source"]],
        "doubt": result.review_reason if has_own_doubt else None,
        "format": None,
    }


def failed(source: str, reason: str) -> dict[str, Any]:
    return {"parts": [_part(source, source, "failed", reason)], "doubt": None, "format": None}


def _part(source: str, text: str | None = None, status: str | None = None, reason: str | None = None) -> dict[str, Any]:
    text = source if text is None else text
    changes = [each for each in word_changes(source, text) if each[0]] if text != source else None
    reason = reason and without_flags(reason)
    return {"source": source, "text": text, "status": status, "reason": reason, "changes": changes}


def draft(opening: str, event: Event, boosts: Mapping[int, float]) -> list[tuple[str, str | None]]:
    """Return stretches of text, each "favoured" or None."""
    tokens = [
        (" ░", None) if token is None else (token, "favoured" if boosts.get(position, 0) > _FAVOURED else None)
        for position, token in enumerate(event.tokens)
    ]
    return [(opening, None), *tokens]


def without_flags(message: str) -> str:
    """A message names its cause first, and then remedies. The page has no flags, so it drops those that need one."""
    cause, *remedies = re.split(r"(?<=\.) (?=[A-Z-])", message)
    return " ".join([cause, *(each for each in remedies if not re.search(r"(?<![\w-])--[a-z]", each))])
