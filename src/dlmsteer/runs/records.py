"""Run files: one JSON object a sample. docs/files.md describes them."""

import math
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from dlmsteer.engine.updates import Commit, Frame
from dlmsteer.files.tables import Row
from dlmsteer.tasks.results import Attempt, Outcome, Result

VERSION = 1


def to_record(result: Result) -> Row:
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
    if result.rewrite_status:
        record["rewrite_status"] = result.rewrite_status
    for name in ("attempts", "passages", "trace"):
        if (entries := getattr(result, name)) is not None:
            record[name] = [asdict(entry) for entry in entries]
    if result.frames:
        record["frames"] = [vars(frame) for frame in result.frames]
    for name, value in result.columns.items():
        free = name
        while free in record or (free != name and free in result.columns):
            free = f"input_{free}"
        record[free] = _finite(value)
    return record


def from_record(record: Row) -> Result:
    """An input column may be called `trace` or `frames`, so those count only if they have the right shape."""
    same = {name: record[name] for name in ("index", "sample", "task", "target", "input", "finish_reason", "error")}
    details: dict[str, Any] = {"rewrite_status": record.get("rewrite_status") if record["task"] == "rewrite" else None}
    for name, kind in (("trace", Commit), ("frames", Frame), ("attempts", Attempt), ("passages", Outcome)):
        with suppress(KeyError, TypeError):
            details[name] = tuple(kind(**each) for each in record[name]) if isinstance(record[name], list) else None
    return Result(text=record["output"], **same, **details)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
