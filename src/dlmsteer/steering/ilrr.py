"""`--steer like:FILE`: writing like one reference text, by ILRR (Avrahami and Nachmani 2026, arXiv 2601.21647)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from dlmsteer.config import Config
from dlmsteer.digests import digest
from dlmsteer.errors import InputError
from dlmsteer.io.disk import read_text
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.kernels.cache import Companion, Query, Slot
from dlmsteer.steering.base import Control, Steering
from dlmsteer.steering.baselines import chosen_layers
from dlmsteer.text.words import tidy

AUTOMATIC_STRENGTH = 1.0
REACH = 3  # positions on each side, over which states are averaged
_MOST_CHARACTERS = 50_000  # that are read. The reference is then cut, or repeated, to the output's length


@dataclass(frozen=True, eq=False, kw_only=True)
class LikeText(Steering):
    """Pulls hidden states toward a reference text's. The strength is α, split evenly over the layers."""

    text: str
    most_strength: ClassVar[int] = 20
    _journal_name = "LikeText"

    def identity(self) -> object:
        return [super().identity(), digest(self.text)]

    def bind(self, backbone: Backbone, config: Config) -> Control:
        if backbone.block or backbone.process != "masked" or config.simplex:
            raise InputError(
                "like:FILE needs masked diffusion that reads both ways, as in ModernBERT, LLaDA or Dream. "
                f"Steer {backbone.vocabulary.name} with --style or a score table."
            )
        layers = chosen_layers(backbone, config)
        weights = dict.fromkeys(layers, self.signed(AUTOMATIC_STRENGTH) / len(layers))
        tokens = backbone.vocabulary.encode(f" {self.text}")
        control = Control()
        control.reference = NoisedReference(tokens, backbone.mask_id, weights)
        return control


@dataclass(frozen=True)
class NoisedReference:
    """ILRR's second input: the reference text in the output's place, with as large a share of it masked."""

    tokens: Sequence[int]
    mask_id: int
    weights: Mapping[int, float]  # α, by layer
    reach: int = REACH

    def __call__(self, query: Query, output: Sequence[int], chances: Sequence[float], slot: Slot | None) -> Companion:
        """Return the input to run beside `query`, whose `output` positions each have a random number in `chances`."""
        masked_share = sum(query.tokens[position] == self.mask_id for position in output) / len(output)
        noisy = list(query.tokens)
        for position, token, chance in zip(output, cycle(self.tokens), chances, strict=False):
            noisy[position] = self.mask_id if chance < masked_share else token

        # Pooling lets meaning carry over, and not single words. With a KV cache, it covers what this pass computes.
        computed = torch.tensor(query.computed)
        output_rows = torch.isin(computed, torch.tensor(output)).nonzero()[:, 0]
        near = ((computed[output_rows, None] - computed[output_rows]).abs() <= self.reach).float()
        pool = near / near.sum(dim=1, keepdim=True)  # [output, output]

        def refine(layer: int, states: Tensor, reference_states: Tensor) -> None:
            """Add α · (pool(h_ref) − pool(h)) to the output's hidden states h."""
            if layer in self.weights:
                gap = pool.to(states.device) @ (reference_states[output_rows] - states[output_rows]).float()
                states[output_rows] += (self.weights[layer] * gap).to(states.dtype)

        return Companion(Query(noisy, predicted=[], computed=query.computed, slot=slot), refine)


def like_file(name: str) -> LikeText:
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"After 'like:' comes a text file to write like, and there is no file {name!r}.")
    text = " ".join(tidy(read_text(path)[:_MOST_CHARACTERS]).split())
    if not text:
        raise InputError(f"{name} is empty. Put a text to write like into it.")
    return LikeText(f"like {path.name}", text=text)
