"""Write checked rewrites for `blind`, and time `rewrite` and `check`."""

import json
import resource
from statistics import median
from typing import Annotated

import typer

import dlmsteer
from benchmarks.common import Corpora, Folder, Tune, new_app, seconds
from benchmarks.sources import DESCRIBED, JOBS, Source, rows_of

app = new_app(__doc__)

FIRST_ROW = 60  # the rows before it chose the rewriter's order of unmasking, so checked rewrites are reported on others
Jobs = Annotated[
    list[str] | None, typer.Argument(help=f"Default: {', '.join(JOBS)}. Also: messages, {', '.join(DESCRIBED)}.")
]


def fresh_rows(job: str, corpora: Corpora, count: int, tune: bool = False) -> list[Source]:
    first = FIRST_ROW if job in JOBS and not tune else 0
    return rows_of(job, corpora, tune, first + count)[first:]


@app.command(no_args_is_help=True)
def write(
    system: Annotated[str, typer.Argument(help="Any name, for these settings.")],
    corpora: Corpora,
    folder: Folder,
    jobs: Jobs = None,
    rows: int = 60,
    tune: Tune = False,
    settings: Annotated[str, typer.Option("--set", help='Keywords of rewrite, as in {"preset": "best"}.')] = "{}",
) -> None:
    """Write FOLDER/SYSTEM.JOB.jsonl with `rewrite`."""
    model = dlmsteer.load(lazy=True)
    folder.mkdir(parents=True, exist_ok=True)
    for job in jobs or JOBS:
        output = folder / f"{system}.{job}.jsonl"
        chosen = fresh_rows(job, corpora, rows, tune)
        took = seconds(rewrite_rows, model, chosen, output=output, trace=True, **json.loads(settings))
        print(f"{output.stem}: {took / len(chosen):.2f} seconds a row", flush=True)


def rewrite_rows(model: dlmsteer.Model, rows: list[Source], **options: object) -> None:
    model.rewrite([row._asdict() for row in rows], steer=lambda index, _: rows[index].steer, **options)


@app.command(no_args_is_help=True)
def speed(corpora: Corpora, jobs: Jobs = None) -> None:
    """Time a table of 60 sentences, equally many of each job, then single sentences, and `check` on 120 comments."""
    jobs = jobs or list(JOBS)
    model = dlmsteer.load(lazy=True)
    share = 60 // len(jobs)
    by_job = [fresh_rows(job, corpora, share) for job in jobs]
    spare = [row for job in jobs for row in rows_of(job, corpora, tune=False, count=1)]
    rewrite_rows(model, spare)  # warm up
    table = [row for rows in by_job for row in rows]
    print(f"A table of {len(table)}: {seconds(rewrite_rows, model, table):.1f} s", flush=True)
    singles = [seconds(rewrite_rows, model, [row]) for row in table[::5]]
    print(f"One sentence, the median of {len(singles)}: {median(singles):.2f} s", flush=True)
    comments = [row.text for row in rows_of("clean", corpora, tune=False, count=120)]
    model.check(comments[0], steer="toxicity=non-toxic")
    print(f"Checking {len(comments)} comments: {seconds(model.check, comments, steer='toxicity=non-toxic'):.1f} s")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")
