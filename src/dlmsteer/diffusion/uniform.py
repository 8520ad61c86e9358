"""Uniform-noise diffusion (Schiff et al. 2025). At time t a token stays with probability α = 1 − t, else is redrawn.

The network predicts a token from the others alone, and its own noisy value enters through `likelihood`. For such
a prediction, putting it in the place of x_0 in the posterior gives the exact reverse step.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dlmsteer.backbones.denoiser import Denoiser
from dlmsteer.diffusion.jobs import Job
from dlmsteer.diffusion.noise import uniform
from dlmsteer.diffusion.timed import TimedRun
from dlmsteer.steering.base import View


def likelihood(logits: Tensor, noisy: Tensor, kept: Tensor, size: int | Tensor) -> Tensor:
    """Add log q(noisy | each token), up to a constant, for noise that keeps a token with probability `kept`."""
    return logits.scatter_add(1, noisy[:, None], torch.log1p(size * kept / (1 - kept).clamp(min=1e-9))[:, None])


def posterior(clean: Tensor, noisy: Tensor, t: Tensor, s: Tensor, allowed: Tensor) -> Tensor:
    """Return the logits of q(x_s | x_t, x_0) ∝ q(x_t | x_s) · q(x_s | x_0), for the probabilities `clean` of x_0.

    `t` and `s` are each place's own times. Noise draws from the `allowed` [vocab] tokens.
    """
    size = allowed.sum()
    prior = (1 - s[:, None]) * clean + s[:, None] * allowed / size
    return likelihood(prior.log(), noisy, (1 - t) / (1 - s), size)


class UniformRun(TimedRun):
    def __init__(self, backbone: Denoiser, jobs: Sequence[Job], *, snapshots: bool = False) -> None:
        super().__init__(backbone, jobs, snapshots=snapshots)
        self.drawing = replace(self.settings, temperature=1.0)  # a cooler posterior would only freeze the noise
        self._allowed = backbone.bans.isfinite()
        choices = self._allowed.nonzero()[:, 0].cpu()
        self._size = len(choices)
        self.tokens = torch.where(self.editable, choices[(uniform(self.keys) * len(choices)).long()], self.tokens)
        self.open[:] = False

    def _predict(self, view: View, own: Tensor, step: int, times: tuple[float, float]) -> tuple[Tensor, Tensor, Tensor]:
        noisy = view.tokens[view.owners, view.positions]
        logits = self._denoise(view, self.backbone.embeddings[noisy], own, times[0])
        clean = (logits / max(self.settings.temperature, 0.05)).softmax(dim=1)
        s = own * (0 if step == self.steps - 1 else times[1] / times[0])  # each token's clock runs down in proportion
        predicted = likelihood(logits, noisy, 1 - own, self._size).argmax(dim=1)
        return noisy, predicted, posterior(clean, noisy, own, s, self._allowed)
