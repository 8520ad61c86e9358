"""Simplex diffusion (SSD-LM, TESS), on which TTA-Diffusion runs. A token is +K at its id and −K elsewhere."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dlmsteer.engine.timed import TimedRow
from dlmsteer.engine.trained import TrainedRow, TrainedStep

K = 5.0


def noised(tokens: Tensor | None, times: Tensor, noise: Tensor) -> Tensor:
    """Turn standard normal `noise` [places, vocab] into x_t = √ᾱ·x_0 + √(1 − ᾱ)·K·ε, with ᾱ = cos²(πt / 2T).

    This leaves out the −√ᾱ·K that all entries share, since softmax ignores it. With no `tokens`, it is all noise.
    """
    angles = times[:, None] * (math.pi / 2)
    noise *= K * angles.sin()
    return noise if tokens is None else noise.scatter_add_(1, tokens[:, None], 2 * K * angles.cos())


def evidence(times: Tensor, noise: Tensor) -> Tensor:
    """Return log p(x_t | the true token) − log p(x_t | another), from the standard normal `noise` on its entry.

    In units of the noise, the true entry stands d = 2·√ᾱ / √(1 − ᾱ) above the rest. Their own noise is averaged out.
    """
    lead = 2 / (times.clamp(min=1e-3) * (math.pi / 2)).tan()
    return lead * (lead / 2 + noise)


def embedded(logits: Tensor, embeddings: Tensor) -> Tensor:
    """Return softmax(logits) times the embedding matrix."""
    return logits.softmax(dim=1).to(embeddings.dtype) @ embeddings


class _Memory(NamedTuple):
    belief: Tensor  # [places, hidden], the last step's prediction
    noise_state: Tensor | None  # None: start from the row's key


class SimplexRow(TrainedRow):
    @staticmethod
    def start_step(rows: Sequence[TimedRow]) -> TrainedStep:
        return _SimplexStep(rows)

    def fork(self, branch: int) -> Self:
        twin = super().fork(branch)
        twin.memory = self.memory and self.memory._replace(noise_state=None)
        return twin


class _SimplexStep(TrainedStep):
    def __init__(self, rows: Sequence[TimedRow]) -> None:
        super().__init__(rows)
        noise = torch.empty(len(self.own), self.backbone.width, device=self.backbone.device)
        self._noise_states = [_fill_normal(part, row) for row, part in zip(rows, noise.split(self.sizes), strict=True)]
        is_first, view = self.clock.step == 0, self.view
        state = noised(None if is_first else view.tokens[view.owners, view.positions], self.own, noise)
        self.inputs = embedded(state, self.backbone.embeddings)
        if not is_first:  # self-conditioning: average in the last step's prediction
            self.inputs = (self.inputs + torch.cat([row.memory.belief for row in rows])) / 2
        self.shown = self._likeliest(state)

    def interpret(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self._likeliest(logits), logits

    def memories(self, steered: Tensor) -> list[_Memory]:
        return list(map(_Memory, embedded(steered, self.backbone.embeddings).split(self.sizes), self._noise_states))

    def _likeliest(self, logits: Tensor) -> Tensor:
        """Only frames show these, so without them the search through the vocabulary is saved."""
        wanted = any(row.wants_frames for row in self.rows)
        return logits.argmax(dim=1) if wanted else torch.zeros_like(self.view.positions)


def _fill_normal(noise: Tensor, row: TimedRow) -> Tensor:
    """Return the generator's state afterwards. This much noise is several times faster from one than from keys."""
    generator = torch.Generator(noise.device).manual_seed(int(row.key))
    if row.memory and row.memory.noise_state is not None:
        generator.set_state(row.memory.noise_state)
    noise.normal_(generator=generator)
    return generator.get_state()
