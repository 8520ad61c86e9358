"""The second models that a task calls on: to draft, to judge (reader), to test entailment (verifier) and to rank."""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from huggingface_hub import try_to_load_from_cache

from dlmsteer import defaults
from dlmsteer.config import Config, Values
from dlmsteer.digests import object_digest
from dlmsteer.errors import InputError, first_line
from dlmsteer.memory import release_free_memory
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.families.rewriter import Rewriter
from dlmsteer.models.loading import load_backbone, load_compact, load_vocabulary
from dlmsteer.models.scorers import Critic, Entailment, Scorer, variety
from dlmsteer.names import fold, parse_endpoint
from dlmsteer.options import SearchOptions
from dlmsteer.steering.base import Steering

T = TypeVar("T")

_log = logging.getLogger("dlmsteer")
_PLAIN_REQUEST = "Write a few sentences of plain, sensible prose."  # what the critic takes a continuation to answer


class Helpers:
    """Loads each model when a call first names it, and keeps it. The name "none" gives None."""

    def __init__(self, device: str | None, dtype: str | None = None) -> None:
        self._device = device
        self._dtype = dtype  # the user's choice. Only our adapters take it, since they are of the default model
        self._loaded: dict[object, Any] = {}
        self._locks: dict[object, threading.Lock] = {}  # one for each model, so that none waits for another to load

    def chat(self, job: str, name: str) -> Backbone | None:
        """Return a chat model. `job` is what messages call it: drafter or reader."""

        def load() -> Backbone:
            vocabulary = load_vocabulary(name, to_write=True)
            if not vocabulary.has_chat_template:
                raise InputError("It has no chat template.")
            return load_compact(vocabulary, self._device)

        return self.get(job, name, load)

    def rewriter(self) -> Rewriter:
        return self._adapted(defaults.REWRITER_FOLDER)

    def editor(self) -> Rewriter:
        return self._adapted(defaults.EDITOR_FOLDER)

    def _adapted(self, folder: Path) -> Rewriter:
        """Return the default model with an adapter that ships in the package."""
        with self._locks.setdefault(folder, threading.Lock()):
            if folder not in self._loaded:
                vocabulary = load_vocabulary(str(folder))
                self._loaded[folder] = load_backbone(vocabulary, device=self._device, dtype=self._dtype)
            return self._loaded[folder]

    def critic(self, name: str) -> Backbone | None:
        """Return the causal model whose likelihood ranks the candidates of best-of-N."""

        def load() -> Backbone:
            backbone = load_compact(load_vocabulary(name, to_write=True), self._device)
            if backbone.block != 1:
                raise InputError("It is not a causal language model.")
            return backbone

        return self.get("critic", name, load)

    def verifier(self, name: str) -> Entailment | None:
        return self.get("verifier", name, lambda: Entailment(name, self._device))

    def get(self, job: str, name: str, load: Callable[[], T]) -> T | None:
        """Return the model that `load` gives, loading it once. `job` is the name of its option, for messages."""
        if fold(name) == "none":
            return None
        key = (name, load.__qualname__)  # by loader, not by job, so that one chat model both drafts and judges
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._loaded:
                remedy = f"To do without, use --{job} none."
                try:
                    if not _is_on_disk(name):
                        _log.warning("Downloading the %s, %s. %s", job, name, remedy)
                    self._loaded[key] = load()
                    release_free_memory()
                except ValueError as error:
                    raise InputError(f"Cannot use the {job} {name}. {first_line(error)} {remedy}") from error
            return self._loaded[key]


def writer_name(backbone: Backbone) -> str:
    """Return what a result calls the model that wrote it."""
    name = backbone.vocabulary.name
    adapters = {str(defaults.REWRITER_FOLDER): "rewriter", str(defaults.EDITOR_FOLDER): "editor"}
    return f"{defaults.MODEL} with the diffusion {adapters[name]}'s adapter" if name in adapters else name


def _is_on_disk(name: str) -> bool:
    """Say whether a model needs no download."""
    if parse_endpoint(name) or Path(name).exists() or name.startswith((".", "/", "~")):
        return True
    return any(isinstance(try_to_load_from_cache(name, f"model.safetensors{end}"), str) for end in ("", ".index.json"))


@dataclass(frozen=True)
class Ranker:
    """Scores the candidates of best-of-N: the sum of the critic, the user's scorer, each steering's, and variety."""

    DRAWS: ClassVar[int] = 6  # the N of best-of-N

    backbone: Backbone
    critic: Backbone | None
    scorer: Scorer | None

    @classmethod
    def for_options(cls, options: SearchOptions, backbone: Backbone, helpers: Helpers) -> Self | None:
        """Return a ranker if the call names a critic or a scorer, or has the preset `best`, and otherwise None."""
        is_prose_model = backbone.presets.searching is not None  # the default critic can judge nothing else
        names_critic = options.critic is not None and fold(options.critic) != "none"
        if not (options.scorer or names_critic or (options.chosen_preset.searches and is_prose_model)):
            return None
        name = options.critic or (defaults.CRITIC if is_prose_model else "none")
        is_own_critic = name == backbone.vocabulary.name and backbone.block == 1  # blocks of 1: it is causal
        return cls(backbone, backbone.int8 if is_own_critic else helpers.critic(name), options.scorer)

    @property
    def defaults(self) -> Values:
        """The settings that the model's family changes for best-of-N, whose candidates must differ."""
        return self.backbone.presets.searching or {}

    def identity(self) -> dict[str, object]:
        return {"critic": self.critic and self.critic.digest, "scorer": self.scorer and object_digest(self.scorer)}

    def scores(
        self,
        texts: Sequence[str],
        steerings: Sequence[Steering],
        config: Config,
        question: str | None = None,
        start: int = 0,
    ) -> list[float]:
        """Score one request's `texts`, in nats. They answer a `question`, or have `start` characters of prompt."""
        active = [steering for steering in steerings if steering.strength != 0]
        scorers = [self.scorer, *(steering.scorer(self.backbone, config, start) for steering in active)]
        if self.backbone.presets.searching is not None:  # a model of prose, in which repetition is a fault
            scorers.append(variety)
        if self.critic:
            instructions = [steering.instruction for steering in active if steering.instruction]
            scorers.append(Critic(self.critic, " ".join([question or _PLAIN_REQUEST, *instructions])))
        totals = dict.fromkeys(texts, 0.0)  # equal texts are scored once
        for scorer in filter(None, scorers):
            for text, score in zip(totals, _validated_scores(scorer, list(totals)), strict=True):
                totals[text] += score
        return [totals[text] for text in texts]


def _validated_scores(scorer: Scorer, texts: list[str]) -> list[float]:
    """Call a scorer, which may be a user's, and refuse anything but a number for each text."""
    count = len(texts)
    scores = scorer(texts)
    try:
        numbers = [float(score) for score in scores]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != count or any(map(math.isnan, numbers)):
        raise InputError(f"A scorer must return a number for each text. For {count} it gave {scores!r:.60}.")
    return numbers
