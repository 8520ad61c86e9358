"""LLaDA: the Llama architecture under other names."""

from collections.abc import Mapping
from typing import Any

import transformers

from dlmsteer.errors import InputError, listing
from dlmsteer.models.families.decoder import DiffusionDecoder

_LAYER_WEIGHTS = {
    "attn_norm": "input_layernorm",
    "q_proj": "self_attn.q_proj",
    "k_proj": "self_attn.k_proj",
    "v_proj": "self_attn.v_proj",
    "attn_out": "self_attn.o_proj",
    "ff_norm": "post_attention_layernorm",
    "ff_proj": "mlp.gate_proj",
    "up_proj": "mlp.up_proj",
    "ff_out": "mlp.down_proj",
}
KEY_MAPPING = {
    r"^model\.transformer\.wte\.": "model.embed_tokens.",
    r"^model\.transformer\.ln_f\.": "model.norm.",
    r"^model\.transformer\.ff_out\.": "lm_head.",
    **{
        rf"^model\.transformer\.blocks\.(\d+)\.{theirs}\.": rf"model.layers.\1.{ours}."
        for theirs, ours in _LAYER_WEIGHTS.items()
    },
}
# LLaDA's config can describe other architectures. These values make it Llama.
_LLAMA_VALUES = {
    "block_type": "llama",
    "activation_type": "silu",
    "layer_norm_type": "rms",
    "rope": True,
    "alibi": False,
    "scale_logits": False,
    "input_emb_norm": False,
}


class LLaDA(DiffusionDecoder):
    paper_strength = 0.7
    key_mapping = KEY_MAPPING

    @classmethod
    def matches(cls, kind: str, config: Mapping[str, Any], name: str) -> bool:
        return kind == "llada" and "d_model" in config  # LLaDA-MoE has the same type, and other keys

    @classmethod
    def stock_config(cls, config: Mapping[str, Any]) -> Any:
        differing = [key for key, value in _LLAMA_VALUES.items() if config.get(key, value) != value]
        if differing:
            raise InputError(f"This LLaDA variant is not supported: it differs from LLaDA-8B in {listing(differing)}.")
        return transformers.LlamaConfig(
            vocab_size=config.get("embedding_size") or config["vocab_size"],
            hidden_size=config["d_model"],
            intermediate_size=config["mlp_hidden_size"],
            num_hidden_layers=config["n_layers"],
            num_attention_heads=config["n_heads"],
            num_key_value_heads=config["n_kv_heads"],
            max_position_embeddings=config["max_sequence_length"],
            rms_norm_eps=config["rms_norm_eps"],
            rope_parameters={"rope_type": "default", "rope_theta": config["rope_theta"]},
            tie_word_embeddings=config["weight_tying"],
            eos_token_id=config["eos_token_id"],
            mask_token_id=config["mask_token_id"],
            is_causal=False,
        )
