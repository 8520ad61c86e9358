"""One file for each family of models. A checkpoint that fits none is refused, and never guessed at."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from dlmsteer.errors import InputError
from dlmsteer.models.backbone import Backbone

# The first that matches a checkpoint loads it.
FAMILIES = [
    "dlmsteer.models.families.llada:LLaDA",
    "dlmsteer.models.families.llada2:LLaDA2",
    "dlmsteer.models.families.nemotron:Nemotron",
    "dlmsteer.models.families.diffusion_gemma:DiffusionGemma",
    "dlmsteer.models.families.dream:Dream",
    "dlmsteer.models.families.converted:Converted",
    "dlmsteer.models.families.denoiser:Denoiser",
    "dlmsteer.models.families.masked_lm:MaskedLM",
    "dlmsteer.models.families.causal:CausalLM",
]


def family_of(name: str, config: Mapping[str, Any]) -> type[Backbone] | None:
    """Return the family of the checkpoint `name`, whose config.json is `config`."""
    kind = str(config.get("model_type")).lower()
    return next((family for family in map(resolve_name, FAMILIES) if family.matches(kind, config, name)), None)


def require_family(name: str, config: Mapping[str, Any]) -> type[Backbone]:
    if family := family_of(name, config):
        return family
    if "model_type" not in config:
        raise InputError(f"Cannot load the model {name}: it has no config.json with a model_type.")
    architecture = (config.get("architectures") or [config["model_type"]])[0]
    raise InputError(
        f"{name} ({architecture}) is not supported: it is neither a plain causal or masked language model, nor a "
        "diffusion model of a known family. Those are LLaDA-8B, LLaDA2, Dream, DiffusionGemma, "
        "Nemotron-Labs-Diffusion, SDAR, and dllm's mdlm and bd3lm conversions. If transformers or diffusers can run "
        "it, steer it there with dlmsteer.attach."
    )
