"""What to train, and for how long. Nothing here loads torch, so mistakes are refused at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from dlmsteer import defaults
from dlmsteer.errors import InputError, check_number
from dlmsteer.names import choose

SCRATCH = "scratch"  # in a model's place: a new small encoder


@dataclass(frozen=True, kw_only=True)
class Plan:
    base: str = SCRATCH
    epochs: float = 3
    max_minutes: float | None = None
    learning_rate: float | None = None  # None: by whether the model is new
    batch_size: int = 16
    max_length: int = 64  # a longer text is cut into windows of this many tokens
    held_out: float = 0.1  # the share of the texts that is kept for validation
    seed: int = 0
    checkpoint_minutes: float = 2.0
    width: int = 256  # this and depth size a new encoder
    depth: int = 4

    def __post_init__(self) -> None:
        check_number("epochs", self.epochs, 0.001, 10_000)
        if self.epochs == int(self.epochs):  # a checkpoint resumes by its plan's hash, so 3.0 must hash as 3
            object.__setattr__(self, "epochs", int(self.epochs))
        if self.max_minutes is not None:
            check_number("max_minutes", self.max_minutes, 0.001)
        if self.learning_rate is not None:
            check_number("learning_rate", self.learning_rate, 1e-9, 1)
        check_number("batch_size", self.batch_size, 1, 4096, whole=True)
        check_number("max_length", self.max_length, 8, 8192, whole=True)
        check_number("held_out", self.held_out, 0, 0.9)
        check_number("seed", self.seed, 0, whole=True)
        check_number("checkpoint_minutes", self.checkpoint_minutes, 0)
        check_number("width", self.width, 32, 4096, whole=True)
        check_number("depth", self.depth, 1, 48, whole=True)
        if self.width % 32:
            raise InputError(f"width must be a multiple of 32, not {self.width}.")


@dataclass(frozen=True, kw_only=True)
class ClassifierPlan(Plan):
    base: str = defaults.CLASSIFIER_BASE
    denoiser: str | None = None  # make a guide, which shares this model's vocabulary and sees its kind of noise


@dataclass(frozen=True, kw_only=True)
class RewriterPlan(Plan):
    base: str = ""  # a rewriter's folder, or a masked LM to give a new adapter. Empty: the built-in rewriter
    epochs: float = 4
    learning_rate: float | None = 5e-4
    batch_size: int = 4
    max_length: int = 512  # of a pair. A longer one is refused
    held_out: float = 0.05


@dataclass(frozen=True, kw_only=True)
class DenoiserPlan(Plan):
    process: str | None = None  # None: that of the base, for step reduction
    epochs: float = 10
    batch_size: int = 64
    held_out: float = 0.01
    timesteps: Sequence[int] = (5000,)  # each T in turn, for equal shares of the run
    token_times: bool | None = None  # whether each token has a timestep of its own. None: as the base was trained
    join: int = 1  # the most texts of one label to join into an example
    vocabulary_size: int = 2048  # for a new encoder

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.process is not None:
            object.__setattr__(self, "process", choose(self.process, ("simplex", "masked", "uniform"), "process"))
        for steps in self.timesteps or [0]:
            check_number("timesteps", steps, 2, 100_000, whole=True)
        if any(earlier <= later for earlier, later in pairwise(self.timesteps)):
            raise InputError("The timesteps must fall, as in 1000,200,50.")
        check_number("join", self.join, 1, 1000, whole=True)
        check_number("vocabulary_size", self.vocabulary_size, 0, 200_000, whole=True)
        if self.token_times and self.process == "masked":
            raise InputError("A masked model is told no time, so --token-times does not apply.")
