"""Causal models that were trained further as diffusion models: dllm's conversions, and SDAR."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from dlmsteer.config import MASKED, FamilyPresets
from dlmsteer.errors import InputError
from dlmsteer.models.families.decoder import DiffusionDecoder

STOCK_TYPES = {"a2d-llama": "llama", "a2d-qwen2": "qwen2", "a2d-qwen3": "qwen3", "sdar": "qwen3"}
_BD3LM_BLOCK, _SDAR_BLOCK = 32, 4  # as their authors train and sample
_SDAR_NAME = re.compile(r"-b([1-9]\d{0,2})(?![a-z\d])", re.IGNORECASE)  # SDAR-8B-Chat-b32 has blocks of 32
_BLOCK_PRESETS = FamilyPresets(
    default={**MASKED, "temperature": 0.6, "top_k": 20, "top_p": 0.95},
    fast={"threshold": 0.9, "int8": True},
    searching={},
)


class Converted(DiffusionDecoder):
    tokenizer_class = "Qwen2Tokenizer"

    @classmethod
    def matches(cls, kind: str, config: Mapping[str, Any], name: str) -> bool:
        return kind in STOCK_TYPES

    @classmethod
    def stock_type(cls, config: Mapping[str, Any]) -> str:
        return STOCK_TYPES[config["model_type"]]

    @classmethod
    def load_module(cls, name: str, config: Mapping[str, Any], **options: Any) -> Any:
        return super().load_module(name, {**config, "block_size": _block_size(name, config)}, **options)

    @cached_property
    def block(self) -> int | None:  # type: ignore[override]
        return self.stored.config.block_size or None

    @cached_property
    def mask_id(self) -> int:
        return self.vocabulary.ids.get("<|mask|>") or super().mask_id

    @property
    def presets(self) -> FamilyPresets:
        return _BLOCK_PRESETS if self.block else super().presets


def _block_size(name: str, config: Mapping[str, Any]) -> int:
    """dllm gives both of its kinds the same config, so only the name tells them apart. 0 is two-way attention."""
    if "block_size" in config:
        return config["block_size"]
    if config["model_type"] == "sdar":
        named = _SDAR_NAME.findall(name)
        return int(named[-1]) if named else _SDAR_BLOCK
    if ("bd3lm" in name.lower()) != ("mdlm" in name.lower()):
        return _BD3LM_BLOCK if "bd3lm" in name.lower() else 0
    raise InputError(
        f"Cannot tell whether {name} was trained as mdlm or as bd3lm. Put that word in its folder's name, "
        'or add "block_size" to its config.json: 0 for mdlm, or the size of its blocks.'
    )
