"""What all tasks share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from dlmsteer.errors import InputError
from dlmsteer.settings import Settings
from dlmsteer.tasks.results import Request, Result
from dlmsteer.tasks.running import Runner

LENGTH_SETTINGS = ("max_new_tokens", "min_new_tokens", "lookahead", "stop_at_sentence")


class Task(ABC):
    """Turns requests into results, with the `given` settings laid over a preset."""

    name: str

    def __init__(self, runner: Runner, preset: str, given: Mapping[str, Any], **tuned: Any) -> None:
        backbone, default = runner.backbone, {**runner.backbone.defaults, **tuned}
        presets = {"default": default, "fast": {**default, **backbone.fast, **tuned}}
        self.settings = Settings.resolve(preset, presets, given, backbone.process)
        self.backbone, self.vocabulary = backbone.int8 if self.settings.int8 else backbone, backbone.vocabulary
        self.runner = replace(runner, backbone=self.backbone)
        self._preset, self._given = preset, given

    @abstractmethod
    def run(self, requests: Iterable[Request]) -> Iterator[Result]:
        """Yield one result for each request, in the order in which they finish."""

    def identity(self) -> dict[str, Any]:
        """Return all that shapes the outputs, apart from the requests.

        Settings that are switched off are left out, so that a run can be resumed by a release that has more.
        """
        model = {"model": self.vocabulary.name, "dtype": self.backbone.precision}
        return model | {"trace": self.runner.trace, "task": self.name} | self.settings.changed()

    def refuse_length_settings(self) -> None:
        for name in LENGTH_SETTINGS:
            if self._given.get(name) is not None:
                raise InputError(f"Each gap has its own length, so {name} does not apply here. Drop it.")
