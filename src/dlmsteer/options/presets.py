"""The presets, as data. What they mean for one family of models is in that family's file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Values = Mapping[str, Any]  # changes to the settings' own defaults


class Preset(NamedTuple):
    published: bool = False  # the papers' settings, with none of our mechanisms, and no change even by rounding
    approximate: bool = False
    searches: bool = False
    drafts: tuple[int, ...] = (1, 1)  # of a passage, in each round of a rewrite
    enough: float = 0.75  # the chance of being usable at which a rewrite is tried no further


PRESETS = {
    "default": Preset(),
    "fast": Preset(approximate=True, drafts=(1,), enough=0.5),
    "best": Preset(searches=True, drafts=(1, 1, 3, 4), enough=0.85),
    "paper": Preset(published=True),
}


@dataclass(frozen=True, kw_only=True)
class FamilyPresets:
    """A family's tuned settings, and what it can do. Each set of values but the first is laid over `default`."""

    default: Values
    fast: Values = field(default_factory=dict)
    generating: Values = field(default_factory=dict)  # for `generate`
    defaults_to_int8: bool = False  # in `generate` and `rewrite` on a CPU, unless a dtype is given
    searching: Values | None = None  # under search. None: it may not write prose, which is all that a critic knows
    simplex: Values | None = None  # what it changes in `SIMPLEX`. None: it cannot run as a simplex denoiser
    finishes_sentence: bool = True  # whether a text with no given length runs on to the end of its sentence


TTA: Values = {"max_new_tokens": 64, "top_p": 0.99, "allocation": "adaptive"}

# By process: DLM-SWAI §3.3, TTA-Diffusion's sentiment run and D-CBG. That run guides every step but the last, and
# pushes the other class down with a weight of one over its batch size of 200.
PAPER: Mapping[str, Values] = {
    "masked": {"steps": 128},
    "simplex": {**TTA, "tta_details": True, "guide_end": 0.9999, "guide_contrast": 1 / 200},
    "uniform": {"steps": 32, "guide_method": "exact", "guide_strength": 1.0},
}


# What the families of the masked process start from.
MASKED: Values = {
    "pace": 0.9,
    "floor": 0.002,
    "guide_method": "exact",
    "guide_candidates": 4,
    "guide_contrast": 0.1,
    "guide_strength": 1.0,
}
APPROXIMATE: Values = {"cache": True, "refresh": 8, "threshold": 0.9, "int8": True}

# An instruct model fits its answer to the masks that it sees, so it must see them all (LLaDA, Appendix B.4).
# Under search its branches must differ, so it is warmer there.
INSTRUCT_DIFFUSION = FamilyPresets(
    default={**MASKED, "block_size": 32, "whole_canvas": True, "temperature": 0.0},
    fast={**APPROXIMATE, "refresh": 64},
    searching={"temperature": 0.7},
)

# In simplex noise, a token is plain to see before this span of t/T and lost after it, for any vocabulary size.
TELLING_TIMES = (0.15, 0.6)
SIMPLEX: Values = {
    "steps": 50,
    "time_start": TELLING_TIMES[1],
    "time_end": TELLING_TIMES[0],
    "top_k": 40,
    "temperature": 0.85,
    "guide_strength": 400.0,
    "guide_iterations": 1,
    "guide_contrast": 0.05,
    "guide_candidates": 40,
}


class SearchPlan(NamedTuple):
    branches: int  # the ways in which each stretch is written
    stretch: int  # tokens


SEARCH = SearchPlan(branches=6, stretch=8)

# Several samples of one input would be copies under this temperature.
VARIED_TEMPERATURE = 0.6

# A masked model revises only when one of these is given. The others then take these values.
REVISION: Values = {"revisions": 3, "allocation": "constant", "time_start": 0.4}

# What rewriting changes in any preset but `paper`. A word that is being replaced holds nearly all the probability.
REWRITING: Values = {"temperature": 0.0, "floor": 1e-6}
PARAPHRASING: Values = {"temperature": 0.0}
