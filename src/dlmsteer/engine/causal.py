"""Masked diffusion where attention is causal between blocks. A causal LM is the case of one token a block.

A finished block's entries in the KV cache are then exact, so sequences can share a prefix (prefix caching). A slot is
one sequence's KV cache, and a column is an index into the model's input.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from dlmsteer.engine import masked
from dlmsteer.engine.jobs import FIXED, Canvas, Job, Update
from dlmsteer.engine.masked import MaskedSequence
from dlmsteer.engine.sequence import Step, Stepper
from dlmsteer.models.backbone import Backbone
from dlmsteer.models.kernels.cache import Prefix, Query, SharedPrefix, Slot, Tokens


class BlockCausalSequence(MaskedSequence):
    """A sequence that computes each finished block once, and starts from the KV cache of a prompt like its own."""

    _final_columns = 0  # how many columns have entries in the slot that will never change

    def _columns_to_compute(self, *, is_first_pass: bool) -> Sequence[int]:
        """Return the columns that are not yet final. A model with shifted logits need not read the last mask."""
        return range(self._final_columns, len(self._visible) - self.backbone.shift)

    def apply(self, step: Step) -> Update:
        """Offer the prompt's KV cache to other sequences after the first step, even if that is also the last."""
        if self.slot and self.steps == 0 and not step.error and self._uses_prefix_cache:
            self.backbone.prefixes.add(Prefix(self.prompt, self.slot))
        return super().apply(step)

    def _advance(self, step: Step) -> bool:
        if self.slot:
            self._final_columns = self._block_start(self._block[0])
        return super()._advance(step)

    @property
    def cost(self) -> int:
        prefix = self._known_prefix()
        return super().cost - (len(prefix.tokens) if prefix else 0)

    @property
    def cached_tokens(self) -> int:
        shared = self.slot.page.shared_prefix if self.slot else self._shared_prefix(self.prompt)
        return self.size - (shared.length if shared else 0)

    @property
    def stepper(self) -> Stepper:
        return _step_or_wait

    @property
    def prompt(self) -> Tokens:
        """The part of the prompt whose KV cache another sequence could reuse."""
        return self.tokens[: self._block_start(self.job.editable[0] - self.backbone.shift)]

    @property
    def may_reuse_prefix(self) -> bool:
        return self._uses_prefix_cache and not self.slot

    def query(self) -> Query:
        """Return its input to the next forward pass. Before the first, copy the KV cache of a known prefix."""
        prefix = self._known_prefix()
        if prefix:
            self._final_columns = len(prefix.tokens)
            self.slot = self._new_slot()
            self.slot.copy_from(prefix.slot, self._final_columns)
            self._to_compute = self._columns_to_compute(is_first_pass=True)
        return super().query()

    @property
    def _uses_prefix_cache(self) -> bool:
        """Whether it takes part in prefix caching. Activation steering changes the KV cache, and so rules that out."""
        return self.job.config.cache and not self.job.controls.shifts

    def _block_start(self, length: int) -> int:
        """Round a length, or a position, down to the start of one of the model's blocks."""
        return length - length % (self.backbone.block or 1)

    def _known_prefix(self) -> Prefix | None:
        return self.backbone.prefixes.longest(self.prompt) if self.may_reuse_prefix else None

    def _new_slot(self) -> Slot:
        return self.backbone.cache.slot(self.size, self._shared_prefix(self.tokens[: self._final_columns]))

    def _shared_prefix(self, tokens: Tokens) -> SharedPrefix | None:
        return self.backbone.prefixes.shared(tokens) if self._uses_prefix_cache else None


def _step_or_wait(sequences: Sequence[BlockCausalSequence]) -> dict[MaskedSequence, Step]:
    """Step the sequences, but let a new one wait for another that is about to compute the same prefix."""
    new = [sequence for sequence in sequences if sequence.may_reuse_prefix]
    should_wait = sequences[0].backbone.prefixes.should_wait([sequence.prompt for sequence in new])
    waiting = set(compress(new, should_wait))
    return masked.step([sequence for sequence in sequences if sequence not in waiting])


class SeededSequence(BlockCausalSequence):
    """Block diffusion over a causal context, as in Nemotron-Labs-Diffusion. Blocks count from the end of the prompt.

    The text so far is read causally, which also gives the next block's first token: its seed, which is no random seed.
    The rest of that block is denoised with bidirectional attention, and read again causally once it is whole.
    """

    def __init__(self, backbone: Backbone, job: Job) -> None:
        self._output_start = job.editable[0]
        self._block_size = backbone.block or 1
        length = len(job.editable)
        offsets = range(math.ceil(length / self._block_size) * self._block_size)
        # Each of the model's blocks is two blocks of the canvas, or turns: one for its seed, and one for the rest.
        turns = [2 * (offset // self._block_size) + bool(offset % self._block_size) for offset in offsets]
        canvas = Canvas(
            tokens=[*job.canvas.tokens[: self._output_start], *[None] * len(turns)],
            blocks=[FIXED] * self._output_start + turns[:length] + [FIXED] * (len(turns) - length),
            appears=[0] * self._output_start + turns,
        )
        super().__init__(backbone, replace(job, canvas=canvas))

    @property
    def prompt(self) -> Tokens:
        return self.tokens[: self._output_start - 1]

    def query(self) -> Query:
        """Return its input, which is all causal for a seed, and otherwise bidirectional within the block."""
        query = super().query()
        if self._is_at_seed:
            return replace(
                query, tokens=query.tokens[:-1], predicted=[self._block[0] - 1], bidirectional_from=self._block[0]
            )
        return replace(query, bidirectional_from=self._block_start(self._block[0]))

    @property
    def _is_at_seed(self) -> bool:
        return self._block[0] == self._block_start(self._block[0])

    def _columns_to_compute(self, *, is_first_pass: bool) -> Sequence[int]:
        return range(self._final_columns, len(self._visible) - self._is_at_seed)

    def _block_start(self, length: int) -> int:
        return length - (length - self._output_start) % self._block_size
