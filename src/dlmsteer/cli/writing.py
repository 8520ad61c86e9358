"""The commands that write text."""

import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from dlmsteer.cli.display import err, explanation, plain, progress_bar, tell, unmasking, word_diff
from dlmsteer.cli.options import ModelOptions, RunOptions, SettingOptions, grouped, patterns, phrases
from dlmsteer.errors import InputError, warn
from dlmsteer.settings import Settings

if TYPE_CHECKING:
    from dlmsteer.tasks.base import Task
    from dlmsteer.tasks.inputs import Input
    from dlmsteer.tasks.results import Result
    from dlmsteer.tasks.running import Runner

    MakeTask = Callable[[Runner, str, dict[str, Any]], Task]


@grouped
def generate(
    prompt: Annotated[str | None, Argument(help="The text to continue, or to answer for a chat model.")] = None,
    *,
    run: RunOptions,
    template: Annotated[str | None, Option(help="Builds each prompt, as in 'Continue: {text:50w}'.")] = None,
    system: Annotated[str | None, Option(help="A system message, for chat models.")] = None,
    chat: Annotated[bool | None, Option(help="Use the chat template. Default: if there is one.")] = None,
    model: ModelOptions,
    settings: SettingOptions,
) -> None:
    """Write steered text for one prompt or a file of them."""
    inputs = _read(prompt, run, settings, template)
    from dlmsteer.tasks.generation import Generation

    _run(partial(Generation, system=system, chat=chat), inputs, run, model, settings)


@grouped
def rewrite(
    text: Annotated[str | None, Argument(help="The text, or - to read a whole document from standard input.")] = None,
    *,
    run: RunOptions,
    keep: Annotated[
        list[str] | None, Option(help="Repeatable. Protect a word, a regular expression, or each line of a .txt.")
    ] = None,
    mode: Annotated[str, Option(help="edit in place, paraphrase (chat models), or auto.")] = "auto",
    flip: Annotated[bool | None, Option(help="Let claims be reversed. Default: only for positive/negative.")] = None,
    model: ModelOptions,
    settings: SettingOptions,
) -> None:
    """Change the style of a text that you already have."""
    inputs = _read(text, run, settings, None)
    from dlmsteer.tasks.rewriting.task import Rewriting

    _run(partial(Rewriting, mode=mode, keep=patterns(keep), flip=flip), inputs, run, model, settings)


@grouped
def infill(
    text: Annotated[str | None, Argument(help="A text with gaps: ___ for a few tokens, ___{8} for eight.")] = None,
    *,
    run: RunOptions,
    template: Annotated[str | None, Option(help="Builds each text, as in '{product} is ___.'")] = None,
    model: ModelOptions,
    settings: SettingOptions,
) -> None:
    """Fill the gaps in a text under steering."""
    inputs = _read(text, run, settings, template)
    from dlmsteer.tasks.infilling import Infilling

    _run(Infilling, inputs, run, model, settings)


def _read(text: str | None, run: RunOptions, settings: SettingOptions, template: str | None) -> "list[Input]":
    """Refuse what can be refused before torch loads, and read the inputs."""
    from dlmsteer.tasks.inputs import Input, Template, read_inputs

    Settings.resolve(run.preset, {}, asdict(settings))
    if (text is None) == (run.input is None):
        raise InputError("Give either one text or --input FILE.")
    if run.explain and (run.input or run.output or run.trace):
        raise InputError("--explain is for one text in the terminal. In JSON, --trace gives each token's boost.")
    if run.ray_address and run.workers is None:
        raise InputError("Say how many models the cluster should run, with --workers.")
    if run.workers is not None and (run.input is None or run.show):
        raise InputError("--workers shares out the rows of --input, and cannot --show them.")
    if text == "-":
        text = sys.stdin.buffer.read().decode("utf-8-sig", errors="surrogateescape")
    pattern = None if template is None else Template(template)
    if run.input is None:
        return [Input(pattern.fill({"text": text, "prompt": text, "input": text}) if pattern else text or "", {})]
    if run.output and run.output.resolve() == run.input.resolve():
        raise InputError("The output would replace the input. Choose another --output.")
    return read_inputs(run.input, run.text_column, pattern)


def _run(
    make_task: "MakeTask",
    inputs: "list[Input]",
    run: RunOptions,
    model: ModelOptions,
    settings: SettingOptions,
) -> None:
    from dlmsteer.steering.attribute import resolve_steering
    from dlmsteer.steering.bans import word_bans
    from dlmsteer.steering.guidance import Guides
    from dlmsteer.tasks.batch import run_to_file
    from dlmsteer.tasks.distributed import Distributed, connected
    from dlmsteer.tasks.results import make_requests

    steering = resolve_steering(run.steer, model.vocabulary) + Guides().resolve(run.guide)
    steering += word_bans(word for item in run.ban or [] for word in phrases(item))
    requests = list(make_requests([each.text for each in inputs], steering, run.seed, run.samples))
    build = partial(_task, make_task, run, model if run.workers is None else replace(model), settings)
    with ExitStack() as stack:
        task: Task | Distributed
        if run.workers is None:
            task = build()
            if run.show:
                watch = stack.enter_context(unmasking("" if run.input else inputs[0].text))
                task.runner = replace(task.runner, watch=watch)
        else:
            stack.enter_context(connected(run.ray_address, run.workers))
            task = Distributed(build, run.workers, model.device != "cpu")
        if not (run.input or run.output or run.trace):
            results = sorted(task.run(requests), key=lambda result: result.sample)
            stack.close()
            return _print(results)
        output = run.output or Path(stack.enter_context(TemporaryDirectory())) / "run.jsonl"
        with progress_bar("Writing", len(requests)) as progress:
            columns = [each.columns for each in inputs]
            run_to_file(task, requests, columns, output, overwrite=run.overwrite, progress=progress)
        if run.output:
            return tell(f"Wrote {len(requests):,} rows to {output}.")
        with output.open("rb") as records:
            return shutil.copyfileobj(records, sys.stdout.buffer)


def _task(make_task: "MakeTask", run: RunOptions, model: ModelOptions, settings: SettingOptions) -> "Task":
    from dlmsteer.tasks.running import Runner

    return make_task(Runner(model.backbone(), run.batch_size, run.trace or run.explain), run.preset, asdict(settings))


def _print(results: "list[Result]") -> None:
    for result in results:
        if result.text is None:
            raise InputError(result.error)
        if result.finish_reason == "empty":
            warn("The output is empty. Try --eos-last, or a lower strength.")
        text = result.input + result.text if result.task == "continue" else result.text
        if result.task == "rewrite":
            err.print(word_diff(result.input, text) if text != result.input else "Nothing to change.", soft_wrap=True)
        print(plain(text).plain if sys.stdout.isatty() else text, end="" if text.endswith("\n") else "\n", flush=True)
        if result.trace is not None:
            err.print(explanation(result.trace))
