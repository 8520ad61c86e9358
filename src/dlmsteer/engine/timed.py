"""Processes in which each token has its own timestep, which steering/tta.py allocates.

First come the parts of a step that simplex and uniform diffusion share. Their tensors have an entry for each position
that the step predicts, with the sequences end to end. Last comes revision, which gives a masked model timesteps too.
A timestep t runs from T, the horizon, which is all noise, down to 0. A time is t/T. Controls are bound steering.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dlmsteer.config import Config
from dlmsteer.engine import masked
from dlmsteer.engine.jobs import Frame, Job
from dlmsteer.engine.sampling import NOISING, derive_keys, log_probs, plan_commits, plan_times, sample_tokens, uniform
from dlmsteer.engine.sequence import (
    NAN_ERROR,
    Distribution,
    Sample,
    SequenceState,
    Step,
    Stepper,
    enforce_constraints,
    grouped,
    view_of,
)
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.families.denoiser import Denoiser
from dlmsteer.models.kernels.cache import Tokens
from dlmsteer.models.kernels.tensors import download, padded, upload
from dlmsteer.models.kernels.visitors import shifting
from dlmsteer.steering import tta
from dlmsteer.steering.base import View
from dlmsteer.steering.combined import Controls

_STEPS_A_TOKEN = 2  # where no training has set T
_REVISION_HORIZON = 1000  # T, for the allocation policies
_ROUND_STRIDE = 2**31  # keeps the noise counters of different rounds of revision apart


class Clock(NamedTuple):
    """Where a step stands in the run."""

    step: int
    time: float  # the global t/T at this step
    next_time: float
    horizon: int  # T
    progress: float


class Allocation(NamedTuple):
    """The timesteps of a batch's tokens, and what they were allocated from."""

    times: list[list[float]]  # each sequence's t_i/T, by position
    importance: Tensor  # g, [sequences, length]
    view: View  # of the texts that it was found from


def allocate(
    sequences: Sequence[SequenceState],
    texts: Sequence[Tokens],
    controls: Controls,
    clock: Clock,
    just_steered: Sequence[Sequence[int]],
) -> Allocation:
    """Give each token of the `texts` its next timestep. The sequences have the same steering and settings.

    If the controls have `just_steered` some positions of each sequence, they may reuse that gradient as the importance.
    """
    config = sequences[0].job.config
    view = view_of(sequences, just_steered, [clock.progress] * len(sequences), texts)
    editable = view.written & view.readable  # [sequences, length]
    compared = view.readable if config.tta_details else editable  # TTA-Diffusion's code counts the prompt in
    importance = torch.zeros(editable.shape)
    if config.allocation != "constant" or any(sequence.wants_frames for sequence in sequences):
        importance = controls.importance(view._replace(written=compared)).cpu()
    normalised = tta.normalise(importance, compared.cpu(), tta.AUTHORS_EPSILON if config.tta_details else 0.0)

    old_times = pad_sequence([torch.tensor(sequence.times).float() for sequence in sequences], batch_first=True)
    keys = pad_sequence([sequence.keys for sequence in sequences], batch_first=True)
    chance = uniform(derive_keys(~keys, clock.step))
    new_times = next_times(config, clock, old_times, editable.cpu(), normalised, chance).tolist()
    unpadded = [times[: sequence.size] for sequence, times in zip(sequences, new_times, strict=True)]
    return Allocation(unpadded, importance, view)


def next_times(
    config: Config, clock: Clock, old_times: Tensor, editable: Tensor, importance: Tensor, chance: Tensor
) -> Tensor:
    """Return t_i/T [sequences, length] by the allocation policy. `chance` is uniform noise, for a random policy."""
    horizon = max(clock.horizon, 2)
    last = editable.sum(dim=1, keepdim=True) - 1
    place = torch.where(last > 0, (editable.cumsum(dim=1) - 1) / last, 1.0)  # i / (N − 1)
    t = round(clock.next_time * horizon, 9)  # or a float's error could put a whole number just under itself
    now = tta.PolicyInput(t, config.allocation_alpha, editable, place, importance, chance)
    policy = config.allocation if callable(config.allocation) else tta.POLICIES[config.allocation]
    if clock.step < config.allocation_warmup:
        policy = tta.constant
    timesteps = tta.token_timesteps(policy, now, horizon)
    if config.tta_details:
        timesteps = timesteps.floor() - 1
    times = timesteps / horizon
    return torch.minimum(times, old_times) if config.monotone else times


