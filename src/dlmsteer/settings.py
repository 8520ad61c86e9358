"""How a text is sampled, and the presets that choose it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from dlmsteer.errors import InputError, check_number, listing
from dlmsteer.names import choose

ORDERS = ("confidence", "margin", "entropy", "random")
MAX_NEW_TOKENS = 8192


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Every choice that shapes an output, besides the prompt, the steering and the seed. See docs/generate.md."""

    max_new_tokens: int = 128
    steps: int | None = None  # None: one a token
    block_size: int | None = None  # None: the whole output
    lookahead: int = 0
    cache: bool = False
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

    def __post_init__(self) -> None:
        check_number("max_new_tokens", self.max_new_tokens, 1, MAX_NEW_TOKENS, whole=True)
        if self.steps is not None:
            check_number("steps", self.steps, 1, 100_000, whole=True)
        if self.block_size is not None:
            check_number("block_size", self.block_size, 1, whole=True)
        check_number("lookahead", self.lookahead, 0, MAX_NEW_TOKENS, whole=True)
        check_number("temperature", self.temperature, 0, 100)
        check_number("top_k", self.top_k, 0, whole=True)
        check_number("top_p", self.top_p, 0, 1)
        check_number("clip", self.clip, 0, 1000)
        check_number("pace", self.pace, 0, 100)
        check_number("floor", self.floor, 0, 1)
        if self.layers is not None:
            parse_layers(self.layers)
        object.__setattr__(self, "order", choose(self.order, ORDERS, "order"))

    @classmethod
    def resolve(cls, preset: str, tuned: Mapping[str, Any], given: Mapping[str, Any]) -> "Settings":
        """Apply the `given` settings that are not None to a preset. `tuned` holds the backbone's best."""
        names = [field.name for field in fields(cls)]
        if unknown := given.keys() - names:
            raise InputError(f"Unknown setting {min(unknown)!r}. Choose from: {listing(names)}.")
        presets: dict[str, Mapping[str, Any]] = {
            "default": {"pace": 0.7, "floor": 0.002, **tuned},
            "paper": {"steps": 128},  # with the fields' own defaults, this is DLM-SWAI §3.3; it never changes
        }
        chosen = {name: value for name, value in given.items() if value is not None}
        return cls(**{**presets[choose(preset, presets, "preset")], **chosen})


def parse_layers(spec: str) -> list[int]:
    """Read layer numbers such as "8,12-15"."""
    spans = [re.fullmatch(r"\s*(\d{1,3})(?:-(\d{1,3}))?\s*", part) for part in str(spec).split(",")]
    ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0) for span in spans]
    if not all(ranges):
        raise InputError(f"Cannot read the layers {spec!r}. Give numbers and rising ranges, such as 8,12-15.")
    return sorted({layer for each in ranges for layer in each})
