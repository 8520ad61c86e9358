"""Masked diffusion where attention is causal between blocks. A finished block's cache entries are then exact."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dlmsteer.engine.processes.masked import MaskedRow, unmask
from dlmsteer.engine.row import Step
from dlmsteer.engine.updates import Update
from dlmsteer.kernels.cache import Opening, Slot
from dlmsteer.kernels.prefixes import Prefix, Tokens
from dlmsteer.kernels.queries import Query


class BlockCausalRow(MaskedRow):
    _final = 0  # how many columns have their final entries in the slot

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
        return super()._move_on(step)

    @property
    def cost(self) -> int:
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
    """Step the rows, but let a new one wait for another that is about to compute the same prefix."""
    new = [row for row in rows if row.may_take_over]
    waits = dict(zip(new, rows[0].backbone.prefixes.should_wait([row.prompt for row in new]), strict=True))
    return unmask([row for row in rows if not waits.get(row)])
