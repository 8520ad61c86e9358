"""A masked LM with an adapter from `train rewriter`: an instruct diffusion model whose instruction names a style.

It reads this, and fills in the masks. A line break is its end token, and also pads the rest of the canvas.

    [CLS] Send it. Now.
    Polite:[MASK][MASK][MASK][MASK][MASK][MASK][MASK][MASK][MASK][MASK][MASK][MASK][MASK][MASK][SEP]
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from dlmsteer.config import INSTRUCT_DIFFUSION, Config, FamilyPresets
from dlmsteer.models.families.masked_lm import MaskedLM
from dlmsteer.models.kernels import hooks

BUILTIN_FOLDER = Path(__file__).parents[1] / "rewriter"  # the adapter that ships in the package
PARAPHRASE = "paraphrase"  # the style that asks only for other words
END = "\n"  # the base has never predicted its special tokens, so one of those would be slow to learn

# The system message is the style. The text gets a leading space, so that its first word is spelt as the answer's is.
CHAT_TEMPLATE = (
    "{% set style = messages | selectattr('role', 'eq', 'system') | map(attribute='content') | first %}"
    "{% set text = messages | selectattr('role', 'eq', 'user') | map(attribute='content') | list | last %}"
    "{{ cls_token }} {{ text.split() | join(' ') }}\n"
    "{{ (style or '" + PARAPHRASE + "') | capitalize }}:"
    "{% if messages[-1].role == 'assistant' %} {{ messages[-1].content }}{% endif %}"
)


_PRESETS = replace(
    INSTRUCT_DIFFUSION,
    # One block, in order of confidence. The paper's constant bias keeps its meaning better than the paced one does.
    default={
        **INSTRUCT_DIFFUSION.default,
        **{"block_size": None, "eos_last": True, "cache": True, "refresh": 1, "pace": 0, "max_new_tokens": 512},
    },
    # From left to right. Each step computes only the token that was just committed, and the next mask.
    fast={"block_size": 1, "refresh_ahead": 0, "int8": True},
    defaults_to_int8=True,
)


def canvas_length(prompt_tokens: int) -> int:
    """Return the number of masks after a prompt. It leaves room for an answer that is longer than its source."""
    return int(prompt_tokens * 1.15) + 2


class Rewriter(MaskedLM):
    paper_strength = 0.3
    styles: Sequence[str] = ()  # that its adapter was taught

    @property
    def presets(self) -> FamilyPresets:
        return _PRESETS

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        return frozenset(self.vocabulary.encode(END)[-1:])

    def frame(self, *, chat: bool) -> tuple[list[int], list[int]]:
        _, closing = self.vocabulary.frame
        return [], closing

    def output_length(self, prompt: int, config: Config, seed: tuple[int, ...]) -> int:
        return min(canvas_length(prompt), config.max_new_tokens)

    def can_write(self, text: str) -> bool:
        return END not in text

    def logits_under(self, attends: Tensor, tokens: Tensor, positions: Tensor, predicted: Tensor) -> Tensor:
        """Return the logits at the `predicted` tokens [batch, length], for training under an attention of one's own.

        `attends` is [batch, queries, keys]. A layer with a sliding window keeps to it, by the tokens' `positions`.
        """
        kinds = getattr(self.shape, "layer_types", None)
        mask: Any = attends[:, None]
        if kinds:
            patterns = dict(zip(kinds, self.patterns, strict=True))
            queries, keys = positions[:, None, :, None], positions[:, None, None, :]
            mask = {kind: mask & pattern.allows(queries, keys) for kind, pattern in patterns.items()}
        rows, columns = predicted.nonzero(as_tuple=True)
        with hooks.passing(hooks.Pass((rows, columns), None, None)):
            output = self.module(input_ids=tokens, position_ids=positions + self.first_position, attention_mask=mask)
        return output.logits[0].float()

    def around(self, module: Any) -> "Rewriter":
        packed = super().around(module)
        assert isinstance(packed, Rewriter)
        packed.styles = self.styles
        return packed
