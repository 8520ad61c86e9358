"""The commands that write text."""

import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from dlmsteer.cli.display import err, explanation, out, plain, print_json, progress_bar, tell, unmasking, word_diff
from dlmsteer.cli.documents import names_a_file, rewrite_files
from dlmsteer.cli.options import AsJson, ModelOptions, flags_of, keywords_of
from dlmsteer.defaults import REWRITE_STATUSES
from dlmsteer.errors import InputError, warn
from dlmsteer.io.disk import refuse_utf16
from dlmsteer.options import CompareOptions, GenerateOptions, InfillOptions, Options, RewriteOptions

if TYPE_CHECKING:
    from dlmsteer import Result

CompareFlags: Any = flags_of(CompareOptions)
GenerateFlags: Any = flags_of(GenerateOptions)
RewriteFlags: Any = flags_of(RewriteOptions)
InfillFlags: Any = flags_of(InfillOptions)


@dataclass
class TerminalOptions:
    input: Annotated[Path | None, Option(help="A .txt with one text a line, or any table that fit reads.")] = None
    show: Annotated[bool, Option("--show", help="Watch the text unmask, also in a file or a log.")] = False
    explain: Annotated[bool, Option("--explain", help="List the favoured tokens, or a rewrite's candidates.")] = False


def compare(
    text: Annotated[str, Argument(help="The text to paraphrase, or to continue if the model cannot paraphrase.")],
    *,
    flags: CompareFlags,
    as_json: AsJson = False,
    model: ModelOptions,
) -> None:
    """Steer one text toward each class of an attribute, and show how each version unmasked."""
    keywords = keywords_of(flags)
    CompareOptions(**keywords)  # a mistake shows before the wait for torch
    with unmasking() as show:
        comparison = model.load().compare(text, watch=show if err.is_terminal else None, **keywords)
    if as_json:
        print_json({label: asdict(result) for label, result in comparison.items()})
    elif out.is_terminal:
        out.print(comparison)
    else:
        print(comparison)


def generate(
    prompt: Annotated[str | None, Argument(help="The text to continue, or to answer for a chat model.")] = None,
    *,
    flags: GenerateFlags,
    run: TerminalOptions,
    model: ModelOptions,
) -> None:
    """Write steered text for one prompt or a file of them."""
    _run(prompt, GenerateOptions(**keywords_of(flags)), run, model)


def rewrite(
    texts: Annotated[list[str] | None, Argument(metavar="TEXT | FILE...", help="Or - for standard input.")] = None,
    *,
    flags: RewriteFlags,
    run: TerminalOptions,
    diff: Annotated[bool, Option("--diff", help="Print the changes to documents as a unified diff.")] = False,
    in_place: Annotated[bool, Option("--in-place", help="Write the changes that passed into each document.")] = False,
    doubted: Annotated[bool, Option("--accept-doubted", help="With --in-place, write doubted changes too.")] = False,
    model: ModelOptions,
) -> None:
    """Change the style of a text or of documents that you already have."""
    options = RewriteOptions(**keywords_of(flags))
    if texts and (diff or in_place or len(texts) > 1 or names_a_file(texts[0])):
        if run != TerminalOptions():
            raise InputError("--input, --show and --explain are not for documents. Drop the option, or the files.")
        return rewrite_files([*map(Path, texts)], options, model, diff=diff, in_place=in_place, doubted=doubted)
    if diff or in_place or doubted:
        raise InputError("--diff, --in-place and --accept-doubted are for documents. Name one or more files.")
    return _run(texts[0] if texts else None, options, run, model)


def infill(
    text: Annotated[str | None, Argument(help="A text with gaps: ___ for a few tokens, ___{8} for eight.")] = None,
    *,
    flags: InfillFlags,
    run: TerminalOptions,
    model: ModelOptions,
) -> None:
    """Fill the gaps in a text under steering."""
    _run(text, InfillOptions(**keywords_of(flags)), run, model)


