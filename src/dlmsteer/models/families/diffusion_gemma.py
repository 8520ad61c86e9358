"""DiffusionGemma: uniform noise on a canvas, with self-conditioning. transformers' own loop runs it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import torch
import transformers

from dlmsteer.config import MASKED, FamilyPresets
from dlmsteer.errors import InputError
from dlmsteer.models.backbone import Backbone, known_ids
from dlmsteer.models.kernels.fused import Packers

_PRESETS = FamilyPresets(default={**MASKED, "max_new_tokens": 256}, fast={"steps": 24})
_THOUGHT = "<|channel>", "<channel|>"


class DiffusionGemma(Backbone):
    has_own_loop = True
    held_tokens = 4096  # its rows run one at a time, and keep no cache

    @classmethod
    def matches(cls, kind: str, config: Mapping[str, Any], name: str) -> bool:
        return kind == "diffusion_gemma"

    @classmethod
    def load_module(cls, name: str, config: Mapping[str, Any], **options: Any) -> Any:
        return transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(name, **options)

    @cached_property
    def block(self) -> int:  # type: ignore[override]
        return self.stored.config.canvas_length

    @property
    def presets(self) -> FamilyPresets:
        return _PRESETS

    @cached_property
    def mask_id(self) -> int:
        """The model never reads a mask. This id holds one's place."""
        return self.shape.pad_token_id or 0

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        listed, vocabulary = self.stored.generation_config.eos_token_id, self.vocabulary
        return known_ids(listed, vocabulary.tokenizer.eos_token_id, vocabulary.end_of_turn.token)

    def _layers_of(self, model: Any) -> torch.nn.ModuleList:
        """Its encoder and decoder share their weights."""
        return torch.nn.ModuleList()

    def frame(self, *, chat: bool) -> tuple[list[int], list[int]]:
        return ([] if chat else [self.shape.bos_token_id]), []

    def shown(self, tokens: Sequence[int]) -> list[int]:
        """Return the places that hold neither a control token nor a thought, which may come even unasked."""
        opening, closing = map(self.vocabulary.ids.get, _THOUGHT)
        kept, is_thought = [], False
        for place, token in enumerate(tokens):
            is_thought = token == opening or (is_thought and token != closing)
            if token in self.stop_ids or (not is_thought and token in self._writable):
                kept.append(place)
        return kept

    @cached_property
    def _writable(self) -> frozenset[int]:
        return frozenset(self.allowed_ids)

    def logits(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError(
            f"{self.vocabulary.name} only writes whole texts, and cannot be asked about single tokens. "
            "To judge rewrites, name another model with --reader."
        )

    def _can_pack(self) -> bool:
        return False

    def _packed_with(self, source: Any, packers: Packers) -> Backbone:
        return self