def trace_frames(
    sequences: Sequence[SequenceState],
    allocation: Allocation,
    clock: Clock,
    noisy: Sequence[Tokens],
    predicted: Sequence[Tokens],
    written: Sequence[Tokens],
) -> list[Frame]:
    """Describe a step for each sequence, from its whole text as the model read it, predicted it and wrote it."""
    controls = sequences[0].job.controls
    view = view_of(sequences, [[] for _ in sequences], [clock.progress] * len(sequences), predicted)
    view = view._replace(owners=allocation.view.owners, positions=allocation.view.positions)
    predicted_confidence = controls.confidence(view)
    confidence = controls.confidence(allocation.view)
    importance = allocation.importance.tolist()
    return [
        Frame(
            time=round(clock.time, 4),
            noisy=_token_texts(sequence, noisy[number]),
            predicted=_token_texts(sequence, predicted[number]),
            tokens=_token_texts(sequence, written[number]),
            times=[round(allocation.times[number][position], 3) for position in sequence.job.editable],
            importance=[round(importance[number][position], 3) for position in sequence.job.editable],
            predicted_confidence=_rounded(predicted_confidence[number]),
            confidence=_rounded(confidence[number]),
        )
        for number, sequence in enumerate(sequences)
    ]


def _token_texts(sequence: SequenceState, text: Tokens) -> list[str | None]:
    """Return the output's tokens as strings, with None for a mask."""
    texts = sequence.backbone.vocabulary.texts
    mask = sequence.backbone.mask_id
    tokens = [text[position] for position in sequence.job.editable]
    return [None if token is None or token == mask or token >= len(texts) else texts[token] for token in tokens]


def _rounded(probability: float | None) -> float | None:
    return None if probability is None else round(probability, 4)


class TimedSequence(SequenceState):
    """A sequence whose tokens are all predicted anew from their noisy values, for T steps."""

    uses_masked_model = False  # whether a masked model stands in for the denoiser

    def __init__(self, backbone: Backbone, job: Job) -> None:
        super().__init__(backbone, job)
        trained = backbone.card.timesteps if isinstance(backbone, Denoiser) and not self.uses_masked_model else None
        self.horizon = job.config.steps or trained or _STEPS_A_TOKEN * len(job.editable)  # T
        self.memory: Any = None

    @property
    def positions(self) -> Sequence[int]:
        """The positions that its next step predicts."""
        return self.job.editable

    @property
    def clock(self) -> Clock:
        """The global time of its next step."""
        times = plan_times(self.job.config, self.horizon)
        return Clock(self.steps, times[self.steps], times[self.steps + 1], self.horizon, self.steps / self.horizon)

    @property
    def progress(self) -> float:
        return self.clock.progress

    @property
    def controls(self) -> Controls:
        return self.controls_at(self.steps)

    def _advance(self, step: Step) -> bool:
        self.times = step.times
        self.memory = step.memory
        return self.steps < self.horizon


class Sampled(NamedTuple):
    """What a batch's sequences have sampled."""

    steps: list[Step]
    texts: list[Tokens]  # whole, with the new tokens


