"""Running the app, and stopping it without cutting anyone off."""

import asyncio
import socket
import time

import uvicorn
from fastapi import FastAPI

from dlmsteer.server.service import Service

DRAIN_SECONDS = 25  # Kubernetes kills a process 30 s after SIGTERM
_CLOSING_SECONDS = 2  # for the last answers to be sent, and again for the model's last step


class Server(uvicorn.Server):
    def __init__(self, app: FastAPI, service: Service) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_CLOSING_SECONDS))
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Refuse new work, and let the rest finish. A second Ctrl-C ends the wait."""
        self._service.is_draining = True
        deadline = time.monotonic() + DRAIN_SECONDS
        while self._service.load and time.monotonic() < deadline and not self.force_exit:
            await asyncio.sleep(0.05)
        self._service.give_up()
        await super().shutdown(sockets)
        self._service.close(_CLOSING_SECONDS)
