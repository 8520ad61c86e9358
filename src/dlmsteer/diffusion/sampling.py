"""Ranking positions, and drawing a token at a position."""

import torch
from torch import Tensor

from dlmsteer.diffusion.noise import derive, uniform
from dlmsteer.settings import Settings


def certainty(logits: Tensor, order: str, keys: Tensor) -> Tensor:
    """Rate positions for unmasking, higher first, from the untempered distribution. NaN marks broken logits."""
    if order == "random":
        return torch.where(logits.amax(dim=1).isfinite(), uniform(keys), torch.nan)
    probabilities = logits.softmax(dim=1)
    if order == "margin":
        best = probabilities.topk(2).values
        return best[:, 0] - best[:, 1]
    if order == "entropy":
        return -torch.special.entr(probabilities).sum(dim=1)
    return probabilities.amax(dim=1)


def draw(logits: Tensor, settings: Settings, keys: Tensor) -> Tensor:
    """Draw one token for each row of `logits` [positions, vocab], with that position's key.

    Tokens race with exponential noise. Unlike a walk along the cumulative sum, the race changes its winner
    under rounding errors only in a near tie. Its winners have small noise, where float32 is most precise.
    """
    if settings.temperature == 0:
        return logits.argmax(dim=1)
    tokens = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
    if settings.top_k or settings.top_p < 1:
        logits, tokens = logits.topk(min(settings.top_k or logits.shape[1], logits.shape[1]))
    logits = (logits - logits.amax(dim=1, keepdim=True)) / max(settings.temperature, 1e-30)
    if settings.top_p < 1:
        probabilities = logits.softmax(dim=1)
        logits = logits.masked_fill(probabilities.cumsum(dim=1) - probabilities > settings.top_p, -torch.inf)
    waits = -torch.log1p(-uniform(derive(keys[:, None], tokens)))
    return tokens.gather(1, (logits - waits.log()).argmax(dim=1, keepdim=True))[:, 0]
