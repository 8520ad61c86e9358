"""Any stock causal language model, as block diffusion with blocks of one token."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from dlmsteer.config import MASKED, FamilyPresets
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.kernels.packing import Pattern

# Attention is all that mixes these architectures' tokens, so their sequences can be packed and cached. The tests hold
# each to transformers' own `generate`. Any other reads its whole text again for every token.
CACHED_TYPES = (
    *("gemma", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral", "olmo2"),
    *("phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
)
_WITH_VISION = ("gemma3",)  # given only text, each runs as one of the types above
# Some diffusion checkpoints keep a causal model's config as it was.
_DIFFUSION_NAME = re.compile(r"diffu(llama|gpt|coder)|[-_]diffusion|mdlm|bd3lm", re.IGNORECASE)


class CausalLM(Backbone):
    stock_class = "AutoModelForCausalLM"
    shift = 1
    block = 1
    can_judge = True
    # A causal model settles its tone before any style word is plausible, so `instruct` names the class in the prompt.
    presets = FamilyPresets(
        default={**MASKED, "instruct": True, "pace": 0.5, "floor": 0.001, "temperature": 0.85, "top_k": 40},
        fast={"int8": True},
        searching={"int8": True},
    )

    @classmethod
    def matches(cls, kind: str, config: Mapping[str, Any], name: str) -> bool:
        stock = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
        if stock is None or config.get("is_encoder_decoder"):
            return False
        is_stock = all(named.lower() == stock.lower() for named in config.get("architectures") or [])
        denoises = config.get("mask_token_id") is not None or config.get("is_causal") is False
        return is_stock and not denoises and not _DIFFUSION_NAME.search(Path(name).name)

    @cached_property
    def mask_id(self) -> int:
        """A stand-in, since the model never reads a mask. It also opens a text that has no prompt."""
        start = self.vocabulary.tokenizer.bos_token_id
        return min(self.stop_ids, default=0) if start is None else start

    @cached_property
    def patterns(self) -> list[Pattern]:
        """Each layer's attention. A sliding window counts the token itself, and by default is in every layer."""
        window = getattr(self.config, "sliding_window", None)
        kinds = getattr(self.config, "layer_types", None) or ["sliding_attention"] * self.config.num_hidden_layers
        return [Pattern(window - 1 if window and kind == "sliding_attention" else None, block=1) for kind in kinds]

    def frame(self, *, chat: bool) -> tuple[list[int], list[int]]:
        return ([] if chat else self.vocabulary.frame[0]), []

    def _can_cache(self) -> bool:
        return self.stored.config.model_type in (*CACHED_TYPES, *_WITH_VISION) and super()._can_cache()
