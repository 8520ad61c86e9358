"""Terminal output. Users' text is shown as text: never as markup or control codes."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from dlmsteer.text.figures import MASK
from dlmsteer.text.figures import plain as plain
from dlmsteer.text.words import word_changes

if TYPE_CHECKING:
    from dlmsteer import Event, Result

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

_MOST_DRAFTS = 16  # that stream at once
_DIFF_MARKS = {None: ("", "", ""), "removed": ("[-", "-]", "red"), "added": ("{+", "+}", "green")}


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
        if commit.is_favoured:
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
def unmasking(prefix: str = "") -> Iterator[Callable[[str, "Event"], None]]:
    """Yield a function that shows a draft after its label, with ░ for each mask and the newest tokens lit.

    A terminal redraws the latest drafts in place, and clears them at the end. Any other stream gets a line a step.
    """
    live = Live(console=err, auto_refresh=False, transient=True)
    lines: dict[tuple[int, int, int], Text] = {}

    def show(label: str, event: "Event") -> None:
        newest = {commit.position for commit in event.commits}
        line = Text.assemble(plain(label and f"{label}: ", "bold"), plain(prefix, "dim"))
        for position, token in enumerate(event.tokens):
            line += plain(MASK, "dim") if token is None else plain(token, "bold green" if position in newest else "")
        if err.is_terminal and event.tokens:
            lines[event.index, event.sample, event.part] = line
            live.start()  # only now, so that it draws over no download's progress bar
            live.update(Group(*list(lines.values())[-_MOST_DRAFTS:]), refresh=True)
        elif any(event.tokens):
            err.print(line, soft_wrap=True)

    try:
        yield show
    finally:
        live.stop()
