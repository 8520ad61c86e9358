"""Write the diffusion rewriter's unchecked drafts, or a prompted chat model's, for `blind`."""

import json
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Annotated, Any

import typer

import dlmsteer
from benchmarks.common import Corpora, Folder, Row, Tune, new_app
from benchmarks.sources import CLASSES, JOBS, TAUGHT, Source, rows_of, write_outputs
from benchmarks.workbench import Workbench
from dlmsteer import defaults
from dlmsteer.steering.attribute import resolve_steering
from dlmsteer.tasks.rewrite.passages import join, pieces_of, shown

app = new_app(__doc__)


@app.command(no_args_is_help=True)
def main(
    system: Annotated[str, typer.Argument(help="`granite` is the prompted chat model. Any other is the rewriter.")],
    corpora: Corpora,
    folder: Folder,
    jobs: Annotated[
        list[str] | None, typer.Argument(help=f"Default: {', '.join(JOBS)}. Also: {', '.join([*CLASSES, *TAUGHT])}.")
    ] = None,
    rows: int = 60,
    tune: Tune = False,
    model: str = str(defaults.REWRITER_FOLDER),
    settings: Annotated[str, typer.Option("--set", help='Keywords of rewrite, as in {"preset": "paper"}.')] = "{}",
    table: Annotated[
        str | None, typer.Option(metavar="STRENGTH", help="Paraphrase toward each class of the job's attribute.")
    ] = None,
    no_table: Annotated[bool, typer.Option("--no-table", help="Draft from the style's name alone.")] = False,
) -> None:
    """Write one unchecked draft of each source to FOLDER/SYSTEM.JOB.jsonl, for `blind`.

    Each job has 60 sources, of which people wrote half.
    """
    keywords = json.loads(settings)
    bench = Workbench(drafter=defaults.CHAT_MODEL, reader="none") if system == "granite" else None
    rewriter = None if bench else dlmsteer.load(model, lazy=True)
    for job in jobs or JOBS:
        path = folder / f"{system}.{job}.jsonl"
        if path.exists():
            continue
        chosen = rows_of(job, corpora, tune, rows)
        start = time.process_time()
        if bench:
            outputs = prompted(bench, chosen)
        elif table:
            chosen = [Source(source.text, f"{job}={label}") for source in chosen for label in CLASSES[job]]
            outputs = draft(rewriter, chosen, lambda steer: f"{steer}@{table}", keywords)
        else:
            outputs = draft(rewriter, chosen, drafter_steering(rewriter, with_table=not no_table), keywords)
        print(f"{path.stem}: {(time.process_time() - start) / len(chosen):.2f} processor seconds a row", flush=True)
        write_outputs(path, chosen, outputs)


def draft(model: dlmsteer.Model, rows: list[Source], steering_of: Callable[[str], Any], keywords: Row) -> list[Row]:
    """Return the rewriter's text for each source, and its number of forward passes. Nothing is checked."""
    texts = [shown(pieces_of(" ".join(row.text.split()))) for row in rows]  # as `rewrite` shows them to a drafter
    results = model.rewrite(
        texts, steer=lambda index, _: steering_of(rows[index].steer), mode="paraphrase", trace=True, **keywords
    )
    return [{"output": result.text, "passes": 1 + max(commit.step for commit in result.trace)} for result in results]


def prompted(bench: Workbench, rows: list[Source]) -> list[Row]:
    """Return the chat model's one greedy draft of each source, after its instruction and examples, with no bias."""
    states = bench.states(rows)
    for state in states:
        state.target = replace(state.target, steering=())
    texts = {state: join(candidate.pieces) for state, candidate in bench.drafts(states, range(1))}
    return [{"output": texts.get(state)} for state in states]


def drafter_steering(model: dlmsteer.Model, with_table: bool) -> Callable[[str], list[Any]]:
    """Return what maps a target to the steering of `--drafter diffusion`: its name, and its table's mild bias."""

    @cache  # so that the sources of one target share one steering, and so a batch
    def steering_of(steer: str) -> list[Any]:
        if steer.startswith(("paraphrase=", "taught=")):
            return []
        if not with_table:
            return [f"prompt:{steer}"]
        [table] = resolve_steering(steer, model._vocabulary)
        return [f"prompt:{steer}", table.for_drafts(is_other_model=True)]

    return steering_of
