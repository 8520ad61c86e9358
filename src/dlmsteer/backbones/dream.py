"""Dream: Qwen2, which still predicts each token from the position before it."""

from collections.abc import Mapping
from typing import Any

from dlmsteer.backbones.decoder import DiffusionDecoder


class Dream(DiffusionDecoder):
    shift = 1
    tokenizer_class = "Qwen2Tokenizer"

    @classmethod
    def stock_type(cls, config: Mapping[str, Any]) -> str:
        return "qwen2"

    @property
    def family(self) -> str:
        return "dream"

    def frame(self, *, chat: bool) -> tuple[list[int], list[int]]:
        """It was trained with the tokenizer's start token. The config names another."""
        start = self.vocabulary.ids.get("<|beginoftext|>", self.module.config.bos_token_id)
        return ([] if chat else [start]), []
