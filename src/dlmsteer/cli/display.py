"""Terminal output. Users' text is shown as text: never as markup or control codes."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.live import Live
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: str, style: str = "") -> Text:
    return Text(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n")), style)


def tell(message: str, style: str = "") -> None:
    err.print(plain(message, style), soft_wrap=True)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(title=plain(title, "bold"), title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title))
    for name in header:
        table.add_column(plain(name), overflow="fold")
    for row in rows:
        table.add_row(*(plain("" if cell is None else str(cell)) for cell in row))
    out.print(table)


@contextmanager
def progress_bar(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of items done."""
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=err) as bar:
        task = bar.add_task(description.replace("[", r"\["), total=total)
        yield lambda done: bar.update(task, completed=done)


@contextmanager
def unmasking(prefix: str) -> Iterator[Callable[[list[str | None]], None]]:
    """Yield a function that shows a draft, with ░ for each mask and the newest tokens lit."""
    previous: list[str | None] = []

    def show(draft: list[str | None]) -> None:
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
