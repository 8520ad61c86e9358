"""Uniform-noise diffusion (Schiff et al. 2025). `step` is the body of the sampling loop.

At time t a token stays with probability α = 1 − t, and is otherwise drawn uniformly. The network predicts a token from
the others alone, and its own noisy value enters through `likelihood`. For such a prediction, putting it in the place of
x_0 in the posterior gives the exact reverse step.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from dlmsteer.engine.jobs import Job
from dlmsteer.engine.sampling import uniform
from dlmsteer.engine.sequence import Step, Stepper
from dlmsteer.engine.timed import Batch, TimedSequence, batches_of, commit, forward, sample, steer
from dlmsteer.models.backbone import Backbone


def step(sequences: Sequence[UniformSequence]) -> dict[TimedSequence, Step]:
    """Take one reverse step, from x_t to x_s. Tokens are ranked only to decide their next timesteps."""
    batches = batches_of(sequences)
    inputs = [batch.backbone.embeddings[batch.tokens] for batch in batches]  # x_t
    outputs = forward(batches, inputs)  # 1. the logits of x_0, [positions, vocab] for each batch
    steps: dict[TimedSequence, Step] = {}
    for batch, clean in zip(batches, outputs, strict=True):
        logits = _reverse_logits(batch, clean)  # log q(x_s | x_t, x_0)
        steered = steer(batch, logits)  # 2. + γ · log p(target | x_s)
        config = batch.config.replace(temperature=1.0)  # a cooler posterior would only freeze the noise
        sampled = sample(batch, logits, steered, config, constrain=batch.is_last)  # 3. x_s
        allocation = batch.allocate_timesteps(sampled)  # 4. t_i = f(i, t), by the tokens' importance
        prediction = likelihood(clean, batch.tokens, 1 - batch.times, len(batch.backbone.allowed_ids))  # for a trace
        steps |= commit(batch, sampled, allocation, noisy=batch.tokens, prediction=prediction)  # 5.
    return steps


def likelihood(logits: Tensor, noisy: Tensor, kept: Tensor, size: int | Tensor) -> Tensor:
    """Return `logits` + log q(noisy | token). Noise keeps a token with probability `kept`, or draws one of `size`."""
    log_ratio = torch.log1p(size * kept / (1 - kept).clamp(min=1e-9))  # [positions]
    return logits.scatter_add(1, noisy[:, None], log_ratio[:, None])


def posterior(clean: Tensor, noisy: Tensor, t: Tensor, s: Tensor, allowed: Tensor) -> Tensor:
    """Return the logits of q(x_s | x_t, x_0) ∝ q(x_t | x_s) · q(x_s | x_0), for the probabilities `clean` of x_0.

    `t` and `s` are each position's own times. Noise draws from the `allowed` [vocab] tokens.
    """
    size = allowed.sum()
    prior = (1 - s[:, None]) * clean + s[:, None] * allowed / size
    return likelihood(prior.log(), noisy, (1 - t) / (1 - s), size)


def _reverse_logits(batch: Batch, clean_logits: Tensor) -> Tensor:
    """Return the posterior's logits [positions, vocab]. The temperature acts on the prediction of x_0."""
    clean = (clean_logits / max(batch.config.temperature, 0.05)).softmax(dim=1)  # it may be given as 0
    # Each token's time runs down in proportion to the global one.
    s = batch.times * (0 if batch.is_last else batch.clock.next_time / batch.clock.time)
    return posterior(clean, batch.tokens, batch.times, s, batch.backbone.bans.isfinite())


class UniformSequence(TimedSequence):
    """A sequence that starts as random tokens."""

    def __init__(self, backbone: Backbone, job: Job) -> None:
        super().__init__(backbone, job)
        allowed = backbone.allowed_ids
        choices = (uniform(self.keys[job.editable]) * len(allowed)).tolist()
        for position, choice in zip(job.editable, choices, strict=True):
            self.tokens[position] = allowed[int(choice)]

    @property
    def stepper(self) -> Stepper:
        return step
