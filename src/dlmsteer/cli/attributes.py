"""The commands that make, examine and export attributes."""

import json
from dataclasses import asdict, dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import dlmsteer
from dlmsteer import defaults
from dlmsteer.cli.display import err, print_json, print_table, tell
from dlmsteer.cli.options import AsJson, ColumnOptions, ModelOptions, Seed, patterns
from dlmsteer.config import Config
from dlmsteer.errors import warn
from dlmsteer.names import choose

_FORMATS = {  # of a logit bias, by client
    "openai": lambda bias: {"logit_bias": bias},
    "llama.cpp": lambda bias: {"logit_bias": list(bias.items())},
    "transformers": lambda bias: {"sequence_bias": [[[token], value] for token, value in bias.items()]},
}


@dataclass
class FitOptions:
    model: Annotated[str, Option(help="The model to steer. Only its tokenizer is loaded.")] = defaults.MODEL
    background: Annotated[str | None, Option(help="Texts to contrast with: 'english', or a file.")] = None
    min_docs: Annotated[int, Option(help="Leave out words and tokens found in fewer texts.")] = defaults.MIN_DOCS
    exclude: Annotated[list[str] | None, Option(help="Repeatable. A word, a regex, or a .txt of phrases.")] = None
    alpha: Annotated[float, Option(help="α, the weight of the prior.")] = 0.01
    prior: Annotated[str, Option(help="pooled or uniform.")] = "pooled"
    score: Annotated[str, Option(help="z or log-odds.")] = "z"
    styles: Annotated[Path | None, Option(help="A TOML file that describes the classes, for rewriting.")] = None


def fit(
    corpus: Annotated[Path, Argument(help="A table, a folder per class, or a folder of scores_<CLASS>.json.")],
    *,
    output: Annotated[Path, Option("--output", "-o", help="The file to write, such as tone.safetensors.")],
    columns: ColumnOptions,
    flags: FitOptions,
) -> None:
    """Count labelled texts into an attribute to steer with."""
    _check_output(output)
    flags.exclude = patterns(flags.exclude)
    with err.status("Counting"):
        attribute = dlmsteer.fit(corpus, **asdict(columns), **asdict(flags))
    attribute.save(output)
    report = attribute.describe()
    counts = {name: stats["texts"] for name, stats in report["classes"].items()}
    sizes = [f"{name} ({count:,} texts)" if count else name for name, count in counts.items()]
    tell(f"Wrote {output}: {', '.join(sizes)}.")
    for message in report["warnings"]:
        warn(message)


def fit_activations(
    corpus: Annotated[Path, Argument(help="A table, or a folder per class.")],
    output: Annotated[Path, Option("--output", "-o", help="The file to write, for --steer.")],
    *,
    columns: ColumnOptions,
    max_texts: Annotated[int, Option(help="Texts to sample from each class.")] = defaults.ACTIVATION_TEXTS,
    seed: Seed = 0,
    model: ModelOptions,
) -> None:
    """Fit the activation-steering baseline. Unlike fit, this runs the model."""
    _check_output(output)
    with err.status("Reading activations"):
        directions = dlmsteer.fit_activations(corpus, model.load(), **asdict(columns), max_texts=max_texts, seed=seed)
    directions.save(output)
    tell(f"Wrote {output}: {', '.join(directions.classes)}.")


def _check_output(path: Path) -> None:
    """Refuse before the work what `save` would refuse after it."""
    from dlmsteer.io.storage import Stored

    Stored.check_destination(path)


def inspect(
    attribute: Annotated[str, Argument(help="A built-in attribute, or a file from fit.")],
    top: Annotated[int, Option(help="Tokens to list for each class.")] = 15,
    model: Annotated[str | None, Option(help="Whose tokenizer to use. Default: the one a file names.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show an attribute's strongest tokens, and how distinct its classes are."""
    report = dlmsteer.load_attribute(attribute, model).describe(top)
    if as_json:
        print_json(report)
    else:
        _print_report(report)
    for message in report["warnings"]:
        warn(message)


def _print_report(report: dict[str, Any]) -> None:
    """Print what `Attribute.describe` returns as three tables."""
    classes = report["classes"]
    thresholds = next(iter(classes.values()))["over"]
    rows = [[name, stats["texts"], stats["tokens"], *stats["over"].values()] for name, stats in classes.items()]
    print_table("Tokens over a score", ["class", "texts", "tokens", *(f"> {score}" for score in thresholds)], rows)
    for start in range(0, len(classes), 4):  # four columns fit a terminal
        names = list(classes)[start : start + 4]
        columns = [map("{0[score]:5.2f} {0[token]!r}".format, classes[name]["top"]) for name in names]
        print_table("Top tokens", names, zip_longest(*columns))
    pairs = report["overlap"]
    if pairs:
        rows = [[" and ".join(pair["classes"]), *map("{:.3f}".format, pair["jaccard"].values())] for pair in pairs]
        header = ["classes", *(f"K = {size}" for size in pairs[0]["jaccard"])]
        print_table("Jaccard overlap of the top K tokens", header, rows)
    if report["model_written_by"]:
        tell(f"Its texts were model-written, by {report['model_written_by']}.")


def export(
    steer: Annotated[list[str], Option(metavar="ATTRIBUTE=CLASS[@STRENGTH]", help="Repeatable. As in generate.")],
    model: Annotated[str, Option(help="The Hub name or folder of the tokenizer that the client's model uses.")],
    limit: Annotated[
        int, Option(help="How many tokens to bias. It keeps those that best tell the classes apart.")
    ] = defaults.BIAS_TOKENS,
    clip: Annotated[float, Option(help="τ, the largest token score that counts.")] = Config.default("clip"),
    format: Annotated[str, Option(help=f"{', '.join(_FORMATS)}. openai suits vLLM and SGLang too.")] = "openai",
) -> None:
    """Print a score table as a logit bias: JSON to merge into another client's request."""
    to_request = _FORMATS[choose(format, _FORMATS, "format")]
    print(json.dumps(to_request(dlmsteer.logit_bias(steer, model, limit=limit, clip=clip))))
