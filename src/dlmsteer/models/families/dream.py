"""Dream: Qwen2, which still predicts each token from the position before it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dlmsteer.config import INSTRUCT_DIFFUSION, FamilyPresets
from dlmsteer.models.families.decoder import DiffusionDecoder

_WINDOW = 2048  # as it was trained. Its config keeps Qwen's 131,072


class Dream(DiffusionDecoder):
    shift = 1
    tokenizer_class = "Qwen2Tokenizer"

    @classmethod
    def matches(cls, kind: str, config: Mapping[str, Any], name: str) -> bool:
        return kind == "dream"

    @classmethod
    def stock_type(cls, config: Mapping[str, Any]) -> str:
        return "qwen2"

    @property
    def presets(self) -> FamilyPresets:
        """The temperature and top-p are its authors'. The blocks, and unmasking by confidence, are LLaDA's."""
        return replace(INSTRUCT_DIFFUSION, default={**INSTRUCT_DIFFUSION.default, "temperature": 0.2, "top_p": 0.95})

    @property
    def window(self) -> int:
        return min(_WINDOW, super().window)

    def frame(self, *, chat: bool) -> tuple[list[int], list[int]]:
        """It was trained with the tokenizer's start token. The config names another."""
        start = self.vocabulary.ids.get("<|beginoftext|>", self.stored.config.bos_token_id)
        return ([] if chat else [start]), []
