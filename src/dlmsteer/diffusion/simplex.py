"""Simplex diffusion (SSD-LM, TESS), on which TTA-Diffusion runs. A token is +K at its id and −K elsewhere."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dlmsteer.backbones.denoiser import Denoiser
from dlmsteer.diffusion.jobs import Job
from dlmsteer.diffusion.timed import TimedRun
from dlmsteer.steering.base import View

K = 5.0


def noised(tokens: Tensor | None, times: Tensor, noise: Tensor) -> Tensor:
    """Turn standard normal `noise` [places, vocab] into x_t = √ᾱ·x_0 + √(1 − ᾱ)·K·ε, with ᾱ = cos²(πt / 2T).

    This leaves out the −√ᾱ·K that all entries share, since softmax ignores it. With no `tokens`, it is all noise.
    """
    angles = times[:, None] * (math.pi / 2)
    noise *= K * angles.sin()
    return noise if tokens is None else noise.scatter_add_(1, tokens[:, None], 2 * K * angles.cos())


def embedded(logits: Tensor, embeddings: Tensor) -> Tensor:
    """Return softmax(logits) times the embedding matrix."""
    return logits.softmax(dim=1).to(embeddings.dtype) @ embeddings


class SimplexRun(TimedRun):
    def __init__(self, backbone: Denoiser, jobs: Sequence[Job], *, snapshots: bool = False) -> None:
        super().__init__(backbone, jobs, snapshots=snapshots)
        # This much noise is several times faster from a generator than from keys.
        self._generators = [torch.Generator(backbone.device).manual_seed(key) for key in self.row_keys.tolist()]
        self._sizes = self.editable.sum(dim=1).tolist()
        self._belief = backbone.embeddings.new_zeros(*self.tokens.shape, backbone.embeddings.shape[1])

    def _predict(self, view: View, own: Tensor, step: int, times: tuple[float, float]) -> tuple[Tensor, Tensor, Tensor]:
        rows = self.running.nonzero()[:, 0].tolist()
        noise = torch.empty(len(view.owners), self.backbone.width, device=view.rows.device)
        for row, part in zip(rows, noise.split([self._sizes[row] for row in rows]), strict=True):
            part.normal_(generator=self._generators[row])
        state = noised(view.tokens[view.owners, view.positions] if step else None, own, noise)
        inputs = embedded(state, self.backbone.embeddings)
        if step:  # self-conditioning: average in the last step's prediction
            inputs = (inputs + self._belief[view.rows[view.owners], view.positions]) / 2
        logits = self._denoise(view, inputs, own, times[0])
        if not self.snapshots:  # nothing else reads these two
            return view.positions, view.positions, logits
        return state.argmax(dim=1), logits.argmax(dim=1), logits

    def _remember(self, view: View, steered: Tensor) -> None:
        self._belief[view.rows[view.owners], view.positions] = embedded(steered, self.backbone.embeddings)
