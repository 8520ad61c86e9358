"""The commands that write text."""

import shutil
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from dlmsteer.cli.display import err, explanation, plain, progress_bar, tell, unmasking, word_diff
from dlmsteer.cli.options import (
    Critic,
    Drafter,
    ModelOptions,
    RunOptions,
    SettingOptions,
    Verifier,
    grouped,
    patterns,
    phrases,
)
from dlmsteer.config import check_settings
from dlmsteer.defaults import REWRITE_STATUSES
from dlmsteer.errors import InputError, warn

if TYPE_CHECKING:
    from dlmsteer import Result


@grouped
def generate(
    prompt: Annotated[str | None, Argument(help="The text to continue, or to answer for a chat model.")] = None,
    *,
    run: RunOptions,
    template: Annotated[str | None, Option(help="Builds each prompt, as in 'Continue: {text:50w}'.")] = None,
    include: Annotated[list[str] | None, Option(help="Repeatable. A word or phrase that the output must have.")] = None,
    critic: Critic = None,
    system: Annotated[str | None, Option(help="A system message, for chat models.")] = None,
    chat: Annotated[bool | None, Option(help="Use the chat template. Default: if there is one.")] = None,
    model: ModelOptions,
    settings: SettingOptions,
) -> None:
    """Write steered text for one prompt or a file of them."""
    own = {"template": template, "include": include, "critic": critic, "system": system, "chat": chat}
    _run("generate", prompt, run, model, settings, **own)


@grouped
def rewrite(
    text: Annotated[str | None, Argument(help="The text, or - to read a whole document from standard input.")] = None,
    *,
    run: RunOptions,
    keep: Annotated[
        list[str] | None, Option(help="Repeatable. Protect a word, a regular expression, or each line of a .txt.")
    ] = None,
    mode: Annotated[
        str, Option(help="auto drafts and edits. edit loads no drafter. paraphrase checks nothing, on a chat model.")
    ] = "auto",
    describe: Annotated[str | None, Option(help="The style that you want, in words.")] = None,
    examples: Annotated[
        Path | None, Option(help="A table of up to 8 rewrites, with the columns before and after.")
    ] = None,
    drafter: Drafter = None,
    verifier: Verifier = None,
    flip: Annotated[bool | None, Option(help="Let claims be reversed. Default: only for positive/negative.")] = None,
    model: ModelOptions,
    settings: SettingOptions,
) -> None:
    """Change the style of a text that you already have."""
    own = {"mode": mode, "keep": patterns(keep), "flip": flip, "describe": describe, "examples": examples or ()}
    _run("rewrite", text, run, model, settings, drafter=drafter, verifier=verifier, **own)


@grouped
def infill(
    text: Annotated[str | None, Argument(help="A text with gaps: ___ for a few tokens, ___{8} for eight.")] = None,
    *,
    run: RunOptions,
    template: Annotated[str | None, Option(help="Builds each text, as in '{product} is ___.'")] = None,
    critic: Critic = None,
    model: ModelOptions,
    settings: SettingOptions,
) -> None:
    """Fill the gaps in a text under steering."""
    _run("infill", text, run, model, settings, template=template, critic=critic)


def _check(text: str | None, run: RunOptions) -> None:
    """Refuse what can be refused before torch loads."""
    if (text is None) == (run.input is None):
        raise InputError("Give either one text or --input FILE.")
    if run.explain and (run.input or run.output or run.trace):
        raise InputError("--explain is for one text in the terminal. In JSON, --trace gives each token's boost.")
    if run.ray_address and run.workers is None:
        raise InputError("Say how many models the cluster should run, with --workers.")
    if run.workers is not None and (run.input is None or run.show):
        raise InputError("--workers shares out the rows of --input, and cannot --show them.")


def _run(task: str, text: str | None, run: RunOptions, model: ModelOptions, settings: Any, **keywords: Any) -> None:
    check_settings(run.preset, asdict(settings))
    _check(text, run)
    is_document = text == "-" and task == "rewrite"  # which comes back byte for byte, where it does not change
    if text == "-":
        text = sys.stdin.buffer.read().decode("utf-8" if is_document else "utf-8-sig", errors="surrogateescape")
    keywords |= {name: value for name, value in vars(run).items() if name not in ("input", "show", "explain")}
    keywords |= {"ban": [word for item in run.ban or [] for word in phrases(item)], "trace": run.trace or run.explain}
    as_records = run.input or run.output or run.trace
    results, statuses = [], Counter[str | None]()
    with TemporaryDirectory() as folder:
        output = run.output or Path(folder) / "run.jsonl"
        with ExitStack() as stack:
            if as_records:
                keywords |= {"output": output, "progress": stack.enter_context(progress_bar("Writing"))}
            show = stack.enter_context(unmasking(text or "")) if run.show else None
            stream = model.load().stream(run.input or text or "", task=task, **keywords, **asdict(settings))
            for event in stack.enter_context(stream):
                if show and any(token is not None for token in event.tokens):
                    show(event.tokens)
                if event.result:
                    statuses[event.result.rewrite_status] += 1
                if event.result and not as_records:
                    results.append(event.result)
        if run.output:
            tell(f"Wrote {statuses.total():,} rows to {output}.")
        elif as_records:
            with output.open("rb") as records:
                shutil.copyfileobj(records, sys.stdout.buffer)
    if as_records and any(statuses):
        tell(", ".join(f"{statuses[status]:,} {status}" for status in REWRITE_STATUSES) + ".")
    _print(sorted(results, key=lambda result: result.sample), is_document)


def _print(results: "Iterable[Result]", is_document: bool) -> None:
    for result in results:
        if result.text is None:
            raise InputError(result.error)
        if result.finish_reason == "empty":
            warn("The output is empty. Try --eos-last, or a lower strength.")
        text = result.input + result.text if result.task == "continue" else result.text
        if result.task == "rewrite" and text != result.input:
            err.print(word_diff(result.input, text), soft_wrap=True)
        if result.task == "rewrite" and result.finish_reason == "length":
            warn("A paraphrase was cut off. Raise --max-new-tokens.")
        if status := result.rewrite_status:
            tell(f"{status}: {REWRITE_STATUSES[status]}", "green" if status in ("already", "reached") else "yellow")
        is_exact = text.endswith("\n") or (is_document and not sys.stdout.isatty())
        print(plain(text).plain if sys.stdout.isatty() else text, end="" if is_exact else "\n", flush=True)
        if result.trace is not None:
            err.print(explanation(result))
