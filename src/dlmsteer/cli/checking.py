"""The linter. Its verdicts are cached by content, so that a run on unchanged files loads no model."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from dlmsteer.cli.display import out, plain, tell
from dlmsteer.cli.documents import read_document
from dlmsteer.cli.options import (
    AsJson,
    ModelOptions,
    SheetName,
    TextColumn,
    banned,
    flags_of,
    grouped,
    patterns,
)
from dlmsteer.errors import InputError
from dlmsteer.options.specs import parse_spec
from dlmsteer.options.tasks import CheckOptions

Finding = dict[str, Any]

_NAMES = ("steer", "style", "guide", "ban", "keep", "describe", "flip", "reader", "verifier", "format", "key_env")
CheckFlags: Any = flags_of(CheckOptions, [*_NAMES, "batch_size"])


@grouped
def check(
    files: Annotated[list[Path], Argument(help="Documents, or tables with --text-column or --source-column.")],
    *,
    flags: CheckFlags,
    threshold: Annotated[
        float | None, Option(min=0, max=1, help="Report what is less likely than this to be fine. Higher is stricter.")
    ] = None,
    text_column: TextColumn = None,
    source_column: Annotated[str | None, Option(help="Check each text as a rewrite of this column's.")] = None,
    sheet: SheetName = None,
    as_json: AsJson = False,
    use_cache: Annotated[bool, Option("--cache/--no-cache", help="Reuse the verdicts on unchanged files.")] = True,
    model: ModelOptions,
) -> None:
    """Report the passages that miss a style, and change nothing. The exit status is 1 if there are any."""
    read = {"keep": patterns(flags.keep), "ban": banned(flags.ban)}
    keywords: dict[str, Any] = CheckOptions(**vars(flags) | read).model_dump(exclude_unset=True)
    keywords["threshold"] = threshold
    if not (flags.steer or flags.style or flags.guide or flags.ban):
        raise InputError("Say what to check for, with --steer or --style.")
    loaded, findings = cache(model.load), list[Finding]()

    def verdicts(**call: Any) -> list[list[Finding]]:
        def compute() -> list[list[Finding]]:
            return [[asdict(each) for each in result.findings] for result in loaded().check(**keywords | call)]

        return _cached(keywords | call, flags, model, compute) if use_cache else compute()

    for path in files:
        if text_column or source_column:
            findings += _in_table(path, sheet, text_column, source_column, verdicts)
            continue
        _, text, format = read_document(path, flags.format)
        findings += [
            {"file": str(path), **_place(text, each), **each} for each in verdicts(texts=[text], format=format)[0]
        ]
    if as_json:
        print(json.dumps(findings, ensure_ascii=False, indent=2))
    else:
        for each in findings:
            out.print(plain("{file}:{line}:{column}: {reason}".format(**each)), soft_wrap=True)
    tell(f"{len(findings):,} finding(s) in {len(files):,} file(s).", "yellow" if findings else "green")
    raise Exit(1 if findings else 0)


def _in_table(
    path: Path, sheet: str | None, text_column: str | None, source_column: str | None, verdicts: Callable[..., Any]
) -> Iterator[Finding]:
    """A finding's line is the number of its row of data, and its column counts within the cell."""
    from dlmsteer.io.tables import cell_text, in_sheet, table_of
    from dlmsteer.names import choose

    table = table_of(in_sheet(path, sheet), [text_column, source_column])
    assert table
    rows = list(table.rows)
    source = source_column and choose(source_column, table.columns, "column")
    column = table.text_column(text_column or table.find(["output", "rewrite"]))
    if column == source:
        raise InputError(f"Name the column of rewrites in {path}, with --text-column.")
    texts = [cell_text(row.get(column)) for row in rows]
    found = verdicts(texts=texts, sources=[cell_text(row.get(source)) for row in rows] if source else None)
    for number, (text, own) in enumerate(zip(texts, found, strict=True), 1):
        yield from ({"file": str(path), **_place(text, each), "line": number, **each} for each in own)


def _place(text: str, finding: Finding) -> Finding:
    lines = re.split(r"\r\n?|\n", text[: finding["start"]].removeprefix("\ufeff"))
    return {"line": len(lines), "column": len(lines[-1]) + 1, "text": text[finding["start"] : finding["end"]]}


def _cached(key: object, flags: Any, model: ModelOptions, compute: Callable[[], list[list[Finding]]]) -> Any:
    """Keep verdicts by `key`, and by the content of each file or folder that an option names."""
    from dlmsteer.digests import path_digest, release_digest
    from dlmsteer.io.caching import cached_json

    names = [parse_spec(each).source for each in [*(flags.steer or []), *(flags.guide or [])]]
    names += [flags.reader, flags.verifier, model.model]
    files = [path_digest(name) for name in names if name]
    return cached_json("checks", [release_digest(), key, asdict(model), files], compute)
