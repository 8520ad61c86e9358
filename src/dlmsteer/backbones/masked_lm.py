"""Any Hugging Face masked language model, used as a masked diffusion model."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import transformers

from dlmsteer.backbones.base import Backbone, known_ids
from dlmsteer.backbones.vocabulary import Vocabulary
from dlmsteer.errors import InputError


class MaskedLM(Backbone):
    """An encoder. With a chat template it is taken to be tuned for diffusion; without, it only continues text."""

    def __init__(self, module: Any, vocabulary: Vocabulary) -> None:
        super().__init__(module, vocabulary)
        if self.mask_id is None:
            raise InputError(f"The tokenizer of {vocabulary.name} has no mask token.")
        table = getattr(getattr(module.base_model, "embeddings", None), "position_embeddings", None)
        if (padding := getattr(table, "padding_idx", None)) is not None:
            self.first_position = padding + 1  # RoBERTa and its relatives count from after the padding id

    @classmethod
    def load_module(cls, name: str, config: Mapping[str, Any], **options: Any) -> Any:
        return transformers.AutoModelForMaskedLM.from_pretrained(name, trust_remote_code=False, **options)

    @property
    def family(self) -> str:
        return "chat encoder" if self.vocabulary.has_chat_template else "encoder"

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        if not self.vocabulary.has_chat_template:
            return frozenset()
        tokenizer = self.vocabulary.tokenizer
        return known_ids(self.vocabulary.end_of_turn.token, tokenizer.eos_token_id, tokenizer.sep_token_id)

    def frame(self, *, chat: bool) -> tuple[list[int], list[int]]:
        return ([], []) if chat else self.vocabulary.frame

    def can_write(self, text: str) -> bool:
        """Untuned models fall into runs of blank tokens, and cannot complete a character that they split."""
        return self.vocabulary.has_chat_template or (bool(text.strip()) and "\ufffd" not in text)
