"""The models that draft, verify and criticise. Each loads when a text first needs it, and stays loaded."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import try_to_load_from_cache

from dlmsteer.backbones.base import Backbone
from dlmsteer.backbones.loading import load_compact, load_vocabulary
from dlmsteer.errors import InputError, first_line, warn
from dlmsteer.scoring.entailment import Entailment

T = TypeVar("T")

_log = logging.getLogger("dlmsteer")
_EDITS_ONLY = "texts are only edited in place"
_WITHOUT = {"drafter": _EDITS_ONLY, "verifier": _EDITS_ONLY, "critic": "search does not check how texts read"}


class Helpers:
    def __init__(self, device: str | None) -> None:
        self._device = device
        self._loaded: dict[tuple[str, str], Any] = {}
        self._lock = threading.Lock()

    def drafter(self, name: str) -> Backbone | None:
        def load() -> Backbone:
            vocabulary = load_vocabulary(name, to_write=True)
            if not vocabulary.has_chat_template:
                raise InputError("It has no chat template.")
            return load_compact(vocabulary, self._device)

        return self._get("drafter", name, load)

    def critic(self, name: str) -> Backbone | None:
        def load() -> Backbone:
            if (backbone := load_compact(load_vocabulary(name, to_write=True), self._device)).block != 1:
                raise InputError("It is not a causal language model.")
            return backbone

        return self._get("critic", name, load)

    def verifier(self, name: str) -> Entailment | None:
        return self._get("verifier", name, lambda: Entailment(name, self._device))

    def _get(self, job: str, name: str, load: Callable[[], T]) -> T | None:
        """Warn and return None if it cannot be loaded. The next call tries again."""
        with self._lock:
            if (job, name) not in self._loaded:
                try:
                    if not _is_on_disk(name):
                        _log.warning("Downloading the %s, %s. To do without, use --%s none.", job, name, job)
                    self._loaded[job, name] = load()
                except (InputError, ValueError) as error:
                    warn(f"Cannot use the {job} {name}, so {_WITHOUT[job]}. {first_line(error)}")
            return self._loaded.get((job, name))


def _is_on_disk(name: str) -> bool:
    if Path(name).exists() or name.startswith((".", "/", "~")):
        return True
    return any(isinstance(try_to_load_from_cache(name, f"model.safetensors{end}"), str) for end in ("", ".index.json"))
