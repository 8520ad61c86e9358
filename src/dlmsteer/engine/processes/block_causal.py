"""Masked diffusion where attention is causal between blocks. A finished block's cache entries are then exact."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from dlmsteer.engine.guessing import Foreseen, guess
from dlmsteer.engine.processes.masked import MaskedRow, unmask
from dlmsteer.engine.row import Step
from dlmsteer.engine.updates import Update
from dlmsteer.kernels.cache import Opening, Slot
from dlmsteer.kernels.prefixes import Prefix, Tokens
from dlmsteer.kernels.queries import Query
from dlmsteer.kernels.separate_rows import KEY_STEP


class BlockCausalRow(MaskedRow):
    _final = 0  # how many columns have their final entries in the slot
    foreseen: Sequence[Foreseen] = ()  # the first is for the next step. Each later one holds if the guesses go on right

    def _plan_pass(self, *, first: bool) -> Sequence[int]:
        """A model that predicts from the position before a mask has no need to read it."""
        return range(self._final, len(self._visible) - self.backbone.shift)

    def apply(self, step: Step) -> Update:
        """Other rows may take over the prompt's entries, even if this one ends at its first step."""
        if self.slot and not (self.steps or step.error) and self._shares:
            self.backbone.prefixes.add(Prefix(self.prompt, self.slot))
        return super().apply(step)

    def _move_on(self, step: Step) -> bool:
        if self.slot:
            self._final = self._whole_blocks(self._block[0])
        guessed_right = step.memory and step.memory[0].after == self.tokens[self._block[0]]
        self.foreseen = step.memory if guessed_right else ()
        return super()._move_on(step)

    def fork(self, branch: int) -> Self:
        forked = super().fork(branch)
        forked.foreseen = ()  # its slot lacks the guesses' entries
        return forked

    @property
    def cost(self) -> int:
        if self.foreseen:
            return 0
        prefix = self._known_prefix()
        return super().cost - (len(prefix.tokens) if prefix else 0)

    @property
    def held(self) -> int:
        opening = self.slot.page.opening if self.slot else self._opening(self.prompt)
        return self.size - (opening.length if opening else 0)

    @property
    def stepper(self) -> Callable[[Sequence[Any]], Mapping[Any, Step]]:
        return _advance

    @property
    def prompt(self) -> Tokens:
        """The part of it whose entries another row could take over."""
        return self.tokens[: self._whole_blocks(self.job.editable[0] - self.backbone.shift)]

    @property
    def may_take_over(self) -> bool:
        return self._shares and not self.slot

    def query(self) -> Query:
        if prefix := self._known_prefix():
            self._final = len(prefix.tokens)
            self.slot = self._new_slot()
            self.slot.copy_from(prefix.slot, self._final)
            self._computed = self._plan_pass(first=True)
        return super().query()

    def guesses(self, most: int) -> list[int]:
        """Return tokens that may come next, where the model writes one at a time."""
        if self.backbone.block != 1 or not self.job.config.cache:
            return []
        position = self._block[0]
        room = -(position + 1) % KEY_STEP  # any more would be read with more keys, and so round differently
        return guess(self.tokens[:position], self.job.editable[0], min(most, room, self.job.editable[-1] - position))

    @property
    def _shares(self) -> bool:
        """Shifts to the residual stream change the entries, so a row that has them shares none."""
        return self.job.config.cache and not self.job.controls.shifts

    def _whole_blocks(self, length: int) -> int:
        return length - length % (self.backbone.block or 1)

    def _known_prefix(self) -> Prefix | None:
        return self.backbone.prefixes.longest(self.prompt) if self.may_take_over else None

    def _new_slot(self) -> Slot:
        return self.backbone.cache.slot(self.size, self._opening(self.tokens[: self._final]))

    def _opening(self, tokens: Tokens) -> Opening | None:
        return self.backbone.prefixes.opening(tokens) if self._shares else None


def _advance(rows: Sequence[BlockCausalRow]) -> dict[MaskedRow, Step]:
    """Rows that have their logits already go first, with no pass. New rows wait for one that has their prompt."""
    if ready := [row for row in rows if row.foreseen]:
        return _from_foreseen(ready)
    new = [row for row in rows if row.may_take_over]
    waits = dict(zip(new, rows[0].backbone.prefixes.should_wait([row.prompt for row in new]), strict=True))
    return _from_pass([row for row in rows if not waits.get(row)])


def _from_foreseen(rows: Sequence[BlockCausalRow]) -> dict[MaskedRow, Step]:
    steps = unmask(rows, lambda ordered: torch.stack([row.foreseen[0].logits for row in ordered]))
    return {row: replace(steps[row], memory=row.foreseen[1:]) for row in rows}


def _from_pass(rows: Sequence[BlockCausalRow]) -> dict[MaskedRow, Step]:
    """Compute the rows' next logits, and those that would follow their guesses."""
    ahead: dict[MaskedRow, Sequence[Foreseen]] = {}

    def predict(ordered: Sequence[BlockCausalRow]) -> Tensor:
        backbone, queries = ordered[0].backbone, [row.query() for row in ordered]
        guesses = [row.guesses(backbone.cheap_tokens // len(ordered) - 1) for row in ordered]
        queries = list(map(_with_guesses, queries, guesses))
        logits = backbone.predict(queries)
        if not any(guesses):
            return logits
        parts = logits.split([len(query.predicted) for query in queries])
        for row, own, part in zip(ordered, guesses, parts, strict=True):
            ahead[row] = list(map(Foreseen, own, part[1:]))
        return torch.stack([part[0] for part in parts])

    return {row: replace(step, memory=ahead.get(row)) for row, step in unmask(rows, predict).items()}


def _with_guesses(query: Query, guesses: Sequence[int]) -> Query:
    """Put the guesses before the query's one mask, and ask for the logits at each of them too."""
    if not guesses:
        return query
    *text, mask = query.tokens
    end = len(text) + len(guesses)
    return replace(
        query,
        tokens=[*text, *guesses, mask],
        predicted=range(len(text), end + 1),
        computed=range(query.computed[0], end),
    )
