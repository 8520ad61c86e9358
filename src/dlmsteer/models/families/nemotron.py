"""Nemotron-Labs-Diffusion: Ministral 3, which reads its text causally and denoises one block after it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import transformers
from torch import Tensor

from dlmsteer.config import MASKED, FamilyPresets
from dlmsteer.errors import InputError
from dlmsteer.models.backbone import known_ids
from dlmsteer.models.families.decoder import DiffusionDecoder
from dlmsteer.models.kernels.cache import Query
from dlmsteer.models.kernels.packing import Pattern
from dlmsteer.models.vocabulary import Vocabulary


class Nemotron(DiffusionDecoder):
    stock_types = {"nemotron_labs_diffusion": "ministral3"}
    key_mapping = {r"^encoder\.": "model.", r"^diffusion_head\.": "lm_head."}
    is_seeded = True
    presets = FamilyPresets(  # as its authors sample
        default={**MASKED, "temperature": 0.0, "threshold": 0.9},
        fast={"threshold": 0.8},
        searching={"temperature": 0.7},
    )

    def __init__(self, module: Any, vocabulary: Vocabulary) -> None:
        self.block = module.config.block_size
        super().__init__(module, vocabulary)
        self.patterns = [Pattern(block=1)] * self.config.num_hidden_layers
        self.stop_ids |= known_ids(vocabulary.end_of_turn.token)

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
        not_stock = ("model_type", "auto_map", "architectures", "attn_implementation", "rope_scaling", "rope_theta")
        stock = {"block_size": 32, "mask_token_id": 100, **config, "rope_parameters": rotary}
        return transformers.Ministral3Config(**{key: value for key, value in stock.items() if key not in not_stock})

    def frame(self, *, chat: bool) -> tuple[list[int], list[int]]:
        """Open a plain text with a start token, since a block's first token is predicted from the one before it."""
        return ([] if chat else self.vocabulary.frame[0] or [self.config.bos_token_id]), []

    def predict(self, queries: Sequence[Query]) -> Tensor:
        """Predict with bidirectional attention from each query's first predicted mask, unless it says from where."""

        def with_block(query: Query) -> Query:
            if query.bidirectional_from is not None:
                return query
            masks = [position for position in query.predicted if query.tokens[position] == self.mask_id]
            return replace(query, bidirectional_from=min(masks, default=None))

        return super().predict([with_block(query) for query in queries])
