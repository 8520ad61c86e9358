"""Simplex diffusion (SSD-LM, TESS), on which TTA-Diffusion runs. `step` is the body of the sampling loop.

Under `tta_details` it follows github.com/AIDASLab/TTA-Diffusion. The network is told t = T − 1, …, 0. Timesteps are
allocated from the t that has just run, and a token then gets the noise of ⌊t_i⌋ − 1. The first step self-conditions on
a uniform prediction, and the last takes the likeliest tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dlmsteer.config import Config
from dlmsteer.engine.sequence import Step, Stepper
from dlmsteer.engine.timed import Batch, Clock, TimedSequence, batches_of, commit, forward, sample, steer
from dlmsteer.steering import tta


def step(sequences: Sequence[SimplexSequence]) -> dict[TimedSequence, Step]:
    """Take one denoising step. Every token is sampled anew, so tokens are ranked only to decide their next noise."""
    batches = batches_of(sequences)
    inputs = [_noisy_input(batch) for batch in batches]  # x_t, with each token noised at its own t_i
    outputs = forward(batches, [noisy.embeddings for noisy in inputs])  # 1. [positions, vocab] for each batch
    steps: dict[TimedSequence, Step] = {}
    for batch, noisy, logits in zip(batches, inputs, outputs, strict=True):
        steered = steer(batch, logits)  # 2. logits + λ · ∇ log p(target)
        sampled = sample(batch, logits, steered, _sampling_config(batch), constrain=batch.is_last)  # 3. the new x_0
        allocation = batch.allocate_timesteps(sampled)  # 4. t_i = f(i, t), by the tokens' importance
        memories = _memories(batch, noisy, logits, steered)
        steps |= commit(batch, sampled, allocation, noisy=noisy.tokens, prediction=logits, memories=memories)  # 5.
    return steps


class _NoisyInput(NamedTuple):
    embeddings: Tensor  # [positions, hidden], what the denoiser reads
    tokens: Tensor | None  # [positions], the largest entry of x_t, if a trace wants it
    generator_states: list[Tensor]  # each sequence's, after this noise


class _Memory(NamedTuple):
    prediction: Tensor  # [positions, hidden], the last step's, for self-conditioning
    generator_state: Tensor


def _noisy_input(batch: Batch) -> _NoisyInput:
    """Noise the last step's tokens, embed them, and average in the last step's prediction (self-conditioning)."""
    embedding_matrix = batch.backbone.embeddings  # [vocab, hidden]
    is_first = batch.clock.step == 0
    noise = torch.empty(sum(batch.lengths), batch.backbone.width, device=batch.backbone.device)
    states = list(map(_fill_normal, noise.split(batch.lengths), batch.sequences))
    times = tta.authors_times(batch.times) if batch.config.tta_details else batch.times
    x_t = tta.add_noise(None if is_first else batch.tokens, times, noise)  # [positions, vocab]
    embeddings = tta.soft_embeddings(x_t, embedding_matrix)
    if not is_first:
        previous = torch.cat([sequence.memory.prediction for sequence in batch.sequences])
        embeddings = (embeddings + previous) / 2
    elif batch.config.tta_details:
        embeddings = (embeddings + embedding_matrix.mean(dim=0)) / 2
    return _NoisyInput(embeddings, x_t.argmax(dim=1) if batch.is_traced else None, states)


def _fill_normal(noise: Tensor, sequence: TimedSequence) -> Tensor:
    """Fill `noise` from a sequence's own generator, and return its new state. Hashed keys would be too slow here."""
    generator = torch.Generator(noise.device).manual_seed(int(sequence.key))
    if sequence.memory:
        generator.set_state(sequence.memory.generator_state)
    noise.normal_(generator=generator)
    return generator.get_state()


def _sampling_config(batch: Batch) -> Config:
    """Return the settings to sample with. The authors' last step is greedy."""
    if batch.config.tta_details and batch.is_last:
        return batch.config.replace(temperature=0.0)
    return batch.config


def _memories(batch: Batch, noisy: _NoisyInput, unsteered: Tensor, steered: Tensor) -> list[_Memory]:
    """Return what each sequence's next step needs.

    The authors' code seems to self-condition on the unguided prediction, since it sets that aside before guidance. But
    it takes no copy, and guidance then adds to the same tensor. So their next step reads the guided one.
    """
    logits = steered if batch.config.self_condition == "guided" else unsteered
    predictions = tta.soft_embeddings(logits, batch.backbone.embeddings)
    return list(map(_Memory, predictions.split(batch.lengths), noisy.generator_states))


class SimplexSequence(TimedSequence):
    """A sequence that starts as Gaussian noise."""

    @property
    def stepper(self) -> Stepper:
        return step

    @property
    def clock(self) -> Clock:
        """The global time of its next step. The authors' runs from T − 1 to 0."""
        clock = super().clock
        if not self.job.config.tta_details:
            return clock
        return clock._replace(time=clock.next_time, progress=self.steps / max(self.horizon - 1, 1))
