"""Any stock causal language model, as block diffusion with blocks of one token."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from dlmsteer.config import MASKED, FamilyPresets
from dlmsteer.models.backbone import Backbone, known_ids
from dlmsteer.models.kernels.cache import Pattern

# Attention is all that mixes these architectures' tokens, so their rows can be packed and cached. The tests hold each
# to transformers' own `generate`. Any other reads its whole text again for every token.
CACHED_TYPES = (
    *("gemma", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral", "olmo2"),
    *("phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
)
_WITH_VISION = ("gemma3",)  # on text alone, each is one of those
# Some diffusion checkpoints keep a causal model's config as it was.
_DIFFUSION_NAME = re.compile(r"diffu(llama|gpt|coder)|[-_]diffusion|mdlm|bd3lm", re.IGNORECASE)
# A causal model settles its tone before any cue is plausible, and a bias alone then wedges cues into it.
_PRESETS = FamilyPresets(
    default={**MASKED, "instruct": True, "pace": 0.5, "floor": 0.001, "temperature": 0.85, "top_k": 40},
    fast={"int8": True},
    searching={"int8": True},
)


class CausalLM(Backbone):
    shift = 1
    block = 1

    @classmethod
    def matches(cls, kind: str, config: Mapping[str, Any], name: str) -> bool:
        if config.get("is_encoder_decoder") or (stock := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)) is None:
            return False
        is_stock = all(each.lower() == stock.lower() for each in config.get("architectures") or [])
        denoises = config.get("mask_token_id") is not None or config.get("is_causal") is False
        return is_stock and not denoises and not _DIFFUSION_NAME.search(Path(name).name)

    @classmethod
    def load_module(cls, name: str, config: Mapping[str, Any], **options: Any) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(name, trust_remote_code=False, **options)

    @property
    def presets(self) -> FamilyPresets:
        return _PRESETS

    @cached_property
    def mask_id(self) -> int:
        """The model never reads a mask. This id holds one's place, and opens a text that has no prompt."""
        start = self.vocabulary.tokenizer.bos_token_id
        return min(self.stop_ids, default=0) if start is None else start

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        listed, vocabulary = self.stored.generation_config.eos_token_id, self.vocabulary
        return known_ids(listed, vocabulary.tokenizer.eos_token_id, vocabulary.end_of_turn.token)

    @cached_property
    def patterns(self) -> list[Pattern]:
        """A causal window counts the token itself, and holds in every layer unless the config says in which."""
        window = getattr(self.shape, "sliding_window", None)
        kinds = getattr(self.shape, "layer_types", None) or ["sliding_attention"] * self.shape.num_hidden_layers
        return [Pattern(window - 1 if window and kind == "sliding_attention" else None, block=1) for kind in kinds]

    def frame(self, *, chat: bool) -> tuple[list[int], list[int]]:
        return ([] if chat else self.vocabulary.frame[0]), []

    def _can_pack(self) -> bool:
        return self.stored.config.model_type in (*CACHED_TYPES, *_WITH_VISION) and super()._can_pack()
