"""A masked LM with an adapter from `train rewriter`: an instruct diffusion model whose instruction names a style.

It reads this, and fills in the masks. A line break is its end token, and also pads the rest of the canvas.

    [CLS] Send it. Now.
    Polite:[MASK][MASK][MASK][MASK][MASK][MASK][MASK][MASK][MASK][MASK][MASK][MASK][MASK][MASK][SEP]
"""

import json
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from dlmsteer.config import INSTRUCT_DIFFUSION, Config
from dlmsteer.errors import InputError, first_line
from dlmsteer.models.families.masked_lm import MaskedLM
from dlmsteer.models.kernels import hooks
from dlmsteer.models.marks import Marking
from dlmsteer.models.vocabulary import Vocabulary

# A rewriter's folder has a LoRA adapter in peft's format, and a card that names the styles that it was taught.
CARD = "rewriter.json"
CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
HEAD = "head.safetensors"  # for marking tokens, if it was taught to judge
VERSION = 1
_PREFIX = "base_model.model."  # peft's name for the model that it wraps
PARAPHRASE = "paraphrase"  # the style that asks only for other words
END = "\n"  # the base has never predicted its special tokens, so one of those would be slow to learn as the end

# The system message is the style. The text gets a leading space, so that its first word is spelt as the answer's is.
CHAT_TEMPLATE = (
    "{% set style = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | first %}"
    "{% set text = messages | selectattr('role', 'eq', 'user') | map(attribute='content') | list | last %}"
    "{{ cls_token }} {{ text.split() | join(' ') }}\n"
    "{{ (style or '" + PARAPHRASE + "') | capitalize }}:"
    "{% if messages[-1].role == 'assistant' %} {{ messages[-1].content }}{% endif %}"
)

# Each step computes only the token that was just committed, and the next mask. Checked drafts are written so, since
# they are as good as those in order of confidence, in a quarter of the time.
LEFT_TO_RIGHT = {"block_size": 1, "refresh_ahead": 0}

_PRESETS = replace(
    INSTRUCT_DIFFUSION,
    # One block, in order of confidence. The paper's constant bias keeps its meaning better than the paced one does.
    default={
        **INSTRUCT_DIFFUSION.default,
        **{"block_size": None, "eos_last": True, "cache": True, "refresh": 1, "pace": 0, "max_new_tokens": 512},
    },
    fast={**LEFT_TO_RIGHT, "int8": True},
    defaults_to_int8=True,
)


def canvas_length(prompt_tokens: int) -> int:
    """Return the number of masks after a prompt. It leaves room for an answer that is longer than its source."""
    return int(prompt_tokens * 1.15) + 2


class Rewriter(MaskedLM):
    paper_strength = 0.3
    styles: Sequence[str] = ()  # that its adapter was taught to write
    head: Mapping[str, Tensor] = {}  # a row for each topic that it was taught to judge

    def __init__(self, module: Any, vocabulary: Vocabulary) -> None:
        super().__init__(module, vocabulary)
        self.presets = _PRESETS
        self.stop_ids = frozenset(vocabulary.encode(END)[-1:])

    def frame(self, *, chat: bool) -> tuple[list[int], list[int]]:
        _, closing = self.vocabulary.frame
        return [], closing

    def output_length(self, prompt: int, config: Config, seed: tuple[int, ...]) -> int:
        return min(canvas_length(prompt), config.max_new_tokens)

    def can_write(self, text: str) -> bool:
        return END not in text

    def logits_under(self, attends: Tensor, tokens: Tensor, positions: Tensor, predicted: Tensor) -> Tensor:
        """Return the logits at the `predicted` tokens [batch, length], for training under a custom attention mask.

        `attends` is [batch, queries, keys]. A layer with a sliding window keeps to it, by the tokens' `positions`.
        """
        kinds = getattr(self.config, "layer_types", None)
        mask: Any = attends[:, None]
        if kinds:
            patterns = dict(zip(kinds, self.patterns, strict=True))
            queries = positions[:, None, :, None]
            keys = positions[:, None, None, :]
            mask = {kind: mask & pattern.allows(queries, keys) for kind, pattern in patterns.items()}
        with hooks.passing(hooks.Pass(wanted=predicted.nonzero(as_tuple=True))):
            output = self.module(input_ids=tokens, position_ids=positions + self.first_position, attention_mask=mask)
        return output.logits[0].float()

    @cached_property
    def marker(self) -> Self:
        """This model, with the marks of its topics in place of the vocabulary's logits. The weights are shared."""
        marker = copy(self)
        marker.graphs = None  # the recordings are of the vocabulary's logits
        marker.module = Marking(self.module.base_model, torch.stack(list(self.head.values())))
        return marker

    def with_packed(self, module: Any) -> Self:
        packed = super().with_packed(module)
        packed.styles = self.styles
        packed.head = self.head
        return packed


def is_rewriter(folder: str | Path) -> bool:
    return (Path(folder) / CARD).is_file()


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
    head: Mapping[str, Tensor] = field(default_factory=dict)  # by topic: what marks the tokens at fault, [hidden + 1]

    @classmethod
    def read(cls, folder: str | Path) -> Self | None:
        """Return the adapter in a local folder, or None for any other folder or a name on the Hub."""
        folder = Path(folder)
        if not is_rewriter(folder):
            return None
        try:
            card = json.loads((folder / CARD).read_bytes())
            if card["version"] > VERSION:
                raise InputError(f"{folder} was written by a newer dlmsteer. Upgrade to use it.")
            config = json.loads((folder / CONFIG).read_bytes())
            layers = _layers(load_file(folder / WEIGHTS), scale=config["lora_alpha"] / config["r"])
            head = load_file(folder / HEAD) if (folder / HEAD).exists() else {}
            return cls(config["base_model_name_or_path"], config["revision"], card["styles"], layers, head)
        except (OSError, KeyError, TypeError, json.JSONDecodeError, SafetensorError) as error:
            raise InputError(f"The rewriter in {folder} is damaged ({first_line(error)}). Train it again.") from None

    def save_pretrained(self, folder: Path) -> None:
        """Write the folder. The card goes last, so that a folder that has one is whole."""
        tensors = {}
        for name, layer in self.layers.items():
            tensors[f"{_PREFIX}{name}.lora_A.weight"] = layer.down.detach().cpu().half()
            tensors[f"{_PREFIX}{name}.lora_B.weight"] = layer.up.detach().cpu().half()
        save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
        if self.head:
            save_file({topic: row.detach().cpu().clone() for topic, row in self.head.items()}, folder / HEAD)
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
        """Add the adapter to the base's own weights, so that a forward pass costs what the base's does.

        A layer that has it already is passed over, so a merge that was interrupted can be run again.
        """
        for name, layer in self.layers.items():
            weight = module.get_submodule(name).weight
            if not hasattr(weight, "is_merged"):
                change = (layer.up @ layer.down).to(weight.device)
                weight.is_merged = True  # first, since Ctrl-C during the sum takes effect only after it
                weight += change


def _layers(tensors: Mapping[str, Tensor], scale: float) -> dict[str, LowRank]:
    """Pair peft's tensors by layer, with its `scale` multiplied into `up`."""
    names = sorted({key.removeprefix(_PREFIX).partition(".lora_")[0] for key in tensors})
    return {
        name: LowRank(
            down=tensors[f"{_PREFIX}{name}.lora_A.weight"].float(),
            up=tensors[f"{_PREFIX}{name}.lora_B.weight"].float() * scale,
        )
        for name in names
    }
