"""What diffusion models have in common when they are a stock decoder with two-way attention."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import transformers
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from dlmsteer.backbones.base import PACED, Backbone


class TwoWayDecoder(Backbone):
    end_of_turn: ClassVar[str]
    tokenizer_class: ClassVar[str]  # the stock class for a checkpoint that names one of its own

    @classmethod
    def load_tokenizer(cls, name: str) -> Any:
        named = get_tokenizer_config(name).get("tokenizer_class", "")
        stock = getattr(transformers, named if hasattr(transformers, named) else cls.tokenizer_class)
        return stock.from_pretrained(name, trust_remote_code=False)

    @property
    def defaults(self) -> Mapping[str, Any]:
        # In one long block, EOS is often the surest prediction and crowds out the answer.
        return {**PACED, "block_size": 32, "top_p": 0.95, "eos_last": True}

    @property
    def fast(self) -> Mapping[str, Any]:
        return {**super().fast, "refresh": 64, "lookahead": 8}

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        eos = self.module.config.eos_token_id
        return frozenset({eos, self.vocabulary.ids.get(self.end_of_turn, eos)})
