"""TTA-Diffusion (Kim and Do 2025), in the order of one step: guide, find the important tokens, and noise them less.

A classifier's edits fade when every token gets the same noise. So each token gets its own timestep t_i = f(i, t).
The headings name the authors' slides, whose equations have no numbers. The loop is `step` in engine/simplex.py.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from dlmsteer.errors import InputError

K = 5.0  # on the simplex, a token is +K at its id and −K elsewhere
AUTHORS_EPSILON = 1e-8  # their code adds this to the range of g, which shows once the classifier is sure
_AUTHORS_OFFSET = 1e-4  # s, of their cosine schedule


# 1. The guidance step


def guidance_step(
    logits: Tensor, embeddings: Tensor, classifier_gradient: Callable[[Tensor], Tensor], strength: Tensor
) -> Tensor:
    """Return λ · ∇ log p(target | softmax(logits) · E), which is to be added to the `logits` [positions, vocab].

    E is the classifier's `embeddings`: [vocab, hidden], or [positions, vocab, hidden] if each position has its own
    candidates. `classifier_gradient` maps the classifier's input [positions, hidden] to ∂ log p(target) / ∂ input.
    """
    p = logits.softmax(dim=1)
    inputs = (p[:, None].to(embeddings.dtype) @ embeddings)[:, 0]  # [positions, hidden]
    input_gradient = classifier_gradient(inputs)  # [positions, hidden]
    p_gradient = (input_gradient[:, None] @ embeddings.mT)[:, 0].float()  # [positions, vocab]
    weighted = p * p_gradient
    logit_gradient = weighted - p * weighted.sum(dim=1, keepdim=True)  # through the Jacobian of softmax
    return strength * logit_gradient


# 2. Token importance ("Semantic-based Adaptive Allocation", first equation)


def token_importance(gradient: Tensor) -> Tensor:
    """Return g_i [sequences, length]: the norm at token i of the `gradient` [sequences, length, hidden]."""
    return gradient.float().norm(dim=2)


def normalise(importance: Tensor, counted: Tensor, epsilon: float = 0.0) -> Tensor:
    """Return ĝ_i = (g_i − min g) / (max g − min g), over each sequence's `counted` tokens. All are [sequences, length].

    It is 0 at a token that is not counted, and where all are equally important.
    """
    lowest = importance.masked_fill(~counted, torch.inf).amin(dim=1, keepdim=True)
    highest = importance.masked_fill(~counted, -torch.inf).amax(dim=1, keepdim=True)
    scaled = (importance - lowest) / (highest - lowest + epsilon)
    return torch.where(counted & (highest > lowest), scaled, 0.0)


# 3. Each token's timestep, t_i = f(i, t) ("Token Timestep Allocation")


class PolicyInput(NamedTuple):
    """What a policy f decides from. Tensors are [sequences, length], and count only where `editable`."""

    t: float  # the global timestep, from 0 to T
    alpha: float  # α_smooth
    editable: Tensor
    place: Tensor  # i / (N − 1) among the editable positions; 1 for a lone token
    importance: Tensor  # ĝ_i
    chance: Tensor  # uniform in (0, 1), from the sequence's seed


Policy = Callable[[PolicyInput], Tensor]


def adaptive(now: PolicyInput) -> Tensor:
    """Return t_i = α·t + (1 − α)·(1 − ĝ_i)·t, so that important tokens settle first. This is the paper's method."""
    return now.alpha * now.t + (1 - now.alpha) * ((1 - now.importance) * now.t)


def constant(now: PolicyInput) -> Tensor:
    """Return t_i = t, as in the baselines SSD-LM and TESS."""
    return torch.full_like(now.place, now.t)


def linear(now: PolicyInput) -> Tensor:
    """Return t_i = ⌊i / (N − 1) · t⌋, so that the left settles first."""
    return (now.place * now.t + 1e-4).floor()  # the margin keeps a whole number from rounding down


def linear_reverse(now: PolicyInput) -> Tensor:
    """Return the mirror image of `linear`, so that the right settles first."""
    return linear(now._replace(place=1 - now.place))


def random(now: PolicyInput) -> Tensor:
    """Return a t_i that is uniform between 0 and t, as a baseline."""
    return now.chance * now.t


def shuffled(now: PolicyInput) -> Tensor:
    """Return the timesteps of `adaptive`, dealt to the tokens at random, as a baseline."""
    editable_in_order = (~now.editable).byte().argsort(dim=1, stable=True)
    editable_at_random = now.chance.masked_fill(~now.editable, 2).argsort(dim=1)  # at 2, the others sort last
    importance = now.importance.scatter(1, editable_at_random, now.importance.gather(1, editable_in_order))
    return adaptive(now._replace(importance=importance))


POLICIES: Mapping[str, Policy] = {
    "adaptive": adaptive,
    "constant": constant,
    "linear": linear,
    "linear-reverse": linear_reverse,
    "random": random,
    "shuffled": shuffled,
}


def token_timesteps(policy: Policy, now: PolicyInput, horizon: int) -> Tensor:
    """Return t_i = f(i, t) [sequences, length], clamped to [1, T − 1]. The `horizon` is T."""
    timesteps = policy(now)
    if not isinstance(timesteps, Tensor) or timesteps.shape != now.editable.shape:
        raise InputError("An allocation policy must return a tensor of timesteps, shaped like `editable`.")
    return timesteps.float().clamp(1, horizon - 1)


# 4. The noise, at each token's own timestep


def add_noise(tokens: Tensor | None, times: Tensor, noise: Tensor) -> Tensor:
    """Return x_t = √ᾱ·x_0 + √(1 − ᾱ)·K·ε [positions, vocab], where ᾱ = cos²(π/2 · t_i/T).

    `tokens` and `times` (t_i/T) are [positions]. The standard normal `noise` ε is overwritten with the result. With no
    `tokens`, it is all noise. The −√ᾱ·K that all entries of x_0 share is left out, since softmax ignores it.
    """
    angles = times[:, None] * (math.pi / 2)
    noise *= K * angles.sin()  # √(1 − ᾱ)·K·ε
    if tokens is None:
        return noise
    return noise.scatter_add_(1, tokens[:, None], 2 * K * angles.cos())  # √ᾱ·x_0


def authors_times(times: Tensor) -> Tensor:
    """Return the times at which `add_noise` has the authors' ᾱ = cos²θ / cos²θ₀, for θ = π/2 · (t/T + s)/(1 + s)."""
    start = math.pi / 2 * times.new_tensor(_AUTHORS_OFFSET) / (1 + _AUTHORS_OFFSET)  # θ₀
    elapsed = math.pi / 2 * times / (1 + _AUTHORS_OFFSET)  # θ − θ₀
    sine = (elapsed.sin() * (elapsed + 2 * start).sin()).sqrt()  # √(cos²θ₀ − cos²θ), in a form that is precise near 0
    cosine = (elapsed + start).cos()
    return sine.atan2(cosine) / (math.pi / 2)


def soft_embeddings(logits: Tensor, embeddings: Tensor) -> Tensor:
    """Return softmax(logits) · E [positions, hidden], which is how the denoiser reads x_t."""
    return logits.softmax(dim=1).to(embeddings.dtype) @ embeddings
