"""Run files: one JSON object a sample. docs/files.md describes them."""

import json
import math
from dataclasses import asdict
from typing import Any

from dlmsteer.tables import Row
from dlmsteer.tasks.results import Result

VERSION = 1


def to_record(result: Result, columns: Row) -> Row:
    """An input column whose name is taken, such as `output`, is kept as `input_output`."""
    record: Row = {
        "version": VERSION,
        "index": result.index,
        "sample": result.sample,
        "task": result.task,
        "target": result.target,
        "input": result.input,
        "output": result.text,
        "finish_reason": result.finish_reason,
        "error": result.error,
    }
    if result.trace is not None:
        record["trace"] = [asdict(commit) for commit in result.trace]
    if result.frames:
        record["frames"] = [vars(frame) for frame in result.frames]
    for name, value in columns.items():
        free = name
        while free in record or (free != name and free in columns):
            free = f"input_{free}"
        record[free] = _finite(value)
    return record


def to_line(data: Any) -> bytes:
    """Dates and decimals become text, and half of a surrogate pair stays an escape."""
    return (json.dumps(data, ensure_ascii=False, default=str) + "\n").encode(errors="backslashreplace")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
