"""A rewriter's folder: a LoRA adapter in peft's format, and a card that names the styles that it was taught."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from dlmsteer.errors import InputError, first_line

CARD, CONFIG, WEIGHTS = "rewriter.json", "adapter_config.json", "adapter_model.safetensors"
VERSION = 1
_PREFIX = "base_model.model."  # peft's name for the model that it wraps


class LowRank(NamedTuple):
    """The change `up @ down` to one linear layer's weight. peft calls them B and A."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]


@dataclass(frozen=True)
class Adapter:
    base: str  # the masked LM's name on the Hub, or its folder
    revision: str | None  # the commit of the base that it was trained on. A folder has none
    styles: Sequence[str]
    layers: Mapping[str, LowRank]  # by the name of the linear layer

    @classmethod
    def read(cls, folder: str | Path) -> Self | None:
        """Return None if this is not a rewriter's folder."""
        folder = Path(folder)
        if not (folder / CARD).is_file():
            return None
        try:
            card = json.loads((folder / CARD).read_bytes())
            if card["version"] > VERSION:
                raise InputError(f"{folder} was written by a newer dlmsteer. Upgrade to use it.")
            config = json.loads((folder / CONFIG).read_bytes())
            layers = _layers(load_file(folder / WEIGHTS), scale=config["lora_alpha"] / config["r"])
            return cls(config["base_model_name_or_path"], config["revision"], card["styles"], layers)
        except (OSError, KeyError, TypeError, json.JSONDecodeError, SafetensorError) as error:
            raise InputError(f"The rewriter in {folder} is damaged ({first_line(error)}). Train it again.") from None

    def save_pretrained(self, folder: Path) -> None:
        """Write the card last, so that a folder that has one is whole."""
        tensors = {}
        for name, layer in self.layers.items():
            tensors[f"{_PREFIX}{name}.lora_A.weight"] = layer.down.detach().cpu().half()
            tensors[f"{_PREFIX}{name}.lora_B.weight"] = layer.up.detach().cpu().half()
        save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
        rank = len(next(iter(self.layers.values())).down)
        config = {
            "peft_type": "LORA",
            "base_model_name_or_path": self.base,
            "revision": self.revision,
            "r": rank,
            "lora_alpha": rank,
            "target_modules": sorted(self.layers),
        }
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        card = {"version": VERSION, "styles": list(self.styles)}
        (folder / CARD).write_text(json.dumps(card, indent=2) + "\n", encoding="utf-8")

    @torch.no_grad()
    def merge_into(self, module: Any) -> None:
        """Add the adapter to the base's own weights, so that a forward pass costs what the base's does."""
        for name, layer in self.layers.items():
            weight = module.get_submodule(name).weight
            weight += (layer.up @ layer.down).to(weight.device)


def _layers(tensors: Mapping[str, Tensor], scale: float) -> dict[str, LowRank]:
    names = sorted({key.removeprefix(_PREFIX).partition(".lora_")[0] for key in tensors})
    return {
        name: LowRank(
            down=tensors[f"{_PREFIX}{name}.lora_A.weight"].float(),
            up=tensors[f"{_PREFIX}{name}.lora_B.weight"].float() * scale,
        )
        for name in names
    }
