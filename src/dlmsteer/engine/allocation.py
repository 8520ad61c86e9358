"""Applies the token timestep allocation of steering/tta.py to a batch of sequences, and records it for a trace."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dlmsteer.engine.sampling import derive, uniform
from dlmsteer.engine.sequence import SequenceState, Tokens, view_of
from dlmsteer.engine.updates import Frame
from dlmsteer.options.settings import Config
from dlmsteer.steering import tta
from dlmsteer.steering.base import View
from dlmsteer.steering.combined import Controls


class Clock(NamedTuple):
    step: int
    time: float  # the global t/T at this step
    next_time: float
    horizon: int  # T
    progress: float


class Allocation(NamedTuple):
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
    compared = view.readable if config.tta_details else editable  # the authors count the prompt in
    importance = torch.zeros(editable.shape)
    if config.allocation != "constant" or any(sequence.wants_frames for sequence in sequences):
        importance = controls.importance(view._replace(written=compared)).cpu()
    normalised = tta.normalise(importance, compared.cpu(), tta.AUTHORS_EPSILON if config.tta_details else 0.0)

    before = pad_sequence([torch.tensor(each.times, dtype=torch.float32) for each in sequences], batch_first=True)
    keys = pad_sequence([sequence.keys for sequence in sequences], batch_first=True)
    chance = uniform(derive(~keys, clock.step))
    after = next_times(config, clock, before, editable.cpu(), normalised, chance).tolist()
    unpadded = [times[: sequence.size] for sequence, times in zip(sequences, after, strict=True)]
    return Allocation(unpadded, importance, view)


def next_times(
    config: Config, clock: Clock, before: Tensor, editable: Tensor, importance: Tensor, chance: Tensor
) -> Tensor:
    """Return t_i/T [sequences, length] from the normalised `importance`, with the warm-up and the monotone rule."""
    horizon = max(clock.horizon, 2)
    last = editable.sum(dim=1, keepdim=True) - 1
    place = torch.where(last > 0, (editable.cumsum(dim=1) - 1) / last, 1.0)
    t = round(clock.next_time * horizon, 9)  # a whole number must not round down
    now = tta.PolicyInput(t, config.allocation_alpha, editable, place, importance, chance)
    policy = config.allocation if callable(config.allocation) else tta.POLICIES[config.allocation]
    if clock.step < config.allocation_warmup:
        policy = tta.constant
    timesteps = tta.token_timesteps(policy, now, horizon)
    if config.tta_details:
        timesteps = timesteps.floor() - 1
    times = timesteps / horizon
    return torch.minimum(times, before) if config.monotone else times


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
            noisy=_spelt(sequence, noisy[number]),
            predicted=_spelt(sequence, predicted[number]),
            tokens=_spelt(sequence, written[number]),
            times=[round(allocation.times[number][position], 3) for position in sequence.job.editable],
            importance=[round(importance[number][position], 3) for position in sequence.job.editable],
            predicted_confidence=_rounded(predicted_confidence[number]),
            confidence=_rounded(confidence[number]),
        )
        for number, sequence in enumerate(sequences)
    ]


def _spelt(sequence: SequenceState, text: Tokens) -> list[str | None]:
    """Return the output's tokens as strings, with None for a mask."""
    texts = sequence.backbone.vocabulary.texts
    mask = sequence.backbone.mask_id
    tokens = [text[position] for position in sequence.job.editable]
    return [None if token is None or token == mask or token >= len(texts) else texts[token] for token in tokens]


def _rounded(probability: float | None) -> float | None:
    return None if probability is None else round(probability, 4)
