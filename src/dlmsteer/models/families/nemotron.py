"""Nemotron-Labs-Diffusion: Ministral 3, which reads its text causally and denoises one block after it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import transformers
from torch import Tensor

from dlmsteer.config import MASKED, FamilyPresets
from dlmsteer.errors import InputError
from dlmsteer.models.backbone import known_ids
from dlmsteer.models.families.decoder import DiffusionDecoder
from dlmsteer.models.kernels.cache import Pattern, Query

# As its authors sample.
_PRESETS = FamilyPresets(
    default={**MASKED, "temperature": 0.0, "threshold": 0.9}, fast={"threshold": 0.8}, searching={"temperature": 0.7}
)


class Nemotron(DiffusionDecoder):
    tokenizer_class = "PreTrainedTokenizerFast"
    is_seeded = True
    key_mapping = {r"^encoder\.": "model.", r"^diffusion_head\.": "lm_head."}  # noqa: RUF012

    @classmethod
    def matches(cls, kind: str, config: Mapping[str, Any], name: str) -> bool:
        return kind == "nemotron_labs_diffusion"

    @classmethod
    def stock_config(cls, config: Mapping[str, Any]) -> Any:
        if config.get("sliding_window"):
            raise InputError(
                "This Nemotron variant has a sliding window, which is not supported. Serve it with SGLang."
            )
        rotary = {
            "rope_type": "default",
            "rope_theta": config.get("rope_theta", 1e6),
            "llama_4_scaling_beta": 0.0,
            "original_max_position_embeddings": config["max_position_embeddings"],
            **(config.get("rope_parameters") or config.get("rope_scaling") or {}),
        }
        foreign = ("model_type", "auto_map", "architectures", "attn_implementation", "rope_scaling", "rope_theta")
        stock = {"block_size": 32, "mask_token_id": 100, **config, "rope_parameters": rotary}
        return transformers.Ministral3Config(**{key: value for key, value in stock.items() if key not in foreign})

    @cached_property
    def block(self) -> int:  # type: ignore[override]
        return self.stored.config.block_size

    @cached_property
    def patterns(self) -> list[Pattern]:
        return [Pattern(block=1)] * self.shape.num_hidden_layers

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        return super().stop_ids | known_ids(self.vocabulary.end_of_turn.token)

    def frame(self, *, chat: bool) -> tuple[list[int], list[int]]:
        """A block's first token is predicted from the one before it, so there must be one."""
        return ([] if chat else self.vocabulary.frame[0] or [self.shape.bos_token_id]), []

    def predict(self, queries: Sequence[Query]) -> Tensor:
        """Masks that are asked about are read as a block, unless the query says where that begins."""

        def with_block(query: Query) -> Query:
            masks = (column for column in query.predicted if query.tokens[column] == self.mask_id)
            return replace(query, two_way=min(masks, default=None)) if query.two_way is None else query

        return super().predict(list(map(with_block, queries)))

    @property
    def presets(self) -> FamilyPresets:
        return _PRESETS
