"""Cancelling a call from another thread, also where it has no stream to close."""

from concurrent.futures import CancelledError
from contextvars import ContextVar
from threading import Event

cancellation: ContextVar[Event] = ContextVar("cancellation")


def stop_if_cancelled() -> None:
    """Raise `CancelledError` if the `cancellation` of this thread's context is set."""
    event = cancellation.get(None)
    if event and event.is_set():
        raise CancelledError
