"""The settings of the loop. Each default is the published algorithm's, and presets change it."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import model_validator

from dlmsteer.errors import InputError
from dlmsteer.options.records import About, Record

MAX_NEW_TOKENS = 8192
SENTENCE_TOKENS = 48  # the room that a sentence gets where no length is given
# These have no meaning where each gap has its own length.
LENGTH_SETTINGS = ("max_new_tokens", "min_new_tokens", "sentences", "lookahead", "whole_canvas")
# These have none under a schema or regex.
FREE_TEXT_SETTINGS = (
    *("sentences", "min_new_tokens", "steps", "order", "eos_last", "threshold"),
    *("revisions", "allocation", "time_start"),
)

TIMING = "Timesteps"
_LENGTH, _SAMPLING, _SCORES = "Length", "Sampling", "Steering by token scores"
_GUIDE, _ACTIVATION = "Classifier guidance", "Activation steering"
_SHARE, _MASKED, _NOT_UNIFORM = (0, 1), ("masked",), ("masked", "simplex")
_ALLOCATIONS = ("constant", "linear", "linear-reverse", "random", "adaptive", "shuffled")
_ORDERED = (("min_new_tokens", "max_new_tokens"), ("guide_start", "guide_end"), ("time_end", "time_start"))


def _masking(help: str, between: tuple[float, float] | None = None, choices: tuple[str, ...] = ()) -> About:
    return About(help, "Masked diffusion", between, choices, processes=_MASKED)


class Config(Record):
    """Every choice that shapes an output, besides the prompt, the steering and the seed."""

    noun = "setting"

    max_new_tokens: Annotated[int, About("The most tokens to write.", _LENGTH, (1, MAX_NEW_TOKENS))] = 128
    min_new_tokens: Annotated[int, About("The fewest, for models that choose where to end.", _LENGTH, (0, 8192))] = 0
    sentences: Annotated[int, About("Write so many whole sentences. 0 is off.", _LENGTH, (0, 170))] = 0

    temperature: Annotated[float, About("Higher is more varied. 0 takes the likeliest token.", _SAMPLING, (0, 100))] = (
        1.0
    )
    top_k: Annotated[int, About("Draw from the K likeliest tokens.", _SAMPLING, (0, 10**7), (), _NOT_UNIFORM)] = 0
    top_p: Annotated[float, About("Draw from the likeliest with this mass.", _SAMPLING, _SHARE, (), _NOT_UNIFORM)] = 1.0
    # None: one a token, or a trained denoiser's own timesteps.
    steps: Annotated[int | None, About("Denoising steps. Fewer is faster and rougher.", _SAMPLING, (1, 10**5))] = None
    int8: Annotated[bool, About("On a CPU, compute in int8. Faster, and less exact.", _SAMPLING)] = False

    # None: as in the texts that the table was counted from. 0: DLM-SWAI's constant bias.
    pace: Annotated[float | None, About("How often style words appear.", _SCORES, (0, 100), (), _MASKED)] = 0.0
    floor: Annotated[float, About("Boost no token less likely than this share of the best.", _SCORES, _SHARE)] = 0.0
    instruct: Annotated[bool, About("Also name the class in the prompt.", _SCORES, processes=_MASKED)] = False
    clip: Annotated[float, About("τ, the largest token score that counts.", _SCORES, (0, 1000))] = 8.0

    block_size: Annotated[int | None, _masking("Tokens denoised together.", (1, 10**6))] = None  # None: all
    lookahead: Annotated[int, _masking("Extra masks shown after the block.", (0, MAX_NEW_TOKENS))] = 0
    whole_canvas: Annotated[bool, _masking("Show all of the masks from the first step.")] = False
    order: Annotated[str, _masking("What to unmask first.", None, ("confidence", "margin", "entropy", "random"))] = (
        "confidence"
    )
    eos_last: Annotated[bool, _masking("Unmask last where the model wants to stop.")] = False
    cache: Annotated[bool, _masking("Within a block, recompute only that block.")] = False
    refresh: Annotated[int, _masking("Between blocks, recompute only so many tokens; 0 for all.", (0, 10**6))] = 0
    refresh_ahead: Annotated[
        int | None, _masking("Under --refresh, recompute only so many masks after the block.", (0, 10**6))
    ] = None  # None: all of them
    threshold: Annotated[float, _masking("Also commit every token that is at least this likely.", _SHARE)] = 0.0
    revisions: Annotated[int, _masking("Rounds of masking again and rewriting.", (0, 1000))] = 0

    guide_method: Annotated[str, About("How it acts.", _GUIDE, None, ("gradient", "first-order", "exact"))] = "gradient"
    guide_strength: Annotated[float, About("λ or γ, for a guide that gives none.", _GUIDE, (0, 10**6))] = 2000.0
    guide_iterations: Annotated[int, About("Gradient steps in each denoising step.", _GUIDE, (1, 100))] = 3
    guide_candidates: Annotated[int, About("Tokens weighed at each place; 0 for all.", _GUIDE, (0, 10**7))] = 0
    guide_contrast: Annotated[float, About("How hard to push the other classes down.", _GUIDE, (0, 100))] = 0.0
    guide_schedule: Annotated[str, About("Its strength.", _GUIDE, None, ("constant", "rising", "falling"))] = "constant"
    guide_start: Annotated[float, About("Guide from this share of the run on.", _GUIDE, _SHARE)] = 0.0
    guide_end: Annotated[float, About("Guide up to this share of the run.", _GUIDE, _SHARE)] = 1.0
    guide_on: Annotated[str, About("What the guide reads.", _GUIDE, choices=("whole", "output"))] = "whole"
    one_guide: Annotated[bool, About("Draw one of the guides at each step, instead of adding all.", _GUIDE)] = False

    simplex: Annotated[bool, About("Run a masked LM as a simplex denoiser.", TIMING, processes=_NOT_UNIFORM)] = False
    allocation: Annotated[str | Callable[..., Any], About("Each token's timestep.", TIMING, None, _ALLOCATIONS)] = (
        "constant"
    )
    allocation_alpha: Annotated[float, About("α of adaptive allocation. 1 is constant.", TIMING, _SHARE)] = 0.6
    allocation_warmup: Annotated[int, About("First steps that use constant allocation.", TIMING, (0, 10**5))] = 0
    monotone: Annotated[bool, About("Never raise a token's timestep.", TIMING)] = False
    time_start: Annotated[float, About("t/T at the first step or revision.", TIMING, _SHARE, (), _NOT_UNIFORM)] = 1.0
    time_end: Annotated[float, About("t/T after the last.", TIMING, _SHARE)] = 0.0
    time_power: Annotated[float, About("Over 1, more of the steps fall at low noise.", TIMING, (1, 8))] = 1.0
    self_condition: Annotated[
        str, About("Which prediction the next step reads.", TIMING, None, ("guided", "unguided"), ("simplex",))
    ] = "guided"
    tta_details: Annotated[
        bool, About("Count time, start and end as TTA-Diffusion's code does.", TIMING, processes=("simplex",))
    ] = False

    layers: Annotated[str | None, About("Where it acts, as 14-21. Default: the third quarter.", _ACTIVATION)] = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for small, large in _ORDERED:
            if {small, large} <= self.model_fields_set and getattr(self, small) > getattr(self, large):
                raise InputError(f"{small} is {getattr(self, small)}, so {large} cannot be {getattr(self, large)}.")
        self.layer_numbers()
        return self

    def layer_numbers(self) -> list[int]:
        """Read numbers such as "8,12-15". The list is empty if none were given."""
        if self.layers is None:
            return []
        spans = [re.fullmatch(r"\s*(\d{1,3})(?:-(\d{1,3}))?\s*", part) for part in self.layers.split(",")]
        ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0) for span in spans]
        if not all(ranges):
            raise InputError(
                f"Cannot read the layers {self.layers!r}. Give numbers and rising ranges, such as 8,12-15."
            )
        return sorted({layer for each in ranges for layer in each})
