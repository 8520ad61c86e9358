"""What diffusion models have in common when they are a stock decoder with its causal mask lifted."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import transformers
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from dlmsteer.config import INSTRUCT_DIFFUSION
from dlmsteer.models.backbone import NO_REMOTE_CODE, Backbone, known_ids

_NOT_STOCK = ("model_type", "auto_map", "architectures", "attn_implementation")


class DiffusionDecoder(Backbone):
    presets = INSTRUCT_DIFFUSION
    stock_types: ClassVar[Mapping[str, str]] = {}  # from the checkpoint's `model_type` to that of its architecture
    tokenizer_class: ClassVar[str] = "PreTrainedTokenizerFast"  # for a checkpoint that names a class of its own
    key_mapping: ClassVar[Mapping[str, str] | None] = None  # from the checkpoint's weight names to the stock ones
    mask_token: ClassVar[str] = ""  # where the config may name none
    end_tokens: ClassVar[tuple[str, ...]] = ("<|eot_id|>", "<|im_end|>", "<|endoftext|>", "<|dlm_pad|>")

    @classmethod
    def matches(cls, kind: str, config: Mapping[str, Any], name: str) -> bool:
        return kind in cls.stock_types

    @classmethod
    def load_tokenizer(cls, name: str, revision: str | None = None) -> Any:
        named = get_tokenizer_config(name, revision=revision).get("tokenizer_class", "")
        stock = getattr(transformers, named if hasattr(transformers, named) else cls.tokenizer_class)
        return stock.from_pretrained(name, revision=revision, trust_remote_code=False)

    @classmethod
    def stock_config(cls, config: Mapping[str, Any]) -> Any:
        """Translate the checkpoint's config.json into the stock architecture's config."""
        fields = {key: value for key, value in config.items() if key not in _NOT_STOCK} | {"is_causal": False}
        return transformers.AutoConfig.for_model(cls.stock_types[config["model_type"].lower()], **fields)

    @classmethod
    def load_module(cls, name: str, config: Mapping[str, Any], **options: Any) -> Any:
        stock = cls.stock_config(config)
        # A checkpoint's own generation config may describe diffusion, which the stock class would reject.
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(stock)].from_pretrained(
            name,
            config=stock,
            generation_config=transformers.GenerationConfig(),
            key_mapping=cls.key_mapping,
            **NO_REMOTE_CODE,
            **options,
        )

    @cached_property
    def mask_id(self) -> int:
        return self.vocabulary.ids.get(self.mask_token) or super().mask_id

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        return known_ids(self.stored.config.eos_token_id, *map(self.vocabulary.ids.get, self.end_tokens))
