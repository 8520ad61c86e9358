"""Any stock causal language model, as block diffusion with blocks of one token."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import transformers

from dlmsteer.backbones.base import Backbone, known_ids
from dlmsteer.backbones.packing import Pattern

# Attention is all that mixes these architectures' tokens, so their rows can be packed and cached. The tests hold each
# to transformers' own `generate`. Any other reads its whole text again for every token.
CACHED_TYPES = (
    *("gemma", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral", "olmo2"),
    *("phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
)


class CausalLM(Backbone):
    shift = 1
    block = 1

    @classmethod
    def load_module(cls, name: str, config: Mapping[str, Any], **options: Any) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(name, trust_remote_code=False, **options)

    @property
    def family(self) -> str:
        return "causal"

    @cached_property
    def mask_id(self) -> int:
        """The model never reads a mask. This id holds one's place, and opens a text that has no prompt."""
        start = self.vocabulary.tokenizer.bos_token_id
        return min(self.stop_ids, default=0) if start is None else start

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        listed, vocabulary = self.module.generation_config.eos_token_id, self.vocabulary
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
        return self.module.config.model_type in CACHED_TYPES and super()._can_pack()
