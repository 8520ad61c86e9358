"""Block diffusion over a causal context, as in Nemotron-Labs-Diffusion.

The text so far is read causally, which also gives the next block's first token, its seed. The rest of that block is
denoised with two-way attention, and read again causally once it is whole. Blocks count from the end of the prompt.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from dlmsteer.engine.causal import BlockCausalSequence
from dlmsteer.engine.jobs import FIXED, Canvas, Job
from dlmsteer.kernels.prefixes import Tokens
from dlmsteer.kernels.queries import Query
from dlmsteer.models.backbone import Backbone


class SeededSequence(BlockCausalSequence):
    def __init__(self, backbone: Backbone, job: Job, *, frames: bool = False) -> None:
        self._start = job.editable[0]
        self._size = backbone.block or 1
        length = len(job.editable)
        offsets = range(math.ceil(length / self._size) * self._size)
        turns = [2 * (offset // self._size) + bool(offset % self._size) for offset in offsets]  # a seed has its own
        canvas = Canvas(
            tokens=[*job.canvas.tokens[: self._start], *[None] * len(turns)],
            blocks=[FIXED] * self._start + turns[:length] + [FIXED] * (len(turns) - length),
            appears=[0] * self._start + turns,
        )
        super().__init__(backbone, replace(job, canvas=canvas), frames=frames)

    @property
    def prompt(self) -> Tokens:
        return self.tokens[: self._start - 1]

    def query(self) -> Query:
        query = super().query()
        if self._is_at_seed:
            return replace(query, tokens=query.tokens[:-1], predicted=[self._block[0] - 1], two_way=self._block[0])
        return replace(query, two_way=self._whole_blocks(self._block[0]))

    @property
    def _is_at_seed(self) -> bool:
        return self._block[0] == self._whole_blocks(self._block[0])

    def _columns_to_compute(self, *, first: bool) -> Sequence[int]:
        return range(self._final, len(self._visible) - self._is_at_seed)

    def _whole_blocks(self, length: int) -> int:
        return length - (length - self._start) % self._size
