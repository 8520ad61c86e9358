"""How a text is sampled, and the presets that choose it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from dlmsteer.errors import InputError, check_number, listing
from dlmsteer.names import choose

MAX_NEW_TOKENS = 8192

_CHOICES = {
    "order": ("confidence", "margin", "entropy", "random"),
    "allocation": ("constant", "linear", "linear-reverse", "random", "adaptive", "shuffled"),
    "guide_method": ("gradient", "first-order", "exact"),
    "guide_schedule": ("constant", "rising", "falling"),
    "guide_on": ("whole", "output"),
}
_COUNTS = {
    "max_new_tokens": (1, MAX_NEW_TOKENS),
    "min_new_tokens": (0, MAX_NEW_TOKENS),
    "steps": (1, 100_000),
    "block_size": (1, 1_000_000),
    "lookahead": (0, MAX_NEW_TOKENS),
    "refresh": (0, 1_000_000),
    "top_k": (0, 10_000_000),
    "revisions": (0, 1000),
    "allocation_warmup": (0, 100_000),
    "guide_iterations": (1, 100),
    "guide_candidates": (0, 10_000_000),
}
_AMOUNTS = {
    "temperature": (0, 100),
    "clip": (0, 1000),
    "pace": (0, 100),
    "time_power": (1, 8),
    "guide_strength": (0, 1_000_000),
    "guide_contrast": (0, 100),
}
_SHARES = ("top_p", "threshold", "floor", "time_start", "time_end", "allocation_alpha", "guide_start", "guide_end")

# With the fields' own defaults, these are DLM-SWAI §3.3, TTA-Diffusion's sentiment run and D-CBG. They never change.
_PAPER: Mapping[str, Mapping[str, Any]] = {
    "masked": {"steps": 128},
    "simplex": {"max_new_tokens": 64, "top_p": 0.99, "allocation": "adaptive"},
    "uniform": {"steps": 32, "guide_method": "exact", "guide_strength": 1.0},
}
_MASKED_ONLY = ("block_size", "lookahead", "cache", "refresh", "threshold", "order", "eos_last", "pace", "revisions")
_UNUSABLE = {"masked": (), "simplex": _MASKED_ONLY, "uniform": (*_MASKED_ONLY, "top_k", "top_p", "time_start")}
# A masked model revises only when one of these is given.
_REVISION = {"revisions": 3, "allocation": "constant", "time_start": 0.4}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Every choice that shapes an output, besides the prompt, the steering and the seed.

    docs/generate.md describes the first group, and docs/guide.md the other two.
    """

    max_new_tokens: int = 128
    min_new_tokens: int = 0
    steps: int | None = None  # None: one a token, or a trained denoiser's own timesteps
    block_size: int | None = None  # None: the whole output
    lookahead: int = 0
    cache: bool = False
    refresh: int = 0  # 0: the whole sequence
    threshold: float = 0.0  # 0: commit only as many as the schedule says
    int8: bool = False
    temperature: float = 1.0
    top_k: int = 0  # 0: no limit
    top_p: float = 1.0
    order: str = "confidence"
    eos_last: bool = False
    stop_at_sentence: bool = False
    clip: float = 8.0  # τ
    pace: float = 0.0  # 0: the paper's constant bias
    floor: float = 0.0  # 0: no limit on the bias
    layers: str | None = None  # for activation steering; None: the third quarter of the model

    allocation: str | Callable[..., Any] = "constant"
    allocation_alpha: float = 0.6
    allocation_warmup: int = 0
    monotone: bool = False
    revisions: int = 0
    time_start: float = 1.0
    time_end: float = 0.0
    time_power: float = 1.0  # 1: even steps

    guide_method: str = "gradient"
    guide_strength: float = 2000.0  # for a guide that gives none
    guide_iterations: int = 3
    guide_candidates: int = 0  # 0: the whole vocabulary
    guide_contrast: float = 0.0
    guide_schedule: str = "constant"
    guide_start: float = 0.0
    guide_end: float = 1.0
    guide_on: str = "whole"
    one_guide: bool = False

    def __post_init__(self) -> None:
        for name, (low, high) in _COUNTS.items():
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), low, high, whole=True)
        for name, (low, high) in (_AMOUNTS | dict.fromkeys(_SHARES, (0, 1))).items():
            check_number(name, getattr(self, name), low, high)
        for name, choices in _CHOICES.items():
            if not (name == "allocation" and callable(self.allocation)):
                object.__setattr__(self, name, choose(str(getattr(self, name)), choices, name.replace("_", " ")))
        for small, large in (
            ("min_new_tokens", "max_new_tokens"),
            ("time_end", "time_start"),
            ("guide_start", "guide_end"),
        ):
            if getattr(self, small) > getattr(self, large):
                raise InputError(f"{small} is {getattr(self, small)}, so {large} cannot be {getattr(self, large)}.")
        if self.layers is not None:
            parse_layers(self.layers)

    def changed(self) -> dict[str, Any]:
        """Return the settings that differ from the fields' own defaults."""
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name)) != each.default}

    @classmethod
    def resolve(
        cls, preset: str, tuned: Mapping[str, Mapping[str, Any]], given: Mapping[str, Any], process: str | None = None
    ) -> "Settings":
        """Apply the `given` settings that are not None to a preset. `tuned` holds the backbone's own presets.

        With no `process`, as before a model is loaded, this only checks what holds for all of them.
        """
        names = [field.name for field in fields(cls)]
        if unknown := given.keys() - names:
            raise InputError(f"Unknown setting {min(unknown)!r}. Choose from: {listing(names, 50)}.")
        chosen = {name: value for name, value in given.items() if value is not None}
        for name in _UNUSABLE.get(process or "", ()):
            if name in chosen:
                raise InputError(f"This model uses the {process} process, which has no use for {name}. Drop it.")
        presets = {"default": {}, "fast": {}, **tuned, "paper": _PAPER.get(process or "", {})}
        values = dict(presets[choose(preset, presets, "preset")])
        if process == "masked" and chosen.keys() & _REVISION:
            values |= _REVISION
        elif process == "masked" and (
            idle := chosen.keys() & {"allocation_alpha", "allocation_warmup", "monotone", "time_end", "time_power"}
        ):
            raise InputError(f"{min(idle)} acts on revision, which a masked model does only with --allocation.")
        if chosen.get("refresh") and process and not (values | chosen).get("cache"):
            raise InputError("refresh says how much of the cache to recompute, so it needs --cache.")
        longest = max(values.get("max_new_tokens", cls.max_new_tokens), chosen.get("min_new_tokens", 0))
        return cls(**values | {"max_new_tokens": longest} | chosen)


def parse_layers(spec: str) -> list[int]:
    """Read layer numbers such as "8,12-15"."""
    spans = [re.fullmatch(r"\s*(\d{1,3})(?:-(\d{1,3}))?\s*", part) for part in str(spec).split(",")]
    ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0) for span in spans]
    if not all(ranges):
        raise InputError(f"Cannot read the layers {spec!r}. Give numbers and rising ranges, such as 8,12-15.")
    return sorted({layer for each in ranges for layer in each})
