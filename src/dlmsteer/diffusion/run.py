"""What the loops of all processes share: a batch's state, its steps, and writing drawn tokens.

The state lives on the host, which so knows every shape without asking the device. A step uploads a view of it,
and downloads its draws in one transfer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dlmsteer.backbones.base import Backbone
from dlmsteer.diffusion.allocation import Allocator
from dlmsteer.diffusion.jobs import FIXED, Job
from dlmsteer.diffusion.noise import derive, row_keys, uniform
from dlmsteer.diffusion.sampling import draw
from dlmsteer.errors import InputError
from dlmsteer.settings import Settings
from dlmsteer.steering.base import Spot, View
from dlmsteer.steering.combined import BatchSteering
from dlmsteer.tensors import download, padded, upload

NEVER = 2**31  # the block in which padding appears
Draw = tuple[int, float, float]  # a token, and its log-probability with and without the logit bias


class Snapshot(NamedTuple):
    """The whole text after a step that may change any token. Tensors are [rows, length] or [rows]."""

    rows: Tensor
    time: float  # t/T
    noisy: Tensor  # the tokens that showed in the step's input
    predicted: Tensor  # the model's likeliest, before steering
    tokens: Tensor
    times: Tensor  # each token's t_i/T, for the noise that comes next
    importance: Tensor
    predicted_confidence: Tensor  # the guide's probability of its target; NaN with no guide
    confidence: Tensor


class Step(NamedTuple):
    """The tokens that one step wrote or changed. Every tensor is [commits]."""

    rows: Tensor
    positions: Tensor
    tokens: Tensor
    steered: Tensor  # the token's log-probability, untempered
    unsteered: Tensor  # the same without the logit bias
    snapshot: Snapshot | None = None


class Run(ABC):
    """A batch of jobs that sample alike. Iterate to take its steps; clear `running[row]` to cancel a row."""

    revises = True  # whether a written token may still change

    def __init__(self, backbone: Backbone, jobs: Sequence[Job], *, snapshots: bool = False) -> None:
        [self.settings] = {job.sampling for job in jobs}
        self.backbone, self.snapshots = backbone, snapshots
        self.steering = BatchSteering([job.steering for job in jobs], backbone, self.settings)
        self.tokens = padded([job.tokens for job in jobs], backbone.mask_id)  # [batch, length]
        self.blocks = padded([job.blocks for job in jobs], FIXED)
        self.appears = padded([job.appears for job in jobs], NEVER)
        self.editable = self.blocks != FIXED
        self.open = self.editable.clone()  # not written yet, or masked again
        self.running = self.open.any(dim=1)
        self.broken = torch.zeros_like(self.running)  # rows whose logits were NaN
        self.stops = torch.tensor(sorted(backbone.stop_ids), dtype=torch.long)
        # Keys count from each row's first editable position, so a longer prompt leaves the noise as it is.
        self.row_keys = row_keys([job.seed for job in jobs])
        self.keys = derive(self.row_keys[:, None], self.editable.cumsum(dim=1))
        self.text = padded([_text(job, backbone) for job in jobs], 0).bool()

    @abstractmethod
    def __iter__(self) -> Iterator[Step]: ...

    @property
    def written(self) -> Tensor:
        return self.editable & ~self.open

    @property
    def ended(self) -> Tensor:
        """True from each row's first stop token on."""
        return (self.written & torch.isin(self.tokens, self.stops)).cumsum(dim=1) > 0

    def _up(self, tensor: Tensor) -> Tensor:
        return upload(tensor, self.backbone.device)

    def _view(self, rows: Tensor, owners: Tensor, positions: Tensor, progress: Tensor, step: int | Tensor) -> View:
        """Return a view on the host."""
        readable = self.text & ~self.open & ~self.ended
        chance = uniform(derive(~self.row_keys[rows], step))
        return View(rows, self.tokens[rows], self.written[rows], readable[rows], progress, chance, owners, positions)

    def _write_draws(
        self, rows: Tensor, positions: Tensor, draws: Tensor, mend: Callable[[int], Iterator[Draw]] | None
    ) -> Step:
        """Write `draws` [3, places] from the host. If steering refuses the i-th, `mend(i)` yields others to try."""
        self.broken[rows[draws[1].isnan()]] = True
        before, was_open = self.tokens[rows, positions], self.open[rows, positions]
        if mend and self.steering.vetoes:
            self.tokens[rows, positions] = self.backbone.mask_id
            for i, (row, position) in enumerate(zip(rows.tolist(), positions.tolist(), strict=True)):
                others = mend(i)
                while not (self.broken[row] or self._allows(row, position, int(draws[0, i]))):
                    draws[:, i] = torch.tensor(next(others))
                self.tokens[row, position] = int(draws[0, i])  # one by one, so that each is checked beside the others
        tokens = draws[0].long()
        self.tokens[rows, positions], self.open[rows, positions] = tokens, False
        new = (was_open | (tokens != before)) & ~self.broken[rows]
        return Step(rows[new], positions[new], tokens[new], draws[1, new], draws[2, new])

    def _allows(self, row: int, position: int, token: int) -> bool:
        text = self.tokens[row].tolist()
        spot = Spot(text[:position], text[position + 1 :], int(self.editable[row, :position].sum()))
        return self.steering.allows(row, token, spot)

    def _allocate(
        self, allocator: Allocator, view: View, step: int, times: tuple[float, float], noisy: Tensor, predicted: Tensor
    ) -> Snapshot | None:
        """Give each token its timestep, as global time goes from the first of `times` to the second."""
        rows, device = view.rows, self.backbone.device
        view = self._view(rows, view.owners, view.positions, view.progress, step)
        importance, editable = torch.zeros_like(allocator.times[rows]), view.written & view.readable
        if self.snapshots or self.settings.allocation != "constant":
            importance = self.steering.importance(view.to(device)).cpu()
        own = allocator.allocate(step, times[1], rows, editable, importance, uniform(derive(~self.keys[rows], step)))
        if not self.snapshots:
            return None
        texts = (view._replace(tokens=each).to(device) for each in (predicted, view.tokens))
        before, after = (self.steering.confidence(text).cpu() for text in texts)
        return Snapshot(rows, times[0], noisy, predicted, view.tokens, own, importance, before, after)


def scored(tokens: Tensor, steered: Tensor, logits: Tensor) -> list[Tensor]:
    """Return the three columns of `Draw`."""
    return [tokens, *(each.log_softmax(dim=1).gather(1, tokens[:, None])[:, 0] for each in (steered, logits))]


def redraws(refused: int, steered: Tensor, logits: Tensor, key: Tensor, how: Settings) -> Iterator[Draw]:
    """Yield the next draws at one place, each without the tokens before it. The logits are [vocab]."""
    steered, logits = steered[None].clone(), logits[None].clone()
    while True:
        steered[0, refused] = logits[0, refused] = -torch.inf  # in both, so that they differ by the bias alone
        if steered.isneginf().all():
            raise InputError("The bans leave no token to write. Ban fewer words.")
        token, with_bias, without = download(*scored(draw(steered, how, key[None]), steered, logits))[:, 0].tolist()
        yield (refused := int(token)), with_bias, without


def _text(job: Job, backbone: Backbone) -> list[bool]:
    """Mark what a guide reads: the output, and the words around it that are not instructions."""
    whole, added = job.settings.guide_on == "whole", backbone.vocabulary.added
    return [
        block != FIXED or (whole and position >= job.start and token not in added)
        for position, (token, block) in enumerate(zip(job.tokens, job.blocks, strict=True))
    ]
