"""The sampler's settings as a typed record, and the presets that change them.

A field is declared once, with an `About`. Its keyword, flag, recipe key and checks all follow from that.
"""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from dlmsteer.errors import InputError, check_number, listing
from dlmsteer.names import choose

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Name = str | os.PathLike[str]


def listed(items: str | Iterable[str] | None) -> tuple[str, ...]:
    """Return a tuple of strings, also where the user gave one string or None."""
    return (items,) if isinstance(items, str) else tuple(items or ())


Texts = Annotated[Sequence[str], BeforeValidator(listed)]


@dataclass(frozen=True)
class About:
    """What a field means, and which values it takes."""

    help: str = ""  # a field with no help has no flag
    section: str | None = None  # its heading in --help-all. With none, it is in --help too
    between: tuple[float, float] | None = None
    choices: Sequence[str] = ()
    processes: Sequence[str] = ("masked", "simplex", "uniform")  # the diffusion processes that use it
    metavar: str | None = None


class Record(BaseModel):
    """An immutable set of fields that is validated when it is made. A mistake raises one `InputError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)
    noun: ClassVar[str] = "key"  # what messages call a field

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise InputError(_error_message(error.errors()[0], self.noun, type(self).model_fields)) from None

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these changes, which are not validated."""
        return self.model_copy(update=changes)

    @classmethod
    def about(cls, name: str) -> About:
        return next((item for item in cls.model_fields[name].metadata if isinstance(item, About)), About())

    @classmethod
    def default(cls, name: str) -> Any:
        return cls.model_fields[name].default

    @field_validator("*", mode="before")
    @classmethod
    def _check_range_and_choices(cls, value: Any, info: ValidationInfo) -> Any:
        name = info.field_name or ""
        about = cls.about(name)
        if about.between and value is not None:
            check_number(name, value, *about.between, whole=cls.model_fields[name].annotation in (int, int | None))
        if about.choices and not callable(value):
            return choose(str(value), about.choices, name.replace("_", " "))
        return value


def build(kind: type[T], keys: Mapping[str, Any]) -> T:
    """Make a plain dataclass from a user's keys, with a record's checks and messages."""
    try:
        return TypeAdapter(kind).validate_python(keys, extra="forbid")
    except ValidationError as error:
        raise InputError(_error_message(error.errors()[0], "key", vars(kind)["__dataclass_fields__"])) from None


def _error_message(error: Mapping[str, Any], noun: str, names: Iterable[str]) -> str:
    """Reword one of pydantic's errors for a user. `names` are the valid fields."""
    path = ".".join(map(str, error["loc"]))
    cause = error.get("ctx", {}).get("error")  # what one of our validators raised
    if cause:
        return f"In {path}: {cause}" if path and isinstance(error["input"], Mapping) else str(cause)
    if error["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"Unknown {noun} {path!r}. Choose from: {listing(names, 100)}."
    if error["type"] == "missing":
        return f"The {noun} {path!r} is missing."
    return f"The {noun} {error['loc'][0]!r} cannot take the value {error['input']!r:.80}. {error['msg']}."


def takes(record: type[Record]) -> Callable[[F], F]:
    """Return a decorator that lists a record's fields in a method's signature, for `help`. Calls are not changed."""

    def decorate(method: F) -> F:
        signature = inspect.signature(method)
        *parameters, var_keywords = signature.parameters.values()
        for name in sorted(record.model_fields, key=is_setting):
            default = None if is_setting(name) else record.default(name)  # a setting's default is the preset's
            annotation = record.model_fields[name].annotation
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation))
        method.__signature__ = signature.replace(parameters=[*parameters, var_keywords])  # type: ignore[attr-defined]
        return method

    return decorate


def is_setting(name: str) -> bool:
    """Say whether an option is one of the sampler's settings, which presets change."""
    return name in Config.model_fields


MAX_NEW_TOKENS = 8192
SENTENCE_TOKENS = 48  # the room that a sentence gets where no length is given
# These have no meaning where each gap has its own length.
LENGTH_SETTINGS = ("max_new_tokens", "min_new_tokens", "sentences", "lookahead", "whole_canvas")
# These have no meaning under a schema or regex.
FREE_TEXT_SETTINGS = (
    *("sentences", "min_new_tokens", "steps", "order", "mask_window", "eos_last", "threshold"),
    *("revisions", "allocation", "time_start"),
)

TIMING = "Timesteps"  # this and the next four are headings in --help-all
_LENGTH = "Length"
_SAMPLING = "Sampling"
_SCORES = "Steering by token scores"
_GUIDE = "Classifier guidance"
_SHARE = (0, 1)  # a range
_MASKED = ("masked",)  # this and the next are the processes that use a setting
_NOT_UNIFORM = ("masked", "simplex")
_ORDERS = ("confidence", "margin", "entropy", "random")
_POLICIES = ("constant", "linear", "linear-reverse", "random", "adaptive", "shuffled")
_MIN_MAX_PAIRS = (("min_new_tokens", "max_new_tokens"), ("guide_start", "guide_end"), ("time_end", "time_start"))


def _masking(help: str, between: tuple[float, float] | None = None, choices: tuple[str, ...] = ()) -> About:
    return About(help, "Masked diffusion", between, choices, processes=_MASKED)


