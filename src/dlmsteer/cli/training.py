"""The commands that train models."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import make_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from dlmsteer import defaults
from dlmsteer.cli.display import progress_bar, tell
from dlmsteer.cli.evaluating import print_validation
from dlmsteer.cli.options import CorpusOptions, Device, add_commands, keywords_of
from dlmsteer.errors import InputError
from dlmsteer.training.plans import SCRATCH, ClassifierPlan, DenoiserPlan, Plan, RewriterPlan

if TYPE_CHECKING:
    from dlmsteer.training.loop import Observer

Output = Annotated[Path, Option("--output", "-o", help="A new folder for the model.")]

# The type and help of each field of a plan that has a flag. Every command has the first group.
_COMMON_FLAGS = {
    "epochs": (float, "Passes over the data, such as 2 or 0.25."),
    "max_minutes": (float, "End sooner, with the schedule fitted to this time."),
    "learning_rate": (float, "The peak. For a denoiser or classifier: 1e-4, or 6e-3 from scratch."),
    "batch_size": (int, "Examples per update and process."),
    "max_length": (int, "In tokens. A longer text is cut into windows, and a longer pair is refused."),
    "held_out": (float, "The share kept back for validation."),
    "checkpoint_minutes": (float, "How often to save and report."),
    "seed": (int, "The same seed gives the same result."),
}
_FLAGS: dict[str, tuple[Any, str]] = _COMMON_FLAGS | {
    "width": (int, "From scratch: the hidden size."),
    "depth": (int, "From scratch: the layers."),
    "vocabulary_size": (int, "From scratch. 0: single characters."),
    "join": (int, "Join up to this many texts of one label, to learn longer outputs."),
    "token_times": (bool, "Give each token its own timestep, and tell the network."),
}


def _plan_flags(plan: Plan, *more: str) -> Any:
    """Return a dataclass of flags for these fields of a plan. Each is None unless typed, and help shows its default."""
    fields = []
    for name in [*_COMMON_FLAGS, *more]:
        kind, text = _FLAGS[name]
        default = getattr(plan, name)
        option = Option(help=text if default is None else f"{text} Default: {default}.")
        fields.append((name, Annotated[kind | None, option], None))
    return make_dataclass("Flags", fields)


def _plan_keywords(flags: Any, base: str) -> dict[str, Any]:
    """Return the flags that were typed, and the model to start from, as keywords of a plan."""
    keywords = keywords_of(flags)
    sizes = keywords.keys() & {"width", "depth", "vocabulary_size"}
    if sizes and base != SCRATCH:
        raise InputError(f"{base} has its own {min(sizes)}. Drop that option, or use --model {SCRATCH}.")
    return keywords | {"base": base}


_REDUCTION = DenoiserPlan(epochs=2)
DenoiserFlags: Any = _plan_flags(DenoiserPlan(), "width", "depth", "join", "vocabulary_size", "token_times")
ReductionFlags: Any = _plan_flags(_REDUCTION, "width", "depth", "join")
ClassifierFlags: Any = _plan_flags(ClassifierPlan(), "width", "depth")
RewriterFlags: Any = _plan_flags(RewriterPlan())


def _denoiser_command(process: str, description: str) -> Callable[..., None]:
    """Return the command that trains a denoiser for one diffusion process."""

    def command(
        *,
        corpus: CorpusOptions,
        output: Output,
        model: Annotated[str, Option(help=f"A masked LM to start from, or {SCRATCH} for a small new one.")] = SCRATCH,
        timesteps: Annotated[int, Option(help="T, the number of noise levels.")] = 5000,
        flags: DenoiserFlags,
        device: Device = None,
    ) -> None:
        plan = DenoiserPlan(process=process, timesteps=[timesteps], **_plan_keywords(flags, model))
        _train_denoiser(corpus, output, plan, device)

    command.__doc__ = description
    return command


def reduce(
    *,
    corpus: CorpusOptions,
    output: Output,
    model: Annotated[str, Option(help="A folder from train simplex or train uniform.")],
    timesteps: Annotated[str, Option(help="Each T in turn, for equal shares of the run.")] = "1000,200,100,50",
    flags: ReductionFlags,
    device: Device = None,
) -> None:
    """Fine-tune a denoiser on ever fewer timesteps."""
    if not re.fullmatch(r"\s*\d{1,9}(\s*,\s*\d{1,9})*\s*", timesteps):
        raise InputError(f"Cannot read the timesteps {timesteps!r}. Give falling numbers, such as 1000,200,50.")
    plan = replace(_REDUCTION, timesteps=[int(steps) for steps in timesteps.split(",")], **_plan_keywords(flags, model))
    _train_denoiser(corpus, output, plan, device)


def classifier(
    *,
    corpus: CorpusOptions,
    output: Output,
    model: Annotated[str | None, Option(help=f"An encoder, or {SCRATCH}. Default: MiniLM, or the denoiser.")] = None,
    denoiser: Annotated[str | None, Option(help="Make a guide for this model: same vocabulary, noisy input.")] = None,
    flags: ClassifierFlags,
    device: Device = None,
) -> None:
    """Train a judge or a guide, and validate it on held-out texts."""
    plan = ClassifierPlan(denoiser=denoiser, **_plan_keywords(flags, model or denoiser or defaults.CLASSIFIER_BASE))
    from dlmsteer.evaluation.judges import JudgeSpec
    from dlmsteer.evaluation.judging import validate
    from dlmsteer.training.classifier import train_classifier, write_card

    with _observing() as observer:
        held_out = train_classifier(corpus.read(), output, plan, device, observer)
    if held_out:
        scores = validate(held_out, JudgeSpec(name=str(output)).load([], device))
        write_card(output, {"validation": scores})
        print_validation(scores)
    tell(f"Wrote {output}. Use it with: dlmsteer evaluate --judge {output}, or generate --guide {output}=LABEL")


def rewriter(
    pairs: Annotated[Path, Argument(help="A table with the columns before and after, and perhaps style.")],
    *,
    output: Output,
    model: Annotated[str | None, Option(help="A rewriter or masked LM to start from. Default: the built-in.")] = None,
    flags: RewriterFlags,
    device: Device = None,
) -> None:
    """Teach the diffusion rewriter a style, from pairs of a text and its rewrite."""
    plan = RewriterPlan(**_plan_keywords(flags, model or ""))
    from dlmsteer.training.pairs import read_training_pairs

    examples = read_training_pairs(pairs)  # before torch loads, so that a mistake shows at once
    from dlmsteer.training.rewriter import train_rewriter

    with _observing() as observer:
        train_rewriter(examples, output, plan, device, observer)
    tell(f"Wrote {output}. Use it with: dlmsteer rewrite TEXT --model {output}")


def _train_denoiser(corpus: CorpusOptions, output: Path, plan: DenoiserPlan, device: str | None) -> None:
    from dlmsteer.training.denoiser import train_denoiser

    with _observing() as observer:
        train_denoiser(corpus.read(labelled=False), output, plan, device, observer)
    tell(f'Wrote {output}. Use it with: dlmsteer generate "" --model {output}')


@contextmanager
def _observing() -> "Iterator[Observer]":
    """Yield an observer that shows a run's progress and log in the terminal."""
    from dlmsteer.training.loop import Observer

    with progress_bar("Training") as progress:
        yield Observer(lambda share: progress(round(100 * share), 100), tell)


train = Typer(no_args_is_help=True, help="Train a model on your texts. A killed run resumes.")
add_commands(train, simplex=_denoiser_command("simplex", "Train a simplex denoiser, on which TTA-Diffusion runs."))
add_commands(train, uniform=_denoiser_command("uniform", "Train a uniform-noise denoiser, on which D-CBG runs."))
add_commands(train, masked=_denoiser_command("masked", "Train a masked denoiser, or adapt a masked LM to your texts."))
add_commands(train, reduce, classifier, rewriter)
