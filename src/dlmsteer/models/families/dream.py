"""Dream: Qwen2, which still predicts each token from the position before it."""

from dataclasses import replace

from dlmsteer.config import INSTRUCT_DIFFUSION
from dlmsteer.models.families.decoder import DiffusionDecoder

_WINDOW = 2048  # as it was trained. Its config keeps Qwen's 131,072


class Dream(DiffusionDecoder):
    stock_types = {"dream": "qwen2"}
    tokenizer_class = "Qwen2Tokenizer"
    shift = 1
    # The temperature and top-p are its authors'. The blocks, and unmasking by confidence, are LLaDA's.
    presets = replace(INSTRUCT_DIFFUSION, default={**INSTRUCT_DIFFUSION.default, "temperature": 0.2, "top_p": 0.95})

    @property
    def window(self) -> int:
        return min(_WINDOW, super().window)

    def frame(self, *, chat: bool) -> tuple[list[int], list[int]]:
        """Open a plain text with the tokenizer's start token, as in training. The config names another."""
        start = self.vocabulary.ids.get("<|beginoftext|>", self.stored.config.bos_token_id)
        return ([] if chat else [start]), []
