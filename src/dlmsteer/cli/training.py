"""The commands that train models."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from dlmsteer import defaults
from dlmsteer.cli.display import progress_bar, tell
from dlmsteer.cli.evaluating import print_validation
from dlmsteer.cli.options import CorpusOptions, Device, Seed, grouped

train = Typer(no_args_is_help=True, help="Train a model on your texts.")


@train.command()
@grouped
def classifier(
    *,
    corpus: CorpusOptions,
    output: Annotated[Path, Option("--output", "-o", help="A new folder for the model.")],
    model: Annotated[str, Option(help="The encoder to fine-tune.")] = defaults.CLASSIFIER_BASE,
    epochs: Annotated[int, Option(help="Passes over the texts.")] = 3,
    max_minutes: Annotated[float | None, Option(help="End sooner, with the schedule fitted to this time.")] = None,
    learning_rate: Annotated[float, Option(help="The peak rate. Try 2e-5 for a larger encoder.")] = 1e-4,
    batch_size: Annotated[int, Option(help="Texts in one update.")] = 16,
    max_length: Annotated[int, Option(help="Tokens read at once. Longer texts are cut into windows.")] = 64,
    held_out: Annotated[float, Option(help="The share of texts kept back for validation.")] = 0.1,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Fine-tune an encoder into a judge, and validate it on held-out texts."""
    from dlmsteer.evaluation.judges.loading import JudgeSpec
    from dlmsteer.evaluation.judging import validate
    from dlmsteer.training.classifier import Training, train_classifier, write_card

    training = Training(
        base=model,
        epochs=epochs,
        max_minutes=max_minutes,
        learning_rate=learning_rate,
        batch_size=batch_size,
        max_length=max_length,
        held_out=held_out,
        seed=seed,
    )
    with progress_bar("Training", 100) as progress:
        unseen = train_classifier(
            corpus.read(), output, training, device=device, progress=lambda share: progress(round(100 * share))
        )
    if unseen:
        scores = validate(unseen, JudgeSpec(name=str(output)).load([], device))
        write_card(output, {"validation": scores})
        print_validation(scores)
    tell(f"Wrote {output}. Use it with: dlmsteer evaluate RUN.jsonl --judge {output}")
