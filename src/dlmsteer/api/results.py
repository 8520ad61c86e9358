"""The events of one call."""

from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from typing import Any, Self

from dlmsteer.engine.scheduler import CancelledError
from dlmsteer.io.tables.frames import make_frame
from dlmsteer.tasks.base import Event, Result
from dlmsteer.tasks.runs.records import to_record


class Stream:
    """An iterator of events. The work goes on while you read it, and ends when you `close` it."""

    def __init__(
        self, events: Generator[Event, None, None], cancel: Callable[[], None], fingerprint: Callable[[], str]
    ) -> None:
        self._events, self._cancel, self._fingerprint = events, cancel, fingerprint

    @property
    def fingerprint(self) -> str:
        """A short hash of all that the results depend on, by which to name a run file."""
        return self._fingerprint()

    def close(self) -> None:
        """Cancel what is left. Any thread may call this."""
        self._cancel()
        with suppress(ValueError):  # another thread is reading, and will find the work cancelled
            self._events.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        try:
            return next(self._events)
        except CancelledError:
            raise StopIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


# Results as a data frame.


def to_frame(results: Iterable[Result], library: str = "polars") -> Any:
    """Return a row for each result, with a run file's columns and the input's others.

    `library` is "polars", "pandas" or "pyarrow".
    """
    rows = [to_record(each) for each in results]
    for row in rows:
        del row["version"]
    return make_frame(rows, library)
