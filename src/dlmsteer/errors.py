"""How work ends early or warns: errors that tell users of their mistakes, warnings, and cancellation."""

import math
import re
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from numbers import Integral, Real
from threading import Event


class InputError(ValueError):
    """A mistake that the user can correct. The message names the cause and the remedy."""

    def __init__(self, message: object) -> None:
        super().__init__(without_passwords(str(message)))


class EndpointError(InputError):
    """An endpoint failed. This class itself ends the run: the endpoint is down, or refuses the key or the model."""


class AnswerError(EndpointError):
    """One request to an endpoint failed, and others may not."""


class RefusalError(AnswerError):
    """An endpoint will not answer this text: it is too long, say, or a filter stopped it."""


class SteeringWarning(UserWarning):
    """The work went on, but its result may not be what the user expects."""


_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)
cancellation: ContextVar[Event] = ContextVar("cancellation")  # an event that another thread sets to cancel this call


def warn(message: str) -> None:
    """Warn the user, or add the message to those that `collecting_warnings` keeps."""
    collected = _collected.get()
    if collected is None:
        warnings.warn(message, SteeringWarning, stacklevel=3)
    else:
        collected.append(message)


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Keep this caller's warnings for it. `warnings.catch_warnings` would take every other thread's too."""
    messages: list[str] = []
    token = _collected.set(messages)
    try:
        yield messages
    finally:
        _collected.reset(token)


def listing(items: Iterable[object], most: int = 20) -> str:
    """Join items for a message, leaving out the tail of a long list."""
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def without_passwords(text: str) -> str:
    """Remove the user's name and the password from each address in a text."""
    return re.sub(r"(?<=://)[^\s/:]*(:\S*)?@", "", text)


def first_line(error: object) -> str:
    """Shorten a library's error to what fits in one of our messages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def check_number(name: str, value: object, low: float, high: float = math.inf, *, whole: bool = False) -> None:
    """Refuse anything but a finite number from `low` to `high`."""
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high and abs(value) < math.inf):  # type: ignore[operator, arg-type]
        span = f"of at least {low:,}" if high == math.inf else f"from {low:,} to {high:,}"
        raise InputError(f"{name} must be a {'whole' if whole else 'finite'} number {span}, not {value!r}.")


def require_extra(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise InputError(
            f"This needs {module}, from the '{extra}' extra. In a clone of dlmsteer, run: pip install '.[{extra}]'"
        )


def is_out_of_memory(error: Exception) -> bool:
    """Say whether a device ran out. CUDA's error is known by name, since torch may not be loaded; MPS's has no type."""
    return type(error).__name__ == "OutOfMemoryError" or str(error).startswith("MPS backend out of memory")


def stop_if_cancelled() -> None:
    """Raise `CancelledError` if the `cancellation` of this thread's context is set."""
    event = cancellation.get(None)
    if event and event.is_set():
        raise CancelledError
