"""LLaDA2: the architecture of GLM-4's mixture of experts under other names, with attention causal between blocks."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import transformers

from dlmsteer.config import MASKED, FamilyPresets
from dlmsteer.errors import InputError, listing
from dlmsteer.models.families.decoder import DiffusionDecoder

_LAYOUT = "dlmsteer_llada2"  # a `model_type` of our own, so that no other model's weights are converted as these are
_SAME_NAMES = (
    *("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "num_hidden_layers", "hidden_act"),
    *("num_attention_heads", "num_key_value_heads", "num_experts_per_tok", "n_group", "topk_group", "rms_norm_eps"),
    *("routed_scaling_factor", "first_k_dense_replace", "max_position_embeddings", "tie_word_embeddings"),
    *("pad_token_id", "mask_token_id"),
)
# Its config can describe other architectures. `expert_capacity` routes a whole block at once.
_STOCK_VALUES = {"use_bias": False, "score_function": "sigmoid", "expert_capacity": None, "rope_scaling": None}
_STOCK_VALUES |= {"rope_type": "default"}
_NEEDED = ("num_experts", "num_shared_experts", "num_experts_per_tok", "rope_theta", "partial_rotary_factor")


class LLaDA2(DiffusionDecoder):
    stock_types = {"llada2_moe": "glm4_moe"}
    block = 32
    mask_token = "<|mask|>"
    presets = FamilyPresets(  # as its authors sample
        default={**MASKED, "temperature": 0.0, "threshold": 0.95},
        fast={"threshold": 0.8},
        searching={"temperature": 0.7},
    )
    key_mapping = {
        r"^model\.word_embeddings\.": "model.embed_tokens.",
        r"\.attention\.dense\.": ".self_attn.o_proj.",
        r"\.attention\.query_layernorm\.": ".self_attn.q_norm.",
        r"\.attention\.key_layernorm\.": ".self_attn.k_norm.",
        r"\.attention\.": ".self_attn.",
        r"\.gate\.expert_bias": ".gate.e_score_correction_bias",
    }

    @classmethod
    def stock_config(cls, config: Mapping[str, Any]) -> Any:
        config = {**config, **(config.get("rope_parameters") or {})}  # as transformers 5 saves them
        differing = [key for key, value in _STOCK_VALUES.items() if config.get(key, value) != value]
        differing += [key for key in _NEEDED if not config.get(key)]
        if differing:
            raise InputError(
                f"This LLaDA2 variant differs from LLaDA2.0 in {listing(differing)}, so only its own code can run it. "
                "Serve it with SGLang, or load it in diffusers' LLaDA2Pipeline and use dlmsteer.attach."
            )
        rotary = {"rope_theta": config["rope_theta"], "partial_rotary_factor": config["partial_rotary_factor"]}
        stock = transformers.Glm4MoeConfig(
            **{key: config[key] for key in _SAME_NAMES if key in config},
            head_dim=config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
            n_routed_experts=config["num_experts"],
            n_shared_experts=config["num_shared_experts"],
            norm_topk_prob=config["num_experts_per_tok"] > 1,
            attention_bias=config.get("use_qkv_bias", False),
            use_qk_norm=config.get("use_qk_norm", True),
            rope_parameters={"rope_type": "default", **rotary},
            eos_token_id=config.get("eos_token_id"),
            is_causal=False,
        )
        stock.model_type = _LAYOUT
        return stock

    @classmethod
    def load_module(cls, name: str, config: Mapping[str, Any], **options: Any) -> Any:
        """Load it, splitting the checkpoint's one matrix of queries, keys and values into the stock class's three."""
        # Imported here, since every model's loading imports this file, and SGLang pins an older transformers.
        from transformers import conversion_mapping
        from transformers.core_model_loading import Split, WeightConverter

        splits = [
            WeightConverter(f"query_key_value.{kind}", [f"{part}_proj.{kind}" for part in "qkv"], [Split(dim=0)])
            for kind in ("weight", "bias")
        ]
        conversions = [*conversion_mapping.get_checkpoint_conversion_mapping("glm4_moe"), *splits]
        conversion_mapping.register_checkpoint_conversion_mapping(_LAYOUT, conversions, overwrite=True)
        return super().load_module(name, config, **options)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        return super().stop_ids | {self.vocabulary.ids.get("<|role_end|>", self.vocabulary.tokenizer.eos_token_id)}
