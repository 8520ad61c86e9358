"""Writing under a grammar, which can only say what may follow a text. So masks are filled from the left.

All that the grammar fixes after a drawn token, such as the next key of a schema, is laid down in the same step.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from torch import Tensor

from dlmsteer.engine.jobs import Job
from dlmsteer.engine.processes.block_causal import BlockCausalRow
from dlmsteer.engine.processes.masked import MaskedRow
from dlmsteer.engine.processes.seeded import SeededRow
from dlmsteer.engine.row import Draw, Step
from dlmsteer.engine.updates import Odds, Update
from dlmsteer.models.backbone import Backbone
from dlmsteer.steering.base import TokenContext


class StructuredRow(MaskedRow):
    def __init__(self, backbone: Backbone, job: Job, *, frames: bool = False) -> None:
        super().__init__(backbone, job, frames=frames)
        assert job.cursor
        self._cursor = job.cursor.copy()
        opening = self._cursor.take_fixed(first=True)
        self._opening_draws = self._laid(opening, 0)  # they are in view from the start, and told of with the first step
        for each in self._opening_draws:
            self.tokens[each.position] = each.token
        self._next = len(opening)  # the ordinal of the first mask
        self._go_to_first_mask()

    def fork(self, branch: int) -> Self:
        forked = super().fork(branch)
        forked._cursor = self._cursor.copy()
        return forked

    @staticmethod
    def restrict(rows: Sequence["StructuredRow"], logits: Tensor) -> None:  # type: ignore[override]
        for row, own in zip(rows, logits, strict=True):
            row._cursor.restrict(own)

    def allows(self, token: int, context: TokenContext) -> bool:
        """The safeguards of prose act only in prose, and a ban on all that the model chooses but a key."""
        cursor, controls = self._cursor, self.job.controls
        if cursor.is_end(token):
            return True
        if cursor.overruns(token):
            return False
        if cursor.is_in_prose and not cursor.closes(token):
            return super().allows(token, context)
        if cursor.is_in_key:
            return True
        word = [token, *cursor.rest_of_word(token)]
        return all(
            controls.strictly_allows(each, TokenContext([*context.before, *word[:size]], [], context.written + size))
            for size, each in enumerate(word)
        )

    def apply(self, step: Step) -> Update:
        if step.error:
            return super().apply(step)
        [drawn], cursor, room = step.draws, self._cursor, len(self.job.editable)
        cursor.take(drawn.token)
        fixed = cursor.take_fixed()
        if cursor.length + (not cursor.is_over) > room:
            return super().apply(Step(error=_out_of_room(room)))
        draws = [] if cursor.is_end(drawn.token) else [drawn, *self._laid(fixed, self._next + 1)]
        for each in self._opening_draws:
            self.tokens[each.position] = None
        draws, self._opening_draws, self._next = [*self._opening_draws, *draws], [], cursor.length
        top = self.job.top
        odds = (
            {}
            if top is None
            else {each.position: step.odds.get(each.position) or _certain(each, top) for each in draws}
        )
        return super().apply(replace(step, draws=draws, odds=odds))

    def _laid(self, tokens: Sequence[int], start: int) -> list[Draw]:
        return [Draw(self.job.editable[start + offset], token, 0.0, 0.0) for offset, token in enumerate(tokens)]

    def _move_on(self, step: Step) -> bool:
        if self._cursor.is_over:
            return False
        super()._move_on(step)
        self._go_to_first_mask()
        return True

    def _go_to_first_mask(self) -> None:
        position = self.job.editable[self._next]
        if position not in self._block:
            self._enter(next(number for number, block in enumerate(self._blocks) if position in block))
        self.waiting, self.quotas = [position], [1]


class _BlockCausal(StructuredRow, BlockCausalRow):
    pass


class _Seeded(StructuredRow, SeededRow):
    pass


def structured_row(backbone: Backbone, job: Job) -> StructuredRow:
    kind = _Seeded if backbone.is_seeded else _BlockCausal if backbone.block else StructuredRow
    return kind(backbone, job)


def _certain(fixed: Draw, top: int) -> Odds:
    return Odds(fixed.token, 0.0, ((fixed.token, 0.0),)[:top])


def _out_of_room(room: int) -> str:
    return f"The output was not complete after {room:,} tokens. Allow more new tokens, or ask for less."
