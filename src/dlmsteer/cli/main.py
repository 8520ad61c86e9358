"""The `dlmsteer` command: its list of subcommands, and how it reports errors and warnings."""

import os
import sys
import warnings
from typing import Annotated

from typer import Exit, Option, Typer

from dlmsteer.cli import attributes, documents, evaluating, generating, serving, training
from dlmsteer.cli.display import tell
from dlmsteer.cli.options import add_commands
from dlmsteer.errors import InputError, SteeringWarning, is_out_of_memory


def cache(clear: Annotated[bool, Option("--clear", help="Delete it all. That only costs time.")] = False) -> None:
    """List what is kept on disk to make later runs quicker. Downloaded models are not part of it."""
    from dlmsteer.io.storage import KINDS, cache_folder, entries

    print(cache_folder())
    for kind, description in KINDS.items():
        stats = entries(kind).values()
        megabytes = sum(stat.st_size for stat in stats) / 1e6
        print(f"  {kind}: {'deleted ' if clear else ''}{len(stats):,} files, {megabytes:,.1f} MB. {description}")
    if clear:
        for path in entries(""):
            path.unlink(missing_ok=True)


app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
add_commands(app, generating.compare, generating.generate, generating.rewrite, generating.infill, documents.check)
add_commands(app, attributes.fit, attributes.inspect, attributes.fit_activations, attributes.export)
add_commands(app, evaluating.evaluate, evaluating.validate, evaluating.experiment, serving.serve, cache)
app.add_typer(training.train, name="train")
app.add_typer(evaluating.rating, name="rating")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("dlmsteer"))
        raise Exit


@app.callback()
def _root(_: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False) -> None:
    """Steer diffusion language models toward a reading level, tone, sentiment or safety level."""


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A user's mistake gives one message and exit status 2, with no traceback."""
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