class Batch:
    """Sequences that have the same steering and settings, and are at the same step."""

    def __init__(self, sequences: Sequence[Any]) -> None:
        first: TimedSequence = sequences[0]
        self.sequences = sequences
        self.backbone: Any = first.backbone
        self.config = first.job.config
        self.controls = first.controls
        self.clock = first.clock
        self.is_last = first.steps == first.horizon - 1
        self.is_traced = any(sequence.wants_frames for sequence in sequences)
        self.positions = [sequence.positions for sequence in sequences]
        self.lengths = [len(positions) for positions in self.positions]
        self.view = view_of(sequences, self.positions, [self.clock.progress] * len(sequences))
        times = [sequence.times[position] for sequence in sequences for position in sequence.positions]
        self.times = upload(torch.tensor(times, dtype=torch.float32), self.backbone.device)  # t_i/T

    @property
    def tokens(self) -> Tensor:
        """The tokens that the last step left [positions]."""
        return self.view.tokens[self.view.owners, self.view.positions]

    def texts_with(self, tokens: Sequence[int]) -> list[Tokens]:
        """Return each sequence's whole text, with the `tokens` [positions] put in."""
        remaining = iter(tokens)
        texts = [sequence.tokens.copy() for sequence in self.sequences]
        for text, positions in zip(texts, self.positions, strict=True):
            for position in positions:
                text[position] = next(remaining)
        return list(texts)

    def allocate_timesteps(self, sampled: Sampled) -> Allocation:
        """Rank the sampled tokens by importance, and give each its timestep for the next step's noise."""
        return allocate(self.sequences, sampled.texts, self.controls, self.clock, self.positions)


def batches_of(sequences: Sequence[TimedSequence]) -> list[Batch]:
    def key(sequence: TimedSequence) -> Hashable:
        return sequence.controls, sequence.job.config, sequence.steps, sequence.horizon

    return [Batch(group) for group in grouped(sequences, key)]


def forward(batches: Sequence[Batch], embeddings: Sequence[Tensor]) -> Sequence[Tensor]:
    """Run a trained denoiser once on each batch's noisy `embeddings`, and return its logits [positions, vocab].

    The network is told the global time, unless it was trained with each token's own.
    """
    backbone: Denoiser = batches[0].backbone
    sequences = [sequence for batch in batches for sequence in batch.sequences]
    view = view_of(sequences, [sequence.positions for sequence in sequences], [0.0] * len(sequences))
    attention = upload(padded([[1] * sequence.size for sequence in sequences], 0).bool(), backbone.device)
    if backbone.card.token_times:
        times = torch.cat([batch.times for batch in batches])
    else:
        times = torch.cat([torch.full_like(batch.times, batch.clock.time) for batch in batches])
    visit = shifting([sequence.controls.shifts for sequence in sequences])  # activation steering, if any
    inputs = torch.cat(list(embeddings))
    logits = backbone.timed_logits(view.tokens, attention, view.owners, view.positions, inputs, times, visit)
    logits += backbone.bans
    return logits.split([sum(batch.lengths) for batch in batches])


def steer(batch: Batch, logits: Tensor) -> Tensor:
    """Return the logits [positions, vocab] after classifier guidance and any other steering."""
    if not len(logits):
        return logits
    steered = batch.controls.apply_bias(batch.view, logits)
    return batch.controls.rescore(batch.view, steered)


def sample(batch: Batch, unsteered: Tensor, steered: Tensor, config: Config, *, constrain: bool) -> Sampled:
    """Sample a token at every position. With `constrain`, for tokens that may be final, enforce the constraints."""
    keys = torch.cat([sequence.keys[list(sequence.positions)] for sequence in batch.sequences])
    keys = upload(derive_keys(keys, batch.clock.step), batch.backbone.device)
    sampled = sample_tokens(steered, config, keys)
    tokens, with_bias, without_bias = download(sampled, log_probs(steered, sampled), log_probs(unsteered, sampled))

    def distribution(start: int, number: int) -> Distribution:
        return Distribution(steered[start + number], unsteered[start + number], keys[start + number])

    steps = []
    start = 0  # the index of a sequence's first position
    for sequence in batch.sequences:
        samples = [
            Sample(position, tokens[index], with_bias[index], without_bias[index])
            for index, position in enumerate(sequence.positions, start)
        ]
        step = Step(samples)
        if any(math.isnan(sample.log_prob) for sample in samples):
            step = Step(error=NAN_ERROR)
        elif constrain:
            step = enforce_constraints(sequence, samples, partial(distribution, start), config)
        for index, kept in enumerate(step.samples, start):
            tokens[index] = kept.token  # a constraint may have replaced it
        steps.append(step)
        start += len(samples)
    return Sampled(steps, batch.texts_with(tokens))


