"""Any Hugging Face masked language model, used as a masked diffusion model."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from dlmsteer.config import APPROXIMATE, INSTRUCT_DIFFUSION, MASKED, FamilyPresets
from dlmsteer.errors import InputError
from dlmsteer.models.backbone import Backbone, known_ids
from dlmsteer.models.vocabulary import Vocabulary

# Trained with at most a third of the tokens masked, these models write well only a few at a time, and close the
# sentence at the last mask unless more masks follow it.
_WRITING = {"max_new_tokens": 32, "block_size": 4, "lookahead": 3, "top_k": 40, "temperature": 0.85, "cache": True}
_PRESETS = FamilyPresets(
    default={**MASKED, **_WRITING},
    fast={**APPROXIMATE, "threshold": 0.0},  # too few of their tokens pass a threshold to repay testing for it
    generating={"instruct": True, "pace": None},  # after sample texts in the style, it needs few style words
    defaults_to_int8=True,
    searching={},
    simplex={"steps": None, "block_size": 1, "lookahead": 3, "time_start": 0.4, "time_end": 0.2},
)
# An end token is easy to be sure of. Unmasked early, it spreads to the left and cuts the answer short.
_CHAT_PRESETS = replace(INSTRUCT_DIFFUSION, default={**INSTRUCT_DIFFUSION.default, "eos_last": True}, fast=APPROXIMATE)


class MaskedLM(Backbone):
    """An encoder. With a chat template it is taken to be tuned for diffusion; without, it only continues text."""

    stock_class = "AutoModelForMaskedLM"
    can_judge = True

    def __init__(self, module: Any, vocabulary: Vocabulary) -> None:
        super().__init__(module, vocabulary)
        if self.mask_id is None:
            raise InputError(f"The tokenizer of {vocabulary.name} has no mask token.")
        embeddings = getattr(module.base_model, "embeddings", None)
        padding_id = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        if padding_id is not None:
            self.first_position = padding_id + 1  # RoBERTa and its relatives count from after the padding id
        self.presets = _CHAT_PRESETS if vocabulary.has_chat_template else _PRESETS

    @classmethod
    def matches(cls, kind: str, config: Mapping[str, Any], name: str) -> bool:
        return kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.get("is_encoder_decoder")

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        if not self.vocabulary.has_chat_template:
            return frozenset()
        tokenizer = self.vocabulary.tokenizer
        return known_ids(self.vocabulary.end_of_turn.token, tokenizer.eos_token_id, tokenizer.sep_token_id)

    def frame(self, *, chat: bool) -> tuple[list[int], list[int]]:
        return ([], []) if chat else self.vocabulary.frame

    def can_write(self, text: str) -> bool:
        """Keep an untuned model from blank tokens, which it repeats, and from parts of a character."""
        return self.vocabulary.has_chat_template or (bool(text.strip()) and "\ufffd" not in text)
