"""Causal models that were trained further as diffusion models: dllm's conversions, and SDAR."""

import re
from collections.abc import Mapping
from typing import Any

from dlmsteer.config import MASKED, FamilyPresets
from dlmsteer.errors import InputError
from dlmsteer.models.families.decoder import DiffusionDecoder
from dlmsteer.models.vocabulary import Vocabulary

_BD3LM_BLOCK = 32  # as their authors train and sample
_SDAR_BLOCK = 4
_SDAR_NAME = re.compile(r"-b([1-9]\d{0,2})(?![a-z\d])", re.IGNORECASE)  # SDAR-8B-Chat-b32 has blocks of 32
_BLOCK_PRESETS = FamilyPresets(
    default={**MASKED, "temperature": 0.6, "top_k": 20, "top_p": 0.95},
    fast={"threshold": 0.9, "int8": True},
    searching={},
)


class Converted(DiffusionDecoder):
    stock_types = {"a2d-llama": "llama", "a2d-qwen2": "qwen2", "a2d-qwen3": "qwen3", "sdar": "qwen3"}
    tokenizer_class = "Qwen2Tokenizer"
    mask_token = "<|mask|>"

    def __init__(self, module: Any, vocabulary: Vocabulary) -> None:
        if module.config.block_size:
            self.block = module.config.block_size
            self.presets = _BLOCK_PRESETS
        super().__init__(module, vocabulary)

    @classmethod
    def load_module(cls, name: str, config: Mapping[str, Any], **options: Any) -> Any:
        return super().load_module(name, {**config, "block_size": _block_size(name, config)}, **options)


def _block_size(name: str, config: Mapping[str, Any]) -> int:
    """Return the block size, or 0 for bidirectional attention. Only the name tells dllm's two kinds apart."""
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
