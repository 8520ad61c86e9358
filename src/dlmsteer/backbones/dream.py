"""Dream: Qwen2, which still predicts each token from the position before it."""

from collections.abc import Mapping
from typing import Any

import transformers

from dlmsteer.backbones.decoder import TwoWayDecoder


class Dream(TwoWayDecoder):
    shift = 1
    end_of_turn = "<|im_end|>"
    tokenizer_class = "Qwen2Tokenizer"

    @staticmethod
    def stock_config(config: Mapping[str, Any]) -> Any:
        stock = {key: value for key, value in config.items() if key not in ("model_type", "auto_map", "architectures")}
        return transformers.Qwen2Config(**stock | {"is_causal": False, "use_cache": False})

    @classmethod
    def load_module(cls, name: str, config: Mapping[str, Any], **options: Any) -> Any:
        # The checkpoint's own generation config describes diffusion, which the stock class would reject.
        return transformers.Qwen2ForCausalLM.from_pretrained(
            name,
            config=cls.stock_config(config),
            generation_config=transformers.GenerationConfig(),
            **options,
        )

    def frame(self, *, chat: bool) -> tuple[list[int], list[int]]:
        return ([] if chat else [self.module.config.bos_token_id]), []
