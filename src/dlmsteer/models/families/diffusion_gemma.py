"""DiffusionGemma: uniform noise on a canvas, with self-conditioning. transformers' own loop runs it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NoReturn

import torch

from dlmsteer.config import MASKED, FamilyPresets
from dlmsteer.errors import InputError
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.vocabulary import Vocabulary


class DiffusionGemma(Backbone):
    model_types = ("diffusion_gemma",)
    stock_class = "DiffusionGemmaForBlockDiffusion"
    presets = FamilyPresets(default={**MASKED, "max_new_tokens": 256}, fast={"steps": 24})
    has_own_loop = True
    held_tokens = 4096  # its sequences run one at a time, and keep no KV cache
    block: int

    def __init__(self, module: Any, vocabulary: Vocabulary) -> None:
        self.block = module.config.canvas_length
        super().__init__(module, vocabulary)
        self.mask_id = self.config.pad_token_id or 0  # a stand-in, since the model never reads a mask

    def frame(self, *, chat: bool) -> tuple[list[int], list[int]]:
        return ([] if chat else [self.config.bos_token_id]), []

    def shown(self, tokens: Sequence[int]) -> list[int]:
        """Return the positions of the text and of stop tokens: not of other control tokens, nor of its thinking."""
        thought_start = self.vocabulary.ids.get("<|channel>")
        thought_end = self.vocabulary.ids.get("<channel|>")
        positions = []
        in_thought = False
        for position, token in enumerate(tokens):
            in_thought = token == thought_start or (in_thought and token != thought_end)
            if token in self.stop_ids or (not in_thought and token in self._writable):
                positions.append(position)
        return positions

    @cached_property
    def _writable(self) -> frozenset[int]:
        return frozenset(self.allowed_ids)

    def logits(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError(
            f"{self.vocabulary.name} only writes whole texts, and cannot be asked about single tokens. "
            "To judge rewrites, name another model with --reader."
        )

    def _layers_of(self, model: Any) -> torch.nn.ModuleList:
        return torch.nn.ModuleList()  # its encoder and decoder share their weights

    def _can_cache(self) -> bool:
        return False
