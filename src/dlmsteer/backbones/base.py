"""The one interface through which loops ask a model for predictions."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from dlmsteer.backbones.cache import ATTENTION, BlockCache
from dlmsteer.backbones.quantising import int8_twin
from dlmsteer.backbones.vocabulary import Vocabulary
from dlmsteer.errors import InputError
from dlmsteer.settings import Settings

# The steering of the `default` preset, for every masked model.
PACED: Mapping[str, Any] = {
    "pace": 0.9,
    "floor": 0.002,
    "guide_method": "exact",
    "guide_candidates": 4,
    "guide_contrast": 0.1,
    "guide_strength": 1.0,
}


class Backbone(ABC):
    """A transformers model that predicts masked tokens. Each family is a subclass."""

    process = "masked"
    shift: ClassVar[int] = 0  # position i is predicted by the output at i - shift
    paper_strength: ClassVar[float] = 0.5  # λ

    def __init__(self, module: Any, vocabulary: Vocabulary) -> None:
        self.module = module.eval().requires_grad_(False)
        self.vocabulary = vocabulary
        self.mask_id: int = getattr(module.config, "mask_token_id", None) or vocabulary.tokenizer.mask_token_id
        self.first_position = 0
        self.can_cache = bool(
            module.is_backend_compatible() and module.config._attn_implementation in ("sdpa", ATTENTION)
        )
        if self.can_cache:
            module.set_attn_implementation(ATTENTION)

    @classmethod
    @abstractmethod
    def load_tokenizer(cls, name: str) -> Any:
        """Load the family's tokenizer, without the weights."""

    @classmethod
    @abstractmethod
    def load_module(cls, name: str, config: Mapping[str, Any], **options: Any) -> Any:
        """Call `from_pretrained` with `options` on a stock class. `config` is the checkpoint's config.json."""

    @property
    @abstractmethod
    def defaults(self) -> Mapping[str, Any]:
        """The settings of the `default` preset."""

    @property
    def fast(self) -> Mapping[str, Any]:
        """What the `fast` preset changes in `defaults`."""
        return {"cache": self.can_cache, "refresh": 8, "threshold": 0.9, "int8": True}

    @property
    @abstractmethod
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end an output."""

    def frame(self, *, chat: bool) -> tuple[list[int], list[int]]:
        """Return the tokens that the model needs before and after a text."""
        return [], []

    def output_length(self, prompt: int, settings: Settings, seed: tuple[int, ...]) -> int:
        """Return how many tokens to write after a prompt of so many."""
        return settings.max_new_tokens

    def can_write(self, text: str) -> bool:
        """Say whether an ordinary token with this text may be sampled."""
        return True

    @property
    def device(self) -> torch.device:
        return self.module.device

    @property
    def precision(self) -> str:
        quantising = getattr(self.module.config, "quantization_config", None)
        return str(self.module.dtype) if quantising is None else type(quantising.quant_type).__name__

    @property
    def width(self) -> int:
        """The number of logits, which may exceed the number of tokens."""
        return self.module.config.vocab_size

    @property
    def window(self) -> int:
        """The most tokens that one pass can take."""
        return self.module.config.max_position_embeddings - self.first_position

    @cached_property
    def layers(self) -> torch.nn.ModuleList:
        """The transformer blocks, whose outputs are the residual stream."""
        for module in self.module.base_model.modules():
            if isinstance(module, torch.nn.ModuleList) and len(module) == self.module.config.num_hidden_layers:
                return module
        raise InputError(f"{self.vocabulary.name} has no list of separate layers, which activation steering needs.")

    @cached_property
    def bans(self) -> Tensor:
        """-inf at each id that is never sampled (control tokens, the mask, ids with no token), else 0."""
        vocabulary = self.vocabulary
        ordinary = {token for token in vocabulary.ids.values() if self.can_write(vocabulary.texts[token])}
        allowed = (ordinary - vocabulary.added | self.stop_ids) - {self.mask_id}
        bans = torch.full((self.width,), -torch.inf)
        bans[[token for token in allowed if token < self.width]] = 0
        return bans.to(self.device)

    @cached_property
    def int8(self) -> "Backbone":
        """This model in int8, where that is faster: on an x86 CPU. Elsewhere, itself."""
        twin = int8_twin(self.module)
        return self if twin is self.module else type(self)(twin, self.vocabulary)

    def new_cache(self, capacity: int) -> BlockCache:
        """Return an empty cache for up to `capacity` columns."""
        config = self.module.config
        kinds = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
        reaches = [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]
        return BlockCache(reaches, self.shift, capacity, self.device)

    def logits(
        self,
        inputs: Tensor,
        attention: Tensor,
        rows: Tensor,
        columns: Tensor,
        cache: BlockCache | None = None,
    ) -> Tensor:
        """Predict the tokens at (rows[i], columns[i]). The output head runs at those positions only.

        `inputs` holds ids [batch, length] or embeddings [batch, length, hidden], and `attention` is False
        on padding, which lies only at the ends. The result is float32 [positions, width].
        """
        positions = (attention.cumsum(dim=1) - 1).clamp(min=0) + self.first_position
        columns = (columns - self.shift).clamp(min=0)
        if cache is not None:
            part = torch.arange(len(inputs), device=inputs.device)[:, None], cache.columns
            inputs, attention, positions = inputs[part], attention[part], positions[part]
            columns = (cache.columns[rows] == columns[:, None]).byte().argmax(dim=1)

        def select(_module: Any, _arguments: Any, output: Any) -> None:
            hidden = output.last_hidden_state
            output.last_hidden_state = hidden[rows.to(hidden.device), columns.to(hidden.device)][None]

        arguments: dict[str, Any] = {"inputs_embeds" if inputs.is_floating_point() else "input_ids": inputs}
        if cache is not None:
            arguments["block_cache"] = cache
        with self.module.base_model.register_forward_hook(select):
            output = self.module(**arguments, attention_mask=attention.long(), position_ids=positions)
        return output.logits[0].to(inputs.device, torch.float32)
