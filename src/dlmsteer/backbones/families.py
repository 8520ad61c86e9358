"""Which family a checkpoint belongs to, by its config. One that fits none is refused, and never guessed at."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from dlmsteer.backbones.base import Backbone
from dlmsteer.backbones.causal import CausalLM
from dlmsteer.backbones.converted import STOCK_TYPES, Converted
from dlmsteer.backbones.denoiser import KEY, Denoiser
from dlmsteer.backbones.dream import Dream
from dlmsteer.backbones.llada import LLaDA
from dlmsteer.backbones.masked_lm import MaskedLM
from dlmsteer.errors import InputError

# Some diffusion checkpoints keep a causal model's config as it was.
_DIFFUSION_NAME = re.compile(r"diffu(llama|gpt|coder)|[-_]diffusion|mdlm|bd3lm", re.IGNORECASE)


def family_of(name: str, config: Mapping[str, Any]) -> type[Backbone] | None:
    kind = str(config.get("model_type")).lower()
    if kind == "llada":
        return LLaDA if "d_model" in config else None  # LLaDA-MoE has the same type, and other keys
    if kind == "dream":
        return Dream
    if kind in STOCK_TYPES:
        return Converted
    if config.get("is_encoder_decoder"):
        return None
    if kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return Denoiser if KEY in config else MaskedLM
    return CausalLM if _is_causal(name, kind, config) else None


def require_family(name: str, config: Mapping[str, Any]) -> type[Backbone]:
    if family := family_of(name, config):
        return family
    if "model_type" not in config:
        raise InputError(f"Cannot load the model {name}: it has no config.json with a model_type.")
    [architecture, *_] = config.get("architectures") or [config["model_type"]]
    raise InputError(
        f"{name} ({architecture}) is not supported: it is neither a plain causal or masked language model, nor a "
        "diffusion model of a known family. Those are LLaDA-8B, Dream, SDAR, and dllm's mdlm and bd3lm conversions."
    )


def _is_causal(name: str, kind: str, config: Mapping[str, Any]) -> bool:
    if (stock := MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)) is None:
        return False
    is_stock = all(each.lower() == stock.lower() for each in config.get("architectures") or [])
    denoises = config.get("mask_token_id") is not None or config.get("is_causal") is False
    return is_stock and not denoises and not _DIFFUSION_NAME.search(Path(name).name)
