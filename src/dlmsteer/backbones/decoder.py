"""What diffusion models have in common when they are a stock decoder with two-way attention."""

from functools import cached_property
from typing import Any, ClassVar

import transformers
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from dlmsteer.backbones.base import Backbone


class TwoWayDecoder(Backbone):
    end_of_turn: ClassVar[str]
    tokenizer_class: ClassVar[str]  # the stock class for a checkpoint that names one of its own

    @classmethod
    def load_tokenizer(cls, name: str) -> Any:
        named = get_tokenizer_config(name).get("tokenizer_class", "")
        stock = getattr(transformers, named if hasattr(transformers, named) else cls.tokenizer_class)
        return stock.from_pretrained(name, trust_remote_code=False)

    @property
    def family(self) -> str:
        return "two-way decoder"

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        eos = self.module.config.eos_token_id
        return frozenset({eos, self.vocabulary.ids.get(self.end_of_turn, eos)})
