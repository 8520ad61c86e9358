"""Writing under a grammar, which can only say what may follow a text. So masks are filled from the left.

All that the grammar fixes after a sampled token, such as the next key of a schema, is laid down in the same step.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from torch import Tensor

from dlmsteer.engine.causal import BlockCausalSequence, SeededSequence
from dlmsteer.engine.jobs import Job, Odds, Update
from dlmsteer.engine.masked import MaskedSequence
from dlmsteer.engine.sequence import Sample, Step
from dlmsteer.models.backbone import Backbone
from dlmsteer.steering.base import TokenContext


class StructuredSequence(MaskedSequence):
    def __init__(self, backbone: Backbone, job: Job, *, frames: bool = False) -> None:
        super().__init__(backbone, job, frames=frames)
        assert job.cursor
        self._cursor = job.cursor.copy()
        self._leading = self._fixed_samples(
            self._cursor.take_fixed(first=True), 0
        )  # the model sees them from the start
        for leading in self._leading:
            self.tokens[leading.position] = leading.token
        self._next = len(self._leading)  # the ordinal of the first mask
        self._go_to_first_mask()

    def fork(self, branch: int) -> Self:
        forked = super().fork(branch)
        forked._cursor = self._cursor.copy()
        return forked

    @staticmethod
    def restrict(sequences: Sequence["StructuredSequence"], logits: Tensor) -> None:  # type: ignore[override]
        for sequence, next_logits in zip(sequences, logits, strict=True):
            sequence._cursor.restrict(next_logits)

    def allows(self, token: int, context: TokenContext) -> bool:
        """Check a token against the constraints. All of them hold in prose, only bans in other values, none in keys."""
        cursor = self._cursor
        controls = self.job.controls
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
        [sample] = step.samples
        cursor = self._cursor
        cursor.take(sample.token)
        fixed = cursor.take_fixed()
        room = len(self.job.editable)
        if cursor.length + (not cursor.is_over) > room:
            return super().apply(Step(error=_out_of_room(room)))
        samples = self._leading
        for leading in samples:
            self.tokens[leading.position] = None  # so that they are reported as written in this step
        if not cursor.is_end(sample.token):
            samples = [*samples, sample, *self._fixed_samples(fixed, self._next + 1)]
        self._leading = []
        self._next = cursor.length
        odds = {}
        if self.job.top is not None:
            odds = {each.position: step.odds.get(each.position) or _certain(each, self.job.top) for each in samples}
        return super().apply(replace(step, samples=samples, odds=odds))

    def _fixed_samples(self, tokens: Sequence[int], start: int) -> list[Sample]:
        return [Sample(self.job.editable[start + offset], token, 0.0, 0.0) for offset, token in enumerate(tokens)]

    def _advance(self, step: Step) -> bool:
        if self._cursor.is_over:
            return False
        super()._advance(step)
        self._go_to_first_mask()
        return True

    def _go_to_first_mask(self) -> None:
        position = self.job.editable[self._next]
        if position not in self._block:
            self._enter_block(next(number for number, block in enumerate(self._blocks) if position in block))
        self.masked = [position]
        self.quotas = [1]


class _BlockCausal(StructuredSequence, BlockCausalSequence):
    pass


class _Seeded(StructuredSequence, SeededSequence):
    pass


def structured_sequence(backbone: Backbone, job: Job) -> StructuredSequence:
    kind = _Seeded if backbone.is_seeded else _BlockCausal if backbone.block else StructuredSequence
    return kind(backbone, job)


def _certain(fixed: Sample, top: int) -> Odds:
    return Odds(fixed.token, 0.0, ((fixed.token, 0.0),)[:top])


def _out_of_room(room: int) -> str:
    return f"The output was not complete after {room:,} tokens. Allow more new tokens, or ask for less."
