"""What search goes by: which scorers a request has, and how they read its drafts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from dlmsteer import defaults
from dlmsteer.config import Config, Values
from dlmsteer.digests import object_digest
from dlmsteer.engine.jobs import Draft
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.scorers import Critic, total, variety
from dlmsteer.names import fold
from dlmsteer.options import SearchOptions
from dlmsteer.steering.base import Steering
from dlmsteer.tasks.drafts import DraftReader
from dlmsteer.tasks.helpers import Helpers

_PLAIN_REQUEST = "Write a few sentences of plain, sensible prose."
Panel = Callable[[Sequence[str]], list[float]]  # the sum of one request's scorers


class SearchScores:
    """The scorers of one call. A critic or a scorer asks for search under any preset, and `best` has it by itself."""

    def __init__(self, backbone: Backbone, helpers: Helpers | None, options: SearchOptions) -> None:
        self.backbone, self.scorer = backbone, options.scorer
        writes_prose = backbone.presets.searching is not None
        named = options.critic is not None and fold(options.critic) != "none"
        self.searches = bool(self.scorer or named or (options.chosen_preset.searches and writes_prose))
        self.defaults: Values = (backbone.presets.searching or {}) if self.searches else {}
        name = (options.critic or (defaults.CRITIC if writes_prose else "none")) if self.searches else "none"
        is_itself = name == backbone.vocabulary.name and backbone.block == 1
        self._critic = backbone.int8 if is_itself else helpers and helpers.critic(name)
        self._own = [variety] if writes_prose else []

    def identity(self) -> dict[str, object]:
        return {"critic": self._critic and self._critic.digest, "scorer": self.scorer and object_digest(self.scorer)}

    def panel(self, steering: Sequence[Steering], config: Config, request: str | None, start: int) -> Panel:
        """`request` is what a chat model was asked, and `start` the length of the prompt that each text opens with."""
        acting = [each for each in steering if each.strength != 0]
        scorers = list(
            filter(None, [*self._own, self.scorer, *(s.scorer(self.backbone, config, start) for s in acting)])
        )
        instructions = filter(None, [request or _PLAIN_REQUEST, *(each.instruction for each in acting)])
        critics = [Critic(self._critic, " ".join(instructions))] if self._critic else []
        return partial(total, [*scorers, *critics])


@dataclass(frozen=True)
class DraftScorer:
    """Reads a request's drafts for `engine.search`."""

    reader: DraftReader
    panel: Panel

    def has_stopped(self, draft: Draft) -> bool:
        return self.reader.read(draft).finish_reason is not None

    def scores(self, drafts: Sequence[Draft]) -> list[float]:
        return self.panel([(self.reader.prompt or "") + self.reader.read(draft).text for draft in drafts])
