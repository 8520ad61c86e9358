"""Each process's forward noise, at the times that training draws."""

import torch
from torch import Tensor

from dlmsteer.options.presets import TELLING_TIMES
from dlmsteer.steering import tta

_TELLING_SHARE = 0.9  # of simplex examples; the rest span all times, so that any schedule can sample


def draw_times(count: int, process: str, timesteps: int, device: torch.device) -> Tensor:
    """Return t/T for each of `count` texts, with t a whole number from 1 to T."""
    times = torch.rand(count, device=device)
    if process == "simplex":
        low, high = TELLING_TIMES
        times = torch.where(torch.rand_like(times) < _TELLING_SHARE, low + (high - low) * times, times)
    return (times * timesteps).ceil().clamp(min=1) / timesteps


def noisy_embeddings(tokens: Tensor, times: Tensor, embeddings: Tensor) -> Tensor:
    """Return softmax(x_t) · E for simplex noise on `tokens` [places]."""
    noise = torch.randn(len(tokens), len(embeddings), device=tokens.device)
    return tta.soft_embeddings(tta.add_noise(tokens, times, noise), embeddings)


def redrawn(tokens: Tensor, times: Tensor, choices: Tensor) -> Tensor:
    """Replace each token, with probability t/T, by one of the `choices`: any token, or just the mask."""
    drawn = choices[torch.randint(len(choices), tokens.shape, device=tokens.device)]
    return torch.where(torch.rand(tokens.shape, device=tokens.device) < times, drawn, tokens)
