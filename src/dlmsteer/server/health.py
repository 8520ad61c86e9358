"""Whether the model can still write."""

import asyncio
import logging
import time

from dlmsteer.server.service import Service

FRESH_SECONDS = 5  # for which progress, or a trial, counts
PATIENCE_SECONDS = 60  # a slow processor needs most of this to read the longest prompts
_log = logging.getLogger(__name__)


class Health:
    """Recent progress proves it. Otherwise the model is tried on one token, once for all who ask."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._trial: asyncio.Task[bool] | None = None
        self._tried = 0.0

    async def status(self) -> str:
        if self._service.is_draining:
            return "draining"
        if self._since_progress < FRESH_SECONDS:
            return "ok"
        if self._trial is None or (self._trial.done() and time.monotonic() - self._tried >= FRESH_SECONDS):
            self._trial, self._tried = asyncio.create_task(asyncio.to_thread(self._can_write)), time.monotonic()
        left = self._tried + PATIENCE_SECONDS - time.monotonic()
        done, _ = await asyncio.wait([trial := self._trial], timeout=max(left, 0))
        is_alive = trial.result() if done else self._since_progress < PATIENCE_SECONDS
        return "ok" if is_alive else "failing"

    @property
    def _since_progress(self) -> float:
        return time.monotonic() - self._service.metrics.last_progress

    def _can_write(self) -> bool:
        keywords = self._service.shared_keywords
        critic = "none" if keywords.get("preset") == "best" else None  # which is too slow to load for this
        try:
            [result] = self._service.model.generate("", max_new_tokens=1, critic=critic, **keywords)
        except Exception:
            _log.exception("The model cannot write.")
            return False
        return result.error is None
