"""A model, its menu and its engine, as the API and the playground both use them."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dlmsteer.errors import InputError
from dlmsteer.serving.engine import Engine, Ticket, Update
from dlmsteer.serving.menu import Menu
from dlmsteer.settings import Settings
from dlmsteer.tasks.base import LENGTH_SETTINGS, Task
from dlmsteer.tasks.generation import Generation
from dlmsteer.tasks.results import Request
from dlmsteer.tasks.rewriting.task import Rewriting
from dlmsteer.tasks.running import Runner

MAX_NEW_TOKENS, MAX_PROMPT_TOKENS, MAX_REWRITE_CHARACTERS = 1024, 2048, 5000


@dataclass
class Service:
    runner: Runner
    menu: Menu
    preset: str = "default"
    given: dict[str, Any] = field(default_factory=dict)  # the operator's settings
    engine: Engine = field(default_factory=Engine)

    def __post_init__(self) -> None:
        self.settings: Settings = Generation(self.runner, self.preset, self.given).settings
        name = self.runner.backbone.vocabulary.name
        self.name = Path(name).resolve().name if Path(name).is_dir() else name  # clients learn no path

    def generation(self, given: dict[str, Any], **options: Any) -> Generation:
        chosen = {name: value for name, value in given.items() if value is not None}
        return Generation(self.runner, self.preset, self.given | chosen, **options)

    async def rewrite(self, request: Request, keep: Sequence[str]) -> str:
        given = {name: value for name, value in self.given.items() if name not in LENGTH_SETTINGS}
        order = self.submit(Rewriting(self.runner, self.preset, given, keep=keep), [request])
        [text] = [update.result.text async for update in order.follow() if update.result]
        return text or ""

    def submit(self, task: Task, requests: Sequence[Request]) -> "Order":
        """Queue the requests, or refuse them all. Call this in the event loop."""
        order, loop = Order(), asyncio.get_running_loop()

        def notify(update: Update) -> None:
            with suppress(RuntimeError):  # the server is shutting down
                loop.call_soon_threadsafe(order.updates.put_nowait, update)

        if not isinstance(task, Generation) and any(len(each.text) > MAX_REWRITE_CHARACTERS for each in requests):
            raise InputError(f"This server rewrites at most {MAX_REWRITE_CHARACTERS:,} characters at once.")
        for request in requests:
            order.tickets.append(ticket := Ticket(task, request, notify))
            if ticket.job and ticket.job.editable[0] > MAX_PROMPT_TOKENS:
                raise InputError(f"This server reads prompts of at most {MAX_PROMPT_TOKENS:,} tokens.")
        self.engine.submit(order.tickets)
        return order


@dataclass
class Order:
    """The tickets of one client's request."""

    tickets: list[Ticket] = field(default_factory=list)
    updates: asyncio.Queue[Update] = field(default_factory=asyncio.Queue)
    _done: set[Ticket] = field(default_factory=set)

    async def follow(self) -> AsyncGenerator[Update]:
        """Yield updates until all tickets are done, and raise the first failure. Leaving early cancels the rest."""
        try:
            while len(self._done) < len(self.tickets):
                update = await self.updates.get()
                if update.ticket in self._done:
                    continue
                if update.is_last:
                    self.end(update.ticket)
                if update.error or (update.result and update.result.error):
                    raise update.error or InputError(update.result and update.result.error)
                yield update
        finally:
            self.cancel()

    def end(self, ticket: Ticket) -> None:
        ticket.cancelled = True
        self._done.add(ticket)

    def cancel(self) -> None:
        for ticket in self.tickets:
            self.end(ticket)