class Config(Record):
    """The sampler's settings. Each default is the published algorithm's, and presets change it.

    An `About` gives in order: the help, its heading, the range, the choices, and the processes that use the setting.
    """

    noun = "setting"

    max_new_tokens: Annotated[int, About("The most tokens to write.", _LENGTH, (1, MAX_NEW_TOKENS))] = 128
    min_new_tokens: Annotated[int, About("The fewest, for models that choose where to end.", _LENGTH, (0, 8192))] = 0
    sentences: Annotated[int, About("Write so many whole sentences. 0 is off.", _LENGTH, (0, 170))] = 0

    temperature: Annotated[float, About("Higher is more varied. 0 is greedy.", _SAMPLING, (0, 100))] = 1.0
    top_k: Annotated[int, About("Sample from the K likeliest tokens.", _SAMPLING, (0, 10**7), (), _NOT_UNIFORM)] = 0
    top_p: Annotated[float, About("Sample from the nucleus of this mass.", _SAMPLING, _SHARE, (), _NOT_UNIFORM)] = 1.0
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
    order: Annotated[str, _masking("What to unmask first.", choices=_ORDERS)] = "confidence"
    mask_window: Annotated[
        int | None, _masking("Choose only among so many of the block's next masks, up to a written stop.", (1, 10**6))
    ] = None  # None: among all of them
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
    guide_candidates: Annotated[int, About("Tokens weighed per position; 0 for all.", _GUIDE, (0, 10**7))] = 0
    guide_contrast: Annotated[float, About("How hard to push the other classes down.", _GUIDE, (0, 100))] = 0.0
    guide_schedule: Annotated[str, About("Its strength.", _GUIDE, None, ("constant", "rising", "falling"))] = "constant"
    guide_start: Annotated[float, About("Guide from this share of the run on.", _GUIDE, _SHARE)] = 0.0
    guide_end: Annotated[float, About("Guide up to this share of the run.", _GUIDE, _SHARE)] = 1.0
    guide_on: Annotated[str, About("What the guide reads.", _GUIDE, choices=("whole", "output"))] = "whole"
    one_guide: Annotated[bool, About("Draw one of the guides at each step, instead of adding all.", _GUIDE)] = False

    simplex: Annotated[bool, About("Run a masked LM as a simplex denoiser.", TIMING, processes=_NOT_UNIFORM)] = False
    allocation: Annotated[str | Callable[..., Any], About("Per-token timesteps.", TIMING, None, _POLICIES)] = "constant"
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

    layers: Annotated[str | None, About("Such as 14-21. Default: the third quarter.", "Activation steering")] = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for small, large in _MIN_MAX_PAIRS:
            if {small, large} <= self.model_fields_set and getattr(self, small) > getattr(self, large):
                raise InputError(f"{small} is {getattr(self, small)}, so {large} cannot be {getattr(self, large)}.")
        self.layer_numbers()  # raises if they cannot be read
        return self

    def layer_numbers(self) -> list[int]:
        """Read numbers such as "8,12-15". The list is empty if none were given."""
        if self.layers is None:
            return []
        layers: set[int] = set()
        for part in self.layers.split(","):
            match = re.fullmatch(r"\s*(\d{1,3})(?:-(\d{1,3}))?\s*", part)
            span = match and range(int(match[1]), int(match[2] or match[1]) + 1)
            if not span:
                raise InputError(f"Cannot read the layers {self.layers!r}. Give numbers and rising ranges: 8,12-15.")
            layers.update(span)
        return sorted(layers)


# The presets, as data. What they mean for one family of models is in that family's file.

Values = Mapping[str, Any]  # changes to the settings' own defaults


class Preset(NamedTuple):
    published: bool = False  # the papers' settings, with none of our mechanisms, and no change even by rounding
    approximate: bool = False  # whether the family's `fast` values apply
    searches: bool = False  # whether it draws several texts and keeps the best
    drafts: tuple[int, ...] = (1, 1)  # how many a passage gets from a chat model in each round of a rewrite
    diffusion_drafts: tuple[int, ...] = (1, 2)  # and from a rewriter, whose drafts cost far less
    enough: float = 0.85  # the chance of being usable at which a rewrite is tried no further


PRESETS = {
    "default": Preset(),
    "fast": Preset(approximate=True, drafts=(1,), diffusion_drafts=(1,), enough=0.5),
    "best": Preset(searches=True, drafts=(1, 1, 2), enough=0.9),
    "paper": Preset(published=True),
}


@dataclass(frozen=True, kw_only=True)
class FamilyPresets:
    """A family's tuned settings, and what it can do. Each set of values but the first is laid over `default`."""

    default: Values
    fast: Values = field(default_factory=dict)
    generating: Values = field(default_factory=dict)  # for `generate`
    defaults_to_int8: bool = False  # in `generate` and `rewrite` on a CPU, unless a dtype is given
    searching: Values | None = None  # for best-of-N. None: it may not write prose, so the default critic is no use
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
# Under best-of-N its candidates must differ, so it is warmer there.
INSTRUCT_DIFFUSION = FamilyPresets(
    default={**MASKED, "block_size": 32, "whole_canvas": True, "temperature": 0.0},
    fast={**APPROXIMATE, "refresh": 16, "refresh_ahead": 16, "mask_window": 4},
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


# Several samples of one input would be copies under this temperature.
VARIED_TEMPERATURE = 0.6

# A masked model masks its draft again and rewrites it only when one of these is given. The rest then default so.
REVISION: Values = {"revisions": 3, "allocation": "constant", "time_start": 0.4}

# What rewriting changes in any preset but `paper`. The floor is low, as the old word holds nearly all the probability.
REWRITING: Values = {"temperature": 0.0, "floor": 1e-6}
PARAPHRASING: Values = {"temperature": 0.0}
