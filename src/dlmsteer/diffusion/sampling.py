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
    if settings.top_k:
        logits, tokens = logits.topk(min(settings.top_k, logits.shape[1]))
    chances = ((logits - logits.amax(dim=1, keepdim=True)) / max(settings.temperature, 1e-30)).softmax(dim=1)
    if settings.top_p == 1:
        return _race(chances, tokens, keys)
    # On an accelerator a whole sort costs less than waiting to learn whether a part of one was enough.
    return _nucleus(chances, tokens, keys, settings.top_p, 64 if chances.is_cpu else chances.shape[1])


def _nucleus(chances: Tensor, tokens: Tensor, keys: Tensor, top_p: float, count: int) -> Tensor:
    """Sort only the `count` likeliest tokens, and look further only where they lack the mass."""
    best, ranks = chances.topk(min(count, chances.shape[1]))
    mass = best.cumsum(dim=1)
    drawn = _race(best.masked_fill(mass - best > top_p, 0), tokens.gather(1, ranks), keys)
    if count < chances.shape[1] and (short := mass[:, -1] <= top_p).any():
        drawn[short] = _nucleus(chances[short], tokens[short], keys[short], top_p, count * 16)
    return drawn


def _race(chances: Tensor, tokens: Tensor, keys: Tensor) -> Tensor:
    waits = -torch.log1p(-uniform(derive(keys[:, None], tokens)))
    return tokens.gather(1, (chances / waits).argmax(dim=1, keepdim=True))[:, 0]
