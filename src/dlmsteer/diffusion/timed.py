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
from dlmsteer.diffusion.run import NEVER, Draw, Run, Step, redraws, scored
from dlmsteer.diffusion.sampling import draw
from dlmsteer.diffusion.schedule import plan_times
from dlmsteer.steering.base import View
from dlmsteer.tensors import download


class TimedRun(Run):
    backbone: Denoiser

    def __init__(self, backbone: Denoiser, jobs: Sequence[Job], *, snapshots: bool = False) -> None:
        super().__init__(backbone, jobs, snapshots=snapshots)
        self.steps = self.settings.steps or backbone.card.timesteps
        self.allocator = Allocator(self.settings, self.steps, self.tokens)
        self.drawing = self.settings  # how tokens are drawn from a step's logits
        self._attention = self._up(self.appears != NEVER)

    @abstractmethod
    def _predict(self, view: View, own: Tensor, step: int, times: tuple[float, float]) -> tuple[Tensor, Tensor, Tensor]:
        """Return, for each place: the token that shows in its noise, the likeliest, and logits to draw from.

        `own` holds each place's t_i/T. Global time goes from the first of `times` to the second.
        """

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
        owners, positions = self.editable[rows].nonzero(as_tuple=True)
        view = self._view(rows, owners, positions, torch.full(rows.shape, number / self.steps), number)
        there, places = view.to(self.backbone.device), (rows[owners], positions)
        with self.steering.predicting(there):
            noisy, predicted, logits = self._predict(there, self._up(self.allocator.times[places]), number, times)
        steered = self.steering.rescore(there, self.steering.reshape(there, logits))
        self._remember(there, steered)
        keys = self._up(derive(self.keys[places], number))
        fetched = download(noisy, predicted, *scored(draw(steered, self.drawing, keys), steered, logits))

        def mend(i: int) -> Iterator[Draw]:
            return redraws(int(fetched[2, i]), steered[i], logits[i], keys[i], self.drawing)

        step = self._write_draws(*places, fetched[2:], mend if number == self.steps - 1 else None)
        texts = (view.tokens.index_put((owners, positions), each.long()) for each in fetched[:2])
        return step._replace(snapshot=self._allocate(self.allocator, view, number, times, *texts))

    def _denoise(self, view: View, noisy: Tensor, own: Tensor, time: float) -> Tensor:
        """Predict from the embeddings `noisy`. The network is told the global time, unless trained otherwise."""
        told = own if self.backbone.card.token_times else torch.full_like(own, time)
        attention = self._attention[view.rows]
        logits = self.backbone.timed_logits(view.tokens, attention, view.owners, view.positions, noisy, told)
        return logits.add_(self.backbone.bans)
