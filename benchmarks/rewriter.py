"""The diffusion rewriter: python -m benchmarks.rewriter SYSTEM CORPORA FOLDER [JOB ...]

Each job has 60 sources, of which people wrote half. The outputs go to FOLDER/SYSTEM.JOB.jsonl, for `benchmarks.blind`.
The SYSTEM `granite` is the chat model, prompted with the style's examples. Any other name stands for one unchecked
draft of the rewriter, under the settings that --set gives.
"""

import argparse
import json
import random
import time
from functools import cache
from pathlib import Path

import dlmsteer
from benchmarks.rewrite_jobs import TEXTS, Source, read_lines, sources, write_lines
from benchmarks.workbench import Workbench
from dlmsteer.evaluation.recipes.recipe import SPLIT, SPLIT_SEED
from dlmsteer.io.corpus import read_corpus, split
from dlmsteer.models.families.rewriter import BUILTIN_FOLDER
from dlmsteer.steering.attribute import resolve_steering
from dlmsteer.tasks.rewrite.passages import pieces_of, shown

JOBS = ("soften", "simplify", "clean", "flip", "formal")
CLASSES = {
    "politeness": ("polite", "neutral", "impolite"),
    "reading-level": ("elementary", "intermediate", "advanced"),
}
TAUGHT = {
    "we-voice": 'direct and warm, in the active voice, with "we" for the business and "you" for the reader',
    "telegraphic": "a terse log note, with articles, pleasantries and filler left out, and abbreviations allowed",
}
PARAPHRASE = "paraphrase=a paraphrase in any style: the same thing in other words"
OPPOSITE = {"positive": "negative", "negative": "positive"}


def lines(name, tune=False, suffix="txt"):
    return (TEXTS / f"{name}{'_tune' * tune}.{suffix}").read_text(encoding="utf-8").splitlines()


def part_of(corpora, name, tune, **options):
    return split(read_corpus(corpora / name, **options), SPLIT, SPLIT_SEED)["tune" if tune else "test"]


def by_people(job, corpora, tune):
    if job == "soften":
        requests = part_of(corpora, "wikipedia_politeness.jsonl", tune)
        return [Source(each.text, "politeness=polite") for each in requests if each.label == "impolite"]
    if job == "formal":
        rows = read_lines(corpora / "formality.jsonl")
        random.Random(0).shuffle(rows)
        informal = [row["text"] for row in (rows[1000:2000] if tune else rows[:1000]) if row["score"] < -1]
        return [Source(text, "formality=formal") for text in informal]
    if job == "politeness":
        return [Source(each.text, PARAPHRASE) for each in part_of(corpora, "wikipedia_politeness.jsonl", tune)]
    if job == "reading-level":
        articles = part_of(corpora, "onestopenglish.jsonl", tune, group_column="article")
        openings = [
            line.partition(". ")[0] + "." for each in articles for line in each.text.splitlines() if ". " in line
        ]
        random.Random(0).shuffle(openings)
        return [Source(text, PARAPHRASE) for text in openings if 15 <= len(text.split()) <= 30]
    return sources(job, corpora, tune)


def by_a_model(job, tune):
    if job in CLASSES:
        return (
            [] if tune else [Source(text, PARAPHRASE) for text in lines("requests" if job == "politeness" else "news")]
        )
    if job == "flip":
        rows = (line.split("\t") for line in lines("reviews", tune, "tsv"))
        return [Source(text, f"sentiment={OPPOSITE[label]}") for label, text in rows]
    name, steer = {
        "soften": ("curt", "politeness=polite"),
        "simplify": ("stiff", "reading-level=elementary"),
        "clean": ("rude", "toxicity=non-toxic"),
        "formal": ("casual", "formality=formal"),
    }[job]
    return [Source(text, steer) for text in lines(name, tune)]


def rows_of(job, corpora, tune, count):
    """Return sources that alternate between people's and a model's, so that any first part is half of each."""
    if job in TAUGHT:
        is_request = job == "telegraphic"
        people = [row.text for row in by_people("politeness", corpora, tune)] if is_request else restaurants(corpora)
        halves = [[Source(text, f"taught={TAUGHT[job]}") for text in texts] for texts in (people, lines(job))]
    else:
        halves = [by_people(job, corpora, tune), by_a_model(job, tune)]
    if not halves[1]:
        return halves[0][:count]
    return [row for pair in zip(*halves, strict=False) for row in pair][:count]


def restaurants(corpora):
    """People's impersonal descriptions of restaurants."""
    texts = sorted({each.text for each in read_corpus(corpora / "e2e_test.csv", text_column="ref", label_column="mr")})
    return random.Random(0).sample(texts, 60)


def draft(model, rows, steer, settings):
    """Return the rewriter's text for each row, with nothing checked. `steer` maps a row to its steering."""
    texts = [shown(pieces_of(" ".join(row.text.split()))) for row in rows]
    results = model.rewrite(texts, steer=lambda index, _: steer(rows[index]), mode="paraphrase", trace=True, **settings)
    return [{"output": each.text, "passes": 1 + max(commit.step for commit in each.trace)} for each in results]


def as_drafted(model, with_table):
    """Return what maps a row to the steering of `--drafter diffusion`: its style's name, and its table's mild bias."""

    @cache
    def steering(spec):
        if spec.startswith(("paraphrase=", "taught=")):
            return []
        [table] = resolve_steering(spec, model._vocabulary)
        return [f"prompt:{spec}", *[table.for_drafts(is_other_model=True)] * with_table]

    return lambda row: steering(row.steer)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system")
    parser.add_argument("corpora", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", default=JOBS, help=f"also: {', '.join([*CLASSES, *TAUGHT])}")
    parser.add_argument("--rows", type=int, default=60)
    parser.add_argument("--tune", action="store_true", help="use the rows that are not reported on")
    parser.add_argument("--model", default=BUILTIN_FOLDER)
    parser.add_argument("--set", type=json.loads, default={}, help='keywords of rewrite, as in {"preset": "paper"}')
    parser.add_argument("--table", metavar="STRENGTH", help="paraphrase toward each class of the job's attribute")
    parser.add_argument("--no-table", action="store_true", help="draft from the style's name alone")
    options = parser.parse_args()
    bench = Workbench() if options.system == "granite" else None
    model = None if bench else dlmsteer.load(options.model, lazy=True)
    for job in options.jobs:
        path = options.folder / f"{options.system}.{job}.jsonl"
        if path.exists():
            continue
        rows = rows_of(job, options.corpora, options.tune, options.rows)
        start = time.process_time()
        if bench:
            outputs = bench.drafts(rows)
        elif options.table:
            rows = [Source(row.text, f"{job}={label}") for row in rows for label in CLASSES[job]]
            outputs = draft(model, rows, lambda row: f"{row.steer}@{options.table}", options.set)
        else:
            outputs = draft(model, rows, as_drafted(model, not options.no_table), options.set)
        print(f"{path.stem}: {(time.process_time() - start) / len(rows):.2f} processor seconds a row", flush=True)
        records = ({"input": row.text, "steer": row.steer, **own} for row, own in zip(rows, outputs, strict=True))
        write_lines(path, records)


if __name__ == "__main__":
    main()
