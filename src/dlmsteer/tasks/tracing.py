"""Turning a batch's steps into each row's trace and frames."""

import math
from collections.abc import Sequence

from dlmsteer.backbones.base import Backbone
from dlmsteer.diffusion.jobs import Job
from dlmsteer.diffusion.run import Snapshot, Step
from dlmsteer.tasks.results import Commit, Frame


class Tracer:
    """A trace holds, for each position, the last time that its token was written or changed."""

    def __init__(self, jobs: Sequence[Job], backbone: Backbone) -> None:
        self._backbone = backbone
        self._editable = [job.editable for job in jobs]
        self._steps = [0] * len(jobs)
        self._commits: list[dict[int, Commit]] = [{} for _ in jobs]
        self._frames: list[list[Frame]] = [[] for _ in jobs]

    def of(self, row: int) -> tuple[tuple[Commit, ...], tuple[Frame, ...] | None]:
        commits = sorted(self._commits[row].values(), key=lambda commit: (commit.step, commit.position))
        return tuple(commits), tuple(self._frames[row]) or None

    def record(self, step: Step) -> None:
        fields = step.rows, step.positions, step.tokens, step.steered.exp(), step.steered - step.unsteered
        for row, position, token, probability, boost in zip(*(field.tolist() for field in fields), strict=True):
            self._commits[row][position] = Commit(
                step=self._steps[row],
                position=self._editable[row].index(position),
                token=self._text(token) or "",
                probability=probability,
                boost=boost,
            )
        for row in {*(step.snapshot or step).rows.tolist()}:
            self._steps[row] += 1
        if step.snapshot:
            self._frame(step.snapshot)

    def _frame(self, shot: Snapshot) -> None:
        fields = shot.rows, shot.noisy, shot.predicted, shot.tokens, shot.times, shot.importance
        confidences = zip(shot.predicted_confidence.tolist(), shot.confidence.tolist(), strict=True)
        for row, *lists, pair in zip(*(field.tolist() for field in fields), confidences, strict=True):
            noisy, predicted, tokens, times, importance = ([each[i] for i in self._editable[row]] for each in lists)
            before, after = (None if math.isnan(value) else round(value, 4) for value in pair)
            frame = Frame(
                time=round(shot.time, 4),
                noisy=[*map(self._text, noisy)],
                predicted=[*map(self._text, predicted)],
                tokens=[*map(self._text, tokens)],
                times=[round(value, 3) for value in times],
                importance=[round(value, 3) for value in importance],
                predicted_confidence=before,
                confidence=after,
            )
            self._frames[row].append(frame)

    def _text(self, token: int) -> str | None:
        texts = self._backbone.vocabulary.texts
        return None if token == self._backbone.mask_id or token >= len(texts) else texts[token]
