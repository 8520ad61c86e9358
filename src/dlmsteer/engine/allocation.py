"""Token timestep allocation (TTA-Diffusion): t_i = f(i, t). A token with a small t_i gets little noise, and stays."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dlmsteer.engine.noise import derive, uniform
from dlmsteer.engine.row import Row, view_of
from dlmsteer.engine.updates import Frame
from dlmsteer.options.settings import Config
from dlmsteer.steering import tta
from dlmsteer.steering.combined import Controls


class Clock(NamedTuple):
    step: int
    time: float  # the global t/T at this step
    next_time: float
    horizon: int  # T
    progress: float


class Texts(NamedTuple):
    """One row's whole text at three moments of a step."""

    noisy: Sequence[int | None]
    predicted: Sequence[int | None]
    written: Sequence[int | None]


def next_times(
    config: Config, clock: Clock, before: Tensor, editable: Tensor, importance: Tensor, chance: Tensor
) -> Tensor:
    """Apply the policy with the warm-up, the monotone rule and the clamp to [1, T − 1]. Times are t/T.

    The `importance` runs from 0 to 1.
    """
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


def allocate(
    rows: Sequence[Row],
    texts: Sequence[Texts],
    times: Sequence[Sequence[float]],
    controls: Controls,
    clock: Clock,
    *,
    just_steered: Sequence[Sequence[int]] | None = None,
) -> list[tuple[list[float], Frame | None]]:
    """Return each row's next `times`, and its frame if it wants one. The rows are steered and configured alike.

    If the controls have `just_steered` some positions of each row, they may reuse that work to find the importance.
    """
    config, wants_frames = rows[0].job.config, any(row.wants_frames for row in rows)
    places = just_steered or [[] for _ in rows]
    view = view_of(rows, places, [clock.progress] * len(rows), [each.written for each in texts])
    editable = (view.written & view.readable).cpu()
    importance = torch.zeros(editable.shape)
    compared = view.readable if config.tta_details else view.written & view.readable  # the first has the prompt too
    if wants_frames or config.allocation != "constant":
        importance = controls.importance(view._replace(written=compared)).cpu()
    before = pad_sequence([torch.tensor(own, dtype=torch.float32) for own in times], batch_first=True)
    chance = uniform(derive(~pad_sequence([row.keys for row in rows], batch_first=True), clock.step))
    scaled = tta.normalise(importance, compared.cpu(), tta.AUTHORS_EPSILON if config.tta_details else 0.0)
    after = next_times(config, clock, before, editable, scaled, chance).tolist()
    frames: Sequence[Frame | None] = [None] * len(rows)
    if wants_frames:
        predicted = view_of(rows, places, [clock.progress] * len(rows), [each.predicted for each in texts])
        confidences = (rows[0].job.controls.confidence(each) for each in (predicted, view))
        frames = list(map(partial(_frame, clock.time), rows, texts, after, importance.tolist(), *confidences))
    return [(own[: row.size], frame) for row, own, frame in zip(rows, after, frames, strict=True)]


def _frame(
    time: float,
    row: Row,
    texts: Texts,
    times: Sequence[float],
    importance: Sequence[float],
    predicted_confidence: float | None,
    confidence: float | None,
) -> Frame:
    spellings, mask, editable = row.backbone.vocabulary.texts, row.backbone.mask_id, row.job.editable

    def spelt(text: Sequence[int | None]) -> list[str | None]:
        tokens = (text[position] for position in editable)
        return [
            None if token is None or token == mask or token >= len(spellings) else spellings[token] for token in tokens
        ]

    return Frame(
        time=round(time, 4),
        noisy=spelt(texts.noisy),
        predicted=spelt(texts.predicted),
        tokens=spelt(texts.written),
        times=[round(times[position], 3) for position in editable],
        importance=[round(importance[position], 3) for position in editable],
        predicted_confidence=None if predicted_confidence is None else round(predicted_confidence, 4),
        confidence=None if confidence is None else round(confidence, 4),
    )
