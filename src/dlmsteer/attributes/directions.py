"""Each class's direction in a model's residual stream, for activation steering, and its file format."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from dlmsteer.errors import InputError, check_number
from dlmsteer.io.corpus import Classes, Example, require_contrast
from dlmsteer.io.storage import Stored, damaged
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.kernels.tensors import padded

FORMAT = "activation directions"
VERSION = 1
_TOKENS_PER_TEXT = 48  # the rest is not read
_BATCH_SIZE = 16


@dataclass(frozen=True, eq=False, kw_only=True)
class Directions:
    classes: tuple[str, ...]
    model: str
    fingerprint: str  # of the model's vocabulary
    vectors: NDArray[np.float32]  # [classes, layers, hidden], each as long as a typical state of its layer
    texts: tuple[int, ...]  # how many each class was fitted on

    def save(self, path: Path) -> None:
        header = {
            "classes": self.classes,
            "model": self.model,
            "vocabulary_sha256": self.fingerprint,
            "texts": self.texts,
        }
        Stored(FORMAT, VERSION, header, {"vectors": self.vectors}).save(path)

    @classmethod
    def from_stored(cls, stored: Stored, path: Path) -> "Directions":
        stored.require(path, FORMAT, VERSION)
        header = stored.header
        try:
            return cls(
                classes=tuple(header["classes"]),
                model=header["model"],
                fingerprint=header["vocabulary_sha256"],
                vectors=stored.arrays["vectors"],
                texts=tuple(header["texts"]),
            )
        except (KeyError, TypeError) as error:
            raise damaged(path, error) from None


def fit_directions(examples: Iterable[Example], backbone: Backbone, *, max_texts: int, seed: int) -> Directions:
    """Take each class's mean state minus the other classes' (after Shnaidman et al. 2025), at every layer.

    States are scaled to unit length first, because a few tokens have huge ones that would swamp the mean.
    """
    check_number("max_texts", max_texts, 1, whole=True)
    if not backbone.layers:
        raise InputError(f"{backbone.vocabulary.name} has no list of separate layers, which activation steering needs.")
    names, samples = _sample_by_class(examples, max_texts, random.Random(seed))
    require_contrast(names)
    measured = [_mean_states(texts, backbone) for texts in samples]
    means = torch.stack([mean for mean, _ in measured])  # [classes, layers, hidden]
    norms = torch.stack([norm for _, norm in measured])  # [classes, layers]
    other_means = (means.sum(dim=0) - means) / (len(names) - 1)
    contrast = normalize(means - other_means, dim=-1)
    return Directions(
        classes=tuple(names),
        model=backbone.vocabulary.name,
        fingerprint=backbone.vocabulary.fingerprint,
        vectors=(contrast * norms.mean(dim=0)[:, None]).numpy(),
        texts=tuple(map(len, samples)),
    )


def _sample_by_class(examples: Iterable[Example], size: int, rng: random.Random) -> tuple[list[str], list[list[str]]]:
    """Return the classes' names, and a uniform sample of up to `size` texts of each, by reservoir sampling."""
    classes = Classes()
    kept: dict[int, list[str]] = defaultdict(list)
    seen: Counter[int] = Counter()
    for example in examples:
        number = classes.number(example.label)
        seen[number] += 1
        if seen[number] <= size:
            kept[number].append(example.text)
            continue
        slot = rng.randrange(seen[number])
        if slot < size:
            kept[number][slot] = example.text
    return classes.names, list(kept.values())


@torch.no_grad()
def _mean_states(texts: list[str], backbone: Backbone) -> tuple[Tensor, Tensor]:
    """Return the mean unit state [layers, hidden] and the median norm [layers] over the texts' own tokens."""
    before, after = backbone.frame(chat=False)
    sequences = sorted((tokens[:_TOKENS_PER_TEXT] for tokens in backbone.vocabulary.encode_all(texts)), key=len)
    sums = torch.zeros(len(backbone.layers), backbone.config.hidden_size)
    norms: list[list[Tensor]] = [[] for _ in backbone.layers]

    def record(is_text: Tensor, layer: int, output: Tensor) -> None:
        states = output.float().cpu()[is_text]  # [tokens, hidden]
        norms[layer].append(states.norm(dim=1))
        sums[layer] += normalize(states, dim=1).sum(dim=0)

    for start in range(0, len(sequences), _BATCH_SIZE):
        batch = sequences[start : start + _BATCH_SIZE]
        tokens = padded([before + ids + after for ids in batch], -1).to(backbone.device)
        is_text = padded([[0] * len(before) + [1] * len(ids) + [0] * len(after) for ids in batch], 0).bool()
        origin = tokens.new_zeros(1)  # only the states are wanted, so ask for the logits of one position
        backbone.logits(tokens.clamp(min=0), tokens >= 0, origin, origin, visit=partial(record, is_text))
    return sums / sum(map(len, sequences)), torch.stack([torch.cat(layer_norms).median() for layer_norms in norms])
