"""Write the diffusion rewriter's unchecked drafts, or a prompted chat model's, for `blind`."""

import json
import random
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer

import dlmsteer
from benchmarks.common import TEXTS, Corpora, Folder, Row, Tune, new_app, read_jsonl, read_lines
from benchmarks.rewriting import OPPOSITE, Source, Workbench, sources, texts_file, write_outputs
from dlmsteer import defaults
from dlmsteer.evaluation.recipes.recipe import SPLIT, SPLIT_SEED
from dlmsteer.io.corpus import Example, read_corpus, split
from dlmsteer.steering.attribute import resolve_steering
from dlmsteer.tasks.rewrite.passages import pieces_of, shown

app = new_app(__doc__)

JOBS = ("soften", "simplify", "clean", "flip", "formal")
CLASSES = {  # the jobs that paraphrase, and the classes that --table steers them toward
    "politeness": ("polite", "neutral", "impolite"),
    "reading-level": ("elementary", "intermediate", "advanced"),
}
TAUGHT = {  # the jobs for a rewriter that was taught one new style, and how the reader is told of it
    "we-voice": 'direct and warm, in the active voice, with "we" for the business and "you" for the reader',
    "telegraphic": "a terse log note, with articles, pleasantries and filler left out, and abbreviations allowed",
}
PARAPHRASE = "paraphrase=a paraphrase in any style: the same thing in other words"
MODEL_WRITTEN = {  # a job's file of sources, and their target
    "soften": ("curt.txt", "politeness=polite"),
    "simplify": ("stiff.txt", "reading-level=elementary"),
    "clean": ("rude.txt", "toxicity=non-toxic"),
    "formal": ("casual.txt", "formality=formal"),
    "politeness": ("requests.txt", PARAPHRASE),
    "reading-level": ("news.txt", PARAPHRASE),
}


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
    bench = Workbench() if system == "granite" else None
    rewriter = None if bench else dlmsteer.load(model, lazy=True)
    for job in jobs or JOBS:
        path = folder / f"{system}.{job}.jsonl"
        if path.exists():
            continue
        chosen = rows_of(job, corpora, tune, rows)
        start = time.process_time()
        if bench:
            outputs = bench.drafts(chosen)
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


# Each job's sources


def rows_of(job: str, corpora: Path, tune: bool, count: int) -> list[Source]:
    """Return sources that alternate between people's and a model's, so that any first part is half of each."""
    if job not in (*JOBS, *CLASSES, *TAUGHT):
        raise typer.BadParameter(f"No job is called {job!r}.")
    by_people = written_by_people(job, corpora, tune)
    if job in CLASSES and tune:  # these have no model-written rows to tune on
        return by_people[:count]
    pairs = zip(by_people, written_by_a_model(job, tune), strict=False)
    return [source for pair in pairs for source in pair][:count]


def written_by_people(job: str, corpora: Path, tune: bool) -> list[Source]:
    if job in ("soften", "politeness", "telegraphic"):
        requests = held_out(corpora / "wikipedia_politeness.jsonl", tune)
        if job == "soften":
            return [Source(request.text, "politeness=polite") for request in requests if request.label == "impolite"]
        return [Source(request.text, PARAPHRASE if job == "politeness" else taught(job)) for request in requests]
    if job == "formal":
        rated = read_jsonl(corpora / "formality.jsonl")
        random.Random(0).shuffle(rated)
        part = rated[1000:2000] if tune else rated[:1000]
        return [Source(row["text"], "formality=formal") for row in part if row["score"] < -1]
    if job == "reading-level":
        articles = held_out(corpora / "onestopenglish.jsonl", tune, group_column="article")
        paragraphs = [paragraph for article in articles for paragraph in article.text.splitlines()]
        first_sentences = [paragraph.partition(". ")[0] + "." for paragraph in paragraphs if ". " in paragraph]
        random.Random(0).shuffle(first_sentences)
        return [Source(text, PARAPHRASE) for text in first_sentences if 15 <= len(text.split()) <= 30]
    if job == "we-voice":  # impersonal descriptions of restaurants
        descriptions = read_corpus(corpora / "e2e_test.csv", text_column="ref", label_column="mr")
        texts = sorted({description.text for description in descriptions})
        return [Source(text, taught(job)) for text in random.Random(0).sample(texts, 60)]
    return sources(job, corpora, tune)


def written_by_a_model(job: str, tune: bool) -> list[Source]:
    if job in TAUGHT:
        return [Source(text, taught(job)) for text in read_lines(TEXTS / f"{job}.txt")]
    if job == "flip":
        reviews = [line.split("\t") for line in read_lines(texts_file("reviews.tsv", tune))]
        return [Source(text, f"sentiment={OPPOSITE[label]}") for label, text in reviews]
    name, steer = MODEL_WRITTEN[job]
    return [Source(text, steer) for text in read_lines(texts_file(name, tune))]


def held_out(corpus: Path, tune: bool, **options: str) -> list[Example]:
    """Return the part of a corpus that recipes test on, or tune on."""
    return split(read_corpus(corpus, **options), SPLIT, SPLIT_SEED)["tune" if tune else "test"]


def taught(job: str) -> str:
    return f"taught={TAUGHT[job]}"
