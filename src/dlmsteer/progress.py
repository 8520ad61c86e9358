"""Progress reports for work that is usually quick, but can take minutes on a large model."""

import logging
from time import monotonic

_QUIET_SECONDS = 10.0


class Progress:
    """Logs how far some work has come, once every ten seconds. So work that ends sooner says nothing."""

    def __init__(self, work: str, unit: str) -> None:
        self._work = work
        self._unit = unit
        self._last_report = monotonic()

    def update(self, done: int, total: int) -> None:
        if done < total and monotonic() - self._last_report >= _QUIET_SECONDS:
            logging.getLogger("dlmsteer").warning("%s: %d of %d %s", self._work, done, total, self._unit)
            self._last_report = monotonic()
