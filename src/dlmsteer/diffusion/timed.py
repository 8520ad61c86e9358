"""The loop of the trained processes, in which every step predicts every token anew from its own level of noise."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from dlmsteer.backbones.denoiser import Denoiser
from dlmsteer.diffusion.allocation import Allocator
from dlmsteer.diffusion.jobs import Job
from dlmsteer.diffusion.noise import derive
from dlmsteer.diffusion.run import NEVER, Run, Step
from dlmsteer.diffusion.schedule import plan_times
from dlmsteer.steering.base import View


class TimedRun(Run):
    backbone: Denoiser

    def __init__(self, backbone: Denoiser, jobs: Sequence[Job], *, snapshots: bool = False) -> None:
        super().__init__(backbone, jobs, snapshots=snapshots)
        self.steps = self.settings.steps or backbone.card.timesteps
        self.allocator = Allocator(self.settings, self.steps, self.tokens)
        self.drawing = self.settings  # how tokens are drawn from a step's logits

    @abstractmethod
    def _predict(self, view: View, step: int, times: tuple[float, float]) -> tuple[Tensor, Tensor, Tensor]:
        """Return, for the view's places: the tokens that show in the noise, the likeliest, and logits to draw from."""

    def _remember(self, view: View, steered: Tensor) -> None:
        """Keep what the next step needs, besides the tokens."""

    def __iter__(self) -> Iterator[Step]:
        for number, times in enumerate(pairwise(plan_times(self.settings, self.steps))):
            rows = self.running.nonzero()[:, 0]
            if not len(rows):
                return
            with torch.no_grad():
                step = self._step(rows, number, times)
            self.running &= ~self.broken & (number < self.steps - 1)
            yield step

    def _step(self, rows: Tensor, number: int, times: tuple[float, float]) -> Step:
        places = self.editable[rows].nonzero(as_tuple=True)
        view = self._view(rows, *places, torch.full(rows.shape, number / self.steps, device=rows.device), number)
        with self.steering.predicting(view):
            noisy, predicted, logits = self._predict(view, number, times)
        steered = self.steering.reshape(view, logits)
        self.broken[rows[view.owners][steered.amax(dim=1).isnan()]] = True
        self._remember(view, steered)
        keys = derive(self.keys[rows][places], number)
        step = self._commit(view, logits, steered, keys, self.drawing, vet=number == self.steps - 1)
        texts = (view.tokens.index_put(places, each) for each in (noisy, predicted))
        return step._replace(snapshot=self._allocate(self.allocator, view, number, times, *texts))

    def _denoise(self, view: View, noisy: Tensor, time: float) -> Tensor:
        """Predict from the embeddings `noisy`. The network is told the global time, unless trained otherwise."""
        own = self._times(view)
        told = own if self.backbone.card.token_times else torch.full_like(own, time)
        attention = self.appears[view.rows] != NEVER
        logits = self.backbone.timed_logits(view.tokens, attention, view.owners, view.positions, noisy, told)
        return logits.add_(self.backbone.bans)

    def _times(self, view: View) -> Tensor:
        return self.allocator.times[view.rows[view.owners], view.positions]
