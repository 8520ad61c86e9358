"""What diffusion models have in common when they are a stock decoder with its causal mask lifted."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import transformers
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from dlmsteer.config import INSTRUCT_DIFFUSION, FamilyPresets
from dlmsteer.models.backbone import Backbone, known_ids

_NOT_STOCK = ("model_type", "auto_map", "architectures", "attn_implementation")
_ENDINGS = ("<|eot_id|>", "<|im_end|>", "<|endoftext|>", "<|dlm_pad|>")  # the last is DiffuCoder's padding


class DiffusionDecoder(Backbone):
    tokenizer_class: ClassVar[str]  # the stock class for a checkpoint that names one of its own
    key_mapping: ClassVar[Mapping[str, str] | None] = None  # from the checkpoint's weight names to the stock ones

    @classmethod
    def load_tokenizer(cls, name: str) -> Any:
        named = get_tokenizer_config(name).get("tokenizer_class", "")
        stock = getattr(transformers, named if hasattr(transformers, named) else cls.tokenizer_class)
        return stock.from_pretrained(name, trust_remote_code=False)

    @classmethod
    def stock_type(cls, config: Mapping[str, Any]) -> str:
        """Return the `model_type` of the architecture."""
        raise NotImplementedError

    @classmethod
    def stock_config(cls, config: Mapping[str, Any]) -> Any:
        stock = {key: value for key, value in config.items() if key not in _NOT_STOCK}
        return transformers.AutoConfig.for_model(cls.stock_type(config), **stock | {"is_causal": False})

    @classmethod
    def load_module(cls, name: str, config: Mapping[str, Any], **options: Any) -> Any:
        stock = cls.stock_config(config)
        # A checkpoint's own generation config may describe diffusion, which the stock class would reject.
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(stock)].from_pretrained(
            name,
            config=stock,
            generation_config=transformers.GenerationConfig(),
            key_mapping=cls.key_mapping,
            **options,
        )

    @property
    def presets(self) -> FamilyPresets:
        return INSTRUCT_DIFFUSION

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        return known_ids(self.stored.config.eos_token_id, *map(self.vocabulary.ids.get, _ENDINGS))
