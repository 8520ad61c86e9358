"""Terminal output. Users' text is shown as text: never as markup or control codes."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.live import Live
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from dlmsteer.text.words import word_changes

if TYPE_CHECKING:
    from dlmsteer import Result

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_DIFF_MARKS = {None: ("", "", ""), "removed": ("[-", "-]", "red"), "added": ("{+", "+}", "green")}


def plain(text: str, style: str = "") -> Text:
    """Return text for the terminal, with each control character spelt as its escape."""
    return Text(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n")), style)


def tell(message: str, style: str = "") -> None:
    err.print(plain(message, style), soft_wrap=True)


def print_json(data: object) -> None:
    print(json.dumps(data, ensure_ascii=False, indent=2))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    out.print(_table(title, header, rows))


def word_diff(before: str, after: str) -> Text:
    """Mark what went as [-this-] and what came as {+this+}."""
    diff = Text()
    for text, change in word_changes(before, after):
        opening, closing, style = _DIFF_MARKS[change]
        diff += plain(opening + text + closing, style)
    return diff


def explanation(result: "Result") -> Table | Text:
    """List a rewrite's candidates, or else the tokens that the bias made at least twice as likely."""
    if result.attempts is not None:
        rows = [[draft.origin, draft.text, f"{draft.chance or 0:.0%}", draft.verdict] for draft in result.attempts]
        header = ["From", "Text", "Usable", "Verdict"]
        return _table("Candidates", header, rows) if rows else Text("Nothing was proposed.")
    rows = []
    for commit in sorted(result.trace or (), key=lambda commit: -commit.boost):
        if commit.boost > math.log(2):
            unsteered = commit.probability * math.exp(-commit.boost)
            rows.append([repr(commit.token), f"{unsteered:.2%}", f"{commit.probability:.2%}", f"{commit.boost:+.1f}"])
    header = ["Token", "Unsteered", "Steered", "Boost (nats)"]
    return _table("Favoured tokens", header, rows) if rows else Text("The bias did not favour any token written.")


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(title=plain(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title))
    for name in header:
        table.add_column(plain(name), overflow="fold")
    for row in rows:
        table.add_row(*(plain("" if cell is None else str(cell)) for cell in row))
    return table


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int | None], None]]:
    """Yield a function that takes the number of items done, and their total. The bar shows from its first call."""
    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=err)
    task = bar.add_task(description.replace("[", r"\["), total=None)

    def show(done: int, total: int | None) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()


@contextmanager
def unmasking(prefix: str) -> Iterator[Callable[[Sequence[str | None]], None]]:
    """Yield a function that shows a draft, with ░ for each mask and the newest tokens lit."""
    previous: list[str | None] = []

    def show(draft: Sequence[str | None]) -> None:
        text = plain(prefix, "dim")
        for token, before in zip(draft, previous + [None] * len(draft), strict=False):
            text += plain(" ░", "dim") if token is None else plain(token, "" if token == before else "bold green")
        previous[:] = draft
        if err.is_terminal:
            live.update(text, refresh=True)
        else:
            err.print(text, soft_wrap=True)

    with Live(console=err, auto_refresh=False, transient=True) as live:
        yield show
