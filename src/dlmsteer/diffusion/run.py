"""What the loops of all processes share: a batch's state, its steps, and drawing tokens under steering."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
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
from dlmsteer.tensors import padded

NEVER = 2**31  # the block in which padding appears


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
    """A batch of jobs with equal settings. Iterate to take its steps; clear `running[row]` to cancel a row."""

    revises = True  # whether a written token may still change

    def __init__(self, backbone: Backbone, jobs: Sequence[Job], *, snapshots: bool = False) -> None:
        [self.settings] = {job.settings for job in jobs}
        self.backbone, self.snapshots = backbone, snapshots
        self.steering = BatchSteering([job.steering for job in jobs], backbone, self.settings)
        self.tokens = self._pad([job.tokens for job in jobs], backbone.mask_id)  # [batch, length]
        self.blocks = self._pad([job.blocks for job in jobs], FIXED)
        self.appears = self._pad([job.appears for job in jobs], NEVER)
        self.editable = self.blocks != FIXED
        self.open = self.editable.clone()  # not written yet, or masked again
        self.running = self.open.any(dim=1)
        self.broken = torch.zeros_like(self.running)  # rows whose logits were NaN
        self.stops = torch.tensor(sorted(backbone.stop_ids), dtype=torch.long, device=backbone.device)
        # Keys count from each row's first editable position, so a longer prompt leaves the noise as it is.
        self.row_keys = row_keys([job.seed for job in jobs], backbone.device)
        self.keys = derive(self.row_keys[:, None], self.editable.cumsum(dim=1))
        self.text = self._pad([_text(job, backbone) for job in jobs], 0).bool()

    @abstractmethod
    def __iter__(self) -> Iterator[Step]: ...

    @property
    def written(self) -> Tensor:
        return self.editable & ~self.open

    @property
    def ended(self) -> Tensor:
        """True from each row's first stop token on."""
        return (self.written & torch.isin(self.tokens, self.stops)).cumsum(dim=1) > 0

    def _view(self, rows: Tensor, owners: Tensor, positions: Tensor, progress: Tensor, step: int | Tensor) -> View:
        readable = self.text & ~self.open & ~self.ended
        chance = uniform(derive(~self.row_keys[rows], step))
        return View(rows, self.tokens[rows], self.written[rows], readable[rows], progress, chance, owners, positions)

    def _commit(self, view: View, logits: Tensor, steered: Tensor, keys: Tensor, how: Settings, *, vet: bool) -> Step:
        """Draw and write a token at each of the view's places. With `vet`, the steering may refuse a draw."""
        rows, positions = view.rows[view.owners], view.positions
        before = self.tokens[rows, positions]
        steered = self.steering.rescore(view, steered)
        tokens = draw(steered, how, keys)
        if vet and self.steering.vetoes:
            self.tokens[rows, positions] = self.backbone.mask_id
            self._redraw_vetoed(rows, positions, tokens, steered, keys, how)
            logits[steered.isneginf()] = -torch.inf  # so that the two differ by the bias alone
        fields = rows, positions, tokens, _log_chance(steered, tokens), _log_chance(logits, tokens)
        if self.revises:
            new = (tokens != before) | self.open[rows, positions]
            fields = rows[new], positions[new], tokens[new], fields[3][new], fields[4][new]
        self.tokens[rows, positions] = tokens
        self.open[rows, positions] = False
        return Step(*fields)

    def _redraw_vetoed(
        self, rows: Tensor, positions: Tensor, tokens: Tensor, logits: Tensor, keys: Tensor, how: Settings
    ) -> None:
        """Mend `tokens` in place. They are written one by one, so that each is checked beside the others."""
        for i, (row, position) in enumerate(zip(rows.tolist(), positions.tolist(), strict=True)):
            text = self.tokens[row].tolist()
            spot = Spot(text[:position], text[position + 1 :], int(self.editable[row, :position].sum()))
            while not (self.broken[row] or self.steering.allows(row, int(tokens[i]), spot)):
                logits[i, tokens[i]] = -torch.inf
                if logits[i].isneginf().all():
                    raise InputError("The bans leave no token to write. Ban fewer words.")
                tokens[i] = draw(logits[i : i + 1], how, keys[i : i + 1])[0]
            self.tokens[row, position] = tokens[i]

    def _allocate(
        self, allocator: Allocator, view: View, step: int, times: tuple[float, float], noisy: Tensor, predicted: Tensor
    ) -> Snapshot | None:
        """Give each token its timestep, as global time goes from the first of `times` to the second."""
        rows = view.rows
        readable = (self.text & ~self.open & ~self.ended)[rows]
        view = view._replace(tokens=self.tokens[rows], written=self.written[rows], readable=readable)
        editable = view.written & readable
        wanted = self.snapshots or self.settings.allocation != "constant"
        importance = self.steering.importance(view, editable) if wanted else torch.zeros_like(allocator.times[rows])
        chance = uniform(derive(~self.keys[rows], step))
        own = allocator.allocate(step, times[1], rows, editable, importance, chance)
        if not self.snapshots:
            return None
        confidences = (self.steering.confidence(view._replace(tokens=each)) for each in (predicted, view.tokens))
        return Snapshot(rows, times[0], noisy, predicted, view.tokens, own, importance, *confidences)

    def _pad(self, rows: Sequence[Sequence[int]], filler: int) -> Tensor:
        return padded(rows, filler).to(self.backbone.device)


def _text(job: Job, backbone: Backbone) -> list[bool]:
    """Mark what a guide reads: the output, and the words around it that are not instructions."""
    whole, added = job.settings.guide_on == "whole", backbone.vocabulary.added
    return [
        block != FIXED or (whole and position >= job.start and token not in added)
        for position, (token, block) in enumerate(zip(job.tokens, job.blocks, strict=True))
    ]


def _log_chance(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.log_softmax(dim=1).gather(1, tokens[:, None])[:, 0]
