"""Run files: one JSON object a sample. docs/files.md describes them."""

import math
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from dlmsteer.engine.jobs import Commit, Frame
from dlmsteer.io.tables import Row
from dlmsteer.io.tables.cells import TypedRow, is_missing, source_of
from dlmsteer.tasks.base import Attempt, Outcome, Result

VERSION = 1
_FLAGS = ("needs_review", "review_reason")
_REVIEW = ("rewrite_status", *_FLAGS)


def to_record(result: Result) -> Row:
    """An input column whose name is taken, such as `output`, is kept as `input_output`.

    Cells keep their types for the writers of tables, and `to_line` makes JSON of them.
    """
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
    if result.task == "rewrite" or result.needs_review is not None:
        record |= {name: getattr(result, name) for name in (_REVIEW if result.task == "rewrite" else _FLAGS)}
    for name in ("attempts", "passages", "trace"):
        if (entries := getattr(result, name)) is not None:
            record[name] = [asdict(entry) for entry in entries]
    if result.frames:
        record["frames"] = [vars(frame) for frame in result.frames]
    sources = {}
    for name, value in result.columns.items():
        free = name
        while free in record or (free != name and free in result.columns):
            free = f"input_{free}"
        record[free] = _plain(value)
        sources[free] = source_of(result.columns, name)
    return TypedRow(record, sources, result.columns.position) if isinstance(result.columns, TypedRow) else record


def from_record(record: Row, *, is_checked: bool = False) -> Result:
    """An input column may be called `trace` or `frames`, so those count only if they have the right shape.

    One may be called `needs_review` too, so the caller says whether the run `is_checked`.
    """
    same = {name: record[name] for name in ("index", "sample", "task", "target", "input", "finish_reason", "error")}
    reviewed = _REVIEW if record["task"] == "rewrite" else _FLAGS if is_checked else ()
    details: dict[str, Any] = {name: record.get(name) for name in reviewed}
    if details and not isinstance(details["needs_review"], bool):  # a row that no check of today's has read
        details |= {"needs_review": True, "review_reason": "An earlier release wrote it, with weaker checks."}
    for name, kind in (("trace", Commit), ("frames", Frame), ("attempts", Attempt), ("passages", Outcome)):
        with suppress(KeyError, TypeError):
            details[name] = tuple(kind(**each) for each in record[name]) if isinstance(record[name], list) else None
    return Result(text=record["output"], **same, **details)


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, and only texts as keys. NumPy's values become Python's."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.char}8[us]")  # a finer one would become an integer
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, float) and math.isinf(value):
        return str(value)
    return None if is_missing(value) else value
