"""What the benchmarks share: their arguments, files, intervals and clocks. It does not import torch."""

import json
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import mean
from typing import Annotated, Any
from unittest.mock import patch

import typer

TEXTS = Path(__file__).parent / "texts"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPT = "After weeks of rain the council met on Monday to decide about the old bridge, and the mayor said that"

Row = dict[str, Any]
Corpora = Annotated[Path, typer.Argument(help="The folder of corpora that docs/evaluate.md describes.")]
Folder = Annotated[Path, typer.Argument(help="Where the outputs are kept. A second call goes on from them.")]
Tune = Annotated[bool, typer.Option("--tune", help="Use the rows that are not reported on.")]


def new_app(description: str | None) -> typer.Typer:
    """Return the command line of one benchmark, with plain help and plain tracebacks."""
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )


def read_lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()


def read_jsonl(path: Path) -> list[Row]:
    return [json.loads(line) for line in read_lines(path)]


def write_jsonl(path: Path, rows: Iterable[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


def with_interval(statistic: Callable[[Sequence[Any]], float], rows: Sequence[Any], digits: int = 1) -> str:
    """Format a statistic of the rows with its 95% interval, from 200 bootstrap samples."""
    rng = random.Random(0)
    resampled = sorted(statistic(rng.choices(rows, k=len(rows))) for _ in range(200))
    return f"{statistic(rows):.{digits}f} ({resampled[5]:.{digits}f}–{resampled[-6]:.{digits}f})"


def percentage(truths: Iterable[bool]) -> str:
    """Format the percentage that is true, with its interval."""
    return with_interval(lambda sample: 100 * mean(sample), [float(truth) for truth in truths])


def seconds(function: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    """Call a function, and return how long it took."""
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


@contextmanager
def clocking(owner: object, name: str, clock: Callable[[], float] = time.perf_counter) -> Iterator[list[float]]:
    """Yield a list that gets the seconds of each call of the function `owner.name`.

    It is for a cost that is smaller than the noise between two runs, and so cannot be found by comparing them.
    """
    function = getattr(owner, name)
    durations: list[float] = []

    def clocked(*arguments: Any, **keywords: Any) -> Any:
        start = clock()
        result = function(*arguments, **keywords)
        durations.append(clock() - start)
        return result

    with patch.object(owner, name, clocked):
        yield durations


def overhead(durations: Sequence[float], total: float) -> float:
    """Return what the clocked calls add to the rest of `total` seconds, as a share of that rest."""
    return sum(durations) / (total - sum(durations))
