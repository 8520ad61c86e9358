"""The commands that train models."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from dlmsteer import defaults
from dlmsteer.cli.display import progress_bar, tell
from dlmsteer.cli.evaluating import print_validation
from dlmsteer.cli.options import CorpusOptions, Device, GroupedCommand, Seed, grouped
from dlmsteer.errors import InputError
from dlmsteer.training.plans import SCRATCH, ClassifierPlan, DenoiserPlan, RewriterPlan

if TYPE_CHECKING:
    from dlmsteer.training.loop import Observer

train = Typer(no_args_is_help=True, help="Train a model on your texts. A killed run resumes.")

Output = Annotated[Path, Option("--output", "-o", help="A new folder for the model.")]
Join = Annotated[int, Option(help="Join up to this many texts of one label, to learn longer outputs.")]


@dataclass
class PlanOptions:
    """None leaves the choice to the plan."""

    epochs: Annotated[
        float | None, Option(help="Passes over the texts, such as 2 or 0.25. Default: 10, or 3 for a classifier.")
    ] = None
    max_minutes: Annotated[float | None, Option(help="End sooner, with the schedule fitted to this time.")] = None
    learning_rate: Annotated[float | None, Option(help="The peak. Default: 1e-4, or 6e-3 from scratch.")] = None
    batch_size: Annotated[
        int | None, Option(help="Texts per update and process. Default: 64, or 16 for a classifier.")
    ] = None
    max_length: Annotated[
        int | None, Option(help="Longer texts are cut into windows of so many tokens. Default: 64.")
    ] = None
    held_out: Annotated[float | None, Option(help="The share of texts kept back for validation.")] = None
    checkpoint_minutes: Annotated[float | None, Option(help="How often to save and report. Default: 2.")] = None
    width: Annotated[int | None, Option(help="From scratch: the hidden size. Default: 256.")] = None
    depth: Annotated[int | None, Option(help="From scratch: the layers. Default: 4.")] = None
    seed: Seed = 0

    def given(self, base: str, **more: Any) -> dict[str, Any]:
        values = {name: value for name, value in (asdict(self) | more).items() if value is not None}
        if base != SCRATCH and (idle := values.keys() & {"width", "depth", "vocabulary_size"}):
            raise InputError(f"{base} has its own {min(idle)}. Drop that option, or use --model {SCRATCH}.")
        return values | {"base": base}


def _denoiser_command(process: str) -> Callable[..., None]:
    @grouped
    def command(
        *,
        corpus: CorpusOptions,
        output: Output,
        model: Annotated[str, Option(help=f"A masked LM to start from, or {SCRATCH} for a small new one.")] = SCRATCH,
        timesteps: Annotated[int, Option(help="T, the number of noise levels.")] = 5000,
        token_times: Annotated[
            bool | None, Option(help="Give each token its own timestep, and tell the network.")
        ] = None,
        join: Join = 1,
        vocabulary_size: Annotated[
            int | None, Option(help="From scratch. 0: single characters. Default: 2048.")
        ] = None,
        plan: PlanOptions,
        device: Device = None,
    ) -> None:
        given = plan.given(model, token_times=token_times, join=join, vocabulary_size=vocabulary_size)
        _train_denoiser(corpus, output, DenoiserPlan(process=process, timesteps=[timesteps], **given), device)

    return command


for _process, _help in {
    "simplex": "Train a simplex denoiser, on which TTA-Diffusion runs.",
    "uniform": "Train a uniform-noise denoiser, on which D-CBG runs.",
    "masked": "Train a masked denoiser, or adapt a masked LM to high mask rates on your texts.",
}.items():
    train.command(_process, help=_help, cls=GroupedCommand)(_denoiser_command(_process))


@train.command(cls=GroupedCommand)
@grouped
def reduce(
    *,
    corpus: CorpusOptions,
    output: Output,
    model: Annotated[str, Option(help="A folder from train simplex or train uniform.")],
    timesteps: Annotated[str, Option(help="Each T in turn, for equal shares of the run.")] = "1000,200,100,50",
    join: Join = 1,
    plan: PlanOptions,
    device: Device = None,
) -> None:
    """Fine-tune a denoiser on ever fewer timesteps."""
    if not re.fullmatch(r"\s*\d{1,9}(\s*,\s*\d{1,9})*\s*", timesteps):
        raise InputError(f"Cannot read the timesteps {timesteps!r}. Give falling numbers, such as 1000,200,50.")
    given: dict[str, Any] = {"epochs": 2} | plan.given(model, join=join)
    _train_denoiser(corpus, output, DenoiserPlan(timesteps=[*map(int, timesteps.split(","))], **given), device)


@train.command(cls=GroupedCommand)
@grouped
def classifier(
    *,
    corpus: CorpusOptions,
    output: Output,
    model: Annotated[str | None, Option(help=f"An encoder, or {SCRATCH}. Default: MiniLM, or the denoiser.")] = None,
    denoiser: Annotated[str | None, Option(help="Make a guide for this model: same vocabulary, noisy input.")] = None,
    plan: PlanOptions,
    device: Device = None,
) -> None:
    """Train a judge or a guide, and validate it on held-out texts."""
    chosen = ClassifierPlan(**plan.given(model or denoiser or defaults.CLASSIFIER_BASE, denoiser=denoiser))
    from dlmsteer.evaluation.judges import JudgeSpec
    from dlmsteer.evaluation.judging import validate
    from dlmsteer.training.classifier import train_classifier, write_card

    with _observing() as observer:
        unseen = train_classifier(corpus.read(), output, chosen, device, observer)
    if unseen:
        scores = validate(unseen, JudgeSpec(name=str(output)).load([], device))
        write_card(output, {"validation": scores})
        print_validation(scores)
    tell(f"Wrote {output}. Use it with: dlmsteer evaluate --judge {output}, or generate --guide {output}=LABEL")


@train.command(cls=GroupedCommand)
def rewriter(
    pairs: Annotated[Path, Argument(help="A table with the columns before and after, and perhaps style.")],
    output: Output,
    model: Annotated[
        str, Option(help="The rewriter to start from, or a masked LM. Default: the built-in one.", show_default=False)
    ] = "",
    epochs: Annotated[float, Option(help="Passes over the pairs.")] = RewriterPlan.epochs,
    max_minutes: Annotated[float | None, Option(help="End sooner, with the schedule fitted to this time.")] = None,
    learning_rate: Annotated[float | None, Option(help="The peak.")] = RewriterPlan.learning_rate,
    batch_size: Annotated[int, Option(help="Pairs per update and process.")] = RewriterPlan.batch_size,
    max_length: Annotated[int, Option(help="A pair of more tokens is refused.")] = RewriterPlan.max_length,
    held_out: Annotated[float, Option(help="The share of sources kept back for validation.")] = RewriterPlan.held_out,
    checkpoint_minutes: Annotated[
        float, Option(help="How often to save and report.")
    ] = RewriterPlan.checkpoint_minutes,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Teach the diffusion rewriter a style, from pairs of a text and its rewrite."""
    plan = RewriterPlan(
        base=model,
        epochs=epochs,
        max_minutes=max_minutes,
        learning_rate=learning_rate,
        batch_size=batch_size,
        max_length=max_length,
        held_out=held_out,
        checkpoint_minutes=checkpoint_minutes,
        seed=seed,
    )
    from dlmsteer.training.pairs import read_training_pairs

    read = read_training_pairs(pairs)  # before torch loads, so that a mistake shows at once
    from dlmsteer.training.rewriter import train_rewriter

    with _observing() as observer:
        train_rewriter(read, output, plan, device, observer)
    tell(f"Wrote {output}. Use it with: dlmsteer rewrite TEXT --model {output}")


def _train_denoiser(corpus: CorpusOptions, output: Path, plan: DenoiserPlan, device: str | None) -> None:
    from dlmsteer.training.denoiser import train_denoiser

    with _observing() as observer:
        train_denoiser(corpus.read(labelled=False), output, plan, device, observer)
    tell(f'Wrote {output}. Use it with: dlmsteer generate "" --model {output}')


@contextmanager
def _observing() -> "Iterator[Observer]":
    from dlmsteer.training.loop import Observer

    with progress_bar("Training") as progress:
        yield Observer(lambda share: progress(round(100 * share), 100), tell)
