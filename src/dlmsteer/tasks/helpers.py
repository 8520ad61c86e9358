"""The models that draft, verify and criticise. Each loads when a call first names it, and stays loaded."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import try_to_load_from_cache

from dlmsteer.errors import InputError, first_line
from dlmsteer.memory import release_free_memory
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.families.rewriter import BUILTIN_FOLDER, Rewriter
from dlmsteer.models.loading import load_backbone, load_compact, load_vocabulary
from dlmsteer.models.scorers import Entailment
from dlmsteer.names import fold, parse_endpoint

T = TypeVar("T")

_log = logging.getLogger("dlmsteer")


class Helpers:
    """Each method returns None for the name "none"."""

    def __init__(self, device: str | None, dtype: str | None = None) -> None:
        self._device = device
        self._dtype = dtype  # the user's, which the rewriter shares with the model that it is an adapter of
        self._rewriter: Rewriter | None = None
        self._loaded: dict[object, Any] = {}
        self._locks: dict[object, threading.Lock] = {}  # one for each model, so that none waits for another to load

    def chat(self, job: str, name: str) -> Backbone | None:
        def load() -> Backbone:
            vocabulary = load_vocabulary(name, to_write=True)
            if not vocabulary.has_chat_template:
                raise InputError("It has no chat template.")
            return load_compact(vocabulary, self._device)

        return self.get(job, name, load)

    def rewriter(self) -> Rewriter:
        """Return the default model with the adapter that ships in the package."""
        with self._locks.setdefault(BUILTIN_FOLDER, threading.Lock()):
            if self._rewriter is None:
                vocabulary = load_vocabulary(str(BUILTIN_FOLDER))
                loaded = load_backbone(vocabulary, device=self._device, dtype=self._dtype)
                assert isinstance(loaded, Rewriter)
                self._rewriter = loaded
            return self._rewriter

    def critic(self, name: str) -> Backbone | None:
        def load() -> Backbone:
            if (backbone := load_compact(load_vocabulary(name, to_write=True), self._device)).block != 1:
                raise InputError("It is not a causal language model.")
            return backbone

        return self.get("critic", name, load)

    def verifier(self, name: str) -> Entailment | None:
        return self.get("verifier", name, lambda: Entailment(name, self._device))

    def get(self, job: str, name: str, load: Callable[[], T]) -> T | None:
        if fold(name) == "none":
            return None
        key = (name, load.__qualname__)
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


def _is_on_disk(name: str) -> bool:
    if parse_endpoint(name) or Path(name).exists() or name.startswith((".", "/", "~")):
        return True
    return any(isinstance(try_to_load_from_cache(name, f"model.safetensors{end}"), str) for end in ("", ".index.json"))
