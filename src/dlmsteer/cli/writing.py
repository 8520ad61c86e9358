"""The commands that write text."""

import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from dlmsteer.cli.display import plain, progress_bar, tell, unmasking
from dlmsteer.cli.options import ModelOptions, RunOptions, SettingOptions, grouped
from dlmsteer.errors import InputError, warn
from dlmsteer.files import protect_inputs
from dlmsteer.settings import Settings

if TYPE_CHECKING:
    from dlmsteer.tasks.batch import Task
    from dlmsteer.tasks.inputs import Input
    from dlmsteer.tasks.results import Result
    from dlmsteer.tasks.running import Runner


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
    Settings.resolve(run.preset, {}, asdict(settings))  # refuse bad values before anything slow
    inputs = _read(prompt, run, template)
    from dlmsteer.tasks.generation import Generation

    _run(lambda runner, resolved: Generation(runner, resolved, system, chat), inputs, run, model, settings)


def _read(text: str | None, run: RunOptions, template: str | None) -> "list[Input]":
    from dlmsteer.tasks.inputs import Input, Template, read_inputs

    if (text is None) == (run.input is None):
        raise InputError("Give either one text or --input FILE.")
    pattern = None if template is None else Template(template)
    if run.input is None:
        return [Input(pattern.fill({"text": text, "prompt": text, "input": text}) if pattern else text or "", {})]
    protect_inputs(run.output, run.input)
    return read_inputs(run.input, run.text_column, pattern)


def _run(
    make_task: "Callable[[Runner, Settings], Task]",
    inputs: "list[Input]",
    run: RunOptions,
    model: ModelOptions,
    settings: SettingOptions,
) -> None:
    from dlmsteer.steering.attribute import resolve_steering
    from dlmsteer.tasks.batch import run_to_file
    from dlmsteer.tasks.results import make_requests
    from dlmsteer.tasks.running import Runner

    steering = resolve_steering(run.steer, model.vocabulary)
    requests = list(make_requests([each.text for each in inputs], steering, run.seed, run.samples))
    backbone = model.backbone()
    with ExitStack() as stack:
        watch = stack.enter_context(unmasking("" if run.input else inputs[0].text)) if run.show else None
        runner = Runner(backbone, run.batch_size, run.trace, watch)
        task = make_task(runner, Settings.resolve(run.preset, backbone.defaults, asdict(settings)))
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


def _print(results: "list[Result]") -> None:
    for result in results:
        if result.text is None:
            raise InputError(result.error)
        if result.finish_reason == "empty":
            warn("The output is empty. Try --eos-last, or a lower strength.")
        text = result.input + result.text if result.task == "continue" else result.text
        print(plain(text).plain if sys.stdout.isatty() else text)
