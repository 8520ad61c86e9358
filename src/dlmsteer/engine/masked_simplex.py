"""`--simplex`: simplex diffusion with a masked model as its denoiser, which needs no training. This is our addition.

By Bayes' rule, the ideal denoiser is a prediction from the other tokens, times the likelihood of the token's own noisy
value. A masked model gives the first, and `evidence` the second. A token that still shows through its noise is read as
itself, and stays. One that is lost in it is read as a mask, and is predicted again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from dlmsteer.engine.jobs import Job
from dlmsteer.engine.sampling import NOISING, derive_keys, uniform
from dlmsteer.engine.sequence import Step, Stepper
from dlmsteer.engine.timed import Batch, TimedSequence, batches_of, commit, sample, steer
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.kernels.cache import Query
from dlmsteer.models.kernels.tensors import upload
from dlmsteer.steering.base import TokenContext
from dlmsteer.steering.prose import repeats, stutters

_GROWTH_SHARE = 0.7  # the share of the steps over which the canvas's blocks come in


def step(sequences: Sequence[MaskedSimplexSequence]) -> dict[TimedSequence, Step]:
    """Predict the lost tokens again. Any of them may then stay to the end, so constraints act in every step."""
    batches = batches_of(sequences)
    steps: dict[TimedSequence, Step] = {}
    for batch, logits in zip(batches, _forward(batches), strict=True):
        log_likelihoods = torch.cat([sequence.evidence[list(sequence.positions)] for sequence in batch.sequences])
        logits.scatter_add_(1, batch.tokens[:, None], upload(log_likelihoods, logits.device)[:, None])  # Bayes' rule
        steered = steer(batch, logits)
        sampled = sample(batch, logits, steered, batch.config, constrain=True)
        allocation = batch.allocate_timesteps(sampled)
        masks = torch.full_like(batch.tokens, batch.backbone.mask_id)
        steps |= commit(batch, sampled, allocation, noisy=masks, prediction=logits)
    return steps


def _forward(batches: Sequence[Batch]) -> Sequence[Tensor]:
    """Return each batch's logits [positions, vocab]. A sequence that has lost no token skips the model."""
    backbone = batches[0].backbone
    queries = [sequence.query() for batch in batches for sequence in batch.sequences if sequence.positions]
    logits = backbone.predict(queries) if queries else backbone.bans.new_zeros(0, backbone.width)
    logits += backbone.bans
    return logits.split([sum(batch.lengths) for batch in batches])


def evidence(times: Tensor, noise: Tensor) -> Tensor:
    """Return log p(x_t | the true token) − log p(x_t | another), from the standard normal `noise` on its entry.

    In units of the noise, the true entry stands d = 2·√ᾱ / √(1 − ᾱ) above the rest. Their own noise is averaged out.
    """
    lead = 2 / (times.clamp(min=1e-3) * (math.pi / 2)).tan()
    return lead * (lead / 2 + noise)


class MaskedSimplexSequence(TimedSequence):
    """A sequence that grows from the left, since an encoder writes nonsense among many masks."""

    uses_masked_model = True

    def __init__(self, backbone: Backbone, job: Job) -> None:
        def allows(token: int, context: TokenContext) -> bool:
            loops = stutters(backbone, token, context) or repeats(backbone, token, context)
            return not loops and job.allows(token, context)

        super().__init__(backbone, replace(job, allows=allows))
        self._log_probs = torch.zeros(self.size)  # each token's, unsteered, when it was last predicted
        self._add_noise()

    def _add_noise(self) -> None:
        """Draw the next step's noise, and find the tokens that it loses: those now less likely than not."""
        blocks = self.job.canvas.blocks
        self._last_shown_block = int((max(blocks) + 1) * self.steps / (_GROWTH_SHARE * self.horizon))
        noise_keys = derive_keys(derive_keys(self.keys, self.steps), NOISING)
        noise = torch.special.ndtri(uniform(noise_keys))  # standard normal
        is_written = torch.tensor([token is not None for token in self.tokens])
        self.evidence = evidence(torch.tensor(self.times), noise) * is_written
        log_odds = self._log_probs.exp().logit(eps=1e-9) + self.evidence
        is_lost = (~is_written | (log_odds < 0)).tolist()
        shown = [position for position in self.job.editable if blocks[position] <= self._last_shown_block]
        self._lost = [position for position in shown if is_lost[position]]

    def _advance(self, step: Step) -> bool:
        for sampled in step.samples:
            self._log_probs[sampled.position] = sampled.unsteered_log_prob
        if not super()._advance(step):
            return False
        self._add_noise()
        return True

    @property
    def positions(self) -> Sequence[int]:
        return self._lost

    @property
    def stepper(self) -> Stepper:
        return step

    def query(self) -> Query:
        """Return its input to the next forward pass, with a mask for each lost token."""
        visible = [index for index, block in enumerate(self.job.canvas.appears) if block <= self._last_shown_block]
        read = [None if position in self._lost else self.tokens[position] for position in visible]
        tokens = [self.backbone.mask_id if token is None else token for token in read]
        predicted = [visible.index(position) for position in self._lost]
        return Query(tokens, predicted, range(len(tokens)), shifts=self.controls.shifts)