def commit(
    batch: Batch,
    sampled: Sampled,
    allocation: Allocation,
    *,
    noisy: Tensor | None,
    prediction: Tensor,
    memories: Sequence[Any] | None = None,
) -> dict[TimedSequence, Step]:
    """Return each sequence's new tokens and timesteps, with what it is to remember.

    Only a trace reads the `noisy` tokens [positions] and the unsteered `prediction` [positions, vocab].
    """
    steps = [replace(step, times=times) for step, times in zip(sampled.steps, allocation.times, strict=True)]
    if memories:
        steps = [replace(step, memory=memory) for step, memory in zip(steps, memories, strict=True)]
    if batch.is_traced and noisy is not None:
        noisy_texts = batch.texts_with(noisy.tolist())
        predicted_texts = batch.texts_with(prediction.argmax(dim=1).tolist())
        frames = trace_frames(batch.sequences, allocation, batch.clock, noisy_texts, predicted_texts, sampled.texts)
        steps = [replace(step, frame=frame) for step, frame in zip(steps, frames, strict=True)]
    return dict(zip(batch.sequences, steps, strict=True))


class RevisingSequence(masked.MaskedSequence):
    """A masked sequence whose finished draft is partly masked and written again, for some rounds.

    Round 0 writes the draft. After each round, one step gives each token a timestep: its chance of being masked.
    """

    revises = True

    def __init__(self, backbone: Backbone, job: Job) -> None:
        super().__init__(backbone, job)
        self.round = 0
        self._allocating = False  # whether it is between two rounds
        self.noisy = self.tokens.copy()  # as the round began

    @property
    def stepper(self) -> Stepper:
        return _reallocate if self._allocating else masked.step

    @property
    def progress(self) -> float:
        rounds_done = self.round or super().progress  # round 0 counts by the share of the draft that is written
        return rounds_done / (1 + self.job.config.revisions)

    @property
    def controls(self) -> Controls:
        return self.controls_at(self.round if self._allocating else self.written + self.round * _ROUND_STRIDE)

    def may_stop(self, position: int) -> bool:
        return self.round == 0 and super().may_stop(position)

    def _advance(self, step: Step) -> bool:
        if not self._allocating:
            self._allocating = not super()._advance(step)
            return True
        if self.round == self.job.config.revisions:
            return False
        self.times = step.times
        self._mask_again()
        return True

    def _mask_again(self) -> None:
        """Start the next round: mask each token with the probability t_i/T, and make those masks one block."""
        self.keys = derive_keys(self.keys, self.round)
        self.round += 1
        draws = uniform(derive_keys(self.keys, NOISING)).tolist()
        end = self.end(self.tokens)
        before_end = [position for position in self.job.editable if position < end]
        again = [position for position in before_end if draws[position] < self.times[position]]
        unwritten = {position for position in self.job.editable if self.tokens[position] is None}
        for position in again:
            self.tokens[position] = None
        self.noisy = self.tokens.copy()
        if again:
            draft_steps = sum(len(quotas) for quotas in self.plan)
            steps = math.ceil(len(again) * draft_steps / len(self.job.editable))  # as many tokens a step as before
            self._allocating = False
            self._stale = None
            visible = [position for position in range(self.size) if position not in unwritten]
            self._begin(again, visible, plan_commits([len(again)], steps)[0])


def _reallocate(sequences: Sequence[RevisingSequence]) -> dict[RevisingSequence, Step]:
    """Give each token of the finished drafts its timestep. This step does not run the model."""
    steps = {}
    for batch in grouped(sequences, lambda sequence: (sequence.controls, sequence.job.config, sequence.round)):
        first = batch[0]
        times = [1.0, *plan_times(first.job.config, first.job.config.revisions)]
        clock = Clock(first.round, times[first.round], times[first.round + 1], _REVISION_HORIZON, progress=1.0)
        texts = [sequence.tokens for sequence in batch]
        allocation = allocate(batch, texts, first.controls, clock, just_steered=[[] for _ in batch])
        frames: Sequence[Frame | None] = [None] * len(batch)
        if any(sequence.wants_frames for sequence in batch):
            frames = trace_frames(batch, allocation, clock, [sequence.noisy for sequence in batch], texts, texts)
        for sequence, token_times, frame in zip(batch, allocation.times, frames, strict=True):
            steps[sequence] = Step(times=token_times, frame=frame)
    return steps
