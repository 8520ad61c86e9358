"""The `dlmsteer` command."""

import os
import sys
import warnings
from typing import Annotated

import typer

from dlmsteer.cli import attributes, caching, documents, evaluating, generating, serving, training
from dlmsteer.cli.display import tell
from dlmsteer.cli.options import GroupedCommand
from dlmsteer.errors import InputError, SteeringWarning, is_out_of_memory

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    generating.generate,
    generating.rewrite,
    generating.infill,
    documents.check,
    attributes.fit,
    attributes.inspect,
    attributes.fit_activations,
    attributes.export,
    evaluating.evaluate,
    evaluating.validate,
    evaluating.experiment,
    serving.serve,
    caching.cache,
):
    app.command(cls=GroupedCommand)(command)
app.add_typer(training.train, name="train")
app.add_typer(evaluating.rating, name="rating")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("dlmsteer"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Steer diffusion language models toward a reading level, tone, sentiment or safety level."""


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    with warnings.catch_warnings():
        warnings.simplefilter("always", SteeringWarning)
        warnings.showwarning = lambda message, *_, **__: tell(f"Warning: {message}", "yellow")
        try:
            app(arguments, prog_name="dlmsteer")
        except (InputError, OSError) as error:
            tell(f"Error: {error}", "red")
            sys.exit(2)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            tell("Error: The device is out of memory. Lower --batch-size, or try --device-map auto.", "red")
            sys.exit(2)
