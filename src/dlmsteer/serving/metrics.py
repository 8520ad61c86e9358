"""What /metrics reports."""

import math
import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from dlmsteer import Event

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, waiting: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        self.last_progress = -math.inf  # when the model last wrote something, if nothing has failed since

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, ["task"], buckets=_SECONDS, registry=registry)

        Gauge("dlmsteer_outputs_waiting", "Outputs queued or being written.", registry=registry).set_function(waiting)
        self.first_text_seconds = seconds("dlmsteer_first_text_seconds", "From a request to its first text.")
        self.request_seconds = seconds("dlmsteer_request_seconds", "From a request to its last output.")
        self._outputs = Counter("dlmsteer_outputs", "Finished outputs.", ["task", "outcome"], registry=registry)
        self._read = Counter("dlmsteer_prompt_tokens", "Tokens in the prompts of completions.", registry=registry)
        self._written = Counter("dlmsteer_completion_tokens", "Tokens in completions.", registry=registry)

    def count(self, task: str, event: Event) -> None:
        if event.commits:
            self.last_progress = time.monotonic()
        if event.result:
            self._outputs.labels(task, event.result.rewrite_status or event.result.finish_reason).inc()
            self._read.inc(event.prompt_tokens if event.sample == 0 else 0)
            self._written.inc(event.completion_tokens)

    def count_failure(self, task: str) -> None:
        self._outputs.labels(task, "error").inc()
        self.last_progress = -math.inf
