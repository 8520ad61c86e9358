"""Masked diffusion where attention is causal between blocks. A finished block's cache entries are then exact."""

from collections.abc import Sequence

from dlmsteer.backbones.packing import Query
from dlmsteer.backbones.prefixes import Prefix
from dlmsteer.engine.masked import MaskedRow
from dlmsteer.engine.row import Step


class BlockCausalRow(MaskedRow):
    _final = 0  # how many columns have their final entries in the slot

    def _plan_pass(self, *, first: bool) -> Sequence[int]:
        """A model that predicts from the position before a mask has no need to read it."""
        return range(self._final, len(self._visible) - self.backbone.shift)

    def _move_on(self, step: Step) -> bool:
        if self.slot:
            self._final = self._block[0] - self._block[0] % (self.backbone.block or 1)
            if self.steps == 1 and not self.job.controls.shifts:
                self.backbone.prefixes.keep(Prefix(self.tokens[: self._final], self.slot))
        return super()._move_on(step)

    @property
    def cost(self) -> int:
        prefix = self._shared_prefix()
        return super().cost - (len(prefix.tokens) if prefix else 0)

    def query(self) -> Query:
        if prefix := self._shared_prefix():
            self.slot, self._final = self.backbone.cache.slot(self.size), len(prefix.tokens)
            self.slot.copy_from(prefix.slot, self._final)
            self._computed = self._plan_pass(first=True)
        return super().query()

    def _shared_prefix(self) -> Prefix | None:
        """Shifts to the residual stream change the entries, so a row that has them shares none."""
        if self.slot or not self.job.config.masking.cache or self.job.controls.shifts:
            return None
        return self.backbone.prefixes.longest(self.tokens[: self._block[0] - self.backbone.shift])