def _run(text: str | None, options: Options, run: TerminalOptions, model: ModelOptions) -> None:
    """Run a task on one text or on a file of them, and give the results as text or as records."""
    if (text is None) == (run.input is None):
        raise InputError("Give either one text or --input FILE.")
    as_records = run.input or options.output or options.trace
    if run.explain and as_records:
        raise InputError("--explain is for one text in the terminal. In JSON, --trace gives each token's boost.")
    if options.workers is not None and (run.input is None or run.show):
        raise InputError("--workers shares out the rows of --input, and cannot --show them.")
    is_document = text == "-" and options.task == "rewrite"  # which comes back byte for byte, where it does not change
    if text == "-":
        data = sys.stdin.buffer.read()
        refuse_utf16(data, "Standard input")
        text = data.decode("utf-8" if is_document else "utf-8-sig", errors="surrogateescape")
    if as_records:
        _write_records(text, options, run, model)
        return
    is_structured = isinstance(options, GenerateOptions) and options.is_structured
    results = _results(text, options.replace(trace=run.explain), run, model)
    for result in sorted(results, key=lambda result: result.sample):
        _print_result(result, is_document, is_structured)


def _results(text: str | None, options: Options, run: TerminalOptions, model: ModelOptions) -> "Iterator[Result]":
    """Yield results as they finish. Draw each step under --show, and where one text is written in a terminal."""
    is_paraphrase = isinstance(options, RewriteOptions) and options.mode == "paraphrase"
    continues = isinstance(options, GenerateOptions)
    streams = run.show or (err.is_terminal and (continues or is_paraphrase) and not options.output)
    prefix = text if text and continues else ""
    with unmasking(prefix) as show, model.load().run(run.input or text or "", options) as stream:
        for event in stream:
            if streams:
                show("", event)
            if event.result:
                yield event.result


def _write_records(text: str | None, options: Options, run: TerminalOptions, model: ModelOptions) -> None:
    """Write a run file to --output or to standard output, and then say how many rows need review."""
    statuses = Counter[str | None]()
    flagged = 0
    with TemporaryDirectory() as folder:
        output = options.output or Path(folder) / "run.jsonl"
        with progress_bar("Writing") as progress:
            for result in _results(text, options.replace(output=output, progress=progress), run, model):
                statuses[result.rewrite_status] += 1
                flagged += bool(result.needs_review)
        if options.output:
            tell(f"Wrote {statuses.total():,} rows to {output}.")
        else:
            with output.open("rb") as records:
                shutil.copyfileobj(records, sys.stdout.buffer)
    if any(statuses):
        tell(", ".join(f"{statuses[status]:,} {status}" for status in REWRITE_STATUSES) + f". To review: {flagged:,}.")
    elif flagged:
        tell(f"To review: {flagged:,}.")


def _print_result(result: "Result", is_document: bool, is_structured: bool) -> None:
    """Print one output to stdout, and its diff, status and explanation to stderr."""
    if result.text is None:
        raise InputError(result.error)
    if result.finish_reason == "empty":
        warn("The output is empty. Try --eos-last, or a lower strength.")
    text = result.input + result.text if result.task == "continue" and not is_structured else result.text
    if result.task == "rewrite" and text != result.input:
        err.print(word_diff(result.input, text), soft_wrap=True)
    if result.task == "rewrite" and result.finish_reason == "length":
        warn("A paraphrase was cut off. Raise --max-new-tokens.")
    if result.rewrite_status:
        reason = result.review_reason or REWRITE_STATUSES[result.rewrite_status]
        tell(f"{result.rewrite_status}: {reason}", "yellow" if result.needs_review else "green")
    elif result.needs_review and result.task != "rewrite":
        tell(str(result.review_reason), "yellow")
    has_own_ending = text.endswith("\n") or (is_document and not sys.stdout.isatty())
    print(plain(text).plain if sys.stdout.isatty() else text, end="" if has_own_ending else "\n", flush=True)
    if result.trace is not None:
        err.print(explanation(result))
